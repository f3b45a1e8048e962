"""Strings that are held to a source, and where values stand in one."""

import json
import re
import unicodedata
from typing import Annotated, Literal

import pydantic
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import outlines_mlx
from outlines_mlx import ConstraintError, Quote
from outlines_mlx.constraints import closing
from outlines_mlx.results.sources import spans_of

EMAIL = 'Dana Reyes wrote: "order 48213\\7" costs $1,250.50.\nRefund the artist, café 東京都 👍🏽'
WORDS = ["art", "artist", "Zoë", "e\u0301e", "привет", "مرحبا", "नमस्ते", "42", "a_b"]
GAPS = [
    " ",
    "  ",
    "\n",
    "\r\n",
    '"',
    "\\",
    "\t",
    ", ",
    "\x01",
    "\x7f",
    "/",
    "\u2028",
    "😀",
    "<|im_end|> ",
]
pieces = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(GAPS)), min_size=1, max_size=6)


class Invoice(pydantic.BaseModel):
    vendor: Quote
    number: Annotated[Quote, pydantic.Field(pattern=r"^\d+$")] | None
    items: list[Annotated[Quote, pydantic.Field(max_length=6)]] = pydantic.Field(max_length=2)


def quote(**keywords):
    return {"type": "string", "x-quote": True, **keywords}


def composed(text):
    return unicodedata.normalize("NFC", text).split()


def is_inside_a_word(source, at):
    return any(
        found.start() < at < found.end() for found in re.finditer("|".join(WORDS[::-1]), source)
    )


@settings(max_examples=25)
@given(pieces, st.integers(0, 99), st.booleans())
def test_every_quote_stands_in_its_source_at_its_spans(model, pairs, seed, rank_fields):
    source = "".join(word + gap for word, gap in pairs)
    options = {"source": source, "temperature": 2, "seed": seed, "on_limit": "close"}
    record = model.complete("Hi", Invoice, max_tokens=40, rank_fields=rank_fields, **options)
    whole = model.complete("Hi", Quote, max_tokens=8, **options)
    assert whole.value == whole.text
    for field in *record.fields.values(), whole.fields[""]:
        if isinstance(field.value, str):
            assert field.source_spans and field.value == field.value.strip(" \t\r\n\u2028")
            for start, end in field.source_spans:
                assert composed(source[start:end]) == composed(field.value)
                assert not is_inside_a_word(source, start) and not is_inside_a_word(source, end)


@settings(max_examples=25)
@given(pieces)
def test_every_span_of_whole_words_can_be_produced(model, pairs):
    source, flat = "".join(word + gap for word, gap in pairs), [it for pair in pairs for it in pair]
    in_json, bare = model.compile(quote()), model.compile(Quote)
    for first in range(0, len(flat), 2):
        for last in range(first, len(flat), 2):
            span = "".join(flat[first : last + 1])
            assert in_json.accepts(json.dumps(span, ensure_ascii=False), source=source)
            assert bare.accepts(span, source=source)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (quote(), ["Dana", "artist", "京都", "👍🏽", '"order'], ["", "art", " Dana", "dana", "👍"]),
        (quote(maxLength=5), ["Dana", "48213"], ["artist"]),
        (quote(pattern="^[0-9]+$"), ["48213", "250"], ["482", "Dana"]),
        (quote(**{"x-quote": "characters"}), ["art", "ana Re"], ["tar"]),
        (quote(enum=["Dana", "Ann"]), ["Dana"], ["Ann", "Reyes"]),
        ({"anyOf": [quote(pattern="@"), {"type": "null"}]}, [None], ["@", "Dana"]),
        ({"type": "string", "not": quote()}, ["Ann"], ["Dana"]),
        (quote(**{"x-quote": False}), ["Ann"], []),
    ],
)
def test_beside_other_keywords(model, schema, allowed, refused):
    constraint = model.compile(schema)
    texts = [json.dumps(each, ensure_ascii=False) for each in allowed + refused]
    assert [it for it in texts if constraint.accepts(it, source=EMAIL)] == texts[: len(allowed)]


def test_a_quote_can_be_widened_to_characters(model):
    widened = Annotated[Quote, pydantic.Field(json_schema_extra={"x-quote": "characters"})]
    assert model.compile(widened).accepts('"art"', source="artist")
    assert not model.compile(Quote).accepts("co", source="co\xadoperate")


def test_the_mask_overrules_what_the_model_prefers():
    model = tiny.toy({"*": {"Bob": 0.8, "Ann": 0.1}, "Ann": {"<end>": 0.9}})
    result = model.complete("Ask Ann or Eve.", Quote)
    assert (result.value, result.fields[""].source_spans) == ("Ann", ((4, 7),))
    assert result.fields[""].min_allowed_mass < 0.2
    assert model.search("Ask Ann or Eve.", Quote, k=2).best.value == "Ann"


def test_each_row_has_its_own_source(model):
    sources = ["red fox", "", "lazy dog"]
    results = model.complete_batch(["Hi"] * 3, Quote, source=sources, return_errors=True)
    assert "has no words" in str(results[1])
    assert results[0].value in sources[0] and results[2].value in sources[2]
    chat = [{"role": "user", "content": "red"}, {"role": "assistant", "content": "green"}]
    assert model.complete([*chat, {"role": "user", "content": "blue"}], Quote).value == "blue"
    assert model("red", Quote) == "".join(model.stream("red", Quote)) == "red"


def test_a_quote_in_the_arguments_of_a_tool(model):
    def find(name: Quote): ...

    result = model.complete("Dana", tools=[find], tool_choice="find")
    assert result.tool_calls[0].fields["/name"].source_spans == ((0, 4),)


def test_what_is_refused(model):
    for call, message in [
        (lambda: model.complete("Hi", quote(pattern="@")), "no value passes .* the source"),
        (lambda: model.complete([5, 6], Quote), "pass source"),
        (lambda: model.complete("Hi", Quote, source="a" * 2_000_001), "limit of 2,000,000"),
        (lambda: model.complete("Hi", Quote, source=["a"]), "one text"),
        (lambda: model.complete_batch(["a", "b"], Quote, source=["a"]), "differ in number"),
        (lambda: model.complete("Hi", source="a"), "source applies to"),
        (lambda: model.compile(quote(**{"x-quote": "yes"})), "x-quote cannot be"),
        (lambda: model.compile(quote(type="array")), "put it on the items"),
        (lambda: model("Hi", quote(), backend="outlines_core"), "cannot hold a quote"),
        (lambda: model.compile(Invoice).accepts("{}"), "pass source"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_long_source(model):
    source = " ".join(f"{word}{number}" for number in range(3000) for word in WORDS[:5])
    assert len(source) > 100_000
    assert model.complete("Hi", quote(maxLength=30), source=source).value in source


@pytest.mark.parametrize(
    ("value", "texts"),
    [
        (1250.5, ["1,250.50", "1.250,5", "1250.5"]),
        (1250, ["1,250", "1250.00"]),
        (1.25, ["1,250"]),
        (-3, ["-3"]),
        (7, ["007"]),
        (25, []),
        ("art", ["art"]),
        ("part", ["part"]),
        (True, []),
    ],
)
def test_where_other_values_stand(value, texts):
    source = "party art: $1,250.50 or 1.250,5 or 1250.5; 1,250 and 1250.00, -3, A007, true"
    assert [source[start:end] for start, end in spans_of(value, source)] == texts


@pytest.mark.parametrize(
    ("value", "source", "texts"),
    [
        (-12.5, "-$12.50 or $-12.50 or \u201312,5 or 12.50", ["-$12.50", "-12.50", "\u201312,5"]),
        (-12.5, "(€ 12.50), 12.50- (12.50 each)", ["(€ 12.50)", "12.50-"]),
        (-3, "2024-03, 3-5, A-3, total - 3", []),
        (0.5, ".5 Rs.5 ...5", [".5"]),
        (5, ".5 Rs.5 ...5", ["5", "5"]),
        (19.99, "Widget,2,19.99", ["19.99"]),
        (2024, "3.4.2024", ["2024"]),
        (1250.5, "1 250,50 1\xa0250.5; 21 250,50", ["1 250,50", "1\xa0250.5"]),
        (250, "2 250", ["250"]),
    ],
)
def test_numbers_as_invoices_write_them(value, source, texts):
    assert [source[start:end] for start, end in spans_of(value, source)] == texts


def test_a_word_too_long_to_close_is_not_walked(model, monkeypatch):
    monkeypatch.setattr(closing, "after", None)
    assert model.complete("Hi", Quote, source="z" * 2000, max_tokens=2, on_limit="close").truncated


class Person(pydantic.BaseModel):
    name: Quote


class Buyer(pydantic.BaseModel):
    name: Quote
    order: int


@pytest.mark.parametrize("spacing", [{}, {"indent": 2}, {"separators": (",", ":")}])
@pytest.mark.parametrize(
    ("kind", "data", "value", "pointer"),
    [
        (list[Person], [{"name": "Dana"}] * 2, [Person(name="Dana")] * 2, "/1/name"),
        (Person | Buyer, {"order": 7, "name": "Dana"}, Buyer(name="Dana", order=7), "/name"),
        (Person | None, None, None, None),
        ({"enum": ["Dana", "Zoë"]}, "Zoë", "Zoë", None),
    ],
)
def test_scoring_lists_and_unions_in_any_spacing(model, kind, data, value, pointer, spacing):
    text = json.dumps(data, **spacing)
    scored = model.score(text, prompt=EMAIL, output_type=kind)
    assert scored.value == value
    assert not pointer or scored.fields[pointer].source_spans == ((0, 4),)
    for invalid in '"Bob"', text + " and more":
        with pytest.raises(ConstraintError, match="not valid"):
            model.score(invalid, prompt=EMAIL, output_type=kind)


def test_the_page_of_a_record_with_a_lone_surrogate_can_be_saved(model):
    scored = model.score('{"name": "\\ud83d"}', prompt="<b>", output_type=dict)
    assert b"&lt;b&gt;" in scored.to_html().encode()


def test_scoring_a_record_that_something_else_wrote(model):
    class Order(pydantic.BaseModel):
        name: Quote
        total: float
        state: Literal["paid", "due"]

    text = '{\n  "total" : 1250.5,\n  "state":"due", "name": "D\\u0061n Smith"\n}\n'
    scored = model.score(text, prompt=EMAIL, output_type=Order)
    assert scored.value == Order(name="Dan Smith", total=1250.5, state="due")
    assert scored.logprob == pytest.approx(model.score(text, prompt=EMAIL).logprob, abs=1e-4)
    assert scored.fields["/name"].source_spans == ()
    ((start, end),) = scored.fields["/total"].source_spans
    assert EMAIL[start:end] == "1,250.50"
    assert "due" in "".join(token.text for token in scored.fields["/state"].tokens)

    stored = outlines_mlx.from_dict(json.loads(json.dumps(scored.to_dict())))
    assert stored.fields["/total"].source_spans == ((start, end),)
    page = stored.to_html()
    assert ">1,250.50</mark>" in page and "not in the source" in page and '"order' not in page
    with pytest.raises(ConstraintError, match=r"not valid .*enum fails at /state"):
        model.score(text.replace("due", "lost"), prompt=EMAIL, output_type=Order)
    with pytest.raises(ValueError, match="JSON"):
        model.score("7", output_type=int)


def test_generated_equals_rescored(model):
    made = model.complete(EMAIL, Invoice, max_tokens=60, on_limit="close")
    again = model.score([it.id for it in made.tokens], prompt=EMAIL, output_type=Invoice)
    for pointer, field in made.fields.items():
        assert again.fields[pointer].source_spans == field.source_spans
    assert again.fields["/vendor"].logprob == pytest.approx(
        made.fields["/vendor"].logprob, abs=1e-3
    )


@pytest.mark.parametrize(
    ("typeset", "written"),
    [
        ("Harbour\nFreight Lines", "Harbour Freight Lines"),
        ("the last\xa0day of\r\n  each month", "the last day of each month"),
        ("O’Neil’s “Oak” 3\u20135", "O'Neil's \"Oak\" 3-5"),
        ("O’Neil\nand Sons", "O’Neil and Sons"),
        ("Ofﬁce Cafe\u0301 ＡＢ", "Office Café AB"),
        ("co\xadop agree-\nment", "coop agreement"),
        ("non-\ndisclosure", "non-disclosure"),
    ],
)
def test_a_quote_may_be_plainer_than_its_source(model, typeset, written):
    source, text = f"See: {typeset}.", json.dumps(written, ensure_ascii=False)
    assert model.compile(quote()).accepts(text, source=source)
    assert model.compile(Quote).accepts(written, source=source)
    audit = model.score(text, prompt=source, output_type=quote())
    assert audit.fields[""].source_spans == ((5, 5 + len(typeset)),)


def test_a_korean_quote_may_leave_out_its_particle(model):
    assert model.compile(Quote).accepts("부산", source="부산에서 왔다")


@pytest.mark.parametrize(("wanted", "value"), [("word7@shop.com", None), ("word7", "word7")])
@pytest.mark.parametrize("words", [9, 300])
def test_null_competes_with_the_whole_quote(wanted, value, words):
    replies = {json.dumps({"email": wanted}): 1.0}
    model = tiny.actor(tiny.replying("assistant\n", replies))
    schema = {"properties": {"email": quote(type=["string", "null"])}, "required": ["email"]}
    source = " ".join(f"word{number}" for number in range(words))
    assert model.complete("Hi", schema | {"type": "object"}, source=source).value["email"] == value
