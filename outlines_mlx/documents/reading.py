"""Telling what kind of file a document is, and refusing what cannot be read."""

import codecs
import functools
import io
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import numpy as np
import webencodings

from ..errors import PromptError
from ..limits import SOURCE_SIZE
from ..pictures import Picture
from .document import Document, Page

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 200_000_000
_PICTURE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff")
_PICTURE_STARTS = (b"\xff\xd8\xff", b"\x89PNG")


def read_document(
    path: str | Path, *, encoding: str | None = None, skip_scans: bool = False
) -> Document:
    """Text, Markdown, a PDF or a picture. Any fault is a `PromptError` that names the cause.

    Text is UTF-8, unless `encoding` or a byte-order mark says otherwise.
    """
    path = Path(path).expanduser()
    try:
        if path.exists() and not path.is_file():
            raise PromptError(f"{path} is {'a folder' if path.is_dir() else 'no regular file'}")
        _check_size(path.stat().st_size, str(path))
        data = path.read_bytes()
    except OSError as error:
        raise PromptError(f"{path} cannot be read: {error.strerror}") from None
    return parse_document(data, str(path), encoding=encoding, skip_scans=skip_scans)


def parse_document(
    data: bytes, name: str, *, encoding: str | None = None, skip_scans: bool = False
) -> Document:
    """The same for a file's bytes."""
    _check_size(len(data), name)
    if not data:
        raise PromptError(f"{name} is empty")
    suffix = PurePath(name).suffix.lower()
    if data.startswith(_PICTURE_STARTS) or suffix in _PICTURE_SUFFIXES:
        document = Document.of_pages([_picture_page(data, name)], name)
    elif data.startswith(b"%PDF-") or suffix == ".pdf":
        document = Document.of_pages(_pdf_pages(data, name), name)
    else:
        document = Document(_text(data, name, encoding), name)
    if len(document.text) > SOURCE_SIZE.most:
        raise PromptError(f"{name} has over {SOURCE_SIZE.most:,} characters; split it")
    if not document.text.strip() and not document.scans:
        raise PromptError(f"{name} is blank")
    return document.without_scans() if skip_scans and document.text.strip() else document


def _check_size(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise PromptError(f"{name} has {size:,} bytes, and the limit is {MOST_BYTES:,}; split it")


def _text(data: bytes, name: str, encoding: str | None) -> str:
    codec = codecs.lookup(encoding or "utf-8")
    try:
        text, _ = webencodings.decode(data, webencodings.Encoding(codec.name, codec), "strict")
    except UnicodeError:
        if b"\0" not in data:
            raise PromptError(
                f"{name} is not {codec.name.upper()} text; save it as UTF-8"
            ) from None
        text = "\0"
    if "\0" in text:
        raise PromptError(f"{name} is no text, PDF or picture; convert it to one of them")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _pdf_pages(data: bytes, name: str) -> list[Page]:
    try:
        from . import pdf
    except ImportError:
        raise PromptError(f"to read {name}, install the extra outlines-mlx[documents]") from None
    return pdf.read_pages(data, name)


def _picture_page(data: bytes, name: str) -> Page:
    file = io.BytesIO(data)
    file.name = name
    width, height = Picture.open(file).image.size
    # The file is kept, which is far smaller than its pixels.
    draw = functools.partial(_decoded, data)
    return Page(1, width, height, "", np.empty((0, 4)), draw, is_scan=True)


def _decoded(data: bytes) -> "Image":
    return Picture.open(io.BytesIO(data)).image
