"""/v1/responses."""

import json

import forecaster
import openai
import pydantic
import pytest
import templates
import tiny
from openai.types.responses import Response, ResponseStreamEvent, response_create_params
from pytest import approx
from serving import assert_spelt, connect, error_in, served, served_toy, strict_json

from outlines_mlx.server.responses import ResponsesBody

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
AS_FLAG = {"format": {"type": "json_schema", "name": "flag", "schema": FLAG}}
TOOLS = [{"type": "function", "name": name, "parameters": FLAG} for name in ("ring", "knock")]
CALLS = [forecaster.call("ring", {"ok": True}), forecaster.call("knock", {"ok": False})]


def post(client, **body):
    return client.http.post("/v1/responses", json={"input": "hello", "temperature": 0} | body)


def whole(client, **body):
    response = post(client, **body)
    assert response.status_code == 200, response.text
    Response.model_validate(reply := strict_json(response.text))
    return reply


def events(client, **body):
    *blocks, _ = post(client, stream=True, **body).text.split("\n\n")
    found = [strict_json(block.partition("\ndata: ")[2]) for block in blocks]
    for number, (block, event) in enumerate(zip(blocks, found, strict=True)):
        assert block.startswith(f"event: {EVENT.validate_python(event).type}\n")
        assert event["sequence_number"] == number
    return found


def without_ids(output):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in output]


@pytest.fixture(scope="module")
def agent():
    """It reasons, says so, and calls twice. Once it has results, it answers."""
    tokenizer = templates.tokenizer_for(templates.CALLS["json"])
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)

    def replies(chat):
        said = "Done." if "<|im_start|>tool" in chat else "\n".join(["On it.", *CALLS])
        return {f"<think>\nhm, so\n</think>{said}<|im_end|>": 1}

    script = tiny.replying("<|im_start|>assistant\n", replies)
    with served(tiny.actor(script, tokenizer)) as client:
        yield client


@pytest.mark.parametrize(("text", "output_type"), [({}, None), (AS_FLAG, FLAG)])
def test_server_equals_library(client, model, text, output_type):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]
    options = {"max_tokens": 12, "top_logprobs": 2, "rank_fields": bool(output_type)}
    expected = model.complete(chat, output_type, **options)
    reply = whole(client, instructions="Be brief.", max_output_tokens=12, top_logprobs=2, text=text)
    (message,) = reply["output"]
    (part,) = message["content"]
    assert part["text"] == expected.text
    logprobs = [entry["logprob"] for entry in part["logprobs"]]
    assert logprobs == approx([token.logprob for token in expected.tokens], abs=1e-3)
    confidences = {key: it["confidence"] for key, it in message.get("fields", {}).items()}
    assert confidences == approx({k: it.confidence for k, it in expected.fields.items()}, abs=1e-3)
    assert reply["status"] == ("completed" if output_type else "incomplete")
    usage = reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]
    assert usage == (expected.usage.prompt_tokens, len(expected.tokens))


def test_a_stream_builds_up_the_whole_reply(agent):
    body = {"tools": TOOLS, "reasoning": {"effort": "low"}}
    body["include"] = ["message.output_text.logprobs", "reasoning.encrypted_content"]
    reply, stream = whole(agent, **body), events(agent, **body)
    thought, message, ring, knock = output = reply["output"]
    assert (thought["content"][0]["text"], message["content"][0]["text"]) == ("hm, so", "On it.")
    assert [(it["name"], it["arguments"]) for it in (ring, knock)] == [
        ("ring", '{"ok": true}'),
        ("knock", '{"ok": false}'),
    ]
    assert_spelt(message["content"][0]["logprobs"], "On it.")
    sure = reply["call_probability"], ring["probability"], ring["fields"]["/ok"]["confidence"]
    assert sure == approx((1, 1, 1), abs=1e-3)
    assert reply["usage"]["output_tokens_details"]["reasoning_tokens"] >= 4

    assert (stream[0]["type"], stream[-1]["type"]) == ("response.created", "response.completed")
    done = [each["item"] for each in stream if each["type"] == "response.output_item.done"]
    assert done == stream[-1]["response"]["output"]
    assert without_ids(done) == without_ids(output)
    for item in done:
        deltas = [it["delta"] for it in stream if "delta" in it and it["item_id"] == item["id"]]
        assert len(deltas) > 1
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])
    places = [each["output_index"] for each in stream if "output_index" in each]
    assert places == sorted(places)


def test_openai_streams_a_turn_and_sends_it_back(agent):
    class Flag(pydantic.BaseModel):
        ok: bool

    sdk, chat = connect(agent).responses, [{"role": "user", "content": "hello"}]
    tools = [openai.pydantic_function_tool(Flag, name=name) for name in ("ring", "knock")]
    with sdk.stream(model="any", input=chat, tools=tools) as stream:
        output = stream.get_final_response().output
    assert [each.parsed_arguments for each in output[2:]] == [Flag(ok=True), Flag(ok=False)]
    results = [
        {"type": "function_call_output", "call_id": it.call_id, "output": "1"} for it in output[2:]
    ]
    assert (
        sdk.create(model="any", input=chat + output + results, tools=TOOLS).output_text == "Done."
    )
    assert isinstance(sdk.parse(model="any", input="hi", text_format=Flag).output_parsed, Flag)


def test_the_items_of_a_turn_are_one_message():
    seen = []
    call = {"type": "function_call", "name": "ring", "arguments": '{"ok": true}'}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "hello"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        *(call | {"call_id": each} for each in "ab"),
        *({"type": "function_call_output", "call_id": each, "output": each} for each in "ab"),
    ]
    model = templates.actor(templates.CALLS["json"], lambda chat: seen.append(chat) or {})
    with served(model) as client:
        whole(client, input=items, max_output_tokens=1)
    assert seen[-1] == (
        f"<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\nOn it.\n{CALLS[0]}\n{CALLS[0]}"
        "<|im_end|>\n<|im_start|>tool\na<|im_end|>\n<|im_start|>tool\nb<|im_end|>\n"
    )


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "knock"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "knock"}],
        },
    ],
)
def test_a_call_can_be_required_beside_a_format(client, choice):
    (call,) = whole(client, tools=TOOLS, tool_choice=choice, text=AS_FLAG)["output"]
    assert call["name"] == "knock" and json.loads(call["arguments"]).keys() == {"ok"}


def test_a_failure_ends_a_stream():
    two_empty = {"items": {"type": "array", "maxItems": 0}, "minItems": 2, "maxItems": 2}
    schema = {"type": "array", "uniqueItems": True, **two_empty}
    with served_toy({}) as client:
        *_, error, last = events(client, text={"format": AS_FLAG["format"] | {"schema": schema}})
    assert (error["code"], last["response"]["status"]) == ("no_valid_output", "failed")


@pytest.mark.parametrize(
    ("fields", "param", "phrase"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "keeps no state"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "keeps no state"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "hosts no 'web_search'"),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice", "must be"),
        ({"background": True}, "background", "not supported"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"role": "user"}]}, "input[0]", "needs content"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content",
            "image",
        ),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "input[0]",
            "id 'a'",
        ),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "go together"),
        ({"text": AS_FLAG, "guided_regex": "a"}, "guided_regex", "excludes text.format"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "cannot reason"),
        ({"n": 2}, "n", "one answer"),
    ],
)
def test_the_error_names_the_cause(client, fields, param, phrase):
    error = error_in(post(client, **fields), 400)
    assert error["param"] == param and phrase in error["message"]


def test_every_field_of_openais_is_known_or_refused_on_purpose():
    fields = set(response_create_params.ResponseCreateParamsStreaming.__annotations__)
    refused = {"access_programs", "background_options", "image", "moderation"}
    refused |= {"conversation", "previous_response_id", "prompt"}
    assert fields - {*ResponsesBody.model_fields, *ResponsesBody.only_defaults} == refused
