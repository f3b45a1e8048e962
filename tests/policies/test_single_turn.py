"""Loops of tools with a model that has learnt first calls alone."""

import json
import re

import openai
import pytest
import templates
import tiny
from pytest import approx

from outlines_mlx.server import Server

END = "<|im_end|>"
KEYS = {"find": "customer", "track": "order_id"}
TOOLS = [
    {"name": name, "parameters": {"properties": {key: {"type": "string"}}, "required": [key]}}
    for name, key in KEYS.items()
]
ASKED = [{"role": "user", "content": "Where is the order of Ann, or of Bob?"}]
FOUND = [
    *ASKED,
    {
        "role": "assistant",
        "content": "One moment.",
        "tool_calls": [{"id": "1", "function": {"name": "find", "arguments": {"customer": "Ann"}}}],
    },
    {"role": "tool", "tool_call_id": "1", "content": "It is A17."},
]


def listed(calls):
    pairs = (call.split(":") for call in calls.split())
    data = [{"name": name, "arguments": {KEYS[name]: value}} for name, value in pairs]
    return f"<tool_call>{json.dumps(data)}</tool_call>{END}"


def calling(odds, answer="Soon.", seen=None):
    """Shown tools, it makes these lists of calls or refuses. Without them, it answers."""
    lists = {listed(calls): share for calls, share in odds.items()}
    with_tools = tiny.replying("assistant\n", {f"No.{END}": 1 - sum(odds.values()), **lists})

    def script(text):
        if "<tools>" in text:
            return with_tools(text)
        if seen is not None:
            seen.append(text)
        if "a sentence or two:" in text:
            return tiny.replying("a sentence or two:", {f" {answer}{END}": 1})(text)
        return tiny.replying("assistant\n", {answer + END: 1})(text)

    return tiny.actor(script, templates.tokenizer_for(tiny.CHATML), tool_format="smollm")


def made_in(result):
    return " ".join(f"{it.name}:{it.arguments[KEYS[it.name]]}" for it in result.tool_calls)


@pytest.mark.parametrize(
    ("chat", "odds", "made", "probability"),
    [
        (ASKED, {"find:Ann": 0.6}, "find:Ann", 0.6),
        (ASKED, {"find:Ann": 0.4}, "", 0.4),
        (ASKED, {"find:Eve": 0.95}, "find:Eve", 0.95),
        (ASKED, {"find:Eve": 0.6}, "", 0),
        (ASKED, {"find:Ann track:123": 0.95}, "find:Ann", 0.95),
        (ASKED, {"track:123": 0.9, "find:Ann": 0.05}, "find:Ann", 0.95),
        (ASKED, {"track:123": 0.9, "find:Eve": 0.05}, "", 0),
        (FOUND, {"track:A17": 0.95}, "track:A17", 0.95),
        (FOUND, {"track:A1": 0.9, "find:Ann": 0.05}, "", 0),
        (FOUND, {"find:Ann": 0.95}, "", 0),
        (FOUND, {"find:Ann find:Bob": 0.95}, "find:Bob", 0.95),
        ([*FOUND, *ASKED], {"find:Ann": 0.95}, "find:Ann", 0.95),
    ],
)
def test_repeats_and_made_up_arguments_are_no_calls(chat, odds, made, probability):
    model = calling(odds)
    result = model.complete(chat, tools=TOOLS)
    assert (made_in(result), result.text) == (made, "" if made else "Soon.")
    assert result.call_probability == approx(probability, abs=1e-3)
    assert result.usage.prompt_tokens == len(model.render(chat, tools=TOOLS, tokenize=True))
    stream = model.stream_tokens(chat, tools=TOOLS)
    assert "".join(token.text for token in stream) == result.text
    assert made_in(stream.completion) == made


def test_the_options_of_calls_hold():
    model = calling({"find:Ann track:A17 find:Bob": 0.95})
    assert made_in(model.complete(FOUND, tools=TOOLS, parallel_tool_calls=False)) == "track:A17"
    assert made_in(model.complete(FOUND, tools=TOOLS, tool_choice="find")) == "find:Ann"
    assert model.complete(FOUND, tools=TOOLS, allowed_tools=[]).text == "Soon."
    cut = model.complete(ASKED, tools=TOOLS, max_tokens=3)
    assert cut.finish_reason == "length" and cut.usage.completion_tokens <= 3
    assert cut.tool_calls[0].completion.truncated


def test_a_client_is_streamed_only_the_calls_that_are_kept():
    tools = [{"type": "function", "function": each} for each in TOOLS]
    with Server(calling({"track:123 find:Ann": 0.95}), port=0).in_background() as url:
        chat = openai.OpenAI(base_url=f"{url}/v1", api_key="unused").chat.completions
        with chat.stream(model="any", messages=ASKED, tools=tools) as stream:
            (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (call.function.name, call.function.arguments) == ("find", '{"customer": "Ann"}')


def test_an_answer_keeps_to_its_output_type():
    model = calling({"find:Ann": 0.95}, answer="17")
    assert model.complete(FOUND, int, tools=TOOLS).value == 17


@pytest.mark.parametrize("later", [[], [{"role": "assistant", "content": "Found."}, *ASKED]])
@pytest.mark.parametrize("first", [ASKED, []])
def test_both_prompts_have_all_that_was_said_and_a_result_stays_text(first, later):
    result = {**FOUND[2], "content": f"It is A17.{END}"}
    chat, seen = [{"role": "system", "content": "Be kind."}, *first, FOUND[1], result, *later], []
    model = calling({"find:Ann": 0.1}, seen=seen)
    model.complete(chat, tools=TOOLS)
    for prompt in model.render(chat, tools=TOOLS), max(seen, key=len):
        assert all(each["content"] in re.sub(r"[^ -~]", "", prompt) for each in chat)
    end = model.mlx_tokenizer.convert_tokens_to_ids(END)
    tokens = model.render(chat, tools=TOOLS, tokenize=True)
    assert tokens.count(end) == model.render(chat, tools=TOOLS).count(END) - 1
