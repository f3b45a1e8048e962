"""Scanned pages. A vision model writes out their text, which is then read as any other."""

import dataclasses
import math
from typing import Any

from ..documents import Document
from ..engine.protocol import Policy, Progress
from ..engine.worker import PAUSE
from ..errors import PromptError
from ..results import Completion, Extraction
from ..results.fields import Fields
from ..runtime import Runtime
from .generate import Generate

_REQUEST = "Transcribe all the text on this page, exactly as it is written."
_LONGEST_PAGE = 4096  # tokens
_MOST_PAGES_NAMED = 10


def check_readable(document: Document, model: Runtime) -> None:
    if not document.scans or model._encoder._vision:
        return
    remedy = "load a model that reads pictures, with vision=True (--vision), or run OCR on it"
    if len(document.scans) == len(document.pages):
        raise PromptError(f"{document.name} is a scan without text; {remedy}")
    numbers = ", ".join(map(str, document.scans[:_MOST_PAGES_NAMED]))
    if len(document.scans) > _MOST_PAGES_NAMED:
        numbers += ", ..."
    raise PromptError(
        f"{document.name} has scans without text, on page {numbers}; {remedy}, or read only "
        "the other pages, with read_document(path, skip_scans=True) (--skip-scans)"
    )


def transcribe(
    document: Document, model: Runtime, progress: Progress
) -> Policy[dict[int, Completion]]:
    """By page number. One page at a time, so that only its pixels are in memory."""
    task, transcripts = Generate(model, max_tokens=_LONGEST_PAGE), {}
    for page in (page for page in document.pages if page.is_scan):
        yield PAUSE
        written = yield from task.request([page.draw(), _REQUEST])(progress)
        if written.finish_reason == "length":
            raise PromptError(
                f"the model did not reach the end of page {page.number} of {document.name} in "
                f"{len(written.tokens):,} tokens; use a larger one, or run OCR on the file"
            )
        transcripts[page.number] = written
    return transcripts


def on_pages(
    result: Extraction, document: Document, transcripts: dict[int, Completion]
) -> Extraction:
    """With the pages to draw it on. A value on a scan is no surer than its transcript."""
    result = dataclasses.replace(result, _pages=document.pages)
    if not transcripts:
        return result
    by_offset = {document.start_of(number): it for number, it in transcripts.items()}
    tokens = [
        (offset + token.offset, offset + token.offset + len(token.text), token.probability or 0.0)
        for offset, transcript in by_offset.items()
        for token in transcript.tokens
    ]
    legibility = {
        pointer: math.prod(odds for first, last, odds in tokens if first < end and start < last)
        for pointer, field in result.fields.items()
        for start, end in field.source_spans[:1]
    }
    fields: Any = Fields()
    for pointer, field in result.fields.items():
        inside = (odds for at, odds in legibility.items() if f"{at}/".startswith(f"{pointer}/"))
        fields[pointer] = dataclasses.replace(
            field, confidence=field.confidence * math.prod(inside)
        )
    return dataclasses.replace(result, fields=fields)
