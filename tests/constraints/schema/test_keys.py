"""The keys of an object: their order, their number, and that none comes twice."""

import itertools

import pytest
import tiny
from outlines.types import JsonSchema
from schema_helpers import accepts, is_masked_in, object_of

from outlines_mlx import ConstraintError

NUMBER = {"type": "integer"}


def numbers(names, required="", **rules):
    properties = dict.fromkeys(names, NUMBER)
    return {"type": "object", "properties": properties, "required": list(required), **rules}


def orders(constraint, names):
    """Every sequence of the one-letter `names` that the masks admit, repeats included."""
    found = []
    for keys in (
        p for size in range(len(names) + 1) for p in itertools.product(names, repeat=size)
    ):
        text = "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
        found += ["".join(keys)] * is_masked_in(constraint, text.encode())
    return found


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        (numbers("ab"), ["", "a", "b", "ab", "ba"]),
        (numbers("abc", "ac"), ["ac", "abc", "acb", "bac"]),
        (numbers("abc", "cba"), ["abc"]),
        (numbers("abc", "ca"), ["ac", "abc", "acb", "bac"]),
        (numbers("abc", "b", maxProperties=2), ["b", "ab", "ba", "bc", "cb"]),
        (numbers("abc", minProperties=2, maxProperties=2), ["ab", "ac", "ba", "bc", "ca", "cb"]),
        (numbers("ab", dependentRequired={"b": ["a"]}), ["", "a", "ab", "ba"]),
        (numbers("ab", anyOf=[{"required": ["a", "b"]}]), ["ab", "ba"]),
        (numbers("abc", propertyNames={"not": {"enum": ["a", "c"]}}), ["", "b"]),
    ],
)
def test_required_keys_keep_their_order_and_others_come_once_anywhere(model, schema, expected):
    assert orders(model.compile(schema), "abc") == expected


def test_a_key_that_was_passed_over_can_be_written_at_any_depth(model):
    node = numbers("ab")
    node["properties"]["more"] = {"type": "array", "items": {"$ref": "#"}}
    constraint = model.compile(node)
    assert is_masked_in(constraint, {"more": [{"more": [{"b": 1, "a": 2}], "a": 3}, {}], "a": 4})
    assert not is_masked_in(constraint, b'{"more": [{"b": 1, "b": 2}]}')


@pytest.mark.parametrize("options", [{}, {"rank_fields": False}, {"fast_forward": False}])
def test_a_model_keeps_a_key_that_it_writes_out_of_order(options):
    model = tiny.toy({"*": {"start": 0.4, "end": 0.1, "true": 0.2, ",": 0.2}})
    schema = {
        "type": "object",
        "properties": {key: {"type": "boolean"} for key in ("end", "start")},
    }
    result = model.complete("?", schema | {"minProperties": 1}, **options)
    assert result.text == '{"start": true, "end": true}'
    assert all(
        bool(result.fields[key].alternatives) == ("rank_fields" not in options)
        for key in ("/start", "/end")
    )


def test_only_the_values_of_required_keys_are_chosen(model):
    result = model.complete("?", object_of(first={"const": 1}, second={"type": "boolean"}))
    assert sum(not token.forced for token in result.tokens) == 1


def test_a_search_finds_the_orders_of_optional_keys(model):
    schema = {"type": "object", "properties": {"a": {"const": 1}, "b": {"const": 2}}}
    texts = {each.text for each in model.search("?", schema, k=9)}
    assert texts == {"{}", '{"a": 1}', '{"b": 2}', '{"a": 1, "b": 2}', '{"b": 2, "a": 1}'}


def test_keys_that_no_one_listed_may_stand_between_the_others(model):
    schema = numbers(
        "ab", "ab", patternProperties={"^x": {"type": "null"}, "y$": {"enum": [None, 1]}}
    )
    constraint = model.compile(schema)
    assert is_masked_in(constraint, {"xy": None, "a": 1, "y": 1, "b": 2})
    assert not any(is_masked_in(constraint, {"a": 1, "b": 2, key: 1}) for key in ("xy", "z"))


def test_hundreds_of_optional_keys_come_in_any_order_and_never_twice(model):
    names = [f"key{index}" for index in range(501)]
    constraint = model.compile(numbers(names))
    assert accepts(constraint, dict.fromkeys(names[::-5], 1))
    assert not any(constraint.accepts(f'{{"{key}": 1, "{key}": 1}}') for key in ("key0", "key500"))
    assert constraint.checked_afterwards == ("repeated keys",)
    assert set(model.complete("?", constraint, max_tokens=9, on_limit="close").value) < set(names)
    assert model.compile(numbers(names[:64])).checked_afterwards == ()
    with pytest.raises(ConstraintError, match="5,000 optional properties"):
        model.compile(numbers(map(str, range(5001))))


def test_many_optional_keys_may_stand_inside_a_term(model):
    term = "A: " + JsonSchema(numbers([f"key{index}" for index in range(80)]))
    assert model.compile(term).accepts('A: {"key79": 1, "key0": 2}')


def test_with_extra_keys_the_order_of_required_counts_too(model):
    constraint = model.compile(numbers("abc", "cab"), extra_keys=True)
    assert orders(constraint, "abc") == ["abc", "cab"]


def test_a_branch_gets_no_key_just_to_differ_from_another(model):
    either = model.compile({"oneOf": [object_of(a=NUMBER), object_of(b=NUMBER)]})
    assert orders(either, "ab") == ["a", "b"]
    assert not is_masked_in(either, {"a": 1, "b": None})
