"""Field confidence, and fields decided by ranking."""

import json
import math

import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from schema_helpers import object_of

from outlines_mlx.results.json_spans import pointer_to, spans

DOCUMENTS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-9e30, 9e30)
    | st.text('a"\\/~{[,: é\n', max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text('a"/~:', max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


def values_of(document, path=()):
    yield pointer_to(list(path)), document
    if isinstance(document, dict | list):
        for key, item in document.items() if isinstance(document, dict) else enumerate(document):
            yield from values_of(item, (*path, key))


@given(DOCUMENTS, st.sampled_from([None, 1]), st.booleans())
def test_spans_find_every_value_of_a_document_and_of_its_prefixes(document, indent, escaped):
    text = json.dumps(document, indent=indent, ensure_ascii=escaped) + " "
    whole = spans(text)
    assert [(s.pointer, json.loads(text[s.start : s.end])) for s in whole] == list(
        values_of(document)
    )
    for cut in range(len(text)):
        finished = {span for span in spans(text[:cut]) if span.end is not None}
        assert {span for span in whole if span.end < cut} <= finished <= set(whole)


def test_a_field_has_the_probability_of_its_tokens_and_of_its_closing_token():
    table = {
        ":": {" ": 1.0},
        " ": {"1": 0.9, '"': 0.1},
        "1": {"2": 0.4, "0": 0.3, ",": 0.3},
        "2": {",": 0.5, "0": 0.25, "x": 0.25},
        '"': {"kg": 0.6, "g": 0.2, "x": 0.2},
    }
    schema = object_of(qty={"type": "integer"}, unit={"enum": ["kg", "g"]})
    result = tiny.toy(table).complete("?", schema, rank_fields=False)
    assert result.text == '{"qty": 12, "unit": "kg"}'
    qty, unit = result.fields["/qty"], result.fields["/unit"]
    assert (qty.value, result.text[slice(*qty.span)]) == (12, "12")
    assert [token.text for token in qty.tokens] == ["1", "2", ","]
    assert (qty.probability, qty.min_probability) == approx((0.4 * 2 / 3, 0.4), rel=1e-3)
    assert (math.exp(qty.logprob), qty.min_allowed_mass) == approx(
        (0.9 * 0.4 * 0.5, 0.75), rel=1e-3
    )
    assert (unit.probability, unit.alternatives) == (approx(0.75, rel=1e-3), None)


def test_an_array_counts_its_doubtful_end():
    table = {"[": {"true": 1.0}, "true": {"]": 0.55, ",": 0.45}}
    fields = tiny.toy(table).complete("?", {"type": "array", "items": {"type": "boolean"}}).fields
    assert (fields[""].probability, fields["/0"].probability) == approx((0.55, 1.0), rel=1e-3)


def test_a_truncated_output_keeps_its_finished_fields(model):
    schema = object_of(a={"type": "boolean"}, b={"type": "string", "minLength": 99})
    assert list(model.complete("?", schema, max_tokens=20).fields) == ["/a"]
    assert model.complete("?", int, max_tokens=2).fields == {}


def test_rank_fields_decides_by_whole_values():
    model = tiny.toy(
        {'"': {"car": 0.6, "dog": 0.3}, "car": {"pet": 0.01}, "pet": {'"': 0.9}, "dog": {'"': 0.9}}
    )
    schema = object_of(thing={"enum": ["carpet", "dog"]})
    assert model.complete("?", schema, rank_fields=False).value == {"thing": "carpet"}
    result = model.complete("?", schema)
    ranking = result.fields["/thing"].alternatives
    assert result.value == {"thing": "dog"} and [each.value for each in ranking] == [
        "dog",
        "carpet",
    ]
    assert ranking.best.probability == approx(0.3 / 0.306, rel=1e-3)
    assert result.fields["/thing"].confidence == approx(0.3 / 0.306, rel=1e-3)
    assert result.fields["/thing"].probability < 0.4 and "98.0%" in result.to_html()
    with pytest.raises(KeyError, match=r"'thing' is not among .*'/thing'"):
        result.fields["thing"]


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mamba2"])
def test_rank_fields_equals_scoring_each_value(architecture):
    model = tiny.model(architecture)
    schema = object_of(
        level={"enum": ["high", "highest", "low", None]},
        count={"type": "integer", "minimum": 1, "maximum": 12},
        paid={"type": "boolean"},
    )
    result = model.complete("Rate it.", schema, top_logprobs=2)
    tokenizer = model.mlx_tokenizer
    for pointer, options in [("/level", 4), ("/count", 12), ("/paid", 2)]:
        field = result.fields[pointer]
        assert len(field.alternatives) == options and field.alternatives.best.value == field.value
        shared = [token for token in result.tokens if token.offset < field.span[0] - 1]
        context = tiny.chat_tokens(model, "Rate it.") + [token.id for token in shared]
        sequel = result.text[field.span[1] :][:4]
        expected = []
        for candidate in field.alternatives:
            # The value in place, up to the token that closes it.
            encoding = tokenizer._tokenizer(
                f" {candidate.text}{sequel}", return_offsets_mapping=True
            )
            size = 1 + len(candidate.text) + (pointer == "/count")
            path = [
                t
                for t, (at, _) in zip(encoding.input_ids, encoding.offset_mapping, strict=True)
                if at < size
            ]
            expected.append(model.score(path, prompt=context).logprob)
        shares = np.exp(expected - np.logaddexp.reduce(expected))
        assert [each.probability for each in field.alternatives] == approx(shares, abs=2e-3)


@pytest.mark.parametrize(("null", "expected"), [(0.3, 1), (0.6, None)])
def test_null_is_ranked_against_all_other_values_together(null, expected):
    digits = {"1": (0.9 - null) * 0.4, "2": (0.9 - null) * 0.3, "3": (0.9 - null) * 0.3}
    model = tiny.toy({":": {" ": 1.0}, " ": {"null": null, **digits}, "*": {"}": 0.9}})
    result = model.complete("?", object_of(n={"type": ["integer", "null"]}))
    assert result.value == {"n": expected}
    shares = {each.text: each.probability for each in result.fields["/n"].alternatives}
    assert shares == approx({"null": null / 0.9, "not null": 1 - null / 0.9}, abs=5e-3)
    # That the field is not null says little about the number that it holds.
    chosen = null if expected is None else digits["1"]
    assert result.fields["/n"].confidence == approx(chosen / 0.9, abs=5e-3)


def test_items_and_optional_fields_are_ranked_too(sentencepiece_model):
    tags = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 2, "maxItems": 2}
    schema = object_of(tags=tags, note={"type": "string", "maxLength": 3}, ok={"type": "boolean"})
    for whitespace in (None, " ?"):
        constraint = sentencepiece_model.compile(schema, whitespace_pattern=whitespace)
        fields = sentencepiece_model.complete("?", constraint).fields
        ranked = [pointer for pointer, field in fields.items() if field.alternatives]
        assert ranked == ["/tags/0", "/tags/1", "/ok"]


def test_a_draft_runs_into_ranked_fields_and_changes_nothing():
    record = '{"a": "quick brown fox", "b": null, "c": "jumps over", "d": "high", "e": "lazy dog"}'
    other = record.replace("null", '"the end"').replace("high", "highest")
    model = tiny.actor(tiny.replying("assistant\n", {record: 0.4, other: 0.6}))
    text, level = {"type": "string"}, {"enum": ["high", "highest"]}
    schema = object_of(a=text, b={"type": ["string", "null"]}, c=text, d=level, e=text)
    drafted, plain = (model.complete(record, schema, fast_forward=it) for it in (True, False))
    assert drafted.text == plain.text == other
    assert [it.confidence for it in drafted.fields.values()] == approx(
        [it.confidence for it in plain.fields.values()]
    )
    assert drafted.usage.forward_passes < model.complete("?", schema).usage.forward_passes
