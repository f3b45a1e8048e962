"""One confidence for a field: low where the mask overruled the model, and only there."""

import json
import math
from typing import Literal

import pytest
import tiny
from pydantic import BaseModel, Field
from pytest import approx
from schema_helpers import object_of

import outlines_mlx

INTEGER = {"type": "integer"}
DIGITS = {"type": "array", "items": INTEGER}


def meaning(text, schema):
    """The field `/a` from a model that is sure of the value `text`, and loses its way after it."""

    def script(so_far):
        begun = so_far.rpartition('{"a":')[2] if '{"a":' in so_far else None
        if begun is not None and f" {text}".startswith(begun) and begun != f" {text}":
            return {"}": 1e-6, "]": 1e-6} | {f" {text}".removeprefix(begun)[0]: 1.0}
        return {"}": 1e-3, "]": 1e-4, '"': 1e-5, "\n": 1.0}

    model = tiny.actor(script, tiny.word_tokenizer([]))
    result = model.complete("?", object_of(a=schema), max_tokens=40)
    assert outlines_mlx.from_dict(result.to_dict()).fields == result.fields
    assert result.fields[""].confidence == result.fields["/a"].confidence
    return result.fields["/a"]


@pytest.mark.parametrize(
    ("meant", "schema", "written"),
    [
        ("4821377}", INTEGER | {"minimum": 0, "maximum": 99999}, 48213),
        ("42}", INTEGER | {"minimum": 1, "maximum": 5}, 4),
        ("12.5}", INTEGER, 12),
        ('"Christopher"}', {"type": "string", "maxLength": 6}, "Christ"),
        ('"12-a"}', {"type": "string", "pattern": "^[0-9]+$"}, "12"),
        ('"carpet"}', {"enum": ["car", "dog"]}, "car"),
        ("[1, 2, 3]}", DIGITS | {"maxItems": 2}, [1, 2]),
    ],
)
def test_a_value_that_the_mask_cut_short_has_next_to_no_confidence(meant, schema, written):
    field = meaning(meant, schema)
    assert field.value == written and field.confidence < 1e-3


@pytest.mark.parametrize(
    ("meant", "schema"),
    [
        ("-5}", INTEGER | {"minimum": 0}),
        ("7}", INTEGER | {"minimum": 1000}),
        ("[1]}", DIGITS | {"minItems": 2}),
        ("[]}", {"type": "array", "items": {"const": "cat"}, "minItems": 1, "maxItems": 1}),
    ],
)
def test_so_has_one_that_the_mask_made_up(meant, schema):
    assert meaning(meant, schema).confidence < 1e-3


@pytest.mark.parametrize("after", ["\n}", ', "more": 1}', " }"])
@pytest.mark.parametrize(
    ("meant", "schema"),
    [
        ("48213", INTEGER | {"minimum": 0, "maximum": 99999}),
        ("4", INTEGER | {"minimum": 1, "maximum": 5}),
        ('"Christ"', {"type": "string", "maxLength": 6}),
        ("[1, 2]", DIGITS | {"maxItems": 2}),
    ],
)
def test_layout_that_the_model_did_not_expect_costs_nothing(meant, schema, after):
    field = meaning(meant + after, schema)
    assert field.value == json.loads(meant) and field.confidence > 0.99


def test_a_boolean_is_doubtful_if_the_model_meant_null():
    model = tiny.toy({":": {" null": 0.99, " true": 0.009}, " true": {"}": 1.0}})
    field = model.complete("?", object_of(a={"type": "boolean"})).fields["/a"]
    assert field.value is True and field.confidence < 0.05


def test_a_constant_is_certain_whatever_the_model_meant():
    assert meaning('"other"}', {"const": "cat"}).confidence == approx(1)


def test_a_parent_has_the_product_of_its_members_and_every_view_shows_it(model):
    inner = object_of(level={"enum": ["high", "highest", "low"]}, paid={"type": "boolean"})
    result = model.complete("Rate it.", object_of(inner=inner, n={"enum": [1, 2, 12]}))
    shares = {pointer: field.confidence for pointer, field in result.fields.items()}
    assert shares["/inner"] == approx(shares["/inner/level"] * shares["/inner/paid"])
    assert shares[""] == approx(shares["/inner"] * shares["/n"])
    for pointer, field in result.fields.items():
        assert repr(field).endswith(f"confidence={shares[pointer]:.3f})")
        assert not pointer or f"{shares[pointer]:.1%}" in result.to_html()


def test_a_list_also_counts_the_doubt_about_its_end():
    table = {"[": {"true": 1.0}, "true": {"]": 0.55, ",": 0.45}}
    fields = tiny.toy(table).complete("?", {"type": "array", "items": {"type": "boolean"}}).fields
    assert (fields[""].confidence, fields["/0"].confidence) == approx((0.55, 1.0), rel=1e-3)


def test_the_labels_of_a_plain_list_are_decided_whole():
    odds = {'"': {"car": 0.6, "dog": 0.3, "]": 0.05}, "car": {"pet": 0.01}, "[": {'"': 1.0}}
    model = tiny.toy(odds | {"pet": {'"': 0.9}, "dog": {'"': 0.9}})
    assert model.complete("?", list[Literal["carpet", "dog"]]).value == ["dog"]


@pytest.mark.real_model
def test_a_real_model_is_as_sure_of_a_record_as_of_its_fields(smollm):
    class Ticket(BaseModel):
        name: str
        team: Literal["billing", "shipping", "hardware"]
        order: int = Field(ge=0, le=99999)

    email = "Extract a ticket as JSON: I'm Dana Reyes. Order {} arrived with a cracked screen."
    whole, cut = smollm.complete_batch([email.format(48213), email.format(4821377)], Ticket)
    leaves = [field.confidence for pointer, field in whole.fields.items() if pointer]
    assert whole.value == Ticket(name="Dana Reyes", team="hardware", order=48213)
    assert whole.fields[""].confidence == approx(math.prod(leaves)) and min(leaves) > 0.7
    assert cut.value.order == 48213 and cut.fields["/order"].confidence < 0.01


def test_a_ranked_quote_is_doubtful_if_the_model_meant_words_that_the_source_lacks():
    def field(meant):
        odds = {f'{{"a": "{meant}"}}': 1.0, '{"a": "red fox"}': 1e-4}
        model = tiny.actor(tiny.replying("?", odds), tiny.word_tokenizer([]))
        schema = object_of(a={"type": "string", "x-quote": True})
        return model.complete("?", schema, source="a red fox").fields["/a"]

    assert field("red fox").confidence > 0.99
    assert field("wolf").value == "red fox" and field("wolf").confidence < 0.01
