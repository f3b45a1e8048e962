"""PDFs for tests, written by another library than the one that reads them."""

import io

import pypdfium2 as pdfium
from fpdf import FPDF
from PIL import Image, ImageDraw

SIZE = 400, 300


def scan(text="Total 12.50"):
    image = Image.new("RGB", SIZE, "white")
    ImageDraw.Draw(image).text((30, 30), text, "black", font_size=28)
    return image


def pdf(*pages, password=None, rotation=0, crop=None):
    """A page is a text, a picture, or a list of these and of `(x, y, text)`."""
    writer = FPDF(unit="pt", format=SIZE)
    writer.set_font("helvetica", size=11)
    if password:
        writer.set_encryption("owner", password)
    for page in pages:
        writer.add_page()
        writer.link(0, 0, 1, 1, writer.add_link())  # PDFium treats a page with one apart.
        for part in page if isinstance(page, list) else [page]:
            if isinstance(part, Image.Image):
                writer.image(part, 0, 0, *SIZE)
            elif isinstance(part, str):
                for number, line in enumerate(part.splitlines()):
                    writer.text(40, 50 + 16 * number, line)
            else:
                writer.text(*part)
    data = bytes(writer.output())
    return _turned(data, rotation, crop) if rotation or crop else data


def _turned(data, rotation, crop):
    with pdfium.PdfDocument(data) as document:
        for page in document:
            page.set_rotation(rotation)
            if crop:
                page.set_cropbox(*crop)
        document.save(file := io.BytesIO())
    return file.getvalue()


def by_hand(content, *, font="", catalog="", page="", more=()):
    """One page. `more` are the objects from 6 on. PDFium rebuilds the missing index."""
    objects = [
        f"<</Type/Catalog/Pages 2 0 R{catalog}>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 400 300]/Contents 4 0 R"
        f"/Resources<</Font<</F 5 0 R>>>>{page}>>",
        stream(content),
        f"<</Type/Font/Subtype/Type1/BaseFont/Helvetica{font}>>",
        *more,
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


def stream(content):
    return f"<</Length {len(content)}>>\nstream\n{content}\nendstream"
