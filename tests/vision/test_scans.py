"""A vision model writes out a scanned page, and the values then point into that text."""

import dataclasses

import pytest
import tiny_vision
from extracting import SCHEMA, SHORT
from pdfs import pdf, scan

import outlines_mlx
from outlines_mlx import PromptError
from outlines_mlx.documents import parse_document
from outlines_mlx.tasks import Generate, scans


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tiny_vision.save_checkpoint(tmp_path_factory.mktemp("gemma3"), "gemma3")
    return outlines_mlx.load(folder, vision=True)


@pytest.fixture
def document():
    return parse_document(pdf("Ann", scan()), "bill.pdf")


def test_a_value_on_a_scan_has_its_page_and_is_no_surer_than_its_letters(
    seeing, document, monkeypatch
):
    from outlines.types import Regex

    digits = Regex("[1-9][0-9]")  # A random network would never end by itself.
    monkeypatch.setattr(scans, "Generate", lambda model, **it: Generate(model, digits, **it))
    schema = SCHEMA | {"properties": {"sum": {"type": "integer"}}, "required": ["sum"]}
    result = seeing.extract(document, schema, wording=SHORT)

    read = seeing.complete([document.pictures[0], scans._REQUEST], digits)
    assert (result.source, result.value) == (f"Ann\n\n{read.text}", {"sum": int(read.text)})
    assert [dataclasses.astuple(it) for it in result.fields["/sum"].places] == [(2, ())]
    as_text = seeing.extract(result.source, schema, wording=SHORT).fields["/sum"].confidence
    for token in read.tokens:
        as_text *= token.probability
    assert result.fields["/sum"].confidence == pytest.approx(as_text, rel=1e-2)
    assert result.fields[""].confidence == pytest.approx(as_text, rel=1e-2)


def test_a_page_that_is_not_read_to_its_end_fails(seeing, document, monkeypatch):
    monkeypatch.setattr(scans, "_LONGEST_PAGE", 2)
    with pytest.raises(PromptError, match="did not reach the end of page 2"):
        seeing.extract(document, SCHEMA, wording=SHORT)
