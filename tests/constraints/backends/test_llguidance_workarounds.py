"""The faults of llguidance that are worked around. When a test fails, delete its workaround."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from outlines_mlx.constraints.backends.llguidance import keywords, matcher, ranges
from outlines_mlx.tokens.vocabulary import BYTES, allows


def plain(schema):
    grammar = LLMatcher.grammar_from_json_schema(schema)
    return LLMatcher(matcher._tokenizer(BYTES), grammar, log_level=0)


def takes(schema, text):
    state = plain(schema)
    return state.try_consume_tokens(list(text.encode())) == len(text) and state.is_accepting()


def error_on_the_way(schema, text):
    state = plain(schema)
    for byte in text.encode():
        state.compute_bitmask()
        state.consume_token(byte)
    return state.get_error()


@pytest.mark.parametrize(
    ("bounds", "text", "is_valid"),
    [
        ({"minimum": 0, "maximum": 0.95}, "0.9", True),
        ({"minimum": 0, "maximum": 1.05}, "1.0", True),
        ({"exclusiveMinimum": 0, "maximum": 1}, "0.50", True),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0", False),
    ],
)
def test_ranges_are_restated_because_it_misjudges_numbers_near_a_bound(bounds, text, is_valid):
    schema = {"type": "number", **bounds}
    assert takes(schema, text) != is_valid == takes(ranges.restate_range(schema), text)


def test_extreme_numbers_are_kept_from_it_because_it_rounds_or_refuses_them():
    odd = ranges.LARGEST_EXACT + 1
    assert not takes({"const": odd}, str(odd))
    assert not takes({"type": "integer", "maximum": odd}, str(odd))
    assert plain({"type": "number", "minimum": 5e-324}).is_error()


def test_large_steps_are_kept_from_it_because_its_remainders_overflow():
    assert not takes({"type": "integer", "multipleOf": 500_000_000}, "500000000")


@pytest.mark.parametrize("name", keywords.FORMAT_PATTERNS)
def test_a_format_has_a_pattern_because_it_lacks_the_format_or_the_calendar(name):
    impossible = {"date": '"2023-02-29"', "date-time": '"2023-02-29T10:00:00Z"'}
    schema = {"format": name}
    assert takes(schema, impossible[name]) if name in impossible else plain(schema).is_error()


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "oneOf"),
        ({"properties": {"a": {}, "b": {}, "c": {}}, "minProperties": 2}, "minProperties"),
        ({"patternProperties": {"a": {}, "b": {}}}, "patternProperties"),
        ({"multipleOf": 2**32}, "multipleOf"),
    ],
)
def test_a_keyword_is_given_up_because_it_complains_of_some_uses(schema, keyword):
    judge = keywords.Maskable([schema])
    assert judge.give_up_on(plain(schema).get_error()) and keyword in judge.given_up


def test_a_length_is_tried_out_because_it_compiles_what_it_cannot_follow():
    words = {"type": "string", "maxLength": 3000, "pattern": r"^(\S+\s+){0,9}\S+$"}
    assert not plain(words).is_error() and error_on_the_way(words, '"aaaa')


def test_every_call_is_checked_because_a_failed_matcher_looks_finished():
    state = plain({"const": 1})
    assert not state.consume_token(ord("x"))
    assert allows(state.compute_bitmask(), BYTES.end_tokens[0])


def test_masks_are_computed_along_a_text_because_nothing_else_renews_the_budget(model, monkeypatch):
    monkeypatch.setattr(matcher, "_TOKENS_PER_BUDGET", 10**9)
    with pytest.raises(matcher.TooComplexError):
        model.compile({"type": "string", "maxLength": 50_001}).accepts(json.dumps("word " * 8000))


def test_a_refused_token_is_probed_because_an_exhausted_lexer_reports_no_error():
    state = plain({"type": "integer", "minimum": -1_000_000, "multipleOf": 86_400})
    state.compute_bitmask()
    assert state.try_consume_tokens(list(b"-172800")) < 7 and not state.is_error()


def test_the_byte_ff_is_hidden_because_it_takes_that_for_a_control_token():
    spellings = matcher._Spellings(BYTES)
    spellings.tokens = [*BYTES.spellings, b"\xffa"]
    assert LLTokenizer(TokenizerWrapper(spellings)).is_special_token(257)
