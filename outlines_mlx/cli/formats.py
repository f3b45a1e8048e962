"""How a row of a job's output is written, and read back."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from ..results import from_dict
from .failures import describe
from .source import Entry
from .tables.rows import Typed, as_json, as_text, distinct, fold
from .tasks import Result, Task

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class Stored(NamedTuple):
    """What a job's summary needs from a row of its output."""

    number: int
    error: str | None
    cells: dict[str, Any]


class Format(Protocol):
    header: bytes

    def encode(self, entry: Entry, outcome: Result | Exception) -> bytes: ...

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        """The whole records from here on. One that was cut off at the end is left out."""

    def decode(self, record: bytes) -> Stored:
        """Raises `ValueError`, `LookupError` or `TypeError` for what `encode` did not write."""


def format_for(path: Path, task: Task, input_columns: Sequence[str]) -> Format:
    return Spreadsheet(task, input_columns) if path.suffix.lower() == ".csv" else JsonLines(task)


def _bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON input can hold half a surrogate pair.


class JsonLines:
    header = b""

    def __init__(self, task: Task) -> None:
        self._task = task

    def encode(self, entry: Entry, outcome: Result | Exception) -> bytes:
        if isinstance(outcome, Exception):
            answer: dict[str, Any] = {"error": describe(outcome)}
        else:
            answer = {"result": outcome.to_dict(), **self._task.remarks(outcome)}
        rest = json.dumps(answer, ensure_ascii=False, allow_nan=False).removeprefix("{")
        text = f'{{"row": {entry.number}, "input": {as_json(entry.values)}, {rest}'
        # Legal in JSON, but many readers would end a line at them.
        return _bytes(re.sub("[\x85\u2028\u2029]", lambda it: f"\\u{ord(it[0]):04x}", text) + "\n")

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        return (line for line in file if line.endswith(b"\n"))

    def decode(self, record: bytes) -> Stored:
        line = json.loads(record, parse_float=Typed)  # A true label may be a number.
        if "error" in line:
            return Stored(line["row"], line["error"], {})
        return Stored(line["row"], None, self._task.cells(from_dict(line["result"]), line["input"]))


class Spreadsheet:
    """CSV with the byte-order mark by which Excel knows UTF-8."""

    def __init__(self, task: Task, input_columns: Sequence[str]) -> None:
        self._task, self._inputs, self._results = task, input_columns, task.columns
        own = ["row", *self._results, "error"]
        taken = set(map(fold, own))
        renamed = (f"input_{name}" if fold(name) in taken else name for name in input_columns)
        names = ["row", *distinct(renamed, own), *self._results, "error"]
        self._width = len(names)
        self.header = codecs.BOM_UTF8 + self._line(names)

    def encode(self, entry: Entry, outcome: Result | Exception) -> bytes:
        if isinstance(outcome, Exception):
            cells, error = {}, describe(outcome)
        else:
            cells, error = self._task.cells(outcome, entry.values), ""
        inputs, results = map(entry.values.get, self._inputs), map(cells.get, self._results)
        return self._line([entry.number, *inputs, *results, error])

    @staticmethod
    def _line(values: Iterable[Any]) -> bytes:
        line = io.StringIO()
        csv.writer(line).writerow(_inert(as_text(value)) for value in values)
        return _bytes(line.getvalue())

    def records(self, file: BinaryIO) -> Iterator[bytes]:
        lines, quotes = [], 0
        for line in file:
            lines.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):  # Else the break is inside a cell.
                yield b"".join(lines)
                lines.clear()

    def decode(self, record: bytes) -> Stored:
        try:
            (cells,) = csv.reader(io.StringIO(record.decode(), newline=""))
        except csv.Error as error:
            raise ValueError(error) from error
        if len(cells) != self._width:
            raise ValueError("the row has another number of cells than the header")
        results = zip(self._results, cells[1 + len(self._inputs) : -1], strict=True)
        return Stored(int(cells[0]), cells[-1] or None, dict(results))


def _inert(cell: str) -> str:
    """A leading apostrophe makes a spreadsheet show as text what it would otherwise run."""
    return "'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
