"""How a row of a job's output is written, and read back.

A row's bytes are its `start`, which repeats the input, and the `rest`. `split` gives a file's whole
rows. `decode` raises `ValueError`, `LookupError` or `TypeError` for bytes that are no row.
"""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from ...results import from_dict
from ..commands import ChoiceCommand
from ..commands.base import Command, Result
from ..errors import CommandError, describe
from ..readers.records import Cells, TypedNumber, as_json, as_text, distinct, fold
from .answer_columns import AnswerColumns, inert
from .input import InputRow


class OutputRow(NamedTuple):
    encoded: bytes
    number: int
    error: str | None
    cells: Cells
    # What its calibration made of the result, as far as the format keeps it.
    answers: Any = None


class JsonLinesFormat:
    header = b""

    def __init__(self, command: Command) -> None:
        self._command = command

    def start(self, row: InputRow) -> bytes:
        return self._bytes(f'{{"row": {row.number}, "input": {as_json(row.values)}, ')

    def rest(self, row: InputRow, outcome: Result | Exception) -> bytes:
        if isinstance(outcome, Exception):
            answer: Cells = {"error": describe(outcome)}
        else:
            answer = self._command.record(outcome)
        return self._end(answer)

    def _end(self, answer: Cells) -> bytes:
        return self._bytes(json.dumps(answer, ensure_ascii=False, allow_nan=False)[1:] + "\n")

    @staticmethod
    def _bytes(text: str) -> bytes:
        # These are legal in JSON, but many readers would end a line at them.
        return _utf8(re.sub("[\x85\u2028\u2029]", lambda it: f"\\u{ord(it[0]):04x}", text))

    def split(self, file: BinaryIO) -> Iterator[bytes]:
        return (line for line in file if line.endswith(b"\n"))

    def decode(self, encoded: bytes) -> OutputRow:
        line = json.loads(encoded, parse_float=TypedNumber)  # A true label may be a number.
        if "error" in line:
            return OutputRow(encoded, line["row"], line["error"], {})
        result = _raw_result(line)
        try:
            answers = self._command.calibrated(result)
        except CommandError as error:  # Under a new calibration, for which it is decided anew.
            return OutputRow(encoded, line["row"], describe(error), {})
        cells = self._command.cells(result, line["input"])
        return OutputRow(encoded, line["row"], None, cells, answers)

    def can_decide_anew(self, changed: Collection[str]) -> bool:
        return True

    def decided_anew(self, row: InputRow, encoded: bytes) -> bytes:
        """A stored row under the command's own threshold or calibration. No result is lost."""
        line = json.loads(encoded)
        if not line.keys() & {"result", "uncalibrated"}:
            return encoded
        result = _raw_result(line)
        try:
            return self.start(row) + self.rest(row, result)
        except CommandError as error:
            refused = {"error": describe(error), "uncalibrated": result.to_dict()}
            return self.start(row) + self._end(refused)


def _raw_result(line: Cells) -> Any:
    return from_dict(line.get("uncalibrated") or line["result"])


class CsvFormat:
    """With the byte-order mark by which Excel knows UTF-8."""

    def __init__(self, command: Command, input_columns: Sequence[str]) -> None:
        self._command, self._inputs = command, input_columns
        own = ["row", *command.columns, "error"]
        taken = set(map(fold, own))
        renamed = (f"input_{name}" if fold(name) in taken else name for name in input_columns)
        names = ["row", *distinct(renamed, own), *own[1:]]
        self._own = [*own[1:], *command.last_columns]
        self._names = names + distinct(command.last_columns, names)
        self.header = codecs.BOM_UTF8 + _csv_line(self._names)
        self._answers = AnswerColumns(self._names, getattr(command, "schema", None))

    def start(self, row: InputRow) -> bytes:
        return (
            _csv_line([row.number, *map(row.values.get, self._inputs)]).removesuffix(b"\r\n") + b","
        )

    def rest(self, row: InputRow, outcome: Result | Exception) -> bytes:
        if isinstance(outcome, Exception):
            cells: Cells = {"error": describe(outcome)}
        else:
            cells = self._command.cells(outcome, row.values)
        return _csv_line(map(cells.get, self._own))

    def can_decide_anew(self, changed: Collection[str]) -> bool:
        """It keeps only the best choice and its probability."""
        return isinstance(self._command, ChoiceCommand) and "calibration" not in changed

    def decided_anew(self, row: InputRow, encoded: bytes) -> bytes:
        if (stored := self.decode(encoded)).error is not None:
            return encoded
        return self.start(row) + self._under_threshold(row, stored.cells)

    def _under_threshold(self, row: InputRow, cells: Cells) -> bytes:
        command = self._command
        assert isinstance(command, ChoiceCommand)
        written = cells["label"] or cells["guess"]
        is_sure = command.is_sure(float(cells["probability"]))
        best = next((each for each in command.choices if inert(each) == written), "")
        if is_sure and not best:
            return self.rest(row, CommandError("the row's best choice is not in the output"))
        verdict = command.verdict(best, is_sure, row.values)
        return _csv_line(map({**cells, **verdict}.get, self._own))

    def split(self, file: BinaryIO) -> Iterator[bytes]:
        lines, quotes = [], 0
        for line in file:
            lines.append(line)
            quotes += line.count(b'"')
            if quotes % 2 == 0 and line.endswith(b"\n"):  # Else the break is inside a cell.
                yield b"".join(lines)
                lines.clear()

    def decode(self, encoded: bytes) -> OutputRow:
        try:
            ((number, *cells),) = csv.reader(io.StringIO(encoded.decode(), newline=""))
        except csv.Error as problem:
            raise ValueError(problem) from problem
        results = dict(zip(self._own, cells[len(self._inputs) :], strict=True))
        answers = self._answers.read(dict(zip(self._names[1:], cells, strict=True)))
        return OutputRow(encoded, int(number), results.pop("error") or None, results, answers)


OutputFormat = JsonLinesFormat | CsvFormat


def _utf8(text: str) -> bytes:
    return text.encode(errors="backslashreplace")  # JSON input can hold half a surrogate pair.


def _csv_line(values: Iterable[object]) -> bytes:
    line = io.StringIO()
    csv.writer(line).writerow(inert(as_text(value)) for value in values)
    return _utf8(line.getvalue())
