"""The calibration of one part: a question, or a field of a record."""

import dataclasses
import enum
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..results import Answer
from ..results.decision import Kind
from . import reasons, scaling
from .items import Item, is_same, key_of, keys_given, ordered, stacked
from .scaling import Scaling
from .truths import Labelled, is_complete, targets


@dataclasses.dataclass(frozen=True)
class Calibrator:
    """`options` is empty for a field, and if each row has its own."""

    kind: Kind
    options: tuple[str, ...]
    # Without one, the probabilities stay the model's own.
    scaling: Scaling | None = None
    # The least confidence that is accepted, and the least probability that is plausible.
    threshold: float | None = None
    cutoff: float = 0.0
    # Lower cutoffs, for labels that would else seldom be plausible.
    cutoffs: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # By label, the probability from which an answer without that label is held back.
    guards: Mapping[str, float] = dataclasses.field(default_factory=dict)
    # How many items of a list can be accepted.
    longest: int = 1
    # The confidence that a row is right to lack this part.
    if_absent: float = 0.0
    # If the options are an Enum's members, the key of each by its name.
    members: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()

    @classmethod
    def raw(cls, item: Item, options: tuple[str, ...]) -> Self:
        return cls(item.answer.kind, options, members=_members(item.answer) if options else {})

    def fitted(self, rows: Sequence[Labelled]) -> Self:
        signals, right = stacked([each.item for each in rows]), targets(rows)
        if self.kind == "field":
            found = scaling.fit_field(signals, right)
        elif self.options:
            found, _ = scaling.fit_options(signals, right)
        else:
            found = scaling.fit_temperature(signals, right)
        return dataclasses.replace(self, scaling=found)

    @property
    def signals(self) -> set[str]:
        return set(self.scaling.weights) if self.scaling else set()

    def check(self, item: Item) -> None:
        """Refuse the answer to another question."""
        if item.answer.kind != self.kind:
            raise ValueError(f"it was made for a {self.kind}, not for a {item.answer.kind}")
        if self.kind != "field" and not is_complete(item.answer):
            raise ValueError("it needs the probabilities of all the choices, not just of the best")
        if self.options and item.options != self.options:
            odd = sorted({*item.options} ^ {*self.options})
            raise ValueError(f"it was made for other options: they differ in {reprlib.repr(odd)}")
        for name, key in _members(item.answer).items():
            if (then := self.members.get(name, key)) != key:
                raise ValueError(f"it was made when the Enum's {name} was {then}, and not {key}")
        if missing := self.signals - item.signals.keys():
            raise ValueError(f"it was made with a signal that this result lacks: {min(missing)}")

    def apply(self, item: Item) -> Answer:
        return self.judged(self.scaled(item))

    def scaled(self, item: Item) -> Item:
        """With the fitted probabilities."""
        if not self.scaling:
            return item
        shares = _shares(item.answer, np.exp(self.scaling.logprobs(item.signals)))
        return item._replace(answer=dataclasses.replace(item.answer, probabilities=shares))

    def judged(self, scaled: Item) -> Answer:
        answer, reason = scaled.answer, self.reason(scaled)
        given = keys_given(answer)
        plausible: tuple[Any, ...] | None = tuple(
            value
            for value, share in answer.probabilities.items()
            if share >= min(self.cutoff, self.cutoffs.get(key := key_of(value), 1)) or key in given
        )
        if self.kind == "field" and _unlisted(answer) >= self.cutoff:
            plausible = None
        return dataclasses.replace(answer, accepted=not reason, plausible=plausible, reason=reason)

    def reason(self, scaled: Item) -> str | None:
        if held := self.held(scaled):
            return held
        if self.threshold is None:
            return reasons.UNCERTIFIED
        return reasons.UNSURE if scaled.answer.confidence < self.threshold else None

    def held(self, scaled: Item) -> str | None:
        """Why the answer is not accepted at any threshold."""
        if scaled.answer.reason:
            return scaled.answer.reason
        if scaled.place >= self.longest:
            return reasons.TOO_LONG
        for label, least in self.guards.items():
            if least <= suspicion(scaled.answer, label) < math.inf:
                return reasons.MAY_MISS
        return None

    def to_dict(self) -> dict[str, Any]:
        fitted = self.scaling and {
            "weights": self.scaling.weights,
            "biases": self.scaling.biases.tolist(),
        }
        return vars(self) | {"scaling": fitted}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        fitted, threshold = stored["scaling"], stored["threshold"]
        return cls(
            stored["kind"],
            tuple(stored["options"]),
            fitted and Scaling(_floats(fitted["weights"]), np.array(fitted["biases"], float)),
            None if threshold is None else float(threshold),
            float(stored["cutoff"]),
            _floats(stored["cutoffs"]),
            _floats(stored["guards"]),
            int(stored["longest"]),
            float(stored["if_absent"]),
            dict(stored["members"]),
            tuple(stored["notes"]),
        )


def suspicion(answer: Answer, label: str) -> float:
    """The probability of a label; infinity if the answer gives it, or is held back anyway."""
    if answer.reason or label in keys_given(answer):
        return math.inf
    listed = (share for value, share in answer.probabilities.items() if key_of(value) == label)
    return next(listed, 1 - answer.confidence)


def probability_of(truth: Any, answer: Answer) -> float:
    """The highest cutoff at which `plausible` would hold the truth; for tags, all of it."""
    shares = answer.probabilities
    if answer.kind == "tags":
        return min((shares[tag] for tag in truth), default=1.0)
    listed = (share for value, share in shares.items() if is_same(value, truth))
    return next(listed, max(_unlisted(answer), 0.0))


def _members(answer: Answer) -> dict[str, str]:
    return {it.name: key_of(it) for it in answer.probabilities if isinstance(it, enum.Enum)}


def _floats(stored: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(number) for name, number in stored.items()}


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
