"""JSON Lines, and JSON read one item at a time."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ..decoding import TextFile
from ..failures import CommandError
from ..small_files import json_problem
from .rows import DEFAULT_COLUMN, Row, Typed, tidy

_BLOCK = 1 << 16
_SIGNIFICANT = re.compile(r"[^\s\ufeff\x1a]")
_LIST_OF_CELLS = re.compile(r"\[\s*[^{\s].*\]")
# An error this near the end of what has been read may only be a value cut in two.
_MARGIN = 64


class _Repeated(dict[str, Any]):
    """An object that had the key `key` twice."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) == len(pairs):
        return values
    repeated, keys = _Repeated(values), [key for key, _ in pairs]
    repeated.key = next(key for key in keys if keys.count(key) > 1)
    return repeated


def _number(spelling: str) -> Typed | str:
    number = Typed(spelling)
    return number if math.isfinite(number) else spelling


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_float=_number,
    parse_constant=lambda word: None if word == "NaN" else word,  # pandas writes NaN for nothing.
    strict=False,
)


def read(source: TextFile, by_line: bool) -> Iterator[Row]:
    """Rows from objects. A bare string is a row that has only the default column."""
    if by_line and _has_one_value_a_line(source):
        for number, line in enumerate(source.lines(), 1):
            try:
                if line.strip():
                    yield _row(_DECODER.decode(line.strip().removesuffix(",")), number)
            except json.JSONDecodeError as error:
                yield Row({}, f"line {number}: {json_problem(error)}")
        return
    with source.open() as file:
        scanner = _Scanner(file, str(source.path))
        for value in scanner.items():
            yield _row(value, scanner.line)


def _has_one_value_a_line(source: TextFile) -> bool:
    """Not so for a list or for indented objects, which also get saved as .jsonl."""
    lines = filter(None, map(str.strip, source.lines()))
    first, second = next(lines, ""), next(lines, "")
    if second and _LIST_OF_CELLS.fullmatch(first):  # Its items must not pass for rows.
        return True
    return first != "{" and not first.startswith("[")


def _holds_columns(value: Any) -> bool:
    """As pandas writes a table by default, and as a list of rows is wrapped in an object."""
    columns = value.values() if isinstance(value, dict) else ()
    return bool(columns) and all(isinstance(each, list | dict) for each in columns)


def _row(value: Any, line: int) -> Row:
    if isinstance(value, str):
        return Row({DEFAULT_COLUMN: value})
    if not isinstance(value, dict):
        return Row({}, f"line {line}: a row is an object or a string, not {json.dumps(value):.40}")
    if isinstance(value, _Repeated):
        return Row(value, f"line {line}: the key {value.key!r} appears twice")
    tidied = {tidy(key): each for key, each in value.items()}
    return Row(tidied if len(tidied) == len(value) else value)


class _Scanner:
    """The standard decoder on a sliding window, so that a list need not fit in memory."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._window, self._at = "", 0
        self.line = 1

    def items(self) -> Iterator[Any]:
        """The items of each list in the file, and the values that stand outside any list."""
        if self._peek() == "{":
            first = self._value()
            if _holds_columns(first) and not self._peek():
                raise CommandError(
                    f"{self._name} is one object of lists or objects, not a list of rows; "
                    'save it as [{"text": ...}, ...], in pandas with orient="records"'
                )
            yield first
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise self._error(json.JSONDecodeError("expecting ','", self._window, self._at))

    def _peek(self) -> str:
        while not (found := _SIGNIFICANT.search(self._window, self._at)):
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self._advance(self._at + 1)
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._window) - _MARGIN or "Unterminated" in error.msg
                if not (is_cut and self._read_more()):
                    raise self._error(error) from None
            else:
                if end <= len(self._window) - _MARGIN or not self._read_more():
                    self._advance(end)
                    return value

    def _advance(self, to: int) -> None:
        self.line += self._window.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts at one long value linear in its size.
        if more := self._file.read(max(_BLOCK, len(self._window) - self._at)):
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _error(self, error: json.JSONDecodeError) -> CommandError:
        line = self.line + self._window.count("\n", self._at, error.pos)
        return CommandError(f"{self._name}, line {line}: {json_problem(error)}")
