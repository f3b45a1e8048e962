import io
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pypdfium2 as pdfium
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pdfs import by_hand, pdf, scan, stream

from outlines_mlx import PromptError
from outlines_mlx.documents import parse_document, read_document, reading

CONTRACTS = sorted((Path(__file__).parents[3] / "shared/data/contracts").glob("*.pdf"))


def places_of(document, text):
    start = document.text.index(text)
    return document.places(start, start + len(text))


def ink(page):
    return np.asarray(page.draw().convert("L")) < 128


def covered(page, boxes, shape):
    mask, scale = np.zeros(shape, bool), shape[1] / page.width
    for box in boxes:
        left, top, right, bottom = (round(each * scale) for each in box)
        mask[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = True
    return mask


@settings(max_examples=8, deadline=None, derandomize=True)
@given(
    words=st.lists(st.text("abgWM019$é", min_size=2, max_size=6), min_size=6, max_size=6),
    chosen=st.tuples(st.integers(0, 5), st.integers(0, 5)).map(sorted),
    rotation=st.sampled_from([0, 90, 180, 270]),
    crop=st.sampled_from([None, (20, 100, 390, 280)]),
)
def test_boxes_hold_the_ink_of_their_text_and_no_other(words, chosen, rotation, crop):
    """The reference is the page drawn without the other words, or without these."""
    laid = [(40 + 120 * (i % 3), 60 + 20 * (i // 3), f"{word}#{i}") for i, word in enumerate(words)]
    named = laid[chosen[0] : chosen[1] + 1]

    def read(parts):
        return parse_document(pdf(parts, rotation=rotation, crop=crop), "a.pdf")

    document = read(laid)
    (page,) = document.pages
    boxes = [box for *_, word in named for box in places_of(document, word)[0].boxes]
    whole, own = ink(page), ink(read(named).pages[0])
    mask = covered(page, boxes, whole.shape)
    assert own.any() and not (own & ~mask).any()
    assert not (whole & ~own & mask).any()


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_a_rotated_page_reads_in_order_with_a_box_for_each_line(rotation):
    document = parse_document(pdf("From Harbour\nFreight Lines today", rotation=rotation), "a.pdf")
    assert document.text == "From Harbour\nFreight Lines today"
    assert len(places_of(document, "Harbour\nFreight Lines")[0].boxes) == 2


@pytest.mark.parametrize("matrix", ["0 1 -1 0", "-1 0 0 -1", "0 -1 1 0"])
def test_text_that_lies_on_its_side_reads_in_order(matrix):
    content = f"BT /F 12 Tf {matrix} 200 150 Tm (first) Tj 0 -14 Td (next) Tj 40 0 Td (last) Tj ET"
    assert parse_document(by_hand(content), "a.pdf").text == "first\nnext last"


def test_a_span_over_two_pages_has_a_place_on_each():
    document = parse_document(pdf("one two", "", "three four"), "a.pdf")
    assert document.scans == ()
    places = document.places(document.text.index("two"), document.text.index(" four"))
    assert [(place.page, len(place.boxes)) for place in places] == [(1, 1), (3, 1)]
    assert (document.pages[0].width, document.pages[0].height) == (400, 300)
    left, top, _, bottom = places[1].boxes[0]
    assert left == pytest.approx(40, abs=0.5) and top < 50 < bottom


def test_what_is_cropped_away_is_not_read():
    data = pdf([(40, 50, "shown"), (40, 280, "hidden")], crop=(0, 100, 400, 300))
    assert parse_document(data, "a.pdf").text.split() == ["shown"]


def test_astral_characters_ligatures_and_hyphens_do_not_shift_the_boxes():
    letters = "3 beginbfchar <41> <D835DC00> <42> <FB01> <43> <00AD> endbfchar"
    content = (
        "BT /F 12 Tf 40 250 Td (A Bne xCy agree-) Tj 0 -14 Td (ment) Tj 100 -50 Td (end) Tj ET"
    )
    data = by_hand(content, font="/ToUnicode 6 0 R", more=[stream(letters)])
    document = parse_document(data, "a.pdf")
    assert document.text == "\U0001d400 fine x-y agree-\nment\nend"
    assert len(places_of(document, "agree-\nment")[0].boxes) == 2
    assert places_of(document, "end")[0].boxes[0].left == pytest.approx(140, abs=0.5)


def test_what_was_typed_into_a_form_is_read():
    field = "<</Type/Annot/Subtype/Widget/FT/Tx/T(n)/V(Dana)/Rect[100 245 200 262]/DA(/F 12 Tf)>>"
    form = "/AcroForm<</Fields[6 0 R]/DR<</Font<</F 5 0 R>>>>>>"
    content = "BT /F 12 Tf 40 250 Td (Name:) Tj ET"
    data = by_hand(content, catalog=form, page="/Annots[6 0 R]", more=[field])
    document = parse_document(data, "a.pdf")
    assert places_of(document, "Dana")[0].boxes[0].left == pytest.approx(100, abs=3)


def test_scanned_pages_are_known_also_under_a_stamp():
    document = parse_document(pdf("text", scan(), [scan(), (300, 290, "Page 3")]), "a.pdf")
    assert document.scans == (2, 3) and len(document.pictures) == 2
    read = document.with_transcripts({2: "Total 12.50", 3: "more"})
    assert read.scans == ()
    assert [(place.page, place.boxes) for place in places_of(read, "12.50")] == [(2, ())]


def test_a_picture_is_a_scan_of_one_page():
    scan().save(file := io.BytesIO(), "PNG")
    document = parse_document(file.getvalue(), "upload")
    assert document.scans == (1,) and document.pictures[0].image.size == (400, 300)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_has_no_places(tmp_path, encoding):
    (path := tmp_path / "a.md").write_bytes("# Café\r\nTotal".encode(encoding))
    document = read_document(path)
    assert (document.text, document.places(0, 4)) == ("# Café\nTotal", ())


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.pdf", b"", "is empty"),
        ("a.pdf", pdf("some text")[:300], "is damaged"),
        ("a.pdf", b"<html>Not found</html>", "is damaged, or no PDF"),
        ("a.pdf", pdf("secret", password="key"), "is locked"),
        ("a.pdf", pdf(""), "is blank"),
        ("a.txt", b" \n", "is blank"),
        ("a.txt", b"caf\xe9", "is not UTF-8"),
        ("a.txt", b"x" * 2_000_001, "has over 2,000,000 characters"),
        ("a.docx", b"PK\3\4\0\0\xff", "is no text, PDF or picture"),
        ("a.png", b"text", "is none of JPEG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(PromptError, match=f"{name} {cause}"):
        read_document(tmp_path / name)


def test_a_missing_or_oversized_file_and_a_folder_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MOST_BYTES", 3)
    (tmp_path / "big").write_text("four")
    for name, cause in [("none", "No such file"), ("", "a folder"), ("big", "the limit is 3")]:
        with pytest.raises(PromptError, match=cause):
            read_document(tmp_path / name)


def test_threads_may_read_at_once():
    files = [pdf(f"number {index}") for index in range(16)]
    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(lambda data: parse_document(data, "a.pdf").text, files))
    assert texts == [f"number {index}" for index in range(16)]


@pytest.mark.parametrize("path", CONTRACTS[:1], ids=lambda path: path.stem[:4])
def test_the_boxes_of_real_documents_lie_on_their_words(path):
    document = read_document(path)
    with pdfium.PdfDocument(path) as reference:
        for words in list(re.finditer(r"\w{4,}\s\w{4,}\s\w{4,}", document.text))[::8]:
            found = ""
            for place in document.places(*words.span()):
                page = reference[place.page - 1]
                for left, top, right, bottom in place.boxes:
                    middle = page.get_height() - (top + bottom) / 2
                    area = left + 1, middle - 1, right - 1, middle + 1
                    found += page.get_textpage().get_text_bounded(*area)
            assert "".join(found.split()) == "".join(words[0].split())
