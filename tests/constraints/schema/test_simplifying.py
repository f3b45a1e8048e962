"""What the masks enforce without a retry, whichever draft or tool a schema comes from."""

import enum
import itertools
import json
import random
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
import random_schemas
import tiny
from schema_helpers import accepts, is_masked_in, object_of

from outlines_mlx import ConstraintError, limits
from outlines_mlx.constraints.compiler import Compiler
from outlines_mlx.constraints.constraint import language_of, matches
from outlines_mlx.constraints.schema.compiling import JsonStyle
from outlines_mlx.tokens.vocabulary import BYTES

DRAFTS = [
    {},
    *({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (4, 7)),
    *({"$schema": f"https://json-schema.org/draft/{n}/schema"} for n in ("2019-09", "2020-12")),
]
STRING = {"type": "string"}


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize(
    "rule",
    [
        {"dependencies": {"card": ["cvv"]}},
        {"dependencies": {"card": {"required": ["cvv"]}}},
        {"dependentRequired": {"card": ["cvv"]}},
        {"dependentSchemas": {"card": {"required": ["cvv"]}}},
        {"if": {"required": ["card"]}, "then": {"required": ["cvv"]}},
    ],
)
def test_a_key_that_needs_another_gets_it_in_every_draft(model, draft, rule):
    payment = model.compile(draft | {"properties": {"card": {}, "cvv": {}}} | rule)
    documents = {}, {"cvv": 1}, {"cvv": 1, "card": 2}, {"card": 2, "cvv": 1}, {"card": False}
    assert [is_masked_in(payment, each) for each in documents] == [True] * 4 + [False]


@pytest.mark.parametrize("draft", DRAFTS)
@pytest.mark.parametrize("inner", DRAFTS[:2])
def test_what_is_listed_as_checked_is_checked_in_every_draft(model, draft, inner):
    for keyword, rule, good, bad in [
        ("contains", {"contains": {"const": 1}, "minContains": 2}, [1, 1], [1, 2]),
        (
            "not",
            {"dependencies": {"a": {"not": {"additionalProperties": STRING}}}},
            {"a": 1},
            {"a": ""},
        ),
        ("if", {"if": {"multipleOf": 2}, "then": {"const": 2}}, 3, 4),
        ("unevaluatedProperties", {"unevaluatedProperties": STRING}, {"a": ""}, {"a": 1}),
    ]:
        constraint = model.compile(draft | object_of(it=inner | rule))
        assert constraint.checked_afterwards == (keyword,)
        assert accepts(constraint, {"it": good}) and not accepts(constraint, {"it": bad})


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"nullable": True}, [None, "a"], [1]),
        (STRING | {"nullable": False}, ["a"], [None]),
        (STRING | {"enum": ["a"], "nullable": True}, [None, "a"], ["b"]),
        ({"$ref": "#/$defs/text", "nullable": True}, [None, "a"], [1]),
        (
            {"anyOf": [{"anyOf": [{"not": {}}, {"type": "integer"}]}, {"type": "null"}]},
            [1, None],
            ["a"],
        ),
        ({"enum": ["a", "bb", "c"], "not": {"const": "a"}, "maxLength": 1}, ["c"], ["a", "bb"]),
        (STRING | {"not": {"enum": ["a", "\n"]}}, ["", "aa"], ["a", "\n"]),
        ({"type": "number", "not": {"enum": [0, 2.5]}}, [1, -0.5, 2.55], [0, -0.0, 2.5]),
        (STRING | {"not": {"pattern": "^x|y$"}}, ["ax", "ya"], ["xa", "ay"]),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, [1, 2.5, "a"], [3, 1.5]),
        ({"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, [1, 3], [2]),
        ({"if": {"minimum": 5}, "then": {"multipleOf": 5}}, [10, 3], [7]),
        ({"propertyNames": {"enum": ["a", "b"]}}, [{"b": 1, "a": 2}], [{"c": 1}]),
        ({"propertyNames": {"maxLength": 1}}, [{"b": 1}], [{"cc": 1}]),
        ({"contains": STRING}, [[1, "a", 2]], [[], [1]]),
        (
            {"properties": {"a": {"allOf": [STRING, {"type": "null"}]}, "b": {}}},
            [{"b": 1}],
            [{"a": ""}],
        ),
        ({"prefixItems": [{}, {"not": {}}]}, [[1]], [[1, 2]]),
        (
            {"items": {"enum": [[1], {"a": 2}]}, "uniqueItems": True},
            [[{"a": 2}, [1]]],
            [[[1], [1]]],
        ),
        (
            {"items": {"type": "integer", "minimum": 1, "maximum": 9}, "uniqueItems": True},
            [[3, 1]],
            [[3, 1, 3]],
        ),
        ({"format": "date-time"}, ["2016-12-31T23:59:60Z"], ["2024-05-01T10:15:60Z"]),
        (
            {"format": "ipv6"},
            ["::ffff:192.168.0.1", "::", "1:2:3:4:5:6:7::"],
            ["1::2::3", "::1.2.3"],
        ),
        ({"format": "uri"}, ["http://[::1]:80/a?b#c", "mailto:a@b.c"], ["//a", "http://a b"]),
        ({"pattern": r"^\W$"}, ["é", '"', "\n"], ["a", "_"]),
        ({"pattern": r"^[\w.]+\s\d$"}, ["a.\u20031"], ["é 1", "a ٣", "a 1\n"]),
        ({"pattern": "(^|,)a(,|$)"}, ["a", 'b",a', "a,b"], ["ba", '"a"']),
        ({"pattern": "^$|^(?:[a-z]{4})+$"}, ["", "abcd"], ["a", "abcd!"]),
        ({"pattern": r"^[+-\d][\s-x]$"}, ["--", "1x", "+ "], [",x", "1a"]),
        ({"pattern": "^[[:alpha:]_][^[:punct:]]$"}, ["a1", "_a"], ["1a", "a[", ":a"]),
    ],
)
def test_the_mask_and_the_check_say_all_that_the_schema_says(model, schema, good, bad):
    constraint = model.compile(object_of(it=schema) | {"$defs": {"text": STRING}})
    for judge in (is_masked_in, accepts):
        assert [each for each in good + bad if judge(constraint, {"it": each})] == good


def random_pattern(chance, depth=3):
    if not depth or chance.random() < 0.2:
        return chance.choice(["a", "b", '"', ".", "", "^", "$", "^a", "b$"])
    one, other = (random_pattern(chance, depth - 1) for _ in range(2))
    return chance.choice(
        [one + other, f"({one}|{other})", f"{one}|{other}", f"({one})?", f"({one})+"]
    )


def test_a_masked_pattern_is_found_where_python_finds_it():
    chance, compiler, masked = random.Random(0), Compiler(BYTES), 0
    texts = ["".join(each) for size in range(4) for each in itertools.product('ab"', repeat=size)]
    for pattern in (random_pattern(chance) for _ in range(300)):
        constraint = compiler.compile({"type": ["string", "null"], "pattern": pattern})
        if not constraint.checked_afterwards:
            masked += 1
            found = [text for text in texts if re.search(pattern, text)]
            assert [text for text in texts if is_masked_in(constraint, text)] == found, pattern
    assert masked > 150


TAG = Literal["billing", "shipping", "refund"]


@pytest.mark.parametrize("options", [{}, {"rank_fields": True}])
@pytest.mark.parametrize("kind", [set[TAG], frozenset[TAG], pydantic.RootModel[set[TAG]]])
def test_a_model_that_would_repeat_a_tag_writes_each_once(kind, options):
    model = tiny.toy({"*": {"refund": 0.5, '"': 0.2, ",": 0.2}})
    result = model.complete("?", kind, **options)
    assert getattr(result.value, "root", result.value) == set(TAG.__args__)
    assert (len(json.loads(result.text)), result.usage.attempts) == (3, 1)


def test_the_listed_keys_of_a_dict_need_no_check(model):
    colour = enum.Enum("Colour", {"RED": "red", "BLUE": "blue"})
    constraint = model.compile(pydantic.RootModel[tuple[dict[colour, int], dict[TAG, int]]])
    assert is_masked_in(constraint, [{"blue": 1, "red": 2}, {"refund": 3}])
    assert not is_masked_in(constraint, [{"green": 1}, {}])


def test_the_integer_keys_of_a_dict_are_masked(model):
    level = enum.IntEnum("Level", {"LOW": 1, "HIGH": 2})
    constraint = model.compile(pydantic.RootModel[tuple[dict[level, level], dict[int, int]]])
    assert accepts(constraint, [{"2": 1}, {"-7": 1}])
    grammar = language_of(constraint).grammar
    assert not any(matches(grammar, text) for text in (b'[{"3": 1}, {}]', b'[{}, {"a": 1}]'))


@pytest.mark.parametrize(("size", "most"), [(64, 64), (77, 10), (1000, 7)])
def test_a_set_of_many_values_is_masked_up_to_a_length(model, size, most):
    values = [f"v{index}" for index in range(size)]
    schema = {"type": "array", "items": {"enum": values}, "uniqueItems": True, "minItems": 2}
    constraint, last = model.compile(schema | {"maxItems": most}), values[-most:]
    assert is_masked_in(constraint, last) and not is_masked_in(constraint, last[:1])
    assert not any(is_masked_in(constraint, [*last[:-1], each]) for each in last[:-1])
    longer = model.compile(schema)
    assert accepts(longer, values[:70]) and not accepts(longer, [*values[:70], values[40]])


def test_too_many_combinations_are_left_to_the_check(model):
    pairs = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(9)]
    constraint = model.compile({"type": "object", "allOf": pairs})
    assert constraint.checked_afterwards == ("anyOf",)
    assert [accepts(constraint, {f"a{n}": 1 for n in range(size)}) for size in (9, 8)] == [
        True,
        False,
    ]


def with_null(schema):
    """`nullable` as jsonschema understands it."""
    text = json.dumps(schema).replace(
        '"string", "maxLength": 3, "nullable": true', '["string", "null"], "maxLength": 3'
    )
    return json.loads(text.replace('"dependencies"', '"dependentRequired"'))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_maskable_schema_is_met_at_the_first_attempt(model, seed):
    schema = random_schemas.maskable(random.Random(seed))
    options = [{}, {"rank_fields": True}, {"max_tokens": 4, "on_limit": "close"}][seed % 3]
    result = model.complete("?", schema, temperature=1.0, seed=seed, retries=0, **options)
    assert model.compile(schema).checked_afterwards == ()
    checker = jsonschema.FormatChecker(["date", "ipv4"])
    jsonschema.validate(result.value, with_null(schema), format_checker=checker)


def spellings(document):
    """Its texts with the keys of each object in every order."""
    if isinstance(document, list):
        return [
            "[" + ", ".join(items) + "]" for items in itertools.product(*map(spellings, document))
        ]
    if not isinstance(document, dict):
        return [json.dumps(document, ensure_ascii=False)]
    members = [[f'"{key}": {text}' for text in spellings(value)] for key, value in document.items()]
    orders = (
        order for each in itertools.product(*members) for order in itertools.permutations(each)
    )
    return ["{" + ", ".join(order) + "}" for order in orders]


@pytest.mark.filterwarnings("ignore:the schema has no keyword")
@pytest.mark.parametrize("seed", range(4))
def test_a_random_schema_of_any_keywords_is_judged_as_jsonschema_does(seed):
    chance, compiler = random.Random(seed), Compiler(BYTES)
    for _ in range(30):
        schema = {"allOf": [random_schemas.anything(chance)]}
        is_valid = jsonschema.Draft202012Validator(schema).is_valid
        documents = [random_schemas.document(chance) for _ in range(25)]
        try:
            constraint = compiler.compile(schema, JsonStyle(extra_keys=True))
        except ConstraintError as error:
            assert "nothing can satisfy" in str(error) and not any(map(is_valid, documents)), schema
            continue
        for document in documents:
            texts = spellings(document)
            if is_valid(document):
                assert any(map(constraint.accepts, texts)), (schema, document)
            elif constraint.checked_afterwards:
                assert not constraint.accepts(texts[0]), (schema, document)
            else:
                assert not matches(language_of(constraint).grammar, texts[0].encode()), (
                    schema,
                    document,
                )


def test_a_large_one_of_is_masked_if_it_is_tagged_and_otherwise_checked(model):
    tagged = model.compile({"oneOf": [object_of(tag={"const": n}, x=STRING) for n in range(500)]})
    assert is_masked_in(tagged, {"tag": 499, "x": ""})
    overlapping = model.compile({"oneOf": [{"minimum": n} for n in range(500)]})
    assert overlapping.checked_afterwards == ("oneOf",)
    assert accepts(overlapping, 0) and not accepts(overlapping, 1)


def test_a_chain_of_definitions_that_would_overflow_the_stack_is_refused(model):
    chain = {str(n): {"items": {"$ref": f"#/$defs/{(n + 1) % 2000}"}} for n in range(2000)}
    with pytest.raises(ConstraintError, match="1,000 rules or subschemas"):
        model.compile({"$ref": "#/$defs/0", "$defs": chain})


def test_a_schema_whose_combinations_never_end_is_refused(model, monkeypatch):
    monkeypatch.setattr(limits, "SCHEMA_SECONDS", limits.SCHEMA_SECONDS._replace(most=0.1))
    sizes = 7, 11, 13, 17, 19  # Cycles that line up only after 323,323 steps.
    cycles = {
        f"{size}-{n}": {"items": {"$ref": f"#/$defs/{size}-{(n + 1) % size}"}}
        for size in sizes
        for n in range(size)
    }
    with pytest.raises(ConstraintError, match="seconds of work"):
        model.compile({"allOf": [{"$ref": f"#/$defs/{size}-0"} for size in sizes], "$defs": cycles})
