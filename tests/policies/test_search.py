"""The k best outputs equal the head of an exhaustive ranking."""

import itertools
import re

import outlines
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from outlines.types import Regex
from pytest import approx

from outlines_mlx import ConstraintError
from outlines_mlx.policies import search

PIECES = st.lists(
    st.sampled_from(["a", "t", "he", "the", " ", "  ", "\n", "1", "é", "🦩", "'s", "red", ""]),
    min_size=1,
    max_size=3,
    unique=True,
)


@settings(max_examples=40)
@given(st.lists(PIECES, min_size=1, max_size=4), st.integers(1, 6), st.booleans(), st.booleans())
def test_search_equals_enumeration(model, sentencepiece_model, slots, k, real_vocabulary, shortcut):
    model = sentencepiece_model if real_vocabulary else model
    pattern = "x" + "".join(f"(?:{'|'.join(map(re.escape, slot))})" for slot in slots)
    strings = {"x" + "".join(each) for each in itertools.product(*slots)}
    want = model.rank([5, 6], strings, end=True)[:k]
    with pytest.MonkeyPatch.context() as patch:
        if not shortcut:
            patch.setattr(search, "_SMALL_LANGUAGE", 0)
        got = model.search([5, 6], Regex(pattern), k=k)
    assert got.exact and got.best.probability is None
    assert [each.text for each in got] == [each.text for each in want]
    assert [each.logprob for each in got] == approx([each.logprob for each in want], abs=2e-3)


def test_an_infinite_language_can_be_searched_exactly():
    model = tiny.toy(
        {"?": {"1": 0.6, "2": 0.4}, "1": {"1": 0.9, "<end>": 0.1}, "2": {"<end>": 1.0}}
    )
    ranking = model.search("?", int, k=3, top_logprobs=2)
    assert [each.value for each in ranking] == [2, 1, 11] and ranking.exact
    assert ranking.coverage == approx(0.4 + 0.06 + 0.054, rel=1e-3)
    assert ranking.best.completion.tokens[0].rank == 2
    beams = outlines.generate.format(model, int, outlines.samplers.beam_search(3))
    assert beams("?", seed=0) == [2, 1, 11] and beams(["?", "?"]) == [[2, 1, 11]] * 2
    assert outlines.generate.regex(model, r"\d+").rank("?", k=2)[1].value == "1"


def test_choices_longer_than_max_tokens_are_left_out(model):
    ranking = model.search("?", ["a long answer", "c"], k=2, max_tokens=1)
    assert ([each.value for each in ranking], ranking.exact) == (["c"], False)


def test_a_small_budget_gives_valid_output_and_says_that_it_is_not_exact(model):
    schema = {
        "type": "array",
        "items": {"type": "string", "maxLength": 2},
        "minItems": 2,
        "maxItems": 2,
        "uniqueItems": True,
    }
    ranking = model.search("?", schema, k=2, budget=40)
    assert not ranking.exact
    assert all(len(set(each.value)) == 2 and "/1" in each.completion.fields for each in ranking)
    with pytest.raises(ConstraintError, match="budget"):
        model.search("?", schema, k=2, budget=1)
