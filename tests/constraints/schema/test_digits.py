"""A number ends where more digits could not change it, and is always finite."""

import json
import math

import outlines
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from schema_helpers import is_masked_in, object_of

from outlines_mlx import ConstraintError
from outlines_mlx.constraints.constraint import language_of
from outlines_mlx.constraints.walks import next_bytes, state_after

NUMBER = {"type": "number"}


@pytest.mark.parametrize("digit", "09")
@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"minimum": 0, "maximum": 5},
        {"exclusiveMinimum": 4, "exclusiveMaximum": 5},
        {"multipleOf": 0.01},
        {"multipleOf": 0.03},
    ],
)
def test_a_model_that_prefers_a_digit_to_the_end_is_stopped(rules, digit):
    model = tiny.toy({" ": {"4": 0.9}, "4": {".": 0.9}, "*": {digit: 0.9, "}": 0.05}})
    result = model.complete("?", object_of(n=NUMBER | rules), retries=0)
    assert 4 <= result.value["n"] <= 5 and len(result.text) <= len('{"n": .}') + 17


@pytest.mark.parametrize("kind", [float, NUMBER, NUMBER | {"multipleOf": 7}, {"type": "integer"}])
@pytest.mark.parametrize("table", [{"*": {"9": 0.9}}, {"*": {"e": 0.5, "9": 0.4}}])
def test_no_number_is_infinite(kind, table):
    assert math.isfinite(float(tiny.toy(table).complete("?", kind, retries=0).text))


def test_an_infinite_number_from_another_backend_is_rejected(model):
    generator = outlines.Generator(model, outlines.json_schema(NUMBER), backend="outlines_core")
    constraint = generator.logits_processor.constraint
    assert constraint.accepts("1e+99") and not constraint.accepts("1e+999")


@given(st.floats(-9e307, 9e307, allow_subnormal=False))
def test_every_float_can_be_written_as_python_writes_it(model, number):
    assert is_masked_in(model.compile(NUMBER), number)
    assert is_masked_in(model.compile(NUMBER | {"exclusiveMinimum": 0}), number) == (number > 0)


@given(st.floats(1e-4, 1e15), st.sampled_from([1, -1]), st.sampled_from(["Minimum", "Maximum"]))
def test_a_bound_is_exact_to_the_last_digit(model, size, sign, side):
    bound, inwards = sign * size, math.inf if side == "Minimum" else -math.inf
    near = [math.nextafter(bound, -inwards), bound, math.nextafter(bound, inwards)]
    near = [number for number in near if "e" not in json.dumps(number)]
    closed, opened = (
        model.compile(NUMBER | {key: bound}) for key in (side.lower(), "exclusive" + side)
    )
    for number in near:
        is_inside = (number - bound) * inwards > 0
        assert is_masked_in(opened, number) == is_inside
        assert is_masked_in(closed, number) == (is_inside or number == bound)


@pytest.mark.parametrize(
    ("kind", "start"), [({"format": "time"}, '"10:15:00.'), (list[float], "[4."), (float, "4.")]
)
def test_other_fractions_end_too(model, kind, start):
    grammar = language_of(model.compile(kind)).grammar
    assert ord("0") in next_bytes(state_after(grammar, start.encode() + b"0" * 9))
    with pytest.raises(ConstraintError, match="not the start"):
        state_after(grammar, start.encode() + b"0" * 18)
