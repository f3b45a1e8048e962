import base64

import pytest
from extracting import SCHEMA, SHORT
from pdfs import pdf, scan
from serving import error_in, served

import outlines_mlx

SUM = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}


def upload(data, prefix="data:application/pdf;base64,"):
    return {"filename": "bill.pdf", "file_data": prefix + base64.b64encode(data).decode()}


def test_a_text_gives_what_the_library_does(client, model):
    options = {"instructions": "Sums.", "day_first": True}
    examples = [{"text": "Bob 3", "record": {"sum": 3}}]
    body = {"text": "Ann 5 7", "schema": SUM, "examples": examples, **options}
    result = outlines_mlx.from_dict(client.http.post("/v1/extract", json=body).json())
    own = model.extract("Ann 5 7", SUM, examples=[("Bob 3", {"sum": 3})], **options)
    assert (result.value, result._origin) == (own.value, own._origin)
    assert result.fields["/sum"].confidence == pytest.approx(own.fields["/sum"].confidence, 1e-3)


@pytest.mark.parametrize("prefix", ["", "data:application/pdf;base64,"])
def test_an_uploaded_pdf_gives_pages_and_boxes(client, prefix):
    body = {"file": upload(pdf("Ann", "owes 12", scan()), prefix), "skip_scans": True}
    field = client.http.post("/v1/extract", json=body | {"schema": SUM}).json()["fields"]["/sum"]
    assert (field["value"], field["places"][0]["page"]) == (12, 2)


def test_a_name_is_never_opened(client, tmp_path):
    (path := tmp_path / "own.txt").write_text("owes 4242")
    for body in {"file": {"file_data": str(path) + "?"}}, {"file": str(path)}, {"path": str(path)}:
        error_in(client.http.post("/v1/extract", json=body | {"schema": SUM}), 400)
    body = {"file": upload(b"owes 7") | {"filename": str(path)}, "schema": SUM}
    assert client.http.post("/v1/extract", json=body).json()["source"] == "owes 7"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ({"schema": SUM}, "either text or file"),
        ({"text": "a"}, "schema is needed"),
        ({"text": " ", "schema": SUM}, "has no text"),
        ({"text": "a", "schema": {"type": "object"}}, "names no properties"),
        ({"text": "a", "schema": SUM, "window": 10**9}, "no room for a window"),
        ({"file": upload(pdf("a", password="b")), "schema": SUM}, "bill.pdf is locked"),
        ({"file": upload(pdf(scan())), "schema": SUM}, "is a scan without text"),
    ],
    ids=range(7),
)
def test_a_bad_request_is_told_the_cause(client, body, complaint):
    assert complaint in error_in(client.http.post("/v1/extract", json=body), 400)["message"]


def test_a_served_extractor_and_calibration_give_verdicts(model):
    texts, truths = [f"{n}" for n in range(10)], [{"sum": n} for n in range(10)]
    promise = {"max_error": 0.4, "confidence": 0.7}
    extractor = model.fit(texts, SUM, truths, wording=SHORT, **promise)
    calibration = outlines_mlx.calibrate(model.extract_batch(texts, SUM), truths, **promise)
    with served(model, extractor=extractor, calibration=calibration) as client:

        def post(**body):
            return client.http.post("/v1/extract", json={"text": "4", **body})

        assert post().json()["accepted"] is extractor.extract("4").accepted
        assert "accepted" in post(schema=SUM).json()
        assert "accepted" not in post(schema=SCHEMA).json()
        assert error_in(post(day_first=True), 400)["param"] == "day_first"
