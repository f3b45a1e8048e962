"""Real clients, unchanged, and the recipes for them in the docs."""

import datetime
import enum
import json
import re
from typing import Literal

import openai
import outlines
import pytest
from outlines.types import CFG, Choice, JsonSchema, Regex
from pydantic import BaseModel
from serving import DOCS, HELLO, THINK, connect, run_recipe, served, served_toy


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "extra large"


class Order(BaseModel):
    size: Size
    paid: bool


@pytest.fixture(scope="module")
def sdk(client):
    return connect(client)


@pytest.fixture(scope="module")
def terse_sdk():
    """Its model closes whatever it can, so that open-ended types come to an end."""
    odds = {"<end>": 0.4, '"': 0.2, "}": 0.1, "]": 0.08, "{": 0.06, "1": 0.05}
    with served_toy({"*": odds, ">": {"{": 0.5}, "{": {"}": 0.5}}) as client:
        yield connect(client)


@pytest.mark.real_model
def test_the_first_example_gets_the_reply_that_is_shown(smollm):
    body = json.loads(re.search(r"-d '(.*?)'\n", DOCS, re.DOTALL)[1])
    shown = json.loads(re.search(r"```json\n(.*?)```", DOCS, re.DOTALL)[1])
    with served(smollm) as client:
        choice = client.choice(**body)
    assert shown["message"].items() <= choice["message"].items()
    assert choice["finish_reason"] == shown["finish_reason"]
    candidates = [pytest.approx(each, abs=0.02) for each in shown["ranking"]["candidates"]]
    assert choice["ranking"]["candidates"] == candidates


def test_the_openai_recipe(client, capsys):
    names = run_recipe("openai", client)
    assert capsys.readouterr().out.endswith("\n" + names["reply"].choices[0].message.content)
    assert isinstance(names["ticket"], names["Ticket"])
    assert isinstance(names["arguments"], names["Ticket"])
    assert {each["text"] for each in names["ranking"]["candidates"]} == {"billing", "shipping"}


def test_the_responses_recipe(client):
    response = run_recipe("Responses", client)["response"]
    field = response.output[-1].fields["/sentiment"]
    assert field["value"] == field["alternatives"][0]["value"] == response.output_parsed.sentiment


def test_the_outlines_recipe(client, model):
    names = run_recipe("Outlines", client)
    assert names["as_json"] == model(names["prompt"], names["Review"])
    assert names["label"] == model.rank(names["prompt"], ["positive", "negative"]).best.text


def test_replies_fit_openais_types(client):
    tools = {"tools": [openai.pydantic_function_tool(Order)], "tool_choice": "required"}
    for fields in ({}, tools):
        body = {"logprobs": True, "top_logprobs": 2, "max_tokens": 4, **fields}
        assert openai.types.chat.ChatCompletion.model_validate(client.ask(**body)).usage
        for chunk in client.chunks(stream_options={"include_usage": True}, **body):
            assert openai.types.chat.ChatCompletionChunk.model_validate(chunk).model == "tiny"
    text = openai.types.Completion.model_validate(client.ask(prompt="a", logprobs=1, max_tokens=2))
    assert len(text.choices[0].logprobs.tokens) == 2


def test_openais_stream_helper_rebuilds_the_reply(sdk):
    ask = {"model": "any", "messages": HELLO, "seed": 1, "n": 2, "logprobs": True}
    whole = sdk.chat.completions.parse(**ask, response_format=Order)
    with sdk.chat.completions.stream(**ask, response_format=Order) as stream:
        rebuilt = stream.get_final_completion()
    for one, other in zip(whole.choices, rebuilt.choices, strict=True):
        assert one.message.parsed == other.message.parsed
        assert [e.id for e in one.logprobs.content] == [e.id for e in other.logprobs.content]


def test_openais_stream_helper_takes_samples_that_reason_for_unequal_times():
    ask = {"model": "any", "messages": HELLO, "seed": 0, "n": 4, "max_tokens": 40}
    ask |= {"reasoning_effort": "low", "stop": "bb"}
    with served_toy({"*": {"a": 0.4, "b": 0.4, "</think>": 0.2}}, control=THINK) as client:
        completions = connect(client).chat.completions
        whole = completions.create(**ask)
        with completions.stream(**ask) as stream:
            rebuilt = stream.get_final_completion()
    lengths = [len(choice.message.reasoning) for choice in whole.choices]
    assert lengths != sorted(lengths)
    for one, other in zip(whole.choices, rebuilt.choices, strict=True):
        assert one.message.reasoning == other.message.reasoning
        assert one.message.content == other.message.content


def test_a_streamed_call_can_be_sent_back_with_its_result(sdk):
    ask = {"model": "any", "tools": [openai.pydantic_function_tool(Order)]}
    with sdk.chat.completions.stream(**ask, messages=HELLO, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Order)
    messages = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    reply = sdk.chat.completions.create(**ask, messages=messages, tool_choice="none", max_tokens=1)
    assert reply.choices[0].message.tool_calls is None


def test_openai_raises_its_own_errors(sdk):
    with pytest.raises(openai.BadRequestError) as raised:
        sdk.chat.completions.create(model="any", messages=HELLO, web_search_options={})
    assert (raised.value.param, raised.value.code) == (
        "web_search_options",
        "unsupported_parameter",
    )


def test_outlines_from_openai_with_any_object(terse_sdk):
    assert outlines.from_openai(terse_sdk, "any")("hello", dict, temperature=0) == "{}"


@pytest.mark.parametrize(
    ("output_type", "pattern"),
    [
        (Literal["New York", "New York City"], "New York( City)?"),
        (Choice(["a.b", "c|d"]), r"a\.b|c\|d"),
        (Size, "small|extra large"),
        (bool, "True|False"),
        (int, r"[+-]?\d+"),
        (float, r"[+-]?\d+(\.\d+)?"),
        (str, r'"[^"]*"'),
        (datetime.date, r"\d{4}-\d\d-\d\d"),
        (list[int], r"\[\d+\]"),
        (dict, r"\{\}"),
        (Regex(r"[A-Z]{2}\d"), r"[A-Z]{2}\d"),
        (CFG('start: "x=" INT\n%import common.INT'), r"x=\d+"),
        (Order, r'\{"size": "(small|extra large)", "paid": (true|false)\}'),
        (JsonSchema(json.dumps(Order.model_json_schema()), r"\t?"), r'\{\t?"size"[^{]*\}'),
    ],
)
def test_outlines_from_vllm(terse_sdk, output_type, pattern):
    remote, settings = outlines.from_vllm(terse_sdk, "any"), {"temperature": 0, "max_tokens": 80}
    text = remote("hello", output_type, **settings)
    assert re.fullmatch(pattern, text)
    assert "".join(remote.stream("hello", output_type, **settings)) == text
