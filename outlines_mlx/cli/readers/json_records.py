"""JSON Lines, and one JSON list, which is read whole."""

import json
import math
from collections.abc import Iterator
from typing import Any

from ..errors import CommandError
from .records import DEFAULT_COLUMN, Record, TypedNumber, tidy
from .small_files import json_problem, parse_json, without_repeats
from .text import TextFile

LIST_BYTES = 100_000_000
MOST_DEPTH = 100
_TOO_DEEP = f"the row is nested more than {MOST_DEPTH} deep"
_AS_TYPED: dict[str, Any] = {
    "parse_float": lambda text: TypedNumber(text) if math.isfinite(float(text)) else text,
    "parse_constant": lambda word: None if word == "NaN" else word,  # pandas' empty cell.
    "strict": False,
}


def read(file: TextFile) -> Iterator[Record]:
    """Programs save either layout under either name, so the first line decides."""
    lines = filter(None, map(str.strip, file.lines()))
    first, second = next(lines, ""), next(lines, "")
    if first.startswith("["):
        return _items(file)
    if first == "{" or (file.path.suffix == ".json" and _has_only_collections(first, second)):
        raise CommandError(
            f"{file.path} is not a list of rows, and not a row a line; "
            'save it as [{"text": ...}, ...], in pandas with orient="records"'
        )
    return _lines(file)


def _has_only_collections(first: str, second: str) -> bool:
    """Whether the file is one object of columns, as pandas writes by default, or wraps its rows."""
    cells = _line(first, 1).values.values()
    return not second and bool(cells) and all(isinstance(each, list | dict) for each in cells)


def _items(file: TextFile) -> Iterator[Record]:
    if file.path.stat().st_size > LIST_BYTES:
        raise CommandError(
            f"{file.path} is a JSON list of over {LIST_BYTES:,} bytes, too large to read whole; "
            "save it as JSON Lines, with one row a line"
        )
    for number, item in enumerate(parse_json("".join(file.lines()), file.path, **_AS_TYPED), 1):
        yield _record(item, f"item {number}")


def _lines(file: TextFile) -> Iterator[Record]:
    return (_line(line, number) for number, line in enumerate(file.lines(), 1) if line.strip())


def _line(line: str, number: int) -> Record:
    """A bad line spoils only its own row."""
    try:
        value = json.loads(line, object_pairs_hook=without_repeats, **_AS_TYPED)
    except (ValueError, RecursionError) as error:
        return Record({}, f"line {number}: {json_problem(error)}")
    return _record(value, f"line {number}")


def _record(value: object, place: str) -> Record:
    if isinstance(value, str):
        return Record({DEFAULT_COLUMN: value})
    if _is_deeper(value, MOST_DEPTH):
        return Record({}, f"{place}: {_TOO_DEEP}")
    if not isinstance(value, dict):
        return Record({}, f"{place}: a row is an object or a string, not {json.dumps(value):.40}")
    tidied = {tidy(key): each for key, each in value.items()}
    return Record(tidied if len(tidied) == len(value) else value)


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(each, depth - 1) for each in inner)
