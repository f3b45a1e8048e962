"""`extract`: a record from each document, with the place and the confidence of each value."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...calibration import Calibration, Drift, stored
from ...documents import Document, read_document
from ...options import PromptOptions
from ...results import Extraction
from .. import made_with, models
from ..errors import CommandError, UsageError
from ..readers import open_table
from ..readers.records import Cells, as_text, distinct, text_in, value_in
from ..readers.small_files import read_schema
from ..readers.text import read_text
from .base import Command, Query, Result, verdict_on
from .fields import WHOLE_CONFIDENCE, pointers_by_name, spans_in

if TYPE_CHECKING:
    from ...engine.protocol import Policy, Progress
    from ...tasks import Extract, Task


class ExtractCommand(Command):
    accepted = PromptOptions
    calibrates = "record"
    task: Extract

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self._extractor_path = getattr(args, "extractor", None)
        self._promise = self.calibration
        if self._extractor_path:
            with stored.opened(self._extractor_path, "extractor") as content:
                self._promise = Calibration._from_dict(content["calibration"])
                self.schema = content["schema"]
            self.settings["extractor"] = models.digest(self._extractor_path)
            flags = made_with.flags(self.settings)
            made_with.check(self._extractor_path, self._promise._made_with, flags)
        else:
            self.schema = read_schema(args.schema)
            self._examples = args.examples and _read_examples(args.examples)
        self.settings["skip_scans"] = args.skip_scans

        fields = pointers_by_name(self.schema)
        if not fields and args.output and args.output.suffix.lower() == ".csv":
            raise UsageError("the schema has no properties to make columns of; use a .jsonl output")
        figures = ["value", "confidence", *(["accepted"] if self._promise else [])]
        last = ["page", "spans", *(["reason"] if self._promise else [])]
        # For each column, its field and the figure. The whole record has no name.
        sources = [(name, figure) for name in fields for figure in figures]
        count = len(sources)
        sources += [("", "accepted"), ("", "reason")] if self._promise else []
        sources += [(name, figure) for figure in last for name in fields]
        wanted = [name if it == "value" else f"{name}_{it}" if name else it for name, it in sources]
        names = distinct(wanted, taken=["row", "error", WHOLE_CONFIDENCE])
        pointed = ((fields.get(name, ""), figure) for name, figure in sources)
        self._sources = dict(zip(names, pointed, strict=True))
        self.columns, self.last_columns = [*names[:count], WHOLE_CONFIDENCE], tuple(names[count:])

    def library_options(self, options: dict[str, Any]) -> dict[str, Any]:
        import yaml

        from ...policies.extract import ExtractionWording

        args, wording = self.args, ExtractionWording()
        if args.wording:
            try:
                wording = ExtractionWording(**yaml.safe_load(read_text(args.wording)))
            except (yaml.YAMLError, TypeError, ValueError) as error:
                raise CommandError(f"{args.wording} is no wording for extract: {error}") from None
        if args.system is not None:
            if wording.system:
                raise UsageError(f"{args.wording} has a system message, so it excludes --system")
            wording = dataclasses.replace(wording, system=args.system)
        own = {name: getattr(args, name) for name in ("instructions", "day_first", "window")}
        return options | own | {"examples": self._examples, "wording": wording}

    def build(self, options: dict[str, Any]) -> Task[Extraction]:
        from ...tasks import Extract

        if not self._extractor_path:
            return Extract(self.model, self.schema, **self.library_options(options))
        try:
            return self.model.load_extractor(self._extractor_path)._task
        except ValueError as error:  # The file is at fault, and no flag.
            raise CommandError(str(error)) from None

    def drift(self) -> Drift | None:
        return self._promise.drift() if self._promise else None

    def query(self, given: Query) -> Query:
        if not isinstance(given.text, str):
            raise CommandError("the row holds a chat, and a document is a text")
        return given

    def document(self, query: Query) -> Document | str:
        if isinstance(query.file, Path):
            return read_document(query.file, **self.reading)
        return query.file or str(query.text)

    @property
    def reading(self) -> dict[str, Any]:
        """Beside `--file-column`, `--encoding` is that of the table."""
        encoding = None if self.args.file_column else self.args.encoding
        return {"encoding": encoding, "skip_scans": bool(self.args.skip_scans)}

    def render(self, query: Query) -> str:
        prompts = self.task.render(self.document(query))
        return "".join(f"--- {name} ---\n{text}\n" for name in prompts for text in prompts[name])

    def run(self, queries: Sequence[Query]) -> Iterator[Result | Exception]:
        """A file is read when its turn comes, so that it fails alone and few are in memory."""
        from ...running import run_requests

        def start(query: Query, progress: Progress) -> Policy[Extraction]:
            return (yield from self.task.request(self.document(query))(progress))

        return run_requests(self.task, (functools.partial(start, each) for each in queries))

    def record(self, result: Extraction) -> dict[str, Any]:
        record = super().record(result)
        return record | verdict_on(result) if self._extractor_path else record

    def cells(self, result: Extraction, row: Cells) -> Cells:
        final = self.calibrated(result)
        cells = {WHOLE_CONFIDENCE: final.fields[""].confidence}
        for column, (pointer, figure) in self._sources.items():
            if not (field := final.fields.get(pointer)):  # The object that holds it is null.
                continue
            if figure == "page":
                cells[column] = field.places[0].page if field.places else None
            elif figure == "spans":
                cells[column] = spans_in(final, pointer)
            else:
                cells[column] = getattr(field, figure)
        return cells

    def summarise(self, rows: Iterable[Cells]) -> dict[str, int]:
        counted = [column for column, (_, figure) in self._sources.items() if figure == "accepted"]
        totals = dict.fromkeys(counted, 0)
        for cells in rows:
            for column in counted:
                totals[column] += as_text(cells.get(column)) == "true"
        return totals


def _read_examples(path: Path) -> list[tuple[str, Any]]:
    from ...calibration.records import right_record

    examples = []
    for number, (cells, problem) in enumerate(open_table(path, ["text", "record"])()):
        try:
            if problem or not (text := text_in(cells, "text")):
                raise ValueError(problem or "an example needs a text and a record")
            examples.append((text, right_record(value_in(cells, "record"))))
        except ValueError as error:
            raise CommandError(f"{path}, row {number}: {error}") from None
    return examples
