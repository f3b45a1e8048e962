"""An extraction from a file: its places, its storage, its page and its calibration."""

import base64
import io
import json
import re

import pytest
from extracting import SCHEMA, SHORT, first_word_and_numbers, reader
from pdfs import pdf, scan
from PIL import Image

import outlines_mlx
from outlines_mlx import PromptError, Usage
from outlines_mlx.documents import read_document
from outlines_mlx.results import ExtractedField, Extraction


@pytest.fixture(scope="module")
def clerk():
    return reader(first_word_and_numbers)


@pytest.fixture(scope="module")
def result(clerk, tmp_path_factory):
    (path := tmp_path_factory.mktemp("files") / "bill.pdf").write_bytes(pdf("Ann has 5", "owes 12"))
    return clerk.extract(path, SCHEMA, wording=SHORT)


def made(source="text", **leaves):
    fields = {f"/{key}": field for key, field in leaves.items()}
    whole = ExtractedField({key: field.value for key, field in leaves.items()}, 0.5)
    return Extraction(whole.value, source, {"": whole, **fields}, Usage(1, 0, 1, 1, 1))


def listing(*names):
    items = {f"/items/{n}": ExtractedField(name, 0.9) for n, name in enumerate(names)}
    fields = {"": ExtractedField({"items": [*names]}, 0.5), "/items": ExtractedField([*names], 0.5)}
    return Extraction(None, "text", fields | items, Usage(1, 0, 1, 1, 1))


def test_a_value_has_its_page_and_the_result_reloads_whole(result):
    assert result.value == {"who": "Ann", "sum": 12}
    assert [place.page for place in result.fields["/sum"].places] == [2]
    reloaded = outlines_mlx.from_dict(json.loads(json.dumps(result.to_dict(), allow_nan=False)))
    assert reloaded == result and reloaded.value == result.value
    assert reloaded._origin == result._origin
    assert reloaded.fields["/sum"].places[0].boxes[0].left > 40


def test_the_page_has_the_doubtful_value_first_and_its_box_on_its_ink(result):
    page = result.to_html()
    assert re.findall(r'class="entry (\w+)".*?class="name">(\w+)', page, re.S) == [
        ("doubt", "sum"),
        ("sure", "who"),
    ]
    assert "<script" not in page and not re.search(r'src="(?!data:)', page)
    second = page.split("<img")[2]
    image = Image.open(io.BytesIO(base64.b64decode(re.search(r'base64,([^"]+)', second)[1])))
    left, top, width, height = (float(it) / 100 for it in re.findall(r":([\d.]+)%", second)[:4])
    _, upper, right, lower = image.convert("L").point(lambda it: 255 * (it < 128)).getbbox()
    assert right / image.width == pytest.approx(left + width, abs=0.003)
    assert top <= upper / image.height and lower / image.height <= top + height + 0.003


def test_a_reloaded_result_is_drawn_on_its_text(result):
    page = outlines_mlx.from_dict(result.to_dict()).to_html()
    assert re.findall(r"<mark[^>]*>(.*?)</mark>", page) == ["Ann", "12"]
    assert "page 2" in page


def test_users_text_stays_text_on_the_page():
    text = '"><script>x</script>'
    field = ExtractedField(text, 0.1, ((0, len(text)),), alternatives=((text + "y", 0.5),))
    assert "<script" not in made(text, **{"<script>": field}).to_html()


def test_a_bad_file_or_a_scan_fails_alone(clerk, tmp_path):
    files = {"a": pdf("Ann 5"), "b": b"%PDF-1", "c": pdf(scan()), "d": pdf("Ann 7", scan())}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    documents = [*(tmp_path / it for it in files), read_document(tmp_path / "d", skip_scans=True)]
    good, *errors, rest = clerk.extract_batch(documents, SCHEMA, wording=SHORT, return_errors=True)
    assert (good.value["sum"], rest.value["sum"]) == (5, 7)
    causes = "is damaged", "is a scan without text; load a model that reads", "on page 2"
    for error, cause in zip(errors, causes, strict=True):
        assert isinstance(error, PromptError) and cause in str(error)


def test_one_missed_item_does_not_make_the_others_wrong():
    results = [listing("b", "c"), listing("c", "x", "a")]
    report = outlines_mlx.evaluate(results, [{"items": ["a", "b", "c"]}, {"items": ["a", "c"]}])
    assert (report.count, report.accuracy, report.rows.accuracy) == (6, pytest.approx(4 / 6), 0)


def test_a_calibration_accepts_the_sure_values_and_records():
    def row(number, is_sure):
        confidence = 0.9 + number / 1e4 if is_sure else 0.3
        return made(who=ExtractedField("Ann", 0.99), sum=ExtractedField(number, confidence))

    results = [row(number, number % 5) for number in range(150)]
    truths = [{"who": "Ann", "sum": str(number) if number % 5 else None} for number in range(150)]
    calibration = outlines_mlx.calibrate(results, truths, texts=range(150), max_error=0.1)
    doubtful = made(who=ExtractedField("Ann", 0.99), sum=ExtractedField(5, 0.01))
    sure, unsure = calibration.apply(row(77, True)), calibration.apply(doubtful)
    assert sure.accepted and sure.fields["/sum"].accepted and sure.fields[""].accepted
    assert unsure.fields["/who"].accepted
    assert unsure.accepted is False and unsure.reason == unsure.fields["/sum"].reason == "unsure"
    assert outlines_mlx.from_dict(unsure.to_dict()) == unsure
    assert "not accepted: unsure" in unsure.to_html()
    assert outlines_mlx.evaluate([sure, unsure], [truths[77], truths[5]]).rows.accepted == 0.5
    with pytest.raises(ValueError, match="calibrated already"):
        calibration.apply(sure)
