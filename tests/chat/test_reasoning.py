"""Reasoning comes first and apart; the constraint starts right after it."""

import math

import pytest
import tiny
from outlines.types import Regex

CONTROL = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
TABLE = {
    "\n": {"hm": 0.6, "3": 0.1, "down": 0.1},
    "hm": {"<|im_end|>": 0.5, "ok": 0.4},
    "ok": {"</think>": 0.9},
    "</think>": {"so": 0.5, "7": 0.3, "up": 0.1},
    "*": {"<|im_end|>": 0.9},
}


def thinker(opening, table=TABLE):
    template = tiny.CHATML.replace("assistant\n{% endif", f"assistant\n{opening}{{% endif")
    return tiny.toy(table, control=CONTROL, chat_template=template)


@pytest.mark.parametrize("opening", ["<think>\n", ""])
def test_the_mask_starts_at_the_token_after_the_block(opening):
    result = thinker(opening).complete("?", int, thinking=True)
    assert (result.reasoning, result.value, [t.text for t in result.tokens]) == ("hmok", 7, ["7"])
    assert result.tokens[0].logprob == pytest.approx(math.log(0.3), rel=1e-4)
    assert result.usage.completion_tokens == 4


@pytest.mark.parametrize("opening", ["<think>\n", "<think>\n\n</think>\n\n", ""])
def test_a_continued_answer_keeps_its_own_think_block_alone(opening):
    model, question = thinker(opening), {"role": "user", "content": "?"}
    bare = thinker("").complete([question], max_tokens=1).usage.prompt_tokens
    done = model.complete([question, {"role": "assistant", "content": "<think>ok</think>"}], int)
    assert (done.value, done.usage.prompt_tokens) == (7, bare + 3)
    begun = [question, {"role": "assistant", "content": "<think>hm"}]
    assert model.complete(begun, int, thinking=True).reasoning == "ok"


def test_the_budget_closes_the_block():
    stream = thinker("<think>\n").stream_tokens("?", int, thinking=1)
    assert [token.text for token in stream] == ["7"]
    assert stream.completion.reasoning == "hm"


def test_with_thinking_off_an_open_block_is_closed_first():
    model = thinker("<think>\n", TABLE | {"\n\n": {"5": 0.9}})
    result = model.complete("?", int)
    assert (result.value, result.reasoning) == (5, None)
    assert model.complete("<think>\n", int, chat=False).value == 5


def test_thinking_reopens_a_block_that_the_template_always_closes():
    ranking = thinker("<think>\n\n</think>\n").rank("?", ["up", "down"], thinking=True)
    assert (ranking.best.value, ranking.best.completion.reasoning) == ("down", "hmok")


def test_rankings_and_searches_follow_the_reasoning():
    model = thinker("<think>\n")
    best = model.rank("?", ["up", "down"], thinking=True).best
    assert (best.value, best.completion.reasoning) == ("up", "hmok")
    assert model.search("?", Regex(r"\d+"), k=1, thinking=True).best.text == "7"


def test_a_block_that_the_model_opens_unasked_is_returned_apart():
    table = {"\n": {"<think>": 0.9}, "<think>": {"hm": 0.9}, "hm": {"</think>": 0.9}}
    stream = thinker("", table | {"</think>": {"7": 0.9}, "7": {"<end>": 0.9}}).stream_tokens("?")
    assert [token.text for token in stream] == ["7"]
    assert stream.completion.reasoning == "hm"


def test_reasoning_leaves_room_for_the_answer():
    model = tiny.model(tokenizer=tiny.byte_tokenizer(extra_tokens=CONTROL[2:]), context_length=48)
    assert model.rank("?", ["a", "b"], thinking=True).best.completion.reasoning
    with pytest.raises(ValueError, match="open think block"):
        model.complete([5, 6], thinking=True)


def test_thinking_needs_a_model_that_can(model):
    with pytest.raises(ValueError, match="think tokens"):
        model.complete("?", thinking=True)
