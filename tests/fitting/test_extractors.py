"""`fit` with a schema and right records."""

import asyncio
import warnings
from pathlib import Path

import pytest
from extracting import SCHEMA, SHORT, first_word_and_numbers, reader
from pdfs import pdf
from pydantic import BaseModel

from outlines_mlx.documents import parse_document
from outlines_mlx.fitting import labelled_documents as labelled
from outlines_mlx.tasks import Extract

TEXTS = [f"Ann {n} {n + 30}" for n in range(20)]
FIRST, LAST = ([{"who": "Ann", "sum": str(n + more)} for n in range(20)] for more in (0, 30))
QUICK = {"wording": SHORT, "max_error": 0.4, "confidence": 0.7}


class Bill(BaseModel):
    who: str
    sum: float | None


@pytest.fixture(scope="module")
def pupil():
    """It takes the last number for the sum, and after any example the first."""

    def replies(text, prompt):
        own = first_word_and_numbers(text, prompt)
        return own | {"sum": {int(text.split()[1]): 1.0}} if "=" in prompt else own

    return reader(replies)


@pytest.fixture(scope="module")
def extractor(pupil):
    return pupil.fit(TEXTS, Bill, FIRST, **QUICK)


def test_examples_that_help_are_kept_and_certify_nothing(extractor):
    assert len(extractor.examples) == 3
    certified = {TEXTS[each.row] for each in extractor.report._verdicts}
    assert certified and certified.isdisjoint(text for text, _ in extractor.examples)
    result = extractor.extract("Bob 7 9")
    assert result.value == Bill(who="Bob", sum=7)
    assert result.accepted and result.fields["/sum"].accepted


def test_examples_that_do_not_help_are_left_out(pupil):
    with warnings.catch_warnings(action="ignore"):  # Of how little so few rows prove.
        assert pupil.fit(TEXTS[:16], SCHEMA, LAST[:16], **QUICK).examples == []


def test_the_words_before_a_value_are_learnt_where_the_model_is_misled(tmp_path):
    misled = reader(first_word_and_numbers)
    texts = [f"Ann\ndue {n}\ncash {n + 30}" for n in range(20)]
    extractor = misled.fit(texts, Bill, FIRST, **QUICK)
    extractor.save(path := tmp_path / "bills.json")
    assert misled.extract("Bob\ndue 7\ncash 9", Bill, wording=SHORT).value.sum == 9
    result = misled.load_extractor(path, Bill).extract(
        parse_document(pdf("Bob\ndue 7\ncash 9"), "")
    )
    field = result.fields["/sum"]
    assert result.value == Bill(who="Bob", sum=7) and result.fields[""].value["sum"] == 7
    assert (field.source_spans, field.alternatives[0][0]) == (((8, 9),), 9)
    assert field.places[0].boxes[0].top < 66 < field.places[0].boxes[0].bottom
    assert extractor.report.accuracy == 1


def test_the_twins_and_the_saved_file_give_the_same(pupil, extractor, tmp_path):
    extractor.save(path := tmp_path / "bills.json")
    loaded, typed = pupil.load_extractor(path), pupil.load_extractor(path, Bill)
    results = [
        *extractor.extract_batch(["Bob 7 9"]),
        *loaded.iter_extract(["Bob 7 9"]),
        asyncio.run(typed.aextract("Bob 7 9")),
    ]
    assert [it.value for it in results] == [
        Bill(who="Bob", sum=7),
        {"who": "Bob", "sum": 7},
        Bill(who="Bob", sum=7),
    ]
    assert all(it.accepted for it in results)
    assert loaded.report.accuracy == extractor.report.accuracy
    assert sum(text + '"' in path.read_text() for text in TEXTS) == 3
    with pytest.raises(ValueError, match="fitted with another"):
        pupil.load_extractor(path, SCHEMA | {"required": []})


def test_a_file_of_the_first_release_opens(pupil):
    extractor = pupil.load_extractor(Path(__file__).parents[1] / "fixtures/extractor.json")
    result = extractor.extract("Bob 7 9")
    assert (len(extractor.examples), result.value["sum"], result.accepted) == (3, 7, True)


def test_a_field_without_labels_is_never_accepted_nor_its_record(pupil):
    with pytest.warns(UserWarning, match="no right record has 'sum'"):
        extractor = pupil.fit(TEXTS[:12], SCHEMA, [{"who": "Ann"}] * 12, **QUICK)
    result = extractor.extract("Ann 1 2")
    assert result.fields["/who"].accepted
    assert (result.fields["/sum"].reason, result.accepted) == ("uncertified", False)


@pytest.mark.parametrize(
    ("record", "complaint"),
    [
        ({"who": "Ann", "sum": "$3"}, r"row 0: the label '\$3' does not fit /sum"),
        ({"who": "Ann", "total": 3}, "row 0: the schema has no field /total"),
        ([1], "must be an object"),
        (FIRST[0], "too few rows"),
    ],
)
def test_labels_that_cannot_be_right_are_refused_before_any_work(pupil, record, complaint):
    with pytest.raises(ValueError, match=complaint):
        pupil.fit(TEXTS[:1], SCHEMA, [record], **QUICK)


def rows_for(model, properties, *pairs):
    task = Extract(model, {"type": "object", "properties": properties}, wording=SHORT)
    return task.record_type.root, labelled.checked(task, dict(enumerate(pairs)))


def test_the_labels_say_whether_days_come_first(model):
    day = {"day": {"type": "string", "format": "date"}}
    american = [("3/4/2024", {"day": "2024-03-04"}), ("5/6/2024", {"day": "2024-05-06"})]
    assert labelled.day_order(*rows_for(model, day, *american)) is False
    mixed = [*american, ("1/2/2024", {"day": "2024-02-01"})]
    assert labelled.day_order(*rows_for(model, day, *mixed)) is None


def test_an_example_has_the_passages_around_its_values_and_invents_none(model):
    text = "Ann signs. " + "Lorem ipsum. " * 200 + "The sum is 1,250.50 in all."
    pairs = (text, {"who": "Ann", "sum": 1250.5}), (text, {"who": "Bob"})
    shape, (row, invented) = rows_for(model, SCHEMA["properties"], *pairs)
    shown, record = labelled.as_example(shape, row)
    assert len(shown) < 320 and shown.startswith("Ann") and "1,250.50" in shown
    assert record == pairs[0][1] and labelled.as_example(shape, invented) is None
