"""`min_recall`: which label of which question it means."""

import numbers
import reprlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from .items import key_of
from .truths import Labelled, own_value

# By label, or by question and then by label.
MinRecall = Mapping[Any, float] | Mapping[str, Mapping[Any, float]]
# By part, and then by the key of the label.
Recalls = Mapping[str, Mapping[str, float]]


def labels_of(answers: Sequence[Labelled]) -> dict[str, Any]:
    """By key, the values that all these answers choose among. Free text and lists have none."""
    first = answers[0].item
    shared = {key_of(value): value for value in first.answer.probabilities}
    for each in answers:
        if each.item.answer.probabilities.keys() != first.answer.probabilities.keys():
            own = set(map(key_of, each.item.answer.probabilities))
            shared = {key: value for key, value in shared.items() if key in own}
    if first.answer.kind != "field":
        return shared
    if first.name != first.part:
        return {}
    if all(isinstance(each.item.answer.value, bool) for each in answers):
        return {"true": True, "false": False}
    return shared if len(shared) > 1 else {}


def recalls_of(min_recall: MinRecall | None, options: Mapping[str, Collection[Any]]) -> Recalls:
    """Checked against the `options` of each part."""
    if not isinstance(min_recall, Mapping | None):
        raise TypeError(f"min_recall is a dict such as {{'spam': 0.95}}, not {min_recall!r:.60}")
    recalls: dict[str, dict[str, float]] = {}
    for names, label, recall in _entries(min_recall or {}, options):
        if not (isinstance(recall, numbers.Real) and 0 <= float(recall) < 1):
            raise ValueError(f"min_recall must be at least 0 and below 1, not {recall!r:.60}")
        found, problem = {}, "no question or field has labels that all rows share"
        for name in filter(options.__getitem__, names):
            try:
                found[name] = key_of(own_value(label, "choice", options[name]))
            except ValueError as error:
                problem = str(error)
        if not found:
            raise ValueError(f"min_recall: {problem}")
        (name, key), *others = found.items()
        if others:
            raise ValueError(
                f"min_recall: {label!r} is a label of {reprlib.repr(list(found))}; "
                f"say of which, as in {{{name!r}: {{{label!r}: {recall}}}}}"
            )
        recalls.setdefault(name, {})[key] = float(recall)
    return recalls


def _entries(min_recall: MinRecall, names: Collection[str]) -> Iterator[tuple[list[str], Any, Any]]:
    """Each label and its recall, after the parts that it may belong to."""
    for key, entry in min_recall.items():
        if not isinstance(entry, Mapping):
            yield list(names), key, entry
        elif key in names:
            yield from (([key], label, recall) for label, recall in entry.items())
        else:
            raise ValueError(f"min_recall: {key!r} is none of {reprlib.repr(list(names))}")
