"""The pages of a PDF, through PDFium."""

import contextlib
import functools
import math
import statistics
import threading
import unicodedata
from collections.abc import Iterator

import numpy as np
import pypdfium2 as pdfium
from PIL.Image import Image

from ..errors import PromptError
from ..limits import SOURCE_SIZE
from .document import Page

MOST_PAGES = 5_000
_LONGER_SIDE = 1_600  # In pixels: about 140 to the inch on A4, at which small print is legible.
# A scan may carry a few words of real text: a stamp, a header or a page number.
_MOST_STAMPED = 200
_UNDRAWN = (math.nan,) * 4
# PDFium's mark for a hyphen that ends a line. A soft hyphen that was drawn is a visible one.
_AS_PRINTED = {"\x02": "-\n", "\xad": "-", "\r": "", "\t": " "}
_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)

# PDFium is not thread-safe, even across documents. So nothing of it outlives the lock.
_lock = threading.Lock()


def read_pages(data: bytes, name: str) -> list[Page]:
    pages: list[Page] = []
    with _opened(data, name) as pdf:
        if len(pdf) > MOST_PAGES:
            raise PromptError(f"{name} has over {MOST_PAGES:,} pages; split it")
        length = 0
        for index in range(len(pdf)):
            with contextlib.closing(_with_form_values(pdf, index)) as page:
                text, boxes = _text_and_boxes(page)
                draw = functools.partial(_draw, data, name, index)
                (width, height), is_scan = page.get_size(), _is_scan(page, text)
            pages.append(Page(index + 1, width, height, text, boxes, draw, is_scan))
            if (length := length + len(text)) > SOURCE_SIZE.most:
                break  # The caller refuses it.
    return pages


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator[pdfium.PdfDocument]:
    try:
        with _lock, pdfium.PdfDocument(data) as pdf:
            pdf.init_forms()
            yield pdf
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            raise PromptError(f"{name} is locked; save a copy without its password") from None
        raise PromptError(f"{name} is damaged, or no PDF: {error}") from None


def _with_form_values(pdf: pdfium.PdfDocument, index: int) -> pdfium.PdfPage:
    """What was typed into a form or onto a page is no part of its text until it is flattened."""
    with contextlib.closing(pdf[index]) as page:
        page.set_cropbox(*page.get_bbox())  # Flattening takes a size that is inherited for Letter.
        pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
    return pdf[index]


def _draw(data: bytes, name: str, index: int) -> Image:
    with _opened(data, name) as pdf:
        return _rendered(pdf[index], _LONGER_SIDE)


def _rendered(page: pdfium.PdfPage, longer_side: int) -> Image:
    with contextlib.closing(page.render(longer_side / max(page.get_size()))) as bitmap:
        return bitmap.to_pil().convert("RGB")


def _text_and_boxes(page: pdfium.PdfPage) -> tuple[str, np.ndarray]:
    """The characters that are shown, and their boxes as [characters, 4]."""
    left, bottom, right, top = page.get_bbox()
    characters, boxes = [], []
    with contextlib.closing(_upright_text(page)) as layer:
        for index, text in _characters(layer):
            box = x0, y0, x1, y1 = layer.get_charbox(index, loose=True)
            is_shown = left <= (x0 + x1) / 2 <= right and bottom <= (y0 + y1) / 2 <= top
            for character in text:
                if is_shown or character == "\n":
                    characters.append(character)
                    boxes.append(_UNDRAWN if character.isspace() else box)
    return "".join(characters), _as_shown(np.array(boxes, np.float32).reshape(-1, 4), page)


def _upright_text(page: pdfium.PdfPage) -> pdfium.PdfTextPage:
    """PDFium orders lines as the page is turned, which is wrong for text that lies on its side."""
    with contextlib.closing(page.get_textpage()) as layer:
        sample = range(0, layer.count_chars(), 7)
        angles = [pdfium.raw.FPDFText_GetCharAngle(layer, index) for index in sample]
    quarter_turns = statistics.mode([round(-angle / (math.pi / 2)) % 4 for angle in angles] or [0])
    rotation = page.get_rotation()
    page.set_rotation(90 * quarter_turns)
    layer = page.get_textpage()
    page.set_rotation(rotation)
    return layer


def _characters(layer: pdfium.PdfTextPage) -> Iterator[tuple[int, str]]:
    """PDFium counts in UTF-16, so a character outside the BMP takes two of its indices."""
    codes = [pdfium.raw.FPDFText_GetUnicode(layer, index) for index in range(layer.count_chars())]
    units = "".join(chr(code) if code <= 0x10FFFF else "\ufffd" for code in codes)
    index = 0
    while index < len(units):
        text, width = units[index], 1
        if "\ud800" <= text <= "\udfff":
            pair = units[index : index + 2].encode("utf-16", "surrogatepass")
            text = pair.decode("utf-16", "replace")[0]
            width = 1 if text == "\ufffd" else 2
        elif text not in _AS_PRINTED and text != "\n" and unicodedata.category(text) == "Cc":
            text = "\ufffd"  # The font does not say which letter it draws.
        yield index, _AS_PRINTED.get(text, text)
        index += width


def _as_shown(boxes: np.ndarray, page: pdfium.PdfPage) -> np.ndarray:
    """From the PDF's own space, whose y runs up, to that of the cropped and rotated page."""
    left, bottom, right, top = page.get_bbox()
    width, height = right - left, top - bottom
    x0, y0, x1, y1 = boxes.T
    x0, y0, x1, y1 = x0 - left, top - y1, x1 - left, top - y0
    for _ in range(page.get_rotation() // 90):
        x0, y0, x1, y1 = height - y1, x0, height - y0, x1
        width, height = height, width
    return np.stack([x0, y0, x1, y1], axis=1).clip(0, np.array([width, height] * 2, np.float32))


def _is_scan(page: pdfium.PdfPage, text: str) -> bool:
    letters = "".join(text.split())
    if not letters:
        contrast = np.ptp(np.asarray(_rendered(page, 400).convert("L")))
        return bool(contrast > 64)  # Otherwise it is blank.
    if letters.count("\ufffd") > len(letters) / 4:
        return True
    if len(letters) > _MOST_STAMPED or _has_hidden_text(page):
        return False
    images = [each.get_bounds() for each in page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE])]
    covered = sum((right - left) * (top - bottom) for left, bottom, right, top in images)
    return covered > math.prod(page.get_size()) / 2


def _has_hidden_text(page: pdfium.PdfPage) -> bool:
    """That is how OCR lays its words over a scan."""
    texts = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_TEXT])
    modes = map(pdfium.raw.FPDFTextObj_GetTextRenderMode, texts)
    return pdfium.raw.FPDF_TEXTRENDERMODE_INVISIBLE in modes
