"""JSON Schema: what the mask enforces, what is checked afterwards, and running out of tokens."""

import calendar
import datetime
import decimal
import json
import math
import pathlib
from fractions import Fraction
from typing import Annotated, Literal

import jsonschema
import outlines
import pydantic
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PastDate, create_model, field_validator
from schema_helpers import accepts, is_masked_in, object_of

from outlines_mlx import ConstraintError, RejectedError, TruncatedError, TruncationWarning
from outlines_mlx.constraints.constraint import language_of, matches
from outlines_mlx.tokens.vocabulary import BYTES

# Each schema comes with a strategy for its valid documents.
LEAVES = st.sampled_from(
    [
        ({"type": "boolean"}, st.booleans()),
        ({"type": "null"}, st.none()),
        ({"type": "integer", "minimum": -3, "maximum": 120}, st.integers(-3, 120)),
        ({"type": "integer", "multipleOf": 7}, st.integers(-99, 99).map(lambda n: 7 * n)),
        ({"type": "number", "exclusiveMinimum": 0}, st.integers(1, 999).map(lambda n: n / 8)),
        (
            {"type": "string", "minLength": 2, "maxLength": 5},
            st.text('a"\\\né🦩', min_size=2, max_size=5),
        ),
        ({"type": "string", "pattern": "^[a-c]{2}-[0-9]+$"}, st.just("ab-12")),
        ({"type": "string", "format": "date"}, st.dates().map(str)),
        ({"enum": ["a", "ab", 1, None]}, st.sampled_from(["a", "ab", 1, None])),
        ({"type": "integer", "not": {"const": 0}}, st.integers(1, 9)),
    ]
)


def _array(item):
    schema = {"type": "array", "items": item[0], "minItems": 1, "maxItems": 3}
    return schema, st.lists(item[1], min_size=1, max_size=3)


def _object(pair):
    (first, firsts), (second, seconds) = pair
    schema = object_of(a=first, b=second) | {"required": ["a"]}
    return schema, st.fixed_dictionaries({"a": firsts}, optional={"b": seconds})


def _either(pair):
    return {"anyOf": [pair[0][0], pair[1][0]]}, pair[0][1] | pair[1][1]


SCHEMAS = st.recursive(
    LEAVES,
    lambda inner: (
        inner.map(_array)
        | st.tuples(inner, inner).map(_object)
        | st.tuples(inner, inner).map(_either)
    ),
    max_leaves=4,
)


@given(SCHEMAS, st.data(), st.integers(0, 99), st.integers(1, 30), st.booleans())
def test_every_output_is_valid_and_every_valid_document_accepted(
    model, case, data, seed, limit, ranked
):
    schema, documents = case
    constraint = model.compile(schema)
    assert constraint.accepts(json.dumps(data.draw(documents), ensure_ascii=False, sort_keys=True))
    options = {"max_tokens": limit, "on_limit": "close", "rank_fields": ranked, "retries": 30}
    try:
        result = model.complete("?", constraint, temperature=1.0, seed=seed, **options)
    except RejectedError:
        assert constraint.checked_afterwards
    else:
        jsonschema.validate(result.value, schema)
        assert json.loads(result.text) == result.value == result.fields[""].value


def test_whitespace_is_bounded():
    model = tiny.toy({"*": {" ": 0.9, "true": 0.05}})
    assert model("?", object_of(a={"type": "boolean"})) == '{"a": true}'


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("", '{"a":[1,2]}', '{"a": [1,2]}'),
        (" ?", '{ "a" : [1, 2]}', '{"a":  [1]}'),
        (r"\s*", '{\n  "a": [\n    1\n  ]\n}', '{"a":\x0b[1]}'),
    ],
)
def test_whitespace_pattern(model, pattern, good, bad):
    schema = object_of(a={"type": "array", "items": {"type": "integer"}})
    constraint = model.compile(schema, whitespace_pattern=pattern)
    assert constraint.accepts(good) and not constraint.accepts(bad)


def test_an_integer_stays_in_its_range(model):
    for output_type in (
        {"type": "integer", "minimum": 1, "maximum": 5},
        Annotated[int, Field(ge=1, le=5)],
    ):
        generator = outlines.Generator(model, output_type)
        assert {generator("?", temperature=5.0, seed=seed) for seed in range(40)} == set("12345")


BOUNDS = st.sampled_from([-2.55, -1.05, -1, -0.5, 0, 0.05, 0.15, 0.5, 0.95, 1, 1.05, 1.275, 2])
DECIMALS = [f"{n / 100:.2f}" for n in range(-300, 300, 5)] + [str(n / 10) for n in range(-30, 30)]


@given(st.sets(BOUNDS, min_size=2, max_size=2).map(sorted), st.booleans(), st.booleans())
@settings(max_examples=40)
def test_the_mask_of_a_range_holds_its_numbers_and_no_others(model, bounds, above, below):
    names = "exclusiveMinimum" if above else "minimum", "exclusiveMaximum" if below else "maximum"
    schema = {"type": "number", **dict(zip(names, bounds, strict=True))}
    mask, judge = language_of(model.compile(schema)).grammar, jsonschema.Draft7Validator(schema)
    for text in [*DECIMALS, "-1", "0", "1", "2"]:
        is_taken, is_valid = matches(mask, text.encode()), judge.is_valid(float(text))
        # Where a last zero is not taken, the number has ended before it: no digit is forced.
        is_padded = text.endswith("0") and not all(map(mask.start(BYTES).advance, text.encode()))
        assert is_taken == is_valid or (is_valid and is_padded), text


@pytest.mark.parametrize("step", [{}, {"multipleOf": 0.01}, {"multipleOf": 0.25}])
@pytest.mark.parametrize(
    ("low", "high", "text"), [(0, 0.05, "0.0"), (0, 1.05, "1.0"), (-2.001, -2, "-2.00")]
)
def test_no_digit_is_forced_after_a_zero_near_a_bound(model, low, high, text, step):
    constraint = model.compile({"type": "number", "minimum": low, "maximum": high, **step})
    assert constraint.accepts(text) and not constraint.accepts(text[:-1] + "1")


@pytest.mark.parametrize(("most", "afterwards"), [(40, ()), (3000, ("maxLength",))])
def test_a_length_too_costly_beside_its_pattern_is_checked_afterwards(model, most, afterwards):
    words = {"type": "string", "maxLength": most, "pattern": r"^(\S+\s+){0,9}\S+$"}
    constraint = model.compile(words)
    assert constraint.checked_afterwards == afterwards
    assert accepts(constraint, "a few words") and accepts(constraint, "a" * most)
    assert not accepts(constraint, "a" * (most + 1)) and not accepts(constraint, "a " * 10 + "a")


def test_a_long_valid_text_is_accepted(model):
    assert accepts(model.compile({"type": "string", "maxLength": 50_000}), "word " * 8000)


def test_long_bounded_strings_compile(sentencepiece_model):
    schema = {"type": "array", "maxItems": 12, "items": {"type": "string", "maxLength": 300.0}}
    constraint = sentencepiece_model.compile(schema)
    assert accepts(constraint, ["x" * 300] * 12)
    assert not accepts(constraint, ["x" * 301]) and not accepts(constraint, [""] * 13)


NAMED = {"type": "object", "properties": {"name": {"type": "string"}}}


@pytest.mark.parametrize(
    ("schema", "listed"),
    [
        (NAMED, {"name": "x"}),
        ({"anyOf": [NAMED, {"type": "null"}]}, {"name": "x"}),
        ({"allOf": [NAMED, object_of(age={"type": "integer"})]}, {"name": "x", "age": 1}),
        (
            {
                "$defs": {"n": NAMED},
                "$ref": "#/$defs/n",
                "properties": {"age": {"type": "integer"}},
            },
            {"name": "x", "age": 1},
        ),
        (NAMED | {"required": ["id"]}, {"name": "x", "id": 1}),
    ],
)
def test_an_object_that_lists_its_properties_gets_no_others(model, schema, listed):
    assert accepts(model.compile(schema), listed)
    assert not accepts(model.compile(schema), listed | {"other": 1})
    assert accepts(model.compile(schema, extra_keys=True), listed | {"other": 1})


def test_an_object_that_invites_other_keys_keeps_them(model):
    assert accepts(model.compile(NAMED | {"additionalProperties": {"type": "integer"}}), {"n": 1})
    bare = model.compile(dict)
    assert (
        accepts(bare, {"a": [1, {"b": None}]}) and not accepts(bare, 7) and not accepts(bare, [1])
    )


def test_recursion_and_old_drafts(model):
    tree = object_of(children={"type": "array", "items": {"$ref": "#"}})
    deep = {"children": []}
    for _ in range(12):
        deep = {"children": [deep]}
    assert accepts(model.compile(tree), deep) and not accepts(
        model.compile(tree), {"children": [1]}
    )
    old = model.compile(
        {"items": [{"minimum": 1, "exclusiveMinimum": True}], "additionalItems": False}
    )
    assert [accepts(old, each) for each in ([2], [1], [2, 2])] == [True, False, False]


@pytest.mark.parametrize(
    ("schema", "keyword", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1, 2], [1, 1]),
        ({"not": {"multipleOf": 5}}, "not", 1, 10),
        ({"if": {"multipleOf": 2}, "then": {"minimum": 5}}, "if", 3, 2),
        ({"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]}, "oneOf", 2, 6),
        ({"type": "string", "pattern": "^(?!x)"}, "pattern", "ax", "xa"),
        ({"type": "object", "minProperties": 2}, "minProperties", {"a": 1, "c": 1}, {"a": 1}),
        ({"contains": {"const": 1}, "maxContains": 1}, "contains", [1, 2], [1, 1]),
        ({"propertyNames": {"pattern": "^(?!x)"}}, "propertyNames", {"a": 1}, {"x": 1}),
        ({"prefixItems": [{}], "unevaluatedItems": False}, "unevaluatedItems", [1], [1, 2]),
    ],
)
def test_what_no_mask_can_enforce_is_listed_and_checked(model, schema, keyword, good, bad):
    constraint = model.compile(schema)
    assert constraint.checked_afterwards == (keyword,)
    assert accepts(constraint, good) and not accepts(constraint, bad)


def test_disjoint_one_of_and_unknown_formats_need_no_check(model):
    schema = {"oneOf": [{"type": "string", "format": "path"}, {"type": "integer"}]}
    assert model.compile(schema).checked_afterwards == ()


def test_a_greedy_model_that_repeats_itself_is_steered_to_unique_items():
    ends = {",": 0.5, "]": 0.5}
    model = tiny.toy({"*": {"1": 0.9, "2": 0.05, "3": 0.02}} | dict.fromkeys("123", ends))
    items = {"type": "integer", "minimum": 1, "maximum": 9999}  # Too many to mask.
    schema = {"type": "array", "items": items, "minItems": 3, "maxItems": 3, "uniqueItems": True}
    stream = model.stream_tokens("?", schema)
    assert "".join(token.text for token in stream) == stream.completion.text
    assert sorted(stream.completion.value) == [1, 2, 3] and stream.completion.usage.attempts > 1


@pytest.mark.parametrize("options", [{}, {"temperature": 0.3, "seed": 0}, {"rank_fields": True}])
def test_a_rejected_output_is_never_repeated(model, options):
    seen = []

    class Picky(BaseModel):
        kind: Literal["billing", "red", "blue"]
        ok: bool

        def model_post_init(self, context):
            seen.append((self.kind, self.ok))
            raise ValueError("never good enough")

    assert model.compile(Picky).checked_afterwards == ("validators",)
    with pytest.raises(RejectedError, match="never good enough") as caught:
        model.complete("?", Picky, retries=3, **options)
    assert len(seen) == len(set(seen)) == caught.value.completion.usage.attempts == 4
    assert json.loads(caught.value.completion.text)["kind"] == seen[-1][0]
    seen.clear()
    with pytest.raises(RejectedError):
        model.complete("?", Picky, retries=50, **options)
    assert len(seen) == len(set(seen)) == 6


def test_a_retry_changes_the_field_at_fault_and_not_what_follows_it(model):
    class Report(BaseModel):
        level: int = Field(ge=0, le=5)
        note: str = Field(max_length=8)

        @field_validator("level")
        @classmethod
        def is_three(cls, level):
            assert level == 3
            return level

    assert model.complete("?", Report).value.level == 3


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strin"}, "at /type"),
        ({"properties": {"a": {"minimum": "x"}}}, "/properties/a/minimum"),
        ({"$ref": "#/$defs/missing"}, "leads nowhere"),
        ({"$ref": "remote.json"}, "never fetched"),
        ({"not": {"$ref": "urn:example:elsewhere"}}, "never fetched"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "refers to itself"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "nothing can satisfy"),
        ({"enum": []}, "nothing can satisfy"),
        (object_of(a=object_of(b={"enum": [1], "minimum": 2})), "at /a/b, no value passes"),
        (object_of(a={"$ref": "#"}), "requires itself at /a"),
        ({"type": "string", "pattern": "("}, "bad pattern"),
        ({"const": float("nan")}, "not JSON"),
        ({"$ref": 3}, "ref cannot be 3"),
        ({"$ref": "#/odd", "odd": {"maximum": []}}, r"maximum cannot be \[\]"),
    ],
)
def test_a_bad_schema_is_named(model, schema, message):
    with pytest.raises(ConstraintError, match=message):
        model.compile(schema)


KEYWORDS = st.sampled_from([*jsonschema.Draft202012Validator.VALIDATORS, "id", "then", "items"])
NONSENSE = st.recursive(
    st.sampled_from([0, -1, 2.5, 1e308, True, None, "", "#", "(", "object"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYWORDS, inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.filterwarnings("ignore:the schema has no keyword")
@given(st.dictionaries(KEYWORDS, NONSENSE, min_size=1, max_size=2))
@settings(max_examples=200)
def test_any_dict_is_refused_as_a_schema_or_judged_as_jsonschema_does(model, schema):
    try:
        constraint = model.compile(schema)
    except ConstraintError:
        return
    if jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA).is_valid(
        schema
    ):
        validator = jsonschema.Draft202012Validator(schema)
        assert all(validator.is_valid(each) for each in (3, "a", [1]) if accepts(constraint, each))


def test_what_only_looks_like_a_constraint_is_warned_of_at_the_callers_line(model):
    with pytest.warns(UserWarning, match="allows any JSON") as caught:
        model.compile({"name": "book", "description": "A tool.", "parameters": {"type": "object"}})
    with pytest.warns(UserWarning, match="literal text") as also_caught:
        assert model("?", r"\d{4}") == r"\d{4}"
    assert caught[0].filename == also_caught[0].filename == __file__


def test_a_decimal_is_masked_as_a_number_in_quotes_too():
    model = tiny.toy({"*": {'"': 0.5, "9": 0.3}, '"': {"9": 0.9}, "9": {" EUR": 0.6, '"': 0.3}})
    result = model.complete("?", create_model("Payment", amount=decimal.Decimal), max_tokens=30)
    assert (result.value.amount, result.usage.attempts) == (9, 1)


def test_a_schema_cannot_switch_off_its_own_enforcement(model):
    schema = {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}
    assert not accepts(model.compile(schema), [1, 1])


STORY = object_of(story={"type": "string", "minLength": 30}, done={"type": "boolean"})


def test_output_that_is_cut_short_is_never_passed_off_as_valid(model):
    result = model.complete("?", STORY, max_tokens=4)
    assert (result.finish_reason, len(result.tokens)) == ("length", 4)
    assert '{"story": "'.startswith(result.text) and result.text
    with pytest.raises(TruncatedError) as caught:
        outlines.generate.json(model, STORY)("?", max_tokens=4)
    assert caught.value.completion.text == result.text
    with pytest.warns(TruncationWarning):
        assert model("?", STORY, max_tokens=4) == result.text
    with pytest.warns(TruncationWarning):
        assert "".join(model.stream("?", STORY, max_tokens=4)) == result.text


def test_truncation_is_per_row_and_keeps_the_other_rows():
    model = tiny.toy({"a": {"1": 0.9}, "1": {"<end>": 0.9}, "*": {"2": 0.9}})
    with pytest.raises(TruncatedError, match="row 1") as caught:
        outlines.generate.format(model, int)(["a", "b", "a"], max_tokens=3)
    assert caught.value.results == [1, caught.value, 1] and caught.value.completion.text == "222"
    with pytest.warns(TruncationWarning, match="row 1"):
        assert model.batch(["a", "b"], int, max_tokens=3) == ["1", "222"]


def test_output_that_is_whole_at_the_limit_is_not_truncated(model):
    schema = object_of(a={"const": 1})
    size = len(model.complete("?", schema).tokens)
    assert model.complete("?", schema, max_tokens=size).finish_reason == "stop"


@pytest.mark.parametrize("limit", [1, 5, 12, 25])
def test_closing_ends_with_valid_scored_output(sentencepiece_model, limit):
    result = sentencepiece_model.complete("?", STORY, max_tokens=limit, on_limit="close")
    jsonschema.validate(result.value, STORY)
    assert result.finish_reason == "length" and all(t.logprob < 0 for t in result.tokens)
    ending = "".join(token.text for token in result.tokens[limit:])
    assert len(ending) <= len(json.dumps({"story": "x" * 30, "done": True}))


@pytest.mark.parametrize(
    "schema",
    [
        object_of(
            a={"type": "string", "pattern": "foobar"}, b={"type": "string", "pattern": r"\.pdf$"}
        ),
        {"type": "array", "items": {"type": "integer"}, "minItems": 3, "uniqueItems": True},
        object_of(a={"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}),
        object_of(a={"type": "string", "minLength": 300}),
    ],
)
def test_closing_meets_patterns_and_checks(model, schema):
    jsonschema.validate(model.complete("?", schema, max_tokens=2, on_limit="close").value, schema)


@given(st.sampled_from([0, 4, 1900, 2000, 2023, 2024]), st.integers(1, 12), st.integers(1, 31))
def test_a_date_must_exist(model, year, month, day):
    for case in ((year, month, day), (year, 2, 29)):
        exists = case[0] > 0 and case[2] <= calendar.monthrange(*case[:2])[1]
        text = "{:04}-{:02}-{:02}".format(*case)
        assert accepts(model.compile({"format": "date"}), text) == exists
        assert accepts(model.compile({"format": "date-time"}), text + "T10:00:00Z") == exists


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pydantic.NaiveDatetime, "2024-02-29T10:00:00"),
        (pydantic.AwareDatetime, "2024-02-29T10:00:00+01:00"),
        (datetime.time, "10:00:00Z"),
        (datetime.timedelta, "P1DT2H"),
        (decimal.Decimal, "12.50"),
        (pydantic.HttpUrl, "https://example.com/a"),
        (pydantic.IPvAnyAddress, "192.0.2.1"),
        (pydantic.UUID4, "0f8fad5b-d9cb-469f-a165-70867728950e"),
        (pathlib.Path, "a/b.txt"),
        (tuple[int, bool], [1, True]),
        (dict[int, bytes], {"1": "a"}),
    ],
)
def test_the_mask_and_pydantic_agree_on_some_value_of_each_type(model, kind, value):
    assert accepts(model.compile(create_model("Holder", it=kind)), {"it": value})


def test_a_stream_waits_for_the_checks_built_into_pydantic():
    model = tiny.toy({"*": {"2999": 0.6, "1999": 0.3}})
    kind = create_model("Birth", day=PastDate)
    assert model.compile(kind).checked_afterwards == ("validators",)
    assert model.compile(create_model("Plain", tags=list[int], type=str)).checked_afterwards == ()
    options = {"temperature": 1.0, "seed": 0, "retries": 40}
    assert "".join(model.stream("?", kind, **options)) == model("?", kind, **options)


def test_integers_beyond_what_a_double_holds_are_masked_exactly(model):
    constraint = model.compile({"type": "integer", "minimum": 0, "maximum": 2**64})
    assert [is_masked_in(constraint, n) for n in (-1, 2**64, 2**64 + 1)] == [False, True, False]
    assert model.complete("?", {"const": 2**64 + 1}).value == 2**64 + 1


@pytest.mark.parametrize(
    ("steps", "is_masked"),
    [
        *(([step], True) for step in (0.01, 3600, 5_000_000)),
        ([0.25, 15, 1000], True),
        *(([step], False) for step in (131_072, 500_000_000, 0.131072)),
        ([317, 331], False),
    ],
)
def test_a_step_too_costly_to_mask_is_checked_afterwards(model, steps, is_masked):
    constraint = model.compile({"type": "number", "allOf": [{"multipleOf": n} for n in steps]})
    assert constraint.checked_afterwards == (() if is_masked else ("multipleOf",))
    multiple = math.prod(Fraction(str(step)).numerator for step in steps)
    assert accepts(constraint, multiple) and not accepts(constraint, multiple + steps[0] / 2)


def test_a_round_step_is_not_masked_under_a_far_bound(model):
    schema = {"type": "integer", "multipleOf": 5_000_000}
    assert model.compile(schema | {"minimum": 10**7}).checked_afterwards == ()
    for far in ({"maximum": 10**12}, {"allOf": [{"exclusiveMinimum": -(10**9)}]}):
        assert model.compile(schema | far).checked_afterwards == ("multipleOf",)


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("step", [86_400, 1e6, 86_400_000])
def test_the_few_multiples_of_a_large_step_in_a_range_are_masked(model, kind, step):
    bounds = {"minimum": -2.5 * step, "exclusiveMaximum": 900 * step}
    constraint = model.compile({"type": kind, "multipleOf": step, **bounds})
    assert constraint.checked_afterwards == ()
    taken = [n for n in (-3, -2, 0, 0.5, 1, 899, 900) if accepts(constraint, int(n * step))]
    assert taken == [-2, 0, 1, 899]
    assert json.loads(model.complete("?", constraint).text) % step == 0


def test_a_multiple_that_doubles_would_miss_is_found(model):
    schema = {"type": "number", "minimum": 0.07, "maximum": 0.07, "multipleOf": 0.01}
    assert model.complete("?", schema).value == 0.07


def test_a_bound_of_very_many_digits_is_masked(model):
    tiny = model.compile({"type": "number", "minimum": 5e-324})
    assert is_masked_in(tiny, 0.5) and not is_masked_in(tiny, 0)
    draft_4 = {"$schema": "http://json-schema.org/draft-04/schema#", "exclusiveMaximum": True}
    huge = model.compile(draft_4 | {"type": "number", "maximum": 1e300})
    assert is_masked_in(huge, int(1e300) // 2) and not is_masked_in(huge, int(1e300))


def test_a_text_too_complex_to_follow_is_not_called_invalid(model):
    constraint = model.compile({"type": "integer", "minimum": -1_000_000, "multipleOf": 86_400})
    with pytest.raises(ConstraintError, match="too complex to follow"):
        constraint.accepts("-172800")
    assert constraint.accepts("86400")


@pytest.mark.parametrize(
    ("key", "value"), [("multipleOf", "0"), ("multipleOf", "Infinity"), ("minimum", "NaN")]
)
def test_an_unusable_number_that_the_meta_schema_misses_is_refused(model, key, value):
    schema = outlines.json_schema(f'{{"$ref": "#/odd", "odd": {{"{key}": {value}}}}}')
    with pytest.raises(ConstraintError, match=f"{key} cannot be {value}"):
        model.compile(schema)


def test_a_stop_string_inside_constrained_output_truncates_it(model):
    assert model.complete("?", STORY, stop_at="story").truncated
    assert model.complete("?", outlines.regex("ab(;c)?;?d?"), stop_at=";").value.startswith("ab")
