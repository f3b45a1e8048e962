"""A record from each document."""

import dataclasses
from pathlib import Path
from typing import Any

from .. import limits
from ..chat.control import check_text
from ..documents import Document, read_document
from ..engine.protocol import Policy, Progress
from ..errors import PromptError
from ..options import PromptOptions, is_integer
from ..origins import INPUT, Settings
from ..policies.extract import (
    Examples,
    ExtractionWording,
    Prompts,
    RecordReader,
    RecordType,
    Source,
)
from ..policies.extract.prompts import checked_examples
from ..results import Extraction
from ..results.decision import digest
from ..results.json_spans import pointer_to
from ..runtime import Runtime
from . import scans
from .base import Task

# A text, a file, or a file that has been read.
DocumentLike = str | Path | Document


class ExtractOptions(PromptOptions, total=False):
    instructions: str
    examples: Examples
    day_first: bool | None
    window: int | None
    wording: ExtractionWording | None


class Extract(Task[Extraction]):
    def __init__(
        self,
        model: Runtime,
        output_type: Any,
        *,
        instructions: str | None = None,
        examples: Examples | None = None,
        day_first: bool | None = None,
        window: int | None = None,
        wording: ExtractionWording | None = None,
        **given: Any,
    ) -> None:
        super().__init__(model, **given)
        for name, value, kind in [
            ("instructions", instructions, str),
            ("day_first", day_first, bool),
            ("wording", wording, ExtractionWording),
        ]:
            if not (value is None or isinstance(value, kind)):
                raise TypeError(f"{name} must be of type {kind.__name__}, not {value!r:.60}")
        if not (window is None or (is_integer(window) and window > 0)):
            raise ValueError(f"window must be a positive number of tokens, not {window!r:.60}")
        self.record_type, self.wording = RecordType(output_type), wording or ExtractionWording()
        self.instructions = instructions or ""
        self.examples = checked_examples(examples or (), self.record_type)
        self.day_first, self.window = day_first, window
        told = self.wording, self.instructions, self.examples
        self.prompts = Prompts(model._encoder, self.options, self.record_type, *told, window)
        self._reader = RecordReader(self.record_type, self.prompts, day_first)

    @property
    def settings(self) -> Settings:
        """`words` covers the schema's descriptions, which an origin's digest of it leaves out."""
        own = {
            "schema": self.record_type.schema,
            "instructions": self.instructions or None,
            "examples": list(map(list, self.examples)) or None,
            "day_first": self.day_first,
            "window": self.window,
            "wording": dataclasses.asdict(self.wording),
            "words": digest(self.prompts.words),
        }
        return super().settings | {name: it for name, it in own.items() if it is not None}

    def encode(self, row: DocumentLike) -> Source:
        document = read_document(row) if isinstance(row, Path) else row
        if isinstance(document, str):
            document = Document(check_text(document))
        if not isinstance(document, Document):
            raise PromptError(f"a document is a text or a Path, not {type(row).__name__}")
        if document.scans:
            scans.check_readable(document, self.model)
            return Source(document, [])
        if not document.text.strip():
            raise PromptError(f"{document.name or 'the document'} has no text")
        limits.SOURCE_SIZE.check(len(document.text))
        return Source(document, self.prompts.windows(document.text))

    def policy(self, source: Source, progress: Progress, /) -> Policy[Extraction]:
        document, transcripts = source.document, {}
        if document.scans:
            asked = self.record_type.root, self.instructions
            transcripts = yield from scans.transcribe(document, self.model, *asked, progress)
            document = document.with_transcripts({n: it.text for n, it in transcripts.items()})
            source = self.encode(document)
        origin = self.origin | {INPUT: digest(document.text)}
        result = yield from self._reader.extract(source, progress, origin)
        return scans.on_pages(result, document, transcripts)

    def render(self, row: DocumentLike) -> dict[str, list[str]]:
        """By JSON Pointer, the prompts that ask for a field: one for each window."""
        if (source := self.encode(row)).document.scans:
            raise PromptError("a scan has no prompt until the model has read its text")
        prompts = self.prompts.render(source)
        is_wrapped = self.record_type.is_wrapped
        return {"" if is_wrapped else pointer_to(keys): own for keys, own in prompts.items()}
