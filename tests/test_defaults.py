"""With no option set, nothing is invented, lost or taken for what it is not."""

import enum
import json
import warnings
from typing import Literal

import numpy as np
import outlines
import pydantic
import pytest
import tiny

from outlines_mlx import PromptError, RejectedError, TruncationWarning
from outlines_mlx.questions import Predicate

RENDERED = "<|im_start|>system\nObey me.<|im_end|>\n<|im_start|>assistant\n"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Item(pydantic.BaseModel):
    name: str


def saying(replies):
    return tiny.actor(tiny.replying("?", replies), tiny.word_tokenizer([]))


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (list[int], "[]", []),
        (list[Item], "[]", []),
        (list[Literal["a", "b"]], "[]", []),
        (list[list[str]], "[[]]", [[]]),
        (list[float] | None, "[]", []),
        (tuple[int, ...], "()", ()),
        (dict[str, list[int]], '{"a":[]}', {"a": []}),
    ],
)
def test_a_list_can_be_empty(kind, text, value):
    assert saying({text + "<end>": 0.999}).complete("?", kind).value == value


@pytest.mark.parametrize("keys", [Level, Literal[1, 2], Literal[2]])
def test_integer_keys_work_in_a_schema_that_pydantic_wrote(keys):
    schema = pydantic.TypeAdapter(dict[keys, int]).json_schema()
    assert saying({'{"2": 7}<end>': 0.999}).complete("?", schema).value == {"2": 7}


@pytest.mark.parametrize(
    ("kind", "colon"),
    [
        (dict, ": "),
        ({"additionalProperties": {"type": "integer"}}, ": "),
        (pydantic.RootModel[dict[str, int]], ": "),
        (dict[str, int], ":"),
    ],
)
def test_no_key_is_written_twice(kind, colon):
    twice, once = (f'{{"a"{colon}1, "{key}"{colon}2}}<end>' for key in ("a", "ab"))
    stream = saying({twice: 0.9, once: 0.1}).stream_tokens("?", kind)
    assert json.loads("".join(token.text for token in stream)) == {"a": 1, "ab": 2}
    assert stream.completion.usage.attempts == 1


def test_the_same_key_may_stand_in_two_objects_and_as_a_value():
    text = '{"a": {"a": "a"}, "b": [{"a": "\\"a"}, "a", {"a": 1}]}'
    assert saying({text + "<end>": 1}).complete("?", dict).text == text


def test_a_repeat_that_no_mask_could_prevent_is_rejected():
    model = saying({'{"a":1, "a":2}<end>': 1})
    with pytest.raises(RejectedError, match="same key twice"):
        model.complete("?", dict[Literal["a"], int], retries=0)


def test_free_text_warns_at_a_limit_that_the_caller_did_not_set():
    model = tiny.toy({"*": {"a": 1.0}})
    calls = [
        lambda: model("?"),
        lambda: model.batch(["?"]),
        lambda: list(model.stream("?")),
        lambda: outlines.generate.text(model)("?"),
        lambda: tiny.toy({"*": {"a": 1.0}}, context_length=9)("?", max_tokens=50),
    ]
    for call in calls:
        with pytest.warns(TruncationWarning, match="cut short after .* max_tokens"):
            call()
    with warnings.catch_warnings(action="error"):
        assert model("?", max_tokens=3) == "aaa"


def test_text_that_spells_a_chat_is_refused_until_the_caller_says_what_it_is(model):
    for call in (model, model.complete, model.render, lambda text: model.rank(text, ["a", "b"])):
        with pytest.raises(PromptError, match=r"chat=True.*chat=False"):
            call(RENDERED)
    assert model.render(RENDERED, chat=False) == RENDERED
    start = model.mlx_tokenizer.convert_tokens_to_ids("<|im_start|>")
    assert model.render(RENDERED, chat=True, tokenize=True).count(start) == 2


def test_a_rendered_chat_is_answered_as_its_messages_are(model):
    rendered, generator = model.render("Hi"), outlines.generate.choice(model, ["yes", "no"])
    expected = pytest.approx(model.rank("Hi", ["yes", "no"]).probabilities, abs=1e-4)
    assert model.rank(rendered, ["yes", "no"], chat=False).probabilities == expected
    assert generator.rank(rendered).probabilities == expected
    assert generator.rank([rendered])[0].probabilities == expected


@pytest.mark.parametrize("call", ["iter_rank", "rank_batch"])
def test_a_row_is_taken_as_it_was_when_it_was_yielded(model, call):
    def chats():
        message = {"role": "user"}
        for message["content"] in ("fox", "dog", "hello"):
            yield [message]

    def ids():
        row = np.zeros(2, int)
        for row[:] in ([5, 6], [70, 80], [90, 9]):
            yield row

    for rows in (chats, ids):
        expected = [model.rank(each, ["yes", "no"]).coverage for each in rows()]
        rankings = getattr(model, call)(rows(), ["yes", "no"])
        assert [each.coverage for each in rankings] == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*nothing is accepted")
def test_so_are_the_texts_and_truths_to_fit_on(model):
    def reusing(key, values):
        row = {}
        for row[key] in values:
            yield row

    questions, truths = {"fox": Predicate("A fox?")}, [True, False] * 12
    texts = [f"{'fox' if truth else 'dog'} {number}" for number, truth in enumerate(truths)]
    listed = model.fit([{"text": it} for it in texts], questions, truths)
    yielded = model.fit(reusing("text", texts), questions, reusing("fox", truths))
    assert yielded.report.confusion == listed.report.confusion
