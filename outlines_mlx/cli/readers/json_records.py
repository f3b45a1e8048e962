"""JSON Lines, and JSON read one item at a time."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from ..errors import CommandError
from .records import DEFAULT_COLUMN, Record, TypedNumber, tidy
from .small_files import json_problem, repeated
from .text import TextFile

MOST_DEPTH = 100
MOST_DIGITS = 4300  # Python refuses to convert more.
_TOO_DEEP = f"the row is nested more than {MOST_DEPTH} deep"
_BLOCK = 1 << 16
_SIGNIFICANT = re.compile(r"[^\s\ufeff\x1a]")
_LIST_OF_CELLS = re.compile(r"\[\s*[^{\s].*\]")
# An error this near the end of what has been read may only be a value cut in two.
_MARGIN = 64


def read(file: TextFile, by_line: bool) -> Iterator[Record]:
    if not (by_line and _has_one_value_a_line(file)):
        yield from _Window(file).records()
        return
    decoder = _Decoder()
    for number, line in enumerate(file.lines(), 1):
        try:
            if line.strip():
                yield decoder.record(decoder.decode(line.strip().removesuffix(",")), number)
        except json.JSONDecodeError as error:
            yield Record({}, f"line {number}: {json_problem(error)}")
        except RecursionError:
            yield Record({}, f"line {number}: {_TOO_DEEP}")


def _has_one_value_a_line(file: TextFile) -> bool:
    """Not so for a list or for indented objects, which also get saved as .jsonl."""
    lines = filter(None, map(str.strip, file.lines()))
    first, second = next(lines, ""), next(lines, "")
    if second and _LIST_OF_CELLS.fullmatch(first):  # Its items must not pass for rows.
        return True
    return first != "{" and not first.startswith("[")


class _Decoder(json.JSONDecoder):
    """Notes what spoils a row instead of raising, so that the rows after it can be read."""

    def __init__(self) -> None:
        super().__init__(
            object_pairs_hook=self._object,
            parse_int=self._integer,
            parse_float=lambda text: TypedNumber(text) if math.isfinite(float(text)) else text,
            parse_constant=lambda word: None if word == "NaN" else word,  # pandas' empty cell.
            strict=False,
        )

    def raw_decode(self, s: str, idx: int = 0) -> tuple[Any, int]:
        self._problem: str | None = None
        return super().raw_decode(s, idx)

    def _object(self, pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(values := dict(pairs)) < len(pairs):
            self._problem = f"the key {repeated(key for key, _ in pairs)!r} appears twice"
        return values

    def _integer(self, text: str) -> int | str:
        if len(text.lstrip("-")) <= MOST_DIGITS:
            return int(text)
        self._problem = f"an integer has more than {MOST_DIGITS:,} digits; put it in quotes"
        return text

    def record(self, value: object, line: int) -> Record:
        """The record of the value just decoded. A bare string has only the default column."""
        if isinstance(value, str) and not self._problem:
            return Record({DEFAULT_COLUMN: value})
        if _is_deeper(value, MOST_DEPTH):
            return Record({}, f"line {line}: {_TOO_DEEP}")
        if not isinstance(value, dict):
            shown = f"{json.dumps(value):.40}"
            return Record({}, f"line {line}: a row is an object or a string, not {shown}")
        tidied = {tidy(key): each for key, each in value.items()}
        problem = self._problem and f"line {line}: {self._problem}"
        return Record(tidied if len(tidied) == len(value) else value, problem)


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(each, depth - 1) for each in inner)


class _Window:
    """The standard decoder on the part of a file that has been read, to stream a long list.

    Streaming parsers such as ijson refuse NaN, respell numbers and cannot skip a bad row.
    """

    def __init__(self, file: TextFile) -> None:
        self._path, self._pieces, self._decoder = file.path, file.pieces(), _Decoder()
        self._text, self._at, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        """The items of each list in the file, and the values that stand outside any list."""
        if self._peek() == "{":
            first = self._record()
            nested = [isinstance(each, list | dict) for each in first.values.values()]
            if nested and all(nested) and not self._peek():
                raise CommandError(
                    f"{self._path} is one object of lists or objects, not a list of rows; "
                    'save it as [{"text": ...}, ...], in pandas with orient="records"'
                )
            yield first
        while self._peek():
            if not self._take("["):
                yield self._record()
                continue
            while not self._take("]"):
                yield self._record()
                if not self._take(",") and self._peek() != "]":
                    raise self._error(json.JSONDecodeError("expecting ','", self._text, self._at))

    def _peek(self) -> str:
        while not (found := _SIGNIFICANT.search(self._text, self._at)):
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _take(self, mark: str) -> bool:
        if found := self._peek() == mark:
            self._advance(self._at + 1)
        return found

    def _record(self) -> Record:
        self._peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except RecursionError:
                raise CommandError(f"{self._path}, line {self._line}: {_TOO_DEEP}") from None
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - _MARGIN or "Unterminated" in error.msg
                if not (is_cut and self._read_more()):
                    raise self._error(error) from None
            else:
                if end <= len(self._text) - _MARGIN or not self._read_more():
                    self._advance(end)
                    return self._decoder.record(value, self._line)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        # Doubling keeps the repeated attempts at one long value linear in its size.
        more, wanted = "", max(_BLOCK, len(self._text) - self._at)
        while len(more) < wanted and (piece := next(self._pieces, "")):
            more += piece
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _error(self, error: json.JSONDecodeError) -> CommandError:
        line = self._line + self._text.count("\n", self._at, error.pos)
        return CommandError(f"{self._path}, line {line}: {json_problem(error)}")
