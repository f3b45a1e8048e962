"""The answers to typed questions about one input."""

from __future__ import annotations

import enum
import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .forms import Presentable, as_value
from .ranking import LOW_COVERAGE, brief, not_among
from .tokens import Usage

Kind = Literal["choice", "predicate", "score", "tags", "field"]

_MOST_IN_REPR = 8
# In an origin: which number each member of a question's Enum has.
NUMBERING = "numbering of the Enum"
# And where the question may stand, and how far its options are scored.
LAYOUT = "layout of the question"


@dataclass(frozen=True, repr=False)
class Answer(Presentable):
    """A probability for every option of a question, by value and in the question's order.

    They sum to 1, except for tags, where each has its own. `coverage` is how much of the model's
    probability went to the options at all. `accepted` and `plausible` are `None` unless calibrated,
    and `reason` says why a calibrated answer is not accepted.

    A calibrated field of a record is an answer too. Its first option is the value that was written,
    and what its options leave over belongs to all other values.
    """

    kind: Kind
    probabilities: Mapping[Any, float] = field(hash=False)
    coverage: float
    accepted: bool | None = None
    plausible: tuple[Any, ...] | None = None
    # Digests of the model and the question, so that a calibration can refuse others.
    _origin: Mapping[str, str] = field(default_factory=dict, compare=False)
    # For a field, its JSON Pointer with `*` for each place in a list.
    _part: str = field(default="", compare=False)
    reason: str | None = None

    @property
    def value(self) -> Any:
        """The likeliest option; for tags, the list of those that are more likely than not."""
        if self.kind == "tags":
            return [tag for tag, share in self.probabilities.items() if share > 0.5]
        if self.kind == "field":
            written = next(iter(self.probabilities))
            return [] if written == () else written  # A list cannot be a key.
        return max(self.probabilities, key=self.probabilities.__getitem__)

    @property
    def confidence(self) -> float:
        """The probability of `value`. For tags, that every tag is as `value` has it."""
        if self.kind == "tags":
            return math.prod(max(share, 1 - share) for share in self.probabilities.values())
        shares = self.probabilities.values()
        return next(iter(shares)) if self.kind == "field" else max(shares)

    @property
    def expected(self) -> float | None:
        """For a score, the mean level, counted from 0."""
        if self.kind != "score":
            return None
        return math.fsum(level * share for level, share in enumerate(self.probabilities.values()))

    def __repr__(self) -> str:
        return f"Answer({_summary(self)})"


@dataclass(frozen=True, repr=False)
class Decision(Mapping[str, Answer], Presentable):
    """The answers by the names of their questions, in the order asked.

    Once calibrated, `accepted` and `reason` are about the whole row: that no answer is wrong.
    """

    _answers: Mapping[str, Answer] = field(hash=False)
    usage: Usage
    accepted: bool | None = None
    reason: str | None = None

    def __getitem__(self, name: str) -> Answer:
        if name not in self._answers:
            raise not_among(name, self._answers)
        return self._answers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._answers)

    def __len__(self) -> int:
        return len(self._answers)

    def to_row(self) -> dict[str, Any]:
        """For a data frame: `NAME` and `NAME_confidence`, for a score `NAME_expected`, and
        if calibrated `NAME_accepted` and the whole row's `accepted` and `reason`.
        """
        row: dict[str, Any] = {}
        for name, answer in self.items():
            row[name] = plain(answer.value)
            for figure in ("confidence", "expected", "accepted"):
                if getattr(answer, figure) is None:
                    continue
                row[self._column(f"{name}_{figure}")] = getattr(answer, figure)
        if self.accepted is not None:
            row[self._column("accepted")] = self.accepted
            row[self._column("reason")] = self.reason
        return row

    def _column(self, wanted: str) -> str:
        while wanted in self:  # A question's name.
            wanted += "_"
        return wanted

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> Decision:
        """Reload `to_dict()`. The members of an Enum come back as their values."""
        return as_value.dispatch(Decision)(stored)

    def __repr__(self) -> str:
        shown = [f"{brief(name)}: {_summary(answer)}" for name, answer in self.items()]
        if len(shown) > _MOST_IN_REPR:
            shown[_MOST_IN_REPR:] = [f"... {len(shown) - _MOST_IN_REPR} more"]
        return f"Decision({'; '.join(shown)})"


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, default=str).encode()).hexdigest()[:12]


def named_origins(origins: Mapping[str, Mapping[str, str]]) -> dict[str, object]:
    """The origins of several answers as one, in which each question has an entry of its own."""
    return {
        f"{key} {name!r}" if key in ("question", NUMBERING, LAYOUT) else key: digest
        for name, origin in origins.items()
        for key, digest in origin.items()
    }


def plain(value: Any) -> Any:
    """An option, or a list of them, as JSON data."""
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return value.value if isinstance(value, enum.Enum) else value


def verdict(answer: Answer) -> str:
    why = f" ({answer.reason})" if answer.reason else ""
    return "accepted" if answer.accepted else f"not accepted{why}"


def _summary(answer: Answer) -> str:
    summary = f"{brief(plain(answer.value))} {answer.confidence:.1%}"
    if answer.expected is not None:
        summary += f", expected {answer.expected:.2f}"
    if answer.accepted is not None:
        summary += f", {verdict(answer)}"
    elif answer.coverage < LOW_COVERAGE:
        summary += f", low coverage {answer.coverage:.2g}"
    return summary
