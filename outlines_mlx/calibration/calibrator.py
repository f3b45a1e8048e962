"""The calibration of one part: a question, or a field of a record."""

import dataclasses
import math
import reprlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..results import Answer
from ..results.decision import Kind
from . import guarantees, scaling
from .guarantees import Promise
from .items import Item, ordered, stacked
from .scaling import Scaling
from .truths import Labelled, is_complete, is_same, targets


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """`options` is empty for a field, and if each row has its own."""

    kind: Kind
    options: tuple[str, ...]
    scaling: Scaling
    # The least confidence that is accepted, and the least probability that is plausible.
    threshold: float | None = None
    cutoff: float = 0.0
    # Why there is no threshold.
    note: str = ""

    @classmethod
    def fitted(cls, rows: Sequence[Labelled], options: tuple[str, ...]) -> Self:
        items = [each.item for each in rows]
        kind, signals, right = items[0].answer.kind, stacked(items), targets(rows)
        if kind == "field":
            return cls(kind, options, scaling.fit_field(signals, right))
        if not options:
            return cls(kind, options, scaling.fit_temperature(signals, right))
        return cls(kind, options, scaling.fit_options(signals, right)[0])

    def certified(
        self, fitting: Sequence[Labelled], rows: Sequence[Labelled], promise: Promise
    ) -> Self:
        """With the threshold and the cutoff that `rows` support. None of them may have fitted."""
        before = np.array([self.apply(each.item).confidence for each in fitting])
        drawn = [(self.apply(each.item), each.truth) for each in _one_a_row(rows, fitting)]
        confidences = np.array([answer.confidence for answer, _ in drawn])
        wrong = np.array([not is_same(answer.value, truth) for answer, truth in drawn], bool)
        threshold = guarantees.threshold(before, confidences, wrong, promise)
        of_truths = np.array([_probability_of(truth, answer) for answer, truth in drawn])
        cutoff = guarantees.cutoff(of_truths, promise.max_error)
        note = "" if threshold is not None else guarantees.why_none(confidences, wrong, promise)
        if note and len(drawn) < len(rows):
            note += f" (of {len(rows):,} list items, a sample with at most one a row counts)"
        return dataclasses.replace(self, threshold=threshold, cutoff=cutoff, note=note)

    def check(self, item: Item) -> None:
        """Refuse the answer to another question."""
        if item.answer.kind != self.kind:
            raise ValueError(f"it was made for a {self.kind}, not for a {item.answer.kind}")
        if self.kind != "field" and not is_complete(item.answer):
            raise ValueError("it needs the probabilities of all the choices, not just of the best")
        if self.options and item.options != self.options:
            odd = sorted({*item.options} ^ {*self.options})
            raise ValueError(f"it was made for other options: they differ in {reprlib.repr(odd)}")
        if missing := self.scaling.weights.keys() - item.signals.keys():
            raise ValueError(f"it was made with a signal that this result lacks: {min(missing)}")

    def apply(self, item: Item) -> Answer:
        shares = _shares(item.answer, np.exp(self.scaling.logprobs(item.signals)))
        answer = dataclasses.replace(item.answer, probabilities=shares)
        chosen = answer.value if self.kind == "tags" else [answer.value]
        plausible: tuple[Any, ...] | None = tuple(
            value
            for value, share in shares.items()
            if share >= self.cutoff or any(is_same(value, each) for each in chosen)
        )
        if self.kind == "field" and _unlisted(answer) >= self.cutoff:
            plausible = None
        accepted = self.threshold is not None and answer.confidence >= self.threshold
        return dataclasses.replace(answer, accepted=accepted, plausible=plausible)

    def to_dict(self) -> dict[str, Any]:
        weights, biases = self.scaling
        stored = {**vars(self), "weights": weights, "biases": biases.tolist()}
        return {name: value for name, value in stored.items() if name != "scaling"}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        weights = {name: float(weight) for name, weight in stored["weights"].items()}
        threshold = None if stored["threshold"] is None else float(stored["threshold"])
        fitted = Scaling(weights, np.array(stored["biases"], float))
        options = tuple(stored["options"])
        return cls(
            stored["kind"], options, fitted, threshold, float(stored["cutoff"]), stored["note"]
        )


def _shares(raw: Answer, probabilities: np.ndarray) -> dict[Any, float]:
    """The fitted `probabilities` [groups, classes] by value, in the order of the question."""
    if raw.kind == "field":
        # What was written stays the value. The alternatives share the rest as they did before.
        right = float(probabilities[0, 1])
        written, *others = raw.probabilities
        rest = max(1 - raw.confidence, math.fsum(raw.probabilities[it] for it in others), 1e-300)
        return {written: right} | {it: (1 - right) * raw.probabilities[it] / rest for it in others}
    column = probabilities[:, 1] if raw.kind == "tags" else probabilities[0]
    by_value = dict(zip(ordered(raw), column.tolist(), strict=True))
    return {value: by_value[value] for value in raw.probabilities}


def _unlisted(answer: Answer) -> float:
    """The probability that a field's right value is none of those it lists; -1 if it lists all."""
    rest = 1 - math.fsum(answer.probabilities.values())
    is_closed = len(answer.probabilities) > 1 and rest <= 1e-3 * (1 - answer.confidence)
    return -1.0 if is_closed else max(rest, 0.0)


def _probability_of(truth: Any, answer: Answer) -> float:
    """The highest cutoff at which `plausible` would hold the truth; for tags, all of it."""
    shares = answer.probabilities
    if answer.kind == "tags":
        return min((shares[tag] for tag in truth), default=1.0)
    listed = (share for value, share in shares.items() if is_same(value, truth))
    return next(listed, max(_unlisted(answer), 0.0))


def _one_a_row(rows: Sequence[Labelled], others: Sequence[Labelled]) -> list[Labelled]:
    """The tests need independent answers, and the items of one list are not.

    Each row draws one of as many places as the longest list has, and gives its item there if it
    has one. So every item is as likely to be drawn, however long its list is.
    """
    longest = max(n for part in (rows, others) for n in Counter(it.row for it in part).values())
    items: dict[int, list[Labelled]] = {}
    for each in rows:
        items.setdefault(each.row, []).append(each)
    places = np.random.default_rng(0).integers(longest, size=len(items))
    return [own[at] for own, at in zip(items.values(), places, strict=True) if at < len(own)]
