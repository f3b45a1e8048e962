"""A vision model reads the fields off a scanned page, and the values then point into that."""

import dataclasses

import pytest
import tiny_vision
from extracting import SHORT
from pdfs import pdf, scan

import outlines_mlx
from outlines_mlx.documents import parse_document
from outlines_mlx.tasks import scans

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tiny_vision.save_checkpoint(tmp_path_factory.mktemp("gemma3"), "gemma3")
    return outlines_mlx.load(folder, vision=True)


def test_a_value_on_a_scan_has_its_page_and_is_no_surer_than_its_reading(seeing, monkeypatch):
    # A random network would write no number by itself.
    printed = SCHEMA | {"properties": {"n": {"enum": ["12", "57"]}}}
    monkeypatch.setattr(scans, "_as_printed", lambda *_, **__: printed)
    document = parse_document(pdf("Ann", scan()), "bill.pdf")
    result = seeing.extract(document, SCHEMA, wording=SHORT)

    read = seeing.complete([document.pictures[0], f"{scans._REQUEST}\n- n"], printed)
    assert (result.source, result.value) == (f"Ann\n\n{read.text}", {"n": int(read.value["n"])})
    assert [dataclasses.astuple(it) for it in result.fields["/n"].places] == [(2, ())]
    as_text = seeing.extract(result.source, SCHEMA, wording=SHORT).fields["/n"].confidence
    expected = pytest.approx(as_text * read.fields["/n"].confidence, rel=1e-2)
    assert result.fields["/n"].confidence == expected and result.fields[""].confidence == expected


def test_a_list_that_is_cut_short_costs_no_other_field(seeing, monkeypatch):
    monkeypatch.setattr(scans, "_LONGEST_VALUE", 2)
    monkeypatch.setattr(scans, "_LONGEST_PAGE", 24)
    properties = {"all": {"type": "array", "items": {"type": "string"}}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": [*properties]}
    result = seeing.extract(parse_document(pdf(scan()), "bill.pdf"), schema, wording=SHORT)
    assert result.source.startswith('{"ok": ') and list(result.value) == ["all", "ok"]
