"""Pairing the items of results with their right answers, and refusing labels that fit nothing."""

import contextlib
import difflib
import math
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import warn
from ..questions import input_text
from ..results import Answer, Extraction
from ..results.decision import Kind, plain
from ..snapshots import snapshot
from . import reasons, records
from .items import Item, is_cut_short, is_missing, is_same, items_of, key_of, ordered, type_of

# Results or inputs, each with its truth, by the number of its row.
Pairs = Mapping[int, tuple[Any, Any]]
Numbered = Iterable[tuple[int, tuple[Any, Any]]]

_WORDS = {"yes": "true", "y": "true", "1": "true", "no": "false", "n": "false", "0": "false"}
# pandas writes whole numbers so if their column has an empty cell.
_WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0+$")


class Labelled(NamedTuple):
    """`truth` is one of the answer's own values, a list of them for tags, or JSON data."""

    row: int
    item: Item
    truth: Any

    @property
    def is_right(self) -> bool:
        return is_same(self.item.answer.value, self.truth)

    @property
    def labels(self) -> set[str]:
        """The keys of the right option, or of the right tags."""
        return set(map(key_of, self.truth if self.item.answer.kind == "tags" else [self.truth]))

    @property
    def target(self) -> list[int]:
        """The right class in each group of the item's signals."""
        answer = self.item.answer
        if answer.kind == "field":
            return [int(self.is_right)]
        if answer.kind == "tags":
            return [int(tag in self.truth) for tag in ordered(answer)]
        return [ordered(answer).index(self.truth)]


class Row(NamedTuple):
    """`omitted` is what a record should have had. The verdict on the whole row is the result's."""

    number: int
    written: Sequence[Labelled]
    omitted: Sequence[Labelled] = ()
    accepted: bool | None = None
    reason: str | None = None
    # The parts of a record that have no label.
    unlabelled: Sequence[str] = ()

    @property
    def is_right(self) -> bool:
        return not self.omitted and all(each.is_right for each in self.written)


def is_complete(answer: Answer) -> bool:
    """False if only the best options were kept."""
    return answer.kind == "tags" or math.fsum(answer.probabilities.values()) > 0.999


def paired(rows: Iterable[Any], truths: Iterable[Any], what: str) -> Pairs:
    pairs = in_step(rows, truths, what)
    if isinstance(rows, Sequence):
        return dict(pairs)
    return {number: (snapshot(row), truth) for number, (row, truth) in pairs}


def in_step(rows: Iterable[Any], truths: Iterable[Any], what: str) -> Numbered:
    """Lazily, since a result can be thousands of times the size of its probabilities."""
    if hasattr(truths, "columns"):  # A data frame would give the names of its columns.
        truths = truths.to_dict("records")  # type: ignore[attr-defined]
    for given, name in (rows, what), (truths, "truths"):
        if isinstance(given, str | Mapping) or hasattr(given, "columns"):
            raise TypeError(f"{name} must be a list, one for each row, not {type(given).__name__}")
    truths, count = list(map(snapshot, truths) if isinstance(truths, Iterator) else truths), 0
    for count, row in enumerate(rows, 1):
        if count <= len(truths):
            yield count - 1, (row, truths[count - 1])
    if count != len(truths):
        raise ValueError(f"{what} and truths differ in number: {count} and {len(truths)}")


def texts_by_row(texts: Iterable[object] | None, numbers: Sequence[int]) -> dict[int, str]:
    """Without the rows whose text is missing."""
    pairs = () if texts is None else in_step(texts, numbers, "texts")
    return {number: input_text(given) for _, (given, number) in pairs if not is_missing(given)}


def first_of_each(numbers: Iterable[int], texts: Mapping[int, str]) -> set[int]:
    """The rows that repeat no earlier row's text, letter case and spacing aside."""
    first: dict[object, int] = {}
    for number in numbers:
        first.setdefault(folded(texts[number]) if number in texts else number, number)
    return set(first.values())


@contextlib.contextmanager
def naming_row(number: int, which: str = "") -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        error.args, error.index = (f"row {number}{which}: {error}",), number  # type: ignore[union-attr]
        raise


def label(pairs: Numbered) -> Iterator[Row]:
    """Each result's items with their truths."""
    first, written, labelled = "", dict[str, None](), dict[str, None]()
    for number, (result, truth) in pairs:
        with naming_row(number):
            if (kind := type_of(result)) != (first := first or kind):
                raise ValueError(f"the results must be alike, and this {kind} follows a {first}")
            items = items_of(result)
            if kind == "record":
                like = result.fields[""].value if isinstance(result, Extraction) else None
                found = records.compare(items, truth, like)
            else:
                names = [item.name for item in items]
                truths = by_name(truth, names) if kind == "decision" else [truth]
                found = records.Comparison(list(map(_with_option, items, truths)), [], [], [])
        own, omitted = ([Labelled(number, *pair) for pair in each] for each in found[:2])
        written |= {key: None for each in own for key in records.steps(each.item.name)[:1]}
        labelled |= dict.fromkeys(found.keys)
        reason = reasons.CUT_SHORT if is_cut_short(result) else getattr(result, "reason", None)
        yield Row(number, own, omitted, getattr(result, "accepted", None), reason, found.unlabelled)
    if labelled:
        _warn_of_unmatched_keys(written, labelled)


def _with_option(item: Item, truth: Any) -> tuple[Item, Any]:
    answer = item.answer
    return item, own_value(truth, answer.kind, answer.probabilities, is_complete(answer))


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
        _refuse_flags(truth, options)
        named = [own_value(each, "choice", options) for each in truth]
        return [tag for tag in options if tag in named]
    keys = {key_of(option): option for option in options}
    if len(keys) < len(options):
        raise ValueError(f"two of the options are spelled alike: {reprlib.repr(list(options))}")
    if key_of(truth) in keys and (truth is not None or None in options):
        return keys[key_of(truth)]
    if is_missing(truth):
        empty = " (with [] if no tag applies)" if kind == "tags" else ""
        raise ValueError(f"the label is missing; label the row{empty}, or leave it out")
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


def _refuse_flags(truth: Collection[Any], tags: Collection[Any]) -> None:
    """A 0 or 1 for each tag would pass for the names of numbered tags."""
    are_flags = all(isinstance(each, int | float) and each in (0, 1) for each in truth)
    is_in_order = isinstance(truth, list | tuple) and plain(truth) != plain(list(tags))
    if are_flags and is_in_order and len(truth) == len(tags):
        named = [plain(tag) for tag, flag in zip(tags, truth, strict=True) if flag]
        raise ValueError(
            f"{truth!r:.60} looks like a flag for each tag; "
            f"list the tags that apply, each once and in their order, as in {named!r:.60}"
        )


def warn_of_rare_classes(part: str, rows: Sequence[Labelled]) -> None:
    """`rows` all have the same options."""
    counts = Counter(label for each in rows for label in each.labels)
    if rare := [key for key in rows[0].item.options if counts[key] < 2]:
        more = f" or {len(rare) - 5} more" if len(rare) > 5 else ""
        warn(
            f"{part + ': ' if part else ''}one row or none has the label "
            f"{', '.join(map(repr, rare[:5]))}{more}, "
            "so little is learnt about it; label about 10 such rows, or drop the option"
        )


def by_part(rows: Iterable[Row]) -> dict[str, list[Labelled]]:
    parts: dict[str, list[Labelled]] = {}
    for each in (each for row in rows for each in row.written):
        parts.setdefault(each.item.part, []).append(each)
    return parts


def targets(rows: Sequence[Labelled]) -> np.ndarray:
    """[rows, groups]."""
    return np.array([each.target for each in rows])


def folded(text: str) -> str:
    """What texts that differ only in letter case and spacing have in common."""
    return unicodedata.normalize("NFC", " ".join(text.split())).casefold()


def _folded_label(text: str) -> str:
    return _WHOLE_NUMBER.sub(r"\1", folded(text))


def _warn_of_unmatched_keys(written: Collection[str], labelled: Collection[str]) -> None:
    if absent := [key for key in written if key not in labelled]:
        warn(
            f"no truth has {reprlib.repr(absent)[1:-1]}, so null counts as right there; "
            "label every field, under the name that the schema gives it"
        )
    elif absent := [key for key in labelled if key not in written]:
        warn(
            f"no result has {reprlib.repr(absent)[1:-1]}, so every row that has it is wrong; "
            "drop it from the truths if it is no field"
        )
