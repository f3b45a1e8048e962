"""Scanned pages. A vision model writes down each field as it is printed, as a page's transcript.

That is then read as any other text, so scans and text may mix. Asked for all the text of a page
instead, small models stop after a line or make up their own.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..documents import Document
from ..engine.protocol import Policy, Progress
from ..engine.worker import PAUSE
from ..errors import PromptError
from ..policies.extract.shapes import Leaf, List, Record, Shape
from ..results import Completion, ExtractedField, Extraction, Field
from ..results.fields import Fields
from ..runtime import Runtime
from .generate import Generate

_REQUEST = "Extract these fields from the page as JSON, exactly as they are printed:"
_LONGEST_PAGE = 2048  # tokens
_LONGEST_VALUE = 400  # characters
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
    document: Document, model: Runtime, root: Record, instructions: str, progress: Progress
) -> Policy[dict[int, Completion]]:
    """By page number. One page at a time, so that only its pixels are in memory."""
    schema = _as_printed(root, may_lack=len(document.pages) > 1)
    task = Generate(model, schema, max_tokens=_LONGEST_PAGE, on_limit="close")
    request = "\n".join([root.description, instructions, _REQUEST, *_described(root, "")]).strip()
    transcripts = {}
    for page in (page for page in document.pages if page.is_scan):
        yield PAUSE
        transcripts[page.number] = yield from task.request([page.draw(), request])(progress)
    return transcripts


def _as_printed(shape: Shape, may_lack: bool) -> dict[str, Any]:
    """Values are text, to be parsed as a document's are. Lists come last, since they may loop."""
    if isinstance(shape, List):
        return {"type": "array", "items": _as_printed(shape.item, may_lack=False)}
    if isinstance(shape, Record):
        members = sorted(shape.members.items(), key=lambda pair: isinstance(pair[1], List))
        may_lack |= shape.may_be_absent
        properties = {name: _as_printed(member, may_lack) for name, member in members}
        return {"type": "object", "properties": properties, "required": list(properties)}
    assert isinstance(shape, Leaf)
    text = {"type": "string", "minLength": 1, "maxLength": _LONGEST_VALUE}
    value = {"enum": list(shape.labels)} if shape.labels else text
    return {"anyOf": [value, {"type": "null"}]} if may_lack or shape.may_be_absent else value


def _described(shape: Shape, indent: str) -> Iterator[str]:
    while isinstance(shape, List):
        shape = shape.item
    for name, member in shape.members.items() if isinstance(shape, Record) else ():
        yield f"{indent}- {name}: {member.description}".removesuffix(": ")
        yield from _described(member, indent + "  ")


def on_pages(
    result: Extraction, document: Document, transcripts: dict[int, Completion]
) -> Extraction:
    """With the pages to draw it on. A value on a scan is no surer than it was read there."""
    result = dataclasses.replace(result, _pages=document.pages)
    if not transcripts:
        return result
    read = [
        _Read(pointer, document.start_of(number), field, transcript.finish_reason == "length")
        for number, transcript in transcripts.items()
        for pointer, field in transcript.fields.items()
        if not (isinstance(field.value, dict | list) and field.value)
    ]
    legibility = {
        pointer: _legibility(pointer, field, read)
        for pointer, field in result.fields.items()
        if not (isinstance(field.value, dict | list) and field.value)
    }
    fields = Fields[ExtractedField]()
    for pointer, field in result.fields.items():
        inside = (odds for at, odds in legibility.items() if f"{at}/".startswith(f"{pointer}/"))
        confidence = field.confidence * math.prod(inside)
        fields[pointer] = dataclasses.replace(field, confidence=confidence)
    return dataclasses.replace(result, fields=fields)


class _Read(NamedTuple):
    """A value of a transcript, which starts at `offset` in the document's text."""

    pointer: str
    offset: int
    field: Field
    is_cut_short: bool


def _legibility(pointer: str, field: ExtractedField, read: list[_Read]) -> float:
    if not field.source_spans:  # Null or a label, which no scan may contradict.
        said = [it.field for it in read if it.pointer == pointer]
        if field.value is not None:
            said = [it for it in said if it.value is not None]
        return min((it.confidence if it.value == field.value else 0.0 for it in said), default=1.0)
    start, end = field.source_spans[0]
    under = [
        it
        for it in read
        if it.field.span[0] < end - it.offset and start - it.offset < it.field.span[1]
    ]
    has_looped = any(it.is_cut_short and re.search(r"/\d+(/|$)", it.pointer) for it in under)
    return 0.0 if has_looped else math.prod(it.field.confidence for it in under)
