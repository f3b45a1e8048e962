"""/v1/messages, through Anthropic's client."""

import anthropic
import forecaster
import pydantic
import pytest
import serving
import templates
import tiny
from pytest import approx
from serving import HELLO, run_recipe, served, served_toy

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOLS = [{"name": name, "input_schema": FLAG} for name in ("ring", "knock")]
CALLS = [forecaster.call("ring", {"ok": True}), forecaster.call("knock", {"ok": False})]
ASK = {"model": "any", "max_tokens": 200, "messages": HELLO}
GREEDY = {"extra_body": {"temperature": 0}}


def connect(client, key="unused"):
    return anthropic.Anthropic(base_url=client.url, api_key=key, max_retries=0).messages


@pytest.fixture(scope="module")
def agent():
    """It reasons, says so, and calls twice. Once it has results, it answers."""
    block = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    template = templates.CALLS["json"].replace("{{ m.content or", block + "{{ m.content or")
    seen = []

    def replies(chat):
        seen.append(chat)
        said = "Done." if "<|im_start|>tool" in chat else "\n".join(["On it.", *CALLS])
        return {f"<think>hm, so</think>{said}<|im_end|>": 1}

    with served(templates.actor(template, replies)) as client:
        yield connect(client), seen


def test_a_loop_with_thinking_whole_and_streamed(agent):
    sdk, seen = agent
    ask = ASK | {"tools": TOOLS, "thinking": {"type": "enabled", "budget_tokens": 50}}
    whole = sdk.create(**ask)
    with sdk.stream(**ask) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    for reply in (whole, streamed):
        thought, said, *calls = reply.content
        assert (thought.thinking, said.text, text) == ("hm, so", "On it.", "On it.")
        made = [(each.name, each.input) for each in calls]
        assert made == [("ring", {"ok": True}), ("knock", {"ok": False})]
        assert (reply.stop_reason, bool(thought.signature)) == ("tool_use", True)
    assert whole.usage.output_tokens == streamed.usage.output_tokens
    assert whole.calls[0]["fields"]["/ok"]["confidence"] == approx(1, abs=1e-3)

    results = [
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": "rung"},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "shut", "is_error": True},
    ]
    turns = [{"role": "assistant", "content": streamed.content}]
    last = sdk.create(**ask | {"messages": [*HELLO, *turns, {"role": "user", "content": results}]})
    assert (last.content[-1].text, last.stop_reason) == ("Done.", "end_turn")
    assert seen[-1].endswith(
        f"<think>hm, so</think>On it.\n{CALLS[0]}\n{CALLS[1]}<|im_end|>\n"
        "<|im_start|>tool\nrung<|im_end|>\n<|im_start|>tool\nError:\nshut<|im_end|>\n"
    )


def test_messages_equal_the_library(client, model):
    chat, sdk = [{"role": "system", "content": "Be brief."}, *HELLO], connect(client)
    expected = model.complete(chat, max_tokens=5)
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    reply = sdk.create(
        **ASK | {"max_tokens": 5}, system=system, thinking={"type": "adaptive"}, **GREEDY
    )
    assert (reply.content[0].text, reply.stop_reason) == (expected.text, "max_tokens")
    counted = sdk.count_tokens(model="any", messages=HELLO, system=system).input_tokens
    assert counted == reply.usage.input_tokens == expected.usage.prompt_tokens
    too_long = [{"role": "user", "content": "7" * 3000}]
    assert sdk.count_tokens(model="any", messages=too_long).input_tokens > model.context_length


def test_structured_output_and_a_named_tool(client):
    class Flag(pydantic.BaseModel):
        ok: bool

    sdk = connect(client)
    reply = sdk.parse(**ASK, output_format=Flag)
    assert reply.parsed_output.ok == reply.fields["/ok"]["value"]
    (call,) = sdk.create(**ASK, tools=TOOLS, tool_choice={"type": "tool", "name": "knock"}).content
    assert (call.name, list(call.input)) == ("knock", ["ok"])


def test_a_stop_sequence_is_named():
    with served_toy({">": {"7": 0.9}, "7": {"END": 0.9}}) as client:
        reply = connect(client).create(**ASK, stop_sequences=["END"], **GREEDY)
    assert reply.content[0].text == "7"
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "END")


def test_the_key_and_errors_are_in_anthropics_form():
    with served(tiny.model(), api_key="sesame") as client:
        with pytest.raises(anthropic.AuthenticationError) as refused:
            connect(client).create(**ASK)
        assert refused.value.body["type"] == "error"
        sdk = connect(client, "sesame")
        pdf = {"type": "document", "source": {"type": "base64", "data": ""}}
        for fields, phrase in [
            ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "hosts no"),
            ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "cannot reason"),
            ({"messages": [{"role": "user", "content": [pdf]}]}, "document of plain text"),
        ]:
            with pytest.raises(anthropic.BadRequestError, match=phrase):
                sdk.create(**ASK | fields)


def test_a_pdf_in_a_tools_result_fails_no_later_turn(client):
    pdf = {"type": "document", "source": {"type": "base64", "data": "AA=="}}
    call = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [pdf]}
    turns = [("user", "Read it."), ("assistant", [call]), ("user", [result])]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert connect(client).create(**ASK | {"messages": messages, "max_tokens": 1}).content


def test_the_steps_of_a_hosted_tool_are_shown_as_text():
    found = [{"type": "web_search_result", "title": "Bells", "encrypted_content": "SECRET"}]
    steps = [
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": "ring"}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": found},
    ]
    search = {"type": "web_search_call", "id": "1", "action": {"type": "search", "query": "knock"}}
    seen = []
    model = templates.actor(tiny.CHATML, lambda chat: seen.append(chat) or {"<|im_end|>": 1})
    with served(model) as client:
        messages = [*HELLO, {"role": "assistant", "content": steps}, *HELLO]
        connect(client).create(**ASK | {"messages": messages})
        assert '"query": "ring"' in seen[-1] and "Bells" in seen[-1] and "SECRET" not in seen[-1]
        serving.connect(client).responses.create(model="any", input=[*HELLO, search, *HELLO])
        assert '"query": "knock"' in seen[-1]


def test_the_recipe_finishes_its_loop(capsys):
    with served(forecaster.model()) as client:
        run_recipe("anthropic", client)
    assert capsys.readouterr().out.splitlines() == forecaster.PRINTED
