"""A job's output, read back a row at a time: a result is far larger than what is kept of it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...calibration import reasons
from ...calibration.items import CalibratedRecord
from ...results import Answer, from_dict
from ...results.json_spans import pointer_to
from ..errors import CommandError
from ..jobs import job_file
from ..jobs.answer_columns import AnswerColumns, TableAnswer, TableRow
from ..readers import json_records, open_table
from ..readers.records import Cells, Record
from ..readers.text import TextFile


class StoredRow(NamedTuple):
    number: int
    input: Cells
    error: str | None
    result: Any


class StoredOutput:
    """With `is_raw`, its results are the model's own, whatever a calibration made of them."""

    def __init__(self, path: Path, is_raw: bool) -> None:
        self.path, self.is_raw = path, is_raw
        self._is_table = path.suffix.lower() == ".csv"
        if self._is_table and is_raw:
            raise CommandError(
                f"{path} lacks most probabilities; to calibrate, run the job with a .jsonl --output"
            )
        # These stay empty if the output has been moved without its job file.
        self.job: Cells = {}
        self.settings: Cells = {}
        if (job_path := job_file.path_of(path)).exists():
            self.job = job = job_file.read(job_path)
            self.settings = job["settings"] | {
                "prior": job["prior"] or job["settings"].get("prior")
            }

    def __iter__(self) -> Iterator[StoredRow]:
        return self._table_rows() if self._is_table else self._lines()

    def _whole(self, records: Iterator[Record]) -> Iterator[Record]:
        """Without the half row that a job which was killed may have left."""
        with self.path.open("rb") as file:
            file.seek(max(0, self.path.stat().st_size - 1))
            is_cut = file.read() != b"\n"
        last = next(records, None)
        for record in records:
            assert last
            yield last
            last = record
        if last and not (is_cut and (last.problem or self.job.get("finished") is False)):
            yield last

    def _refusal(self, cause: str) -> CommandError:
        return CommandError(f"{self.path} is not the output of choice, decide or generate: {cause}")

    def _lines(self) -> Iterator[StoredRow]:
        for line, problem in self._whole(json_records.read(TextFile(self.path, None))):
            is_row = isinstance(line.get("input"), dict) and isinstance(line.get("row"), int)
            if problem or not (is_row and line.keys() & {"result", "error"}):
                raise self._refusal(problem or "a line lacks the keys row, input and result")
            try:
                result = None if "error" in line else self._result(line)
            except (ValueError, TypeError) as error:
                raise CommandError(f"{self.path}, row {line['row']}: {error}") from None
            yield StoredRow(line["row"], line["input"], line.get("error"), result)

    def _result(self, line: Cells) -> Any:
        if self.is_raw:
            return from_dict(line.get("uncalibrated") or line["result"])
        stored = line.get("calibrated", line.get("result"))
        if isinstance(stored.get("type"), str):
            return from_dict(stored)
        answers: Any = {pointer: from_dict(answer) for pointer, answer in stored.items()}
        return _record(answers, line["accepted"], line.get("reason"))

    def _table_rows(self) -> Iterator[StoredRow]:
        columns = None
        for cells, problem in self._whole(open_table(self.path, ["row", "error"])()):
            if problem:
                raise self._refusal(problem)
            columns = columns or AnswerColumns(list(cells), self.settings.get("schema"))
            if not columns.columns:
                raise self._refusal("it has no columns of answers with their confidences")
            row = columns.read(cells)
            error = cells["error"] or (None if row else "it has no answer")
            result = _record_in(row) if columns.are_fields else row
            yield StoredRow(int(cells["row"]), columns.inputs(cells), error, result)


def _record(answers: Mapping[str, Answer], accepted: bool | None, reason: str | None) -> Any:
    if accepted is None:
        return answers
    return CalibratedRecord(answers, None if accepted else reason or reasons.UNSURE)


def _record_in(row: TableRow) -> Any:
    leaves = (leaf for at, cell in row.items() for leaf in _leaves(cell.value, at, at, cell))
    return _record(dict(leaves), row.accepted, row.reason)


def _leaves(value: Any, at: str, part: str, cell: TableAnswer) -> Iterator[tuple[str, Answer]]:
    """A table has one confidence for a whole list, which each item takes."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, at + pointer_to([key]), part + pointer_to([key]), cell)
    elif isinstance(value, list) and value:
        for place, inner in enumerate(value):
            yield from _leaves(inner, f"{at}/{place}", f"{part}/*", cell)
    else:
        shares = {() if value == [] else value: cell.confidence}
        if isinstance(value, bool):
            shares[not value] = 1 - cell.confidence
        yield at, Answer("field", shares, 1.0, cell.accepted, _part=part, reason=cell.reason)
