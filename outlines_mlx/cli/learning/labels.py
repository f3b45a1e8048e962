"""`--label-column`: which column holds the truth of which question, and what its cells mean."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...calibration.truths import own_value
from ...results.decision import Kind
from ..console import say
from ..errors import CommandError, UsageError
from ..readers.records import Cells, as_text, matches, require_value, text_in, value_in

_UNCLEAR = (
    "so either none applies or it is not labelled; "
    "write [] where none applies, and remove the rows that are not labelled"
)


def label_columns(given: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """The column of each question that `given` names, as `QUESTION=COLUMN` or `COLUMN`."""
    columns = {}
    for each in given:
        name, _, column = each.partition("=")
        if name not in names or not column:
            found = names if len(names) == 1 else matches(names, each)
            if len(found) != 1:
                raise UsageError(
                    f"--label-column {each}: say whose labels these are, as in {names[0]}=COLUMN; "
                    f"the questions are {', '.join(names)}"
                )
            name, column = found[0], each
        if name in columns:
            raise UsageError(f"--label-column is given twice for {name or 'the one question'}")
        columns[name] = column
    return columns


def field_columns(given: Sequence[str], fields: Mapping[str, str], are_all: bool) -> dict[str, str]:
    """The column of each JSON Pointer, given `fields` by name. That of "" holds whole records."""
    columns = {}
    for each in given:
        name, _, column = each.partition("=")
        if found := matches(fields, name):
            pointer = fields[found[0]]
        elif len(given) == 1 and not column:
            pointer = ""
        elif name.startswith("/"):
            pointer = name
        elif are_all:
            raise UsageError(
                f"--label-column {each}: say whose labels these are, as in FIELD=COLUMN; "
                f"the fields are {', '.join(fields)}"
            )
        else:
            pointer = "/" + name.replace(".", "/")
        if pointer in columns:
            raise UsageError(f"--label-column is given twice for {name}")
        columns[pointer] = column or name
    return columns


def min_recall(given: Sequence[tuple[str, float]] | None, questions: Collection[str]) -> Any:
    """`--min-recall` as the library takes it. A field is named by its JSON Pointer."""
    recalls: dict[str, Any] = {}
    for label, share in given or ():
        name, _, own = label.partition("=")
        if own and (name in questions or name.startswith("/")):
            recalls.setdefault(name, {})[own] = share
        else:
            recalls[label] = share
    return recalls


def require_all(columns: Mapping[str, str], names: Collection[str]) -> None:
    if missing := [name for name in names if name not in columns]:
        raise UsageError(
            f"the question {missing[0]!r} has no labels; add --label-column {missing[0]}=COLUMN"
        )


def is_blank(row: Cells, column: str, kind: Kind) -> bool:
    """Whether the row is unlabelled. For tags, an empty cell says that none applies."""
    value = value_in(row, column)
    return value is None or (kind != "tags" and not as_text(value).strip())


def refuse_unclear(row: Cells, kinds: Mapping[str, Kind]) -> None:
    """An empty cell of tags says that none applies only beside a label. `kinds` is by column."""
    values = [value_in(row, column) for column in kinds]
    if set(kinds.values()) == {"tags"} and all(
        isinstance(it, str) and not it.strip() for it in values
    ):
        raise ValueError(f"its tags are empty, {_UNCLEAR}")


def refuse_mostly_blank(rows: Sequence[Cells], of_tags: Collection[str], path: Path) -> None:
    """Another question may have been labelled in more rows than the tags were."""
    for column in of_tags:
        blank = sum(not text_in(row, column).strip() for row in rows)
        if blank > len(rows) / 2:
            raise CommandError(
                f"{path}: in {blank:,} of {len(rows):,} rows {column!r} is empty, {_UNCLEAR}"
            )


def truth_in(
    row: Cells, column: str, kind: Kind, options: Collection[Any], are_all: bool = True
) -> Any:
    value = value_in(row, column)
    require_value(row, column)
    if kind == "tags" and isinstance(value, str):
        value = [value] if value in options else tags_in(value)
    return own_value(value, kind, options, are_all)


def tags_in(cell: str) -> list[Any]:
    """A list as JSON or pandas writes it, or as people type it."""
    if cell.lstrip().startswith("["):
        for parse in json.loads, ast.literal_eval:
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                return list(parse(cell.strip()))
        cell = cell.strip(" []")
    tags = [each.strip() for each in re.split("[,;|]", cell) if each.strip()]
    # As numbers, so that a flag for each tag is known for what it is.
    return list(map(int, tags)) if {*tags} <= {"0", "1"} else tags


def tell_of_skipped(skipped: Mapping[int, str], total: int) -> None:
    if skipped:
        number, reason = next(iter(skipped.items()))
        say(f"leaving out {len(skipped):,} of {total:,} rows; the first is row {number}: {reason}")
