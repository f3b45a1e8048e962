"""Tool calls, and vLLM's structured outputs."""

import json
import math
import re

import jsonschema
import pytest
from pytest import approx
from serving import HELLO, assert_spelt, schema_format, served_toy

PAINT = {
    "type": "object",
    "properties": {"colour": {"$ref": "#/$defs/colour"}, "coats": {"enum": [1, 2, 3]}},
    "required": ["colour", "coats"],
    "$defs": {"colour": {"enum": ["red", "blue"]}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "paint", "description": "Paints.", "parameters": PAINT},
    },
    {"type": "function", "function": {"name": "paint_over"}},
]
BROKEN = {"type": "function", "function": {"name": "sand", "parameters": {"required": 1}}}


def named(name):
    return {"type": "function", "function": {"name": name}}


def test_a_named_function_gets_valid_arguments(client):
    choice = client.choice(tools=TOOLS, tool_choice=named("paint"), logprobs=True)
    (call,) = choice["message"]["tool_calls"]
    assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
    assert call["function"]["name"] == "paint"
    jsonschema.validate(json.loads(call["function"]["arguments"]), PAINT)
    assert_spelt(choice["logprobs"]["arguments"], call["function"]["arguments"])

    first, *rest, last = client.pieces(tools=TOOLS, tool_choice=named("paint"))
    assert first["delta"]["tool_calls"][0]["function"] == {"name": "paint", "arguments": ""}
    streamed = [piece["delta"]["tool_calls"][0]["function"]["arguments"] for piece in rest]
    assert "".join(streamed) == call["function"]["arguments"]
    assert last["finish_reason"] == "tool_calls"


def test_required_ranks_whole_names():
    # Token by token `car` would win.
    table = {'"': {"car": 0.6, "dog": 0.3, ",": 0.05}, "car": {"pet": 0.01}, "*": {'"': 0.5}}
    with served_toy(table) as client:
        body = {"tools": [named("carpet"), named("dog")], "tool_choice": "required"}
        choice = client.choice(**body)
        steered = client.choice(**body, stop="d", max_tokens=2, frequency_penalty=1)
    assert choice["message"]["tool_calls"][0]["function"] == {"name": "dog", "arguments": "{}"}
    shares = {each["text"]: each["probability"] for each in choice["ranking"]["candidates"]}
    assert shares == approx({"dog": 0.3 / 0.306, "carpet": 0.006 / 0.306}, abs=1e-4)
    assert steered["message"]["tool_calls"][0]["function"] == {"name": "dog", "arguments": "{}"}


def test_each_function_keeps_to_its_own_schema():
    with served_toy({"*": {'"': 0.3, "_over": 0.5}, '"': {",": 0.5}}) as client:
        reply = client.ask(tools=TOOLS, tool_choice="required", n=8, temperature=2, seed=0)
    calls = [choice["message"]["tool_calls"][0]["function"] for choice in reply["choices"]]
    assert {call["name"] for call in calls} == {"paint", "paint_over"}
    for call in calls:
        schema = PAINT if call["name"] == "paint" else {"const": {}}
        jsonschema.validate(json.loads(call["arguments"]), schema)


def test_a_call_that_is_cut_short_is_not_passed_off_as_whole(client):
    choice = client.choice(tools=TOOLS, tool_choice=named("paint"), max_tokens=2)
    assert choice["finish_reason"] == "length"


def test_the_model_sees_tools_calls_and_results(client, model):
    def prompt(**body):
        reply = client.ask(tools=TOOLS, prompt_logprobs=0, max_tokens=1, **body)
        return model.mlx_tokenizer.decode(reply["prompt_token_ids"])

    message = client.choice(tools=TOOLS, tool_choice=named("paint_over"))["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "dry"}
    assert '"description": "Paints."' in prompt(tool_choice="required")
    assert prompt(tool_choice="none", messages=[*HELLO, message, result, result]) == (
        "<|im_start|>user\nhello<|im_end|>\n"
        '<|im_start|>assistant\n{"name": "paint_over", "arguments":{}}<|im_end|>\n'
        "<|im_start|>user\nResult of paint_over: dry\nResult of paint_over: dry<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert client.refusal(messages=[*HELLO, message])["param"] == "messages"


def test_results_keep_to_their_calls_and_roles_alternate(client, model):
    def turn(name):
        call = {"id": "call_0", "function": {"name": name, "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "call_0", "content": "done"}
        return {"role": "assistant", "tool_calls": [call]}, result

    messages = [*HELLO, *turn("sand"), *turn("paint"), *HELLO]
    reply = client.ask(messages=messages, prompt_logprobs=0, max_tokens=1)
    prompt = model.mlx_tokenizer.decode(reply["prompt_token_ids"])
    assert re.findall(r"user\n([^<]*)", prompt) == [
        "hello",
        "Result of sand: done",
        "Result of paint: done\nhello",
    ]


def test_no_more_than_the_prompt_is_reported_as_cached(client):
    body = {"tools": TOOLS, "tool_choice": named("paint"), "max_tokens": 1}
    client.ask(**body)
    usage = client.ask(**body)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"]


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"tool_choice": "required"}, "needs tools"),
        ({"tools": TOOLS, "tool_choice": named("sand")}, "'sand', which is not among"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice must be"),
        ({"tools": TOOLS * 2, "tool_choice": "required"}, "same name"),
        ({"tools": [{"type": "custom", "custom": {}}]}, "tools[0]"),
        ({"tools": [*TOOLS, BROKEN], "tool_choice": "required"}, "of 'sand': bad schema"),
        (
            {"tools": TOOLS, "tool_choice": "required", "response_format": schema_format(PAINT)},
            "excludes response_format",
        ),
    ],
)
def test_tool_requests_that_cannot_be_honoured(client, fields, phrase):
    assert phrase in client.refusal(**fields)["message"]


@pytest.mark.parametrize("outputs", [{"choice": ["carpet", "dog"]}, {"regex": "(carpet|dog)"}])
def test_a_choice_is_ranked_whole_and_the_ranking_is_sent(outputs):
    table = {">": {"car": 0.6, "dog": 0.3}, "car": {"pet": 0.01}, "*": {"<end>": 1.0}}
    with served_toy(table) as client:
        choice = client.choice(structured_outputs=outputs)
        assert client.pieces(structured_outputs=outputs)[-1]["ranking"] == choice["ranking"]
    assert choice["message"]["content"] == "dog"
    best, other = choice["ranking"]["candidates"]
    assert (best["text"], other["text"]) == ("dog", "carpet")
    assert [math.exp(best["logprob"]), math.exp(other["logprob"])] == approx([0.3, 0.006], rel=1e-4)
    assert best["probability"] == approx(0.3 / 0.306, rel=1e-4)
    assert choice["ranking"]["coverage"] == approx(0.306, rel=1e-4)


def test_samples_are_drawn_from_the_ranking():
    with served_toy({">": {"a": 0.3, "b": 0.1}, "*": {"<end>": 1.0}}) as client:
        reply = client.ask(structured_outputs={"choice": ["a", "b"]}, n=128, temperature=1, seed=0)
    texts = [choice["message"]["content"] for choice in reply["choices"]]
    assert texts.count("a") / 128 == approx(0.75, abs=0.12)


@pytest.mark.parametrize(
    ("outputs", "pattern"),
    [
        ({"grammar": 'start: "(" DIGIT ")"\n%import common.DIGIT'}, r"\(\d\)"),
        ({"grammar": 'root ::= "(" [0-9] ")"'}, r"\(\d\)"),
        ({"regex": "[a-c]{2}"}, "[a-c]{2}"),
        ({"json": json.dumps(PAINT)}, r'\{"colour": "(red|blue)", "coats": [123]\}'),
        ({"json": PAINT, "whitespace_pattern": ""}, r'\{"colour":"(red|blue)","coats":[123]\}'),
    ],
)
def test_grammars_and_schemas(client, outputs, pattern):
    assert re.fullmatch(pattern, client.choice(structured_outputs=outputs)["message"]["content"])
    assert re.fullmatch(pattern, client.choice(prompt="hi", structured_outputs=outputs)["text"])
    guided = {f"guided_{name}": value for name, value in outputs.items()}
    assert re.fullmatch(pattern, client.choice(**guided)["message"]["content"])
