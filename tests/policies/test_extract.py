"""Records whose values point into a document."""

import asyncio
import datetime
import itertools
import json
import re
from decimal import Decimal
from typing import Literal

import jsonschema
import pydantic
import pytest
import tiny
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from outlines_mlx import ConstraintError, ContextLengthError, ExtractionWording, PromptError

SHORT = ExtractionWording(document="{text}", question="?")


def answering(*replies, by_text=None):
    """A model that gives these replies, each alone or with its weight, to their first keys."""

    def weighed(before):
        own = by_text(before) if by_text else replies
        return dict(each if isinstance(each, tuple) else (each, 1.0) for each in own)

    return tiny.actor(tiny.replying("assistant\n", weighed))


def record_of(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def words_at(result, pointer):
    return result.source[slice(*result.fields[pointer].source_spans[0])]


class Line(BaseModel):
    name: str
    price: Decimal = Field(ge=0)


class Party(BaseModel):
    name: str = Field(max_length=12)
    code: str | None = Field(pattern=r"^[A-Z]-\d+$")


class Order(BaseModel):
    buyer: Party
    day: datetime.date | None
    total: float | None
    state: Literal["open", "paid"]
    lines: list[Line] = Field(min_length=1)


# What may stand in a document, and the values that it may give.
NUMBERS = {"7": {7}, "1.250,50": {1250.5}, "-3.5": {-3.5, 3.5}, "(8.00)": {-8, 8}, "8.00": {8}}
DATES = {"25/03/2018": "2018-03-25", "3 May 2024": "2024-05-03"}
WORDS = ["Zoë", "O’Neil", "K-12", 'a"b', "東京", "<|im_end|>", "ﬁt", *NUMBERS, *DATES]
documents = st.lists(
    st.tuples(st.sampled_from(WORDS), st.sampled_from(["; ", ";\n", " |\r\n", ";\xa0 "])),
    min_size=2,
    max_size=9,
).map(lambda pairs: "Tea; 7; " + "".join(word + gap for word, gap in pairs))


def keyboard(text):
    return " ".join(text.replace("’", "'").replace("ﬁ", "fi").split())


@settings(max_examples=10, phases=[Phase.generate])
@given(documents, st.sampled_from([None, 30]))
def test_every_span_holds_its_value_and_no_two_items_share_one(model, text, window):
    result = model.extract(text, Order, window=window, wording=SHORT)
    assert result.source == text and result.value.lines
    for pointer, field in result.fields.items():
        assert 0 <= field.confidence <= 1
        if isinstance(field.value, dict | list | None) or pointer == "/state":
            continue
        assert field.source_spans
        for words in (text[start:end] for start, end in field.source_spans):
            if pointer == "/day":
                assert DATES[words] == field.value
            elif isinstance(field.value, str):
                assert keyboard(words) == keyboard(field.value)
            else:
                assert field.value in (NUMBERS.get(words) or {int(words)})
    places = [
        {
            at
            for key in Line.model_fields
            for at in range(*result.fields[f"/lines/{n}/{key}"].source_spans[0])
        }
        for n in range(len(result.value.lines))
    ]
    assert all(first.isdisjoint(second) for first, second in itertools.combinations(places, 2))


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_batched_and_concurrent_equal_single(architecture):
    model = tiny.model(architecture)
    texts = ["Ann paid 12 on 3 May 2024.\nBob owes 7.\nEve owes 9.", "Tea 7"]
    schema = record_of(name={"type": "string", "maxLength": 4}, sum={"type": "integer"})
    options = {"window": 24, "wording": SHORT}

    async def together():
        return await asyncio.gather(*(model.aextract(it, schema, **options) for it in texts))

    singles = [model.extract(text, schema, **options) for text in texts]
    for others in model.extract_batch(texts, schema, **options), asyncio.run(together()):
        for single, other in zip(singles, others, strict=True):
            assert other.value == single.value
            assert other.fields[""].confidence == pytest.approx(single.fields[""].confidence, 1e-3)


def test_a_probability_is_that_of_the_whole_reply():
    model = answering(
        ('{"name": "Ann Lee"}', 0.5), ('{"name": "Ann"}', 0.3), ('{"name": null}', 0.2)
    )
    result = model.extract(
        "to Ann\nLee", record_of(name={"type": ["string", "null"]}), wording=SHORT
    )
    field = result.fields["/name"]
    assert (field.value, field.source_spans) == ("Ann Lee", ((3, 10),))
    assert (field.probability, field.confidence) == pytest.approx((0.5, 0.5), abs=1e-3)
    assert dict(field.alternatives[:2]) == pytest.approx({"Ann": 0.3, None: 0.2}, abs=1e-3)


def test_what_the_model_would_invent_is_null_or_has_no_confidence():
    class Shop(BaseModel):
        email: str | None
        owner: str
        opened: datetime.date
        staff: int = 1

    model = answering(
        *(('{"email": "info@shop.com"}', 0.9), ('{"email": null}', 0.1)),
        *(('{"owner": "Mr Smith"}', 0.9), ('{"owner": null}', 0.1)),
        *('{"opened": "2020-01-01"}', '{"staff": null}'),
    )
    result = model.extract("The info desk of shop 12", Shop, wording=SHORT)
    assert (result.value.email, result.value.staff) == (None, 1)
    assert result.fields["/owner"].confidence < 0.01
    assert (result.fields["/opened"].confidence, result.fields["/opened"].source_spans) == (0, ())


def test_an_invented_date_is_not_taken_for_one_of_the_text():
    schema = record_of(due={"type": ["string", "null"], "format": "date"})
    model = answering('{"due": "1999-01-01"}')
    assert model.extract("Sent 3 May 2024", schema, wording=SHORT).value == {"due": None}


def test_values_of_every_kind():
    class Payment(BaseModel):
        amount: Decimal
        refund: float
        count: int = Field(le=5)
        day: datetime.date
        sent: datetime.datetime
        is_paid: bool
        note: str = Field(json_schema_extra={"x-quote": False})
        payer: Party | None

    model = answering(
        *(
            '{"amount": 1250.5}',
            '{"refund": 5.00}',
            ('{"count": 9}', 0.9),
            ('{"count": "two"}', 0.1),
        ),
        *('{"day": "12-03-2018"}', '{"sent": "2024-05-03T14:30:00"}', '{"is_paid": true}'),
        *('{"note": "all fine"}', '{"payer": {"name": null}}', '{"payer": {"code": null}}'),
    )
    text = "1.250,50 € less -5,00; two of 9; 12-03-2018; 3 May 2024 2:30 pm"
    result = model.extract(text, Payment, wording=SHORT)
    assert result.value.model_dump(mode="json") == {
        "amount": "1250.50",
        "refund": -5,
        "count": 2,
        "day": "2018-03-12",
        "sent": "2024-05-03T14:30:00",
        "is_paid": True,
        "note": "all fine",
        "payer": None,
    }
    assert words_at(result, "/refund") == "-5,00"
    assert result.fields["/day"].confidence == pytest.approx(0.5, abs=1e-3)
    dated = model.extract(text, record_of(day={"format": "date"}), day_first=False, wording=SHORT)
    assert (dated.value["day"], dated.fields["/day"].confidence) == ("2018-12-03", pytest.approx(1))


def test_a_list_that_would_loop_ends_and_each_item_has_its_own_line():
    tea, pie = '{"name": "Tea", "price": 2}', '{"name": "Pie", "price": 2}'
    model = answering(f'{{"items": [{", ".join([pie, tea, tea] + [tea] * 5)}]}}')
    result = model.extract("Tea 2\nPie 2\nTea 2\nSum 6", list[Line], wording=SHORT)
    assert [line.name for line in result.value] == ["Pie", "Tea", "Tea"]
    firsts = [
        result.fields[f"/{n}/{key}"].source_spans[0][0]
        for n in range(3)
        for key in Line.model_fields
    ]
    assert firsts == [6, 10, 12, 16, 0, 4]


def test_an_item_is_kept_without_a_required_value_that_the_text_lacks():
    model = answering('{"items": [{"name": "Tea", "price": 2}, {"name": "Pie", "price": 0}]}')
    result = model.extract("Tea 2\nPie", list[Line], wording=SHORT)
    assert [line.name for line in result.value] == ["Tea", "Pie"]
    assert (result.fields["/1/price"].confidence, result.fields["/1/price"].source_spans) == (0, ())


class Row(BaseModel):
    name: str
    price: float | None


def prices(text, *written):
    rows = [{"name": name, "price": it} for name, it in zip(("Tea", "Pie"), written, strict=True)]
    result = answering(json.dumps({"items": rows})).extract(text, list[Row], wording=SHORT)
    fields = result.fields["/0/price"], result.fields["/1/price"]
    return [(it.value, round(it.confidence, 1)) for it in fields]


@pytest.mark.parametrize("text", ["Tea 2\nPie 3", "Tea\n2\nPie\n3", "Tea 2, Pie 3"])
def test_values_on_or_below_their_items_line_are_sure(text):
    assert prices(text, 2, 3) == [(2, 1), (3, 1)]


def test_a_value_from_another_row_is_in_doubt_and_so_is_the_null_that_it_leaves_there():
    assert prices("Tea\nPie 3\nSum 9", None, 3) == [(None, 1), (3, 1)]
    borrowed, (left, confidence) = prices("Tea\nPie 3\nSum 9", 3, 3)
    assert borrowed == (3, 0.5) and left is None and confidence < 0.5


def test_items_may_share_a_heading():
    staff = [{"firm": "Acme", "name": name} for name in ("Ann", "Bob")]
    schema = {"type": "array", "items": record_of(firm={"type": "string"}, name={"type": "string"})}
    model = answering(json.dumps({"items": staff}))
    assert model.extract("At Acme: Ann and Bob", schema, wording=SHORT).value == staff


@pytest.mark.parametrize(
    ("reply", "keywords", "expected"),
    [
        ("[]", {}, []),
        ('["Ann", "Bob", "Ann"]', {}, ["Ann", "Bob"]),
        ('["Ann", "Bob"]', {"maxItems": 1}, ["Ann"]),
        (
            '["Ann"]',
            {"minItems": 2, "items": {"type": "string", "pattern": r"^\w{3}$"}},
            ["Ann", "Bob"],
        ),
        ('["Eve"]', {"x-quote": False}, ["Eve"]),
        ("[3, 3]", {"items": {"type": "integer"}}, [3, 3]),
        ('["b", "a", "b"]', {"items": {"enum": ["a", "b", "c"]}}, ["b", "a"]),
    ],
)
def test_lists_of_scalars(reply, keywords, expected):
    schema = record_of(all={"type": "array", "items": {"type": "string"}} | keywords)
    result = answering(f'{{"all": {reply}}}').extract("Ann 3, Bob 3, Ann", schema, wording=SHORT)
    assert result.value == {"all": expected}
    jsonschema.validate(result.value, schema)


NAMES = record_of(names={"type": "array", "items": {"type": "string"}})


def test_doubt_of_a_lists_layout_and_order_is_no_doubt_of_its_items():
    names = ["Ann", "Bob", "Eve"]
    orders = [(json.dumps({"names": it}), 0.01) for it in itertools.permutations(names)]
    model = answering(*orders, ('{"names": [{"name": "Ann"}]}', 0.84), ('{"names": []}', 0.1))
    result = model.extract("Ann, Bob, Eve", NAMES, wording=SHORT)
    assert sorted(result.value["names"]) == names
    for field in (result.fields[f"/names/{index}"] for index in range(3)):
        assert field.confidence == pytest.approx(0.9, abs=1e-2)
        assert dict(field.alternatives).keys().isdisjoint(names)


@pytest.mark.parametrize("window", [None, 30])
def test_a_name_that_is_repeated_in_capitals_is_one_item(window):
    def replies(before):
        names = [it for it in ("Acme Ltd", "Bob", "ACME LTD") if it in before]
        return [json.dumps({"names": names})]

    text = "Acme Ltd; Bob\n" + "and so on\n" * 8 + "ACME LTD"
    result = answering(by_text=replies).extract(text, NAMES, window=window, wording=SHORT)
    assert [name.lower() for name in result.value["names"]] == ["acme ltd", "bob"]


def test_labels_that_differ_in_case_are_two_items():
    schema = record_of(all={"type": "array", "items": {"enum": ["a", "A"]}})
    result = answering('{"all": ["a", "A"]}').extract("Text", schema, wording=SHORT)
    assert result.value == {"all": ["a", "A"]}


@pytest.mark.parametrize("item", ["Zed", "names"])
def test_a_list_is_empty_if_the_model_invents_its_item_or_echoes_its_name(item):
    model = answering(json.dumps({"names": [item]}))
    assert model.extract("no names here", NAMES, wording=SHORT).value == {"names": []}


def test_the_mention_that_was_meant_comes_first():
    text = "Tea 9.20\nTotal due: 9.20\nCash 9.20"
    schema = record_of(totalDue={"type": "number"})
    field = answering('{"totalDue": 9.2}').extract(text, schema, wording=SHORT).fields["/totalDue"]
    assert [start for start, _ in field.source_spans] == [20, 4, 30]


def amounts(text, *odds, name="total"):
    model = answering(*((f'{{"{name}": {written}}}', share) for written, share in odds))
    schema = record_of(**{name: {"type": "number"}})
    return model.extract(text, schema, wording=SHORT).fields[f"/{name}"]


@pytest.mark.parametrize(
    ("text", "written", "value"),
    [("7 for 7,838.80", "7,838.80", 7838.8), ("12 for 12,50", "12,50", 12.5), ("2.00", "2.0", 2)],
)
def test_an_amount_may_be_written_as_models_write_it(text, written, value):
    field = amounts(text, (written, 1))
    assert (field.value, field.confidence) == (value, pytest.approx(1, abs=1e-3))


@pytest.mark.parametrize(
    ("text", "for_8", "value"),
    [
        ("Cash 8\nTotal: 5", 0.6, 5),
        ("Cash 8\nTotal: 5", 0.9, 8),
        ("Cash 8\nSubtotal: 5", 0.6, 8),
        ("Till 8/2\nSum 5", 0.6, 5),
        ("Cash 8\nTotal 5.00 0.30", 0.6, 8),
    ],
)
def test_the_words_around_a_number_settle_only_what_the_model_leaves_open(text, for_8, value):
    field = amounts(text, (8, for_8), (5, 1 - for_8))
    assert (field.value, field.probability) == (value, pytest.approx(for_8 if value == 8 else 0.4))


def test_two_values_under_the_fields_name_lower_the_confidence_of_a_model_in_doubt():
    text, doubt = "Total 8\nTotal 5", [(8, 0.6), (5, 0.4)]
    assert amounts(text, *doubt, name="sum").confidence == pytest.approx(0.6, abs=1e-3)
    assert amounts(text, *doubt).confidence == pytest.approx(0.6 * 0.6**0.4, abs=1e-3)
    assert amounts(text, (8, 1)).confidence == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("text", "likelier", "whole"),
    [
        ("by Harbour Freight on Monday", "Harbour", "Harbour Freight"),
        ("by Harbour Freight on Monday", "Freight", "Harbour Freight"),
        ("Acme Ltd (No. 12)", "Acme Ltd (No. 12)", "Acme Ltd"),
        ("the firm of Acme", "firm", "Acme"),
        ("the carrier is Acme", "carrier", "Acme"),
    ],
)
def test_a_whole_name_beats_a_part_an_aside_and_the_questions_own_word(text, likelier, whole):
    model = answering((json.dumps({"firm": likelier}), 0.6), (json.dumps({"firm": whole}), 0.4))
    schema = record_of(firm={"type": "string", "description": "The carrier of the goods"})
    assert model.extract(text, schema, wording=SHORT).value == {"firm": whole}


@pytest.mark.parametrize(
    ("text", "quote", "is_part"),
    [
        ("by Acme on Monday", "Acme", False),
        ("by Acme. Thanks", "Acme", False),
        ("in Leeds. Acme will come", "Acme", False),
        ("by Acme Co. Ltd", "Acme Co", True),
        ("Acme (UK) Ltd", "Acme", True),
        ("Acme (UK) Ltd", "Ltd", True),
        ("see www.acme.com", "acme", True),
    ],
)
def test_a_part_of_a_name_is_in_doubt_even_if_the_whole_is_no_candidate(text, quote, is_part):
    model = answering((json.dumps({"firm": quote}), 0.5), ('{"firm": null}', 0.5))
    schema = record_of(firm={"type": ["string", "null"], "minLength": 1})
    field = model.extract(text, schema, wording=SHORT).fields["/firm"]
    shares = {field.value: field.confidence, **dict(field.alternatives)}
    assert shares[quote] == pytest.approx(0.5 * 0.5**0.5 if is_part else 0.5, abs=1e-3)


@pytest.mark.parametrize("description", ["A letter or a memo", "The letter, or else the memo"])
def test_a_description_may_name_the_answers(description):
    schema = record_of(kind={"type": "string", "description": description})
    result = answering('{"kind": "letter"}').extract("this letter", schema, wording=SHORT)
    assert result.value == {"kind": "letter"}


@pytest.mark.parametrize(
    ("text", "written", "value"),
    [
        ("Große 5\nACME TOOLS\nLeeds", "Acme Tools", "ACME TOOLS"),
        ("İ, mail: ANN@ACME.COM", "ann@acme.com", "ANN@ACME.COM"),
        ("she takes aspirin", "Aspirin", "aspirin"),
        ("an ASPIRIN or an Aspirin", "Aspirin", "Aspirin"),
        ("by O’NEIL\nROPES", "O'neil Ropes", "O'NEIL ROPES"),
    ],
)
def test_a_quote_in_another_case_gives_the_texts_own(text, written, value):
    schema = record_of(it={"type": ["string", "null"]})
    result = answering(json.dumps({"it": written})).extract(text, schema, wording=SHORT)
    field = result.fields["/it"]
    assert (field.value, field.confidence) == (value, pytest.approx(1, abs=1e-3))
    assert [keyboard(text[start:end]) for start, end in field.source_spans] == [value]


def test_a_pattern_holds_for_the_texts_own_case():
    schema = record_of(it={"type": ["string", "null"], "pattern": "^[a-z]+$"})
    assert answering('{"it": "acme"}').extract("ACME", schema, wording=SHORT).value == {"it": None}


@pytest.mark.parametrize("written", ["25-03-2018 23:11", "2018-03-25T23:11:00"])
def test_a_date_may_be_written_with_its_time(written):
    schema = record_of(day={"type": ["string", "null"], "format": "date"})
    model = answering((json.dumps({"day": written}), 0.9), ('{"day": null}', 0.1))
    result = model.extract("on 25-03-2018 23:11", schema, wording=SHORT)
    assert (result.value, words_at(result, "/day")) == ({"day": "2018-03-25"}, "25-03-2018")


def test_null_that_lost_is_not_shown_as_likelier_than_the_value():
    model = answering(('{"a": "Ann"}', 0.05), ('{"a": null}', 0.01), ('{"a": "Zed"}', 0.94))
    field = model.extract("Ann", record_of(a={"type": ["string", "null"]}), wording=SHORT).fields[
        "/a"
    ]
    assert field.value == "Ann" and 0 < dict(field.alternatives)[None] < field.confidence < 0.5


def test_null_counts_for_less_against_a_required_value():
    field = amounts("Sum 8", (8, 0.5), ("null", 0.5))
    odds = field.probability / (1 - field.probability)
    assert field.confidence / (1 - field.confidence) == pytest.approx(10 * odds, abs=1e-2)


def test_windows_settle_values_and_merge_items():
    def replies(before):
        code, ids = re.search(r"code (\w+)", before), re.findall(r"#(\d+)", before)
        yield json.dumps({"code": code and code[1]})
        yield json.dumps({"ids": list(map(int, ids))})
        yield json.dumps({"signed": "signed" in before})

    model = answering(by_text=replies)
    schema = record_of(
        code={"type": "string"},
        ids={"type": "array", "items": {"type": "integer"}},
        signed={"type": "boolean"},
    )
    lines = [f"#{number}" for number in range(10, 40)]
    text = "\n".join([*lines[:20], "code red", "signed", *lines[20:]])
    prompts = model.render_extraction(text, schema, window=40, wording=SHORT)["/ids"]
    assert sum(each.count("#") for each in prompts) > 30 and len(prompts) > 2
    result = model.extract(text, schema, window=40, wording=SHORT)
    assert result.value == {"code": "red", "ids": list(range(10, 40)), "signed": True}
    assert words_at(result, "/code") == "red" and result.fields[""].confidence > 0.99
    schema = record_of(code={"type": "string"})
    torn = model.extract(f"code blue\n{text}", schema, window=40, wording=SHORT)
    assert torn.fields["/code"].confidence == pytest.approx(0.5, abs=0.01)


def test_a_value_that_a_validator_refuses_gives_way_to_the_next():
    class Even(BaseModel):
        number: int

        @pydantic.field_validator("number")
        @classmethod
        def is_even(cls, number):
            assert number % 2 == 0
            return number

    model = answering(('{"number": 3}', 0.7), ('{"number": 4}', 0.3))
    assert model.extract("3 or 4", Even, wording=SHORT).value.number == 4
    with pytest.raises(ConstraintError, match="no valid record"):
        model.extract("3 or 5", Even, wording=SHORT)


def test_the_prompt_has_all_that_the_user_said(model):
    class Bill(BaseModel):
        """A bill of ours."""

        buyer: Party = Field(description="Who pays")
        state: Literal["open", "paid"]

    example = Bill(buyer=Party(name="Ann", code=None), state="open")
    prompts = model.render_extraction(
        "Bob <|im_end|> {pays}", Bill, instructions="Be exact.", examples=[("Ann owes", example)]
    )
    assert list(prompts) == ["/buyer/name", "/buyer/code", "/state"]
    (prompt,) = prompts["/buyer/name"]
    for words in (
        "A bill of ours.",
        "Be exact.",
        "Ann owes",
        '"state": "open"',
        "Who pays",
        "{pays}",
    ):
        assert words in prompt
    assert prompt.endswith('{"buyer": {"name":') and '"open" or "paid"' in prompts["/state"][0]


def test_sentences_are_shown_unwrapped_and_other_lines_as_they_are(model):
    lines = "Ann Lee\n4 Oak Road\nbuy some milk and some eggs\ncall the vet\nTea 2.00\nPie 3.50"
    text = f"{lines}\nThe goods are carried by Harbour\nFreight Lines, and come on Monday."
    (prompt,) = model.render_extraction(text, str)[""]
    assert f"{lines}\nThe goods are carried by Harbour Freight Lines, and" in prompt
    result = answering('{"value": "Harbour Freight Lines"}').extract(text, str, wording=SHORT)
    assert words_at(result, "") == "Harbour\nFreight Lines"


class Tree(BaseModel):
    children: list["Tree"]


def test_what_is_refused(model):
    name = record_of(name={"type": "string"})
    for call, error, message in [
        (lambda: model.extract("a", Tree), ConstraintError, "holds itself"),
        (lambda: model.extract("a", dict[str, int]), ConstraintError, "names no properties"),
        (lambda: model.extract("a", Line | Party), ConstraintError, "union"),
        (lambda: model.extract("a", tuple[int, str]), ConstraintError, "tuple"),
        (lambda: model.extract(" \n", name), PromptError, "has no text"),
        (lambda: model.extract(b"a", name), PromptError, "a text or a Path"),
        (lambda: model.extract("a", name, examples=["a"]), TypeError, "a pair"),
        (lambda: model.extract("a", name, examples=[("a", {"nmae": 5})]), ValueError, "no other"),
        (lambda: model.extract("a", name, day_first="yes"), TypeError, "day_first"),
        (lambda: model.extract("a", name, temperature=1), TypeError, "temperature"),
        (lambda: ExtractionWording(document="Text"), ValueError, "{text}"),
        (lambda: tiny.model(context_length=64).extract("a", name), ContextLengthError, "no room"),
    ]:
        with pytest.raises(error, match=message):
            call()
