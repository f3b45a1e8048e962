"""The rows of a batch call on their way in, and their results and errors on the way out."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from tqdm import tqdm

from .constraints.compiler import is_collection, is_table
from .engine.protocol import Result
from .errors import PromptError
from .snapshots import snapshot

_SECONDS_BEFORE_BAR = 2


def only(outcomes: Iterable[Result | Exception]) -> Result:
    (result,) = outcomes
    if isinstance(result, Exception):
        raise result
    return result


def lazily(outcomes: Iterable[Any], return_errors: bool) -> Iterator[Any]:
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            _name_row(outcome, index)
            if not return_errors:
                raise outcome
        yield outcome


def collect(outcomes: Iterable[Any], total: int, return_errors: bool) -> list[Any]:
    """All rows are run even if one fails, so that the error can hold the others' results."""
    # disable=None: only on a terminal.
    bar = tqdm(
        outcomes, total=total, disable=None, delay=_SECONDS_BEFORE_BAR, leave=False, unit="row"
    )
    results = list(lazily(bar, return_errors=True))
    error = next((each for each in results if isinstance(each, Exception)), None)
    if error and not return_errors:
        error.results = results  # type: ignore[attr-defined]
        raise error
    return results


def _name_row(error: Exception, index: int) -> None:
    # A failed pass gives one error to all of its rows.
    if getattr(error, "index", None) is None:
        error.index = index  # type: ignore[attr-defined]
        if error.args and isinstance(error.args[0], str):
            error.args = (f"row {index}: {error.args[0]}", *error.args[1:])


def rows_of(rows: Any) -> Iterable[Any]:
    if is_table(rows):
        raise PromptError('a batch call takes one column of a table, such as table["text"]')
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise PromptError(f"a batch call takes a list of rows, not a {type(rows).__name__}")
    # An iterator may change or close a row once it is asked for the next, and rows are read ahead.
    return rows if isinstance(rows, list | tuple) else map(snapshot, rows)


def peek_at_choices(choices: Any) -> tuple[Any, bool]:
    """`choices`, still whole, and whether it holds a list of choices for each prompt."""
    if not is_collection(choices) or is_table(choices):
        return choices, False
    rest = iter(choices)
    head = list(itertools.islice(rest, 1))
    is_each = any(isinstance(each, list | tuple) or getattr(each, "ndim", 0) for each in head)
    return choices if isinstance(choices, Sized) else itertools.chain(head, rest), is_each


def split_sources(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Iterable[Any]]]:
    """The options that a batch shares, and the `source` of each row if they have their own."""
    if isinstance(sources := given.get("source"), str | None):
        return {**given}, {}
    return {**given, "source": ""}, {"source": sources}


def in_step(
    rows: Iterable[Any], own: Mapping[str, Iterable[Any]]
) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each row with its value for each keyword of `own`."""
    for name, column in own.items():
        if isinstance(rows, Sequence) and isinstance(column, Sequence) and len(rows) != len(column):
            what = name if name.endswith("s") else f"{name}s"
            raise ValueError(f"rows and {what} differ in number: {len(rows)} and {len(column)}")
    every = zip(rows, *map(rows_of, own.values()), strict=True)
    return ((row, dict(zip(own, values, strict=True))) for row, *values in every)
