"""`--label-column`: which column holds the truth of which question, and what its cells mean."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...calibration.truths import own_value
from ...results.decision import Kind
from ..console import say
from ..errors import UsageError
from ..readers.records import Cells, as_text, matches, require_value, value_in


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
        raise ValueError(
            "its tags are empty, so either none applies or it is not labelled; "
            "write [] where none applies, and remove the rows that are not labelled"
        )


def truth_in(
    row: Cells, column: str, kind: Kind, options: Collection[Any], are_all: bool = True
) -> Any:
    value = value_in(row, column)
    require_value(row, column)
    if kind == "tags" and isinstance(value, str):
        value = [value] if value in options else _tags_in(value)
    return own_value(value, kind, options, are_all)


def _tags_in(cell: str) -> list[Any]:
    """A list as JSON or pandas writes it, or as people type it."""
    if cell.lstrip().startswith("["):
        for parse in json.loads, ast.literal_eval:
            with contextlib.suppress(ValueError, SyntaxError, RecursionError):
                return list(parse(cell.strip()))
        cell = cell.strip(" []")
    return [each.strip() for each in re.split("[,;|]", cell) if each.strip()]


def tell_of_skipped(skipped: Mapping[int, str], total: int) -> None:
    if skipped:
        number, reason = next(iter(skipped.items()))
        say(f"leaving out {len(skipped):,} of {total:,} rows; the first is row {number}: {reason}")
