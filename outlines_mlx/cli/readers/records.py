"""The records of a data file, and the names of their columns."""

import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..errors import CommandError

DEFAULT_COLUMN = "text"
# Tidying stops after so many words, because every cell near the top is tried as a name.
_MOST_WORDS = 1000

# Plain JSON data by column name.
Cells = Mapping[str, Any]


class Record(NamedTuple):
    """One row of a file, with the reason why it cannot be used, if there is one."""

    values: Cells
    problem: str | None = None


# Each call reads the file again from its start.
Table = Callable[[], Iterator[Record]]


class UnsavedFormula(str):
    """A workbook's formula in place of the value that it lacks."""


class TypedNumber(float):
    """A number that remembers its spelling: 1.50 reaches a prompt, and the output, as 1.50."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def tidy(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").replace("\u200b", "").split(maxsplit=_MOST_WORDS))


def fold(name: str) -> str:
    """What names that differ only in letter case and spacing have in common."""
    return unicodedata.normalize("NFC", tidy(name)).casefold()


def matches(names: Iterable[str], wanted: str) -> list[str]:
    """The names spelled exactly as `wanted` or, if there are none, nearly so."""
    names = list(names)
    return [n for n in names if n == wanted] or [n for n in names if fold(n) == fold(wanted)]


def value_in(values: Cells, column: str, default: object = None) -> Any:
    """`default` if the row has no such column, or several that it might be."""
    found = [column] if column in values else matches(values, column)
    return values[found[0]] if len(found) == 1 else default


def require_value(values: Cells, column: str) -> None:
    if isinstance(value_in(values, column), UnsavedFormula):
        raise CommandError(
            f"the cell in {column!r} is a formula with no saved value; "
            "open the workbook in a spreadsheet and save it"
        )


def text_in(values: Cells, column: str) -> str:
    return as_text(value_in(values, column))


def as_text(value: object) -> str:
    """A value as it was typed."""
    return value if isinstance(value, str) else "" if value is None else as_json(value)


def as_json(value: object) -> str:
    """`json.dumps`, which has no hook for floats, with each number spelled as it was typed."""
    if isinstance(value, TypedNumber):
        return value.spelling
    if isinstance(value, dict):
        members = (f"{as_json(key)}: {as_json(each)}" for key, each in value.items())
        return "{" + ", ".join(members) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def distinct(names: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """`names` with a number after each one that is already in use."""
    names, used, result = list(names), set(taken), []
    given = set(names)
    for name in names:
        free, number = name, 1
        while free in used or (number > 1 and free in given):
            number += 1
            free = f"{name}_{number}"
        used.add(free)
        result.append(free)
    return result


def require_columns(names: Sequence[str], wanted: Iterable[str], source: str) -> None:
    for name in wanted:
        found = matches(names, name)
        if len(found) > 1:
            raise CommandError(
                f"{source} has {len(found)} columns named {name!r}; rename all but one"
            )
        if not found:
            listed = ", ".join(f"{each!r:.40}" for each in names[:20]) or "unnamed ones"
            if len(names) > 20:
                listed += ", ..."
            if name == DEFAULT_COLUMN:
                listed += "; --column or --template says which to read"
            raise CommandError(f"{source} has no column {name!r}, only {listed}")
