"""Programs written for Outlines 1.x and 0.x."""

import dataclasses
import datetime
import enum
import functools
import json
import subprocess
import sys
import typing
from typing import Literal

import genson
import interegular
import mlx.core as mx
import mlx_lm
import outlines
import pytest
import tiny
from outlines import types
from outlines.backends import get_regex_logits_processor
from outlines.generator import SteerableGenerator
from outlines.processors import OutlinesLogitsProcessor
from pydantic import BaseModel, Field

import outlines_mlx
from outlines_mlx import ConstraintError

CLOSE = {"max_tokens": 24, "on_limit": "close"}


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    old: bool


@dataclasses.dataclass
class Point:
    x: int


class Flags(typing.TypedDict):
    on: bool


class Colour(enum.Enum):
    RED = "red"
    ONE = 1


def book(city: Literal["Oslo", "Rome"], window: bool):
    raise NotImplementedError


def builder():
    schema = genson.SchemaBuilder()
    schema.add_object({"on": True})
    return schema


@pytest.mark.parametrize(
    ("output_type", "text", "value"),
    [
        (int, "-12", -12),
        (float, "1.5", 1.5),
        (bool, "True", True),
        (str, '"a b"', "a b"),
        (datetime.date, "2024-02-29", datetime.date(2024, 2, 29)),
        (datetime.time, "23:59:01", datetime.time(23, 59, 1)),
        (datetime.datetime, "2024-01-02 03:04:05", datetime.datetime(2024, 1, 2, 3, 4, 5)),
        (typing.NewType("Id", int), "7", 7),
        (Literal["New York", "New York City"], "New York", "New York"),
        (Literal["New York", "New York City"], "New York City", "New York City"),
        (Literal["日本語", "😀 yes"], "😀 yes", "😀 yes"),
        (Colour, "1", 1),
        (int | None, "None", None),
        (int | datetime.date, "2024-02-29", datetime.date(2024, 2, 29)),
        (list[int], "[1, 22]", [1, 22]),
        (list[Literal["a", "ab"]], '["ab", "a"]', ["ab", "a"]),
        (list[Colour], '["red", 1]', ["red", 1]),
        (tuple[int, bool, str], '(1, False, ", ")', (1, False, ", ")),
        (tuple[float, ...], "(1, 2.5)", (1.0, 2.5)),
        (dict[str, list[int]], '{"a":[1], "b":[2, 3]}', {"a": [1], "b": [2, 3]}),
        (dict[int, bool], '{"1":True}', {1: True}),
        (dict, '{"a": [true]}', {"a": [True]}),
        (list[dict], '[{"a": null}, {}]', [{"a": None}, {}]),
        (Pet, '{"kind": "cat", "old": true}', Pet(kind="cat", old=True)),
        (Pet | None, "None", None),
        (Pet | Point, '{"x": 1}', Point(1)),
        (list[Point], '[{"x": 1}, {"x": 2}]', [Point(1), Point(2)]),
        (Point, '{"x": 1}', Point(1)),
        (Flags, '{"on": false}', {"on": False}),
        (book, '{"city": "Oslo", "window": true}', {"city": "Oslo", "window": True}),
        (builder(), '{"on": true}', {"on": True}),
        (types.JsonSchema({"type": "boolean"}), "true", True),
        ("id-" + types.digit.exactly(2) + types.optional("!"), "id-42", "id-42"),
        ("pet: " + types.JsonSchema(Point), 'pet: {"x": 1}', 'pet: {"x": 1}'),
        (list[types.hex_color], "[#fff, #000]", "[#fff, #000]"),
        (types.CFG('start: "(" start ")" | NUMBER\n%import common.NUMBER'), "((4))", "((4))"),
        (types.CFG('root ::= "a" [0-9]+'), "a12", "a12"),
    ],
)
def test_every_output_type(model, output_type, text, value):
    constraint = model.compile(output_type)
    assert constraint.accepts(text) and not constraint.accepts("?" + text)
    parsed = constraint._language.parse(text)
    assert (parsed, type(parsed)) == (value, type(value))

    options = CLOSE | {"temperature": 1.0, "seed": 0}
    output = model("Go.", output_type, **options)
    assert constraint.accepts(output)
    assert outlines.Generator(model, output_type)("Go.", **options) == output
    assert "".join(model.stream("Go.", output_type, **options)) == output
    assert model.batch(["Go.", "Stop."], output_type, **options)[0] == output


def test_lists_and_unions_of_json_types_have_fields(model):
    eager = tiny.toy({"*": {"[": 0.5}, "[": {"{": 0.9}})
    assert "/0/kind" in outlines.generate.json(eager, list[Pet]).complete("?", **CLOSE).fields
    assert model.complete("?", Pet | Point, rank_fields=True, **CLOSE).fields[""].value


@pytest.mark.parametrize("rank_fields", [False, True])
@pytest.mark.parametrize("first", ["{", "None"])
def test_an_optional_model_has_fields_unless_it_is_none(first, rank_fields):
    model = tiny.toy({"?": {first: 0.9}, "*": {"cat": 0.4, "true": 0.4}})
    result = model.complete("?", Pet | None, rank_fields=rank_fields)
    stored = outlines_mlx.from_dict(result.to_dict())
    if first == "None":
        assert (result.value, result.fields, stored.value) == (None, {}, None)
    else:
        assert result.value == Pet(kind="cat", old=True) == Pet(**stored.value)
        assert result.fields["/kind"].value == stored.fields["/kind"].value == "cat"


def test_typed_dicts_of_the_standard_library_may_be_nested(model):
    class Panel(typing.TypedDict):
        rows: typing.Annotated[list[Flags], Field(max_length=1)]
        main: typing.NotRequired[Flags | None]

    constraint = model.compile(Panel)
    assert constraint.accepts('{"rows": [{"on": true}], "main": null}')
    assert constraint.accepts('{"rows": []}')
    assert not constraint.accepts('{"rows": [{"on": true}, {"on": true}]}')
    assert not constraint.accepts('{"rows": [], "main": {"on": 1}}')
    assert model.compile(list[Flags]).accepts('[{"on": true}]')


def test_every_built_in_pattern_but_the_one_with_lookaheads_generates(model):
    built_in = {name: term for name, term in vars(types).items() if isinstance(term, types.Regex)}
    with pytest.raises(ConstraintError, match="lookahead"):
        model.compile(built_in.pop("isbn"))
    assert len(built_in) > 20
    for term in built_in.values():
        assert term.matches(model("Go.", term, max_tokens=6, on_limit="close"))


@pytest.mark.parametrize("backend", [None, "llguidance", "outlines_core"])
def test_outputs_that_the_stock_backend_loses_are_reachable(backend):
    model = tiny.toy(
        {"?": {"1": 0.5, "😀": 0.3}, "1": {".": 0.9}, ".": {"5": 0.9}, "*": {"<end>": 0.9}}
    )
    assert outlines.Generator(model, float, backend)("?") == "1.5"
    assert outlines.Generator(model, Literal["日本語", "😀"], backend)("?") == "😀"
    assert Pet.model_validate_json(model("?", Pet, backend))


def test_a_program_that_names_xgrammar_runs_and_is_told(model):
    with pytest.warns(UserWarning, match="llguidance computes its masks"):
        assert model("?", Pet, "xgrammar") == model("?", Pet)


def test_an_impossible_date_is_tried_again():
    table = {"?": {"2023": 0.9}, "-": {"02": 0.9, "30": 0.05, "28": 0.04}, "02": {"-": 0.9}}
    model = tiny.toy(table | {"2023": {"-02-": 0.9}, "-02-": {"30": 0.6, "28": 0.3}})
    assert model.complete("?", datetime.date).value == datetime.date(2023, 2, 28)


def test_applications_templates_and_chats(model):
    application = outlines.Application(outlines.Template.from_string("Is {{ x }} old?"), bool)
    assert application(model, {"x": "Rex"}) == model("Is Rex old?", bool)
    chat = outlines.inputs.Chat([{"role": "user", "content": "Is Rex old?"}])
    assert model(chat, Pet) == model("Is Rex old?", Pet)


class Alphabet(OutlinesLogitsProcessor):
    """Spells a, b, c... by counting its own calls."""

    def __init__(self, model):
        super().__init__(model.tensor_library_name)
        self.vocabulary = model.tokenizer.vocabulary

    def reset(self):
        self.calls = 0

    def process_logits(self, input_ids, logits):
        self.calls += 1
        wanted = self.vocabulary[chr(ord("a") + self.calls - 1)]
        return mx.where(mx.arange(logits.shape[-1]) == wanted, logits, -mx.inf)


def test_a_custom_processor_sees_every_step_of_every_row(model):
    generator = outlines.Generator(model, processor=Alphabet(model))
    assert generator("?", max_tokens=3) == "abc"
    assert generator.batch(["?", "!"], max_tokens=2) == ["ab", "ab"]
    assert model.mlx_tokenizer.pad_token is None


@pytest.mark.parametrize("backend", ["llguidance", "outlines_core"])
def test_stock_processors_work_without_metal(backend):
    model = tiny.model()
    processor = get_regex_logits_processor(backend, model, "[0-9]{3}")
    outputs = outlines.Generator(model, processor=processor).batch(["?", "!"])
    assert all(len(text) == 3 and text.isdigit() for text in outputs)


def test_our_processor_works_in_mlx_lm_whose_objects_are_unharmed(model):
    processor = outlines.Generator(model, types.regex("[0-9]{3}")).logits_processor
    text = mlx_lm.generate(
        model.model, model.mlx_tokenizer, "hi", logits_processors=[processor], max_tokens=3
    )
    assert text[:3] == model("hi", types.regex("[0-9]{3}"), chat=False)


def test_other_models_take_the_stock_path():
    stock = outlines.from_mlxlm(tiny.network(), tiny.model().mlx_tokenizer)
    generator = outlines.Generator(stock, int)
    assert type(generator) is SteerableGenerator
    assert type(generator.logits_processor).__name__ == "OutlinesCoreLogitsProcessor"
    assert outlines.generate.choice(stock, ["a", "b"])("?") in ("a", "b")
    with pytest.raises(TypeError, match=r"must be the model.*MLX models"):
        outlines.generate.text(object())


def test_the_private_names_that_are_relied_on_still_exist(model):
    assert model.mlx_tokenizer._tokenizer.backend_tokenizer
    assert set(vars(SteerableGenerator(model, None))) == {"model", "logits_processor"}


@pytest.mark.parametrize("first", ["import outlines_mlx", "import outlines, outlines_mlx"])
def test_every_form_of_import_finds_the_modules_of_outlines_0(first):
    program = f"""{first}
import outlines
assert outlines.samplers is outlines_mlx.samplers
from outlines import generate
from outlines.generate import choice
from outlines.samplers import greedy
import outlines.generate as again
assert generate is again is outlines_mlx.generate and choice is generate.choice
assert not hasattr(outlines, "nothing")"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_every_form_of_schema_in_generate_json(model):
    json_of = functools.partial(outlines.generate.json, model)
    pet = json_of(Pet)("?")
    assert isinstance(pet, Pet)
    for schema in (Pet.model_json_schema(), json.dumps(Pet.model_json_schema())):
        assert json_of(schema)("?") == pet.model_dump()
    assert set(json_of(book)("?")) == {"city", "window"}
    assert json_of(builder())("?") in ({"on": True}, {"on": False})
    assert json_of(Colour).complete("?").text in ('"red"', "1")
    tools = enum.Enum("Tools", {"book": enum.member(functools.partial(book))})
    assert set(json_of(tools)("?")) == {"city", "window"}
    assert " " not in json_of(Pet, whitespace_pattern="").complete("?").text
    with pytest.raises(ConstraintError, match="not JSON"):
        json_of("{")


def test_the_other_generators_of_outlines_0(model):
    generate = outlines.generate
    assert generate.choice(model, Colour)("?") in ("red", 1)
    assert isinstance(generate.format(model, float)("?", 4, on_limit="close"), float)
    assert generate.cfg(model, 'start: "a" ("b" | "c")')("?") in ("ab", "ac")
    assert generate.fsm(model, interegular.parse_pattern("é[12]").to_fsm())("?") in ("é1", "é2")
    assert generate.text(model)("?", 5) == model("?", max_tokens=5)
    assert generate.regex(model, r"\d{4}")("?").isascii()


def test_the_shapes_of_prompts_and_samples(model):
    digits = outlines.generate.regex(model, r"\d{6}", outlines.samplers.multinomial(3, top_k=50))
    samples = digits("?", seed=1)
    assert len(set(samples)) == 3
    assert digits(["?", "!"], seed=1)[0] == samples
    assert [each.text for each in digits.complete("?", seed=1)] == samples
    assert ["".join(each) for each in zip(*digits.stream("?", seed=1), strict=True)] == samples
    single = outlines.generate.regex(model, r"\d{6}", outlines.samplers.greedy())
    assert single(["?"]) == [single("?")] == ["".join(single.stream("?"))]
    assert single([{"role": "user", "content": "?"}]) == single("?") and single([]) == []
    assert [len(each) for each in single.rank(["?", "!"], k=2, budget=30)] == [2, 2]


@pytest.mark.parametrize("rule", ['"a" <|im_end|>', '("x" | <|im_end|>) "a"', '<[0-5]> "a"'])
def test_a_grammar_cannot_end_the_output_before_it_is_whole(model, rule):
    with pytest.raises(ConstraintError, match="names an end token"):
        model("?", types.CFG(f"start: {rule}"))


def test_a_token_in_a_grammar_is_never_taken_for_a_byte(model):
    assert model.search("?", types.CFG('start: "a" <[1]>'), k=1).best.text == "a<|im_start|>"
    tags = types.CFG('start: "<" /<[0-9]>/ /[a-z]{30}/  // <[1]>')
    assert model.compile(tags).accepts(model("?", tags, max_tokens=2, on_limit="close"))


def test_what_cannot_be_an_output_type_is_named(model):
    with pytest.raises(ConstraintError, match="unsupported output type"):
        model("?", bytes)
    with pytest.raises(ConstraintError, match="bad grammar"):
        model("?", types.CFG("start: missing"))
    with pytest.raises(ValueError, match="backend"):
        model("?", int, "nothing")
    with pytest.raises(ConstraintError, match="bad GBNF grammar: the rule 'missing'"):
        model("?", types.CFG("root ::= missing"))
    for not_json in (int, ["a", "b"]):
        with pytest.raises(ValueError, match="JSON output types only"):
            model.compile(not_json, extra_keys=True)
    with pytest.raises(ValueError, match="samples"):
        outlines_mlx.samplers.multinomial(0)
