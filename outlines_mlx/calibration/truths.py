"""Pairing the items of results with their right answers, and refusing labels that fit nothing."""

import contextlib
import difflib
import itertools
import json
import math
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import numpy as np

from ..errors import warn
from ..results import Answer
from ..results.decision import Kind, plain
from .items import Item, items_of, key_of, ordered, type_of

# Results or inputs, each with its truth, by the number of its row.
Pairs = Mapping[int, tuple[Any, Any]]

_WORDS = {"yes": "true", "y": "true", "1": "true", "no": "false", "n": "false", "0": "false"}
# pandas writes whole numbers so if their column has an empty cell.
_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0+$")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")


class Labelled(NamedTuple):
    """`truth` is one of the answer's own values, a list of them for tags, or JSON data."""

    row: int
    item: Item
    truth: Any

    @property
    def is_right(self) -> bool:
        return is_same(self.item.answer.value, self.truth)

    @property
    def target(self) -> list[int]:
        """The right class in each group of the item's signals."""
        answer = self.item.answer
        if answer.kind == "field":
            return [int(self.is_right)]
        if answer.kind == "tags":
            return [int(tag in self.truth) for tag in ordered(answer)]
        return [ordered(answer).index(self.truth)]


def is_same(value: object, truth: object) -> bool:
    """As in JSON: 1 is 1.0, but not `true`."""
    return isinstance(value, bool) == isinstance(truth, bool) and plain(value) == plain(truth)


def is_complete(answer: Answer) -> bool:
    """False if only the best options were kept."""
    return answer.kind == "tags" or math.fsum(answer.probabilities.values()) > 0.999


def paired(rows: Iterable[Any], truths: Iterable[Any], what: str) -> Pairs:
    if hasattr(truths, "columns"):  # A data frame would give the names of its columns.
        truths = truths.to_dict("records")  # type: ignore[attr-defined]
    for given, name in (rows, what), (truths, "truths"):
        if isinstance(given, str | Mapping) or hasattr(given, "columns"):
            raise TypeError(f"{name} must be a list, one for each row, not {type(given).__name__}")
    rows, truths = list(rows), list(truths)
    if len(rows) != len(truths):
        raise ValueError(f"{what} and truths differ in number: {len(rows)} and {len(truths)}")
    return dict(enumerate(zip(rows, truths, strict=True)))


@contextlib.contextmanager
def naming_row(number: int, which: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        error.args, error.index = (f"row {number}{which}: {error}",), number  # type: ignore[union-attr]
        raise


def label(pairs: Pairs) -> tuple[str, list[Labelled]]:
    """The type of the results, and all their items."""
    if not pairs:
        raise ValueError("there are no rows")
    labelled, first, known_keys = [], "", set[str]()
    for row, (result, truth) in pairs.items():
        with naming_row(row):
            if (kind := type_of(result)) != (first := first or kind):
                raise ValueError(f"the results must be alike, and this {kind} follows a {first}")
            items = items_of(result)
            if kind == "record":
                record = _as_record(truth)
                known_keys.update(record if isinstance(record, dict) else ())
                labelled += [Labelled(row, item, _truth_of_field(item, record)) for item in items]
                continue
            truths = by_name(truth, [it.name for it in items]) if kind == "decision" else [truth]
            for item, own in zip(items, truths, strict=True):
                answer = item.answer
                known = own_value(own, answer.kind, answer.probabilities, is_complete(answer))
                labelled.append(Labelled(row, item, known))
    if known_keys:
        _warn_of_unlabelled_keys(labelled, known_keys)
    return first, labelled


def by_name(truth: object, names: Sequence[str]) -> list[Any]:
    """The truth of each question. If there is just one, its bare value will do."""
    if not isinstance(truth, Mapping):
        if len(names) == 1:
            return [truth]
        raise TypeError(f"a truth is a dict by question name, not {truth!r:.60}")
    if missing := [name for name in names if name not in truth]:
        raise ValueError(
            f"there is no label for {missing[0]!r}; label every question, or leave the row out"
        )
    return [truth[name] for name in names]


def own_value(truth: Any, kind: Kind, options: Collection[Any], are_all: bool = True) -> Any:
    """The option that `truth` names, letter case and spacing aside. For tags, a list of them."""
    truth = truth.tolist() if hasattr(truth, "tolist") else truth  # From NumPy.
    if kind == "tags" and not is_missing(truth):
        if not isinstance(truth, list | tuple | set | frozenset):
            raise TypeError(f"the truth of tags is a list of them, not {truth!r:.60}")
        named = [own_value(each, "choice", options) for each in truth]
        return [tag for tag in options if tag in named]
    keys = {key_of(option): option for option in options}
    if len(keys) < len(options):
        raise ValueError(f"two of the options are spelled alike: {reprlib.repr(list(options))}")
    if key_of(truth) in keys and (truth is not None or None in options):
        return keys[key_of(truth)]
    if is_missing(truth):
        raise ValueError("the label is missing; label the row, or leave it out")
    wanted = _folded_label(key_of(truth))
    if all(isinstance(option, bool) for option in options):
        wanted = _WORDS.get(wanted, wanted)
    if len(near := [option for key, option in keys.items() if _folded_label(key) == wanted]) == 1:
        return near[0]
    if not are_all:
        return truth
    close = difflib.get_close_matches(key_of(truth), keys, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"they are {reprlib.repr(list(keys))}"
    raise ValueError(
        f"the label {truth!r:.60} is none of the options; correct it or add the option ({hint})"
    )


def warn_of_rare_classes(part: str, rows: Sequence[Labelled]) -> None:
    """`rows` all have the same options."""
    answer = rows[0].item.answer
    truths = (each.truth if answer.kind == "tags" else [each.truth] for each in rows)
    counts = Counter(key_of(value) for values in truths for value in values)
    if rare := [key for key in rows[0].item.options if counts[key] < 2]:
        more = f" or {len(rare) - 5} more" if len(rare) > 5 else ""
        warn(
            f"{part + ': ' if part else ''}one row or none has the label "
            f"{', '.join(map(repr, rare[:5]))}{more}, "
            "so little is learnt about it; label more such rows, or drop the option"
        )


def by_part(rows: Iterable[Labelled]) -> dict[str, list[Labelled]]:
    parts: dict[str, list[Labelled]] = {}
    for each in rows:
        parts.setdefault(each.item.part, []).append(each)
    return parts


def targets(rows: Sequence[Labelled]) -> np.ndarray:
    """[rows, groups]."""
    return np.array([each.target for each in rows])


def is_missing(truth: object) -> bool:
    if isinstance(truth, str):
        return not truth.strip()
    return truth is None or str(truth) in ("nan", "<NA>", "NaT")  # pandas' empty cells.


def folded(text: str) -> str:
    """What texts that differ only in letter case and spacing have in common."""
    return unicodedata.normalize("NFC", " ".join(text.split())).casefold()


def _folded_label(text: str) -> str:
    return _WHOLE_NUMBER.sub(r"\1", folded(text))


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
    truth, listed = _at(record, item.name), item.answer.probabilities
    if truth is None or any(is_same(value, truth) for value in listed):
        return truth
    meant = _meaning(truth)
    for value in listed:
        # As texts, "1.10" and "1.1" differ. A moment has many spellings.
        are_texts = isinstance(value, str) and isinstance(truth, str)
        if (isinstance(meant, datetime) or not are_texts) and is_same(_meaning(value), meant):
            return plain(value)
    return truth


def _meaning(value: Any) -> Any:
    """The moment, number, boolean or null that a text stands for, if any."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            if _DATE.match(value):
                return datetime.fromisoformat(value)
            return json.loads(value.strip().lower() or "null")
    return value


def _warn_of_unlabelled_keys(rows: Sequence[Labelled], known: Collection[str]) -> None:
    written = (_steps(each.item.name)[:1] for each in rows)
    if absent := [key for key in dict.fromkeys(itertools.chain(*written)) if key not in known]:
        warn(
            f"no truth has {reprlib.repr(absent)[1:-1]}, so null counts as right there; "
            "label every field, under the name that the schema gives it"
        )


def _steps(pointer: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:]]


def _at(record: Any, pointer: str) -> Any:
    """What the record lacks counts as null. A bare value has no fields to lack."""
    if pointer and not isinstance(record, dict | list):
        raise TypeError(f"the truth of a JSON result is the right record, not {record!r:.60}")
    for step in _steps(pointer):
        if isinstance(record, list):
            record = record[int(step)] if step.isdecimal() and int(step) < len(record) else None
        elif isinstance(record, dict):
            record = record.get(step)
        else:
            return None
    return record
