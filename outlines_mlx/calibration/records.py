"""A JSON result beside the right record: the truth of each value, and what it left out."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from ..results import Answer
from ..results.decision import plain
from ..results.json_spans import pointer_to
from . import reasons
from .extra import library
from .items import Item, is_missing, is_same

_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Comparison(NamedTuple):
    """Items with their truths, and the parts of which the truth says nothing."""

    written: list[tuple[Item, Any]]
    omitted: list[tuple[Item, Any]]
    unlabelled: list[str]
    keys: list[str]  # Those of the right record.


def compare(items: Sequence[Item], truth: Any, like: Any = None) -> Comparison:
    """A truth whose keys are JSON Pointers labels those fields alone.

    Given `like`, the record that was written, neither the order of a list's items nor the
    typesetting of a text counts.
    """
    record, labelled = _as_record(truth), [""]
    if _is_by_pointer(record):
        record, labelled = _nested(record), list(record)
    record = _aligned(_with_cells_parsed(record, "", items), like)
    written, unlabelled = [], []
    for item in items:
        if any(_is_within(item.name, pointer) for pointer in labelled):
            written.append((item, _truth_of_field(item, record)))
        else:
            unlabelled.append(item.part)

    expected = record
    if hasattr(truth, "model_dump"):  # Pydantic fills in a default that was left out.
        dumped = truth.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        expected = _aligned(dumped, like)
    nothing = Answer("field", {None: 0.0}, 0.0, reason=reasons.LEFT_OUT)
    omitted = [
        (Item(pointer, part, nothing, {}), value)
        for pointer, part, value in _leaves(expected, "", "", {item.name for item in items})
    ]
    return Comparison(written, omitted, unlabelled, [*record] if isinstance(record, dict) else [])


def right_record(truth: object) -> Any:
    """As nested JSON data, from any of the forms that `compare` takes."""
    record = _as_record(truth)
    return _nested(record) if _is_by_pointer(record) else record


def _is_by_pointer(record: Any) -> bool:
    return isinstance(record, dict) and bool(record) and all(key[:1] == "/" for key in record)


def steps(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def _is_within(pointer: str, outer: str) -> bool:
    return f"{pointer}/".startswith(f"{outer}/")


def _leaves(value: Any, at: str, part: str, written: set[str]) -> Iterator[tuple[str, str, Any]]:
    """The pointer, part and value of each leaf that has no written value at, above or below it."""
    if at in written or is_missing(value):
        return
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(inner, at + pointer_to([key]), part + pointer_to([key]), written)
    elif isinstance(value, list) and value:
        for place, inner in enumerate(value):
            yield from _leaves(inner, f"{at}/{place}", f"{part}/*", written)
    elif not any(_is_within(pointer, at) for pointer in written):
        yield at, part, value


def _aligned(truth: Any, like: Any) -> Any:
    """With each list's items at the places of those in `like` that they agree with most.

    Otherwise one item that is missed would make all those after it wrong.
    """
    if isinstance(truth, str) and isinstance(like, str) and _agreement(like, truth):
        return like
    if isinstance(truth, dict) and isinstance(like, dict):
        return {key: _aligned(inner, like.get(key)) for key, inner in truth.items()}
    if not (isinstance(truth, list) and isinstance(like, list) and truth and like):
        return truth
    agreement = [[_agreement(own, other) for other in truth] for own in like]
    pairs = library("scipy.optimize").linear_sum_assignment(agreement, maximize=True)
    matched = dict(zip(*pairs, strict=True))
    placed = [
        _aligned(truth[matched[n]], it) if n in matched else None for n, it in enumerate(like)
    ]
    return placed + [item for n, item in enumerate(truth) if n not in matched.values()]


def _agreement(written: Any, truth: Any) -> int:
    if isinstance(written, dict) and isinstance(truth, dict):
        return sum(_agreement(inner, truth.get(key)) for key, inner in written.items())
    if isinstance(written, str) and isinstance(truth, str):
        from ..results import sources  # Its library is slow to import.

        return int(sources.plain(written) == sources.plain(truth).strip())
    return int(meaning(written) == meaning(truth))


def _nested(cells: Mapping[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for pointer, cell in cells.items():
        *outer, last = steps(pointer)
        holder = record
        for step in outer:
            holder = holder.setdefault(step, {})
        holder[last] = cell
    return record


def _with_cells_parsed(value: Any, at: str, items: Sequence[Item]) -> Any:
    """A table holds a list or an object as JSON text."""
    if isinstance(value, dict):
        return {k: _with_cells_parsed(it, at + pointer_to([k]), items) for k, it in value.items()}
    if isinstance(value, str) and any(item.name.startswith(f"{at}/") for item in items):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    return value


def _as_record(truth: object) -> Any:
    from pydantic_core import to_jsonable_python  # Slow to import.

    if is_missing(truth):
        raise ValueError("the right record is missing; give it, or leave the row out")
    if isinstance(truth, str) and truth.lstrip()[0] in "{[":
        try:
            return _without_arrays(json.loads(truth))
        except ValueError as error:
            raise ValueError(f"the right record is not valid JSON: {error}") from None
    return to_jsonable_python(_without_arrays(truth), by_alias=True)


def _without_arrays(data: Any) -> Any:
    """With Python's own values for those of NumPy and pandas, and None for an empty cell."""
    if hasattr(data, "tolist"):
        data = data.to_dict() if hasattr(data, "to_dict") else data.tolist()
    if isinstance(data, Mapping):
        return {key: _without_arrays(each) for key, each in data.items()}
    if isinstance(data, list | tuple):
        return [_without_arrays(each) for each in data]
    return None if not isinstance(data, str) and is_missing(data) else data


def _truth_of_field(item: Item, record: Any) -> Any:
    """Spelled as the answer spells it: a table does not keep the types of JSON."""
    truth, listed = value_at(record, item.name), item.answer.probabilities
    if truth is None or any(is_same(value, truth) for value in listed):
        return truth
    meant = meaning(truth)
    for value in listed:
        # As texts, "1.10" and "1.1" differ. A moment has many spellings.
        are_texts = isinstance(value, str) and isinstance(truth, str)
        if (isinstance(meant, datetime) or not are_texts) and is_same(meaning(value), meant):
            return plain(value)
    return truth


def meaning(value: Any) -> Any:
    """The moment, number, boolean or null that a text stands for, if any."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            if _DATE.match(value):
                return datetime.fromisoformat(value)
            return json.loads(value.strip().lower() or "null")
    return value


def value_at(record: Any, pointer: str) -> Any:
    """What the record lacks counts as null. A bare value has no fields to lack."""
    if pointer and not isinstance(record, dict | list):
        raise TypeError(f"the truth of a JSON result is the right record, not {record!r:.60}")
    for step in steps(pointer):
        if isinstance(record, list):
            record = record[int(step)] if step.isdecimal() and int(step) < len(record) else None
        elif isinstance(record, dict):
            record = record.get(step)
        else:
            return None
    return record
