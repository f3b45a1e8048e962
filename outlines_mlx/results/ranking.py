"""Candidates for an answer, in the order of their likelihood."""

from __future__ import annotations

import contextlib
import enum
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, overload

from .forms import Presentable, as_value
from .tokens import Usage

if TYPE_CHECKING:
    from .completion import Completion

# The candidate that stands for all the other values of a field that may be null.
NOT_NULL = "not null"
# Below this, an answer is only the best of several that the model did not expect.
LOW_COVERAGE = 1e-3

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 70
brief = _repr.repr


@dataclass(frozen=True, repr=False)
class Candidate:
    """One answer in a ranking.

    `score` is what it is ranked by. `probability` is the softmax of the scores of all the
    choices, and `None` when some were never scored.
    """

    value: Any = field(compare=False)
    text: str
    logprob: float
    score: float
    probability: float | None
    completion: Completion

    def __repr__(self) -> str:
        share = "None" if self.probability is None else f"{self.probability:.3f}"
        return f"Candidate({brief(self.value)}, probability={share}, logprob={self.logprob:.3f})"


@dataclass(frozen=True, repr=False)
class Ranking(Sequence[Candidate], Presentable):
    """Candidates, best first.

    `coverage` is the total probability that the model gave the candidates listed. `exact` says
    that the order is proven, not a search's best effort.
    """

    candidates: tuple[Candidate, ...]
    coverage: float
    exact: bool

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    @property
    def probabilities(self) -> dict[Any, float | None]:
        """Each candidate's `probability` by its value, best first.

        They are by text instead if the values cannot be told apart as keys, as objects cannot.
        """
        with contextlib.suppress(TypeError):
            if len(by_value := {each.value: each.probability for each in self}) == len(self):
                return by_value
        return {each.text: each.probability for each in self}

    @property
    def usage(self) -> Usage:
        """The cost of the whole ranking; `completion_tokens` are those of the best candidate."""
        return self.best.completion.usage

    @overload
    def __getitem__(self, index: int | str | enum.Enum) -> Candidate: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Candidate, ...]: ...
    def __getitem__(self, index: Any) -> Candidate | tuple[Candidate, ...]:
        """By place; or, with a string, a boolean or an Enum, by a candidate's text or value."""
        if not isinstance(index, str | bool | enum.Enum):
            return self.candidates[index]
        if found := self._find(index):
            return found
        raise not_among(
            index.value if isinstance(index, enum.Enum) else index, (each.text for each in self)
        )

    def __contains__(self, key: object) -> bool:
        """Whether `key` is one of the candidates, or the text or the value of one."""
        return key in self.candidates if isinstance(key, Candidate) else bool(self._find(key))

    def _find(self, key: object) -> Candidate | None:
        key = key.value if isinstance(key, enum.Enum) else key
        by_text = (each for each in self if each.text == key)
        return next(by_text, None) or next((each for each in self if each.value == key), None)

    def __len__(self) -> int:
        return len(self.candidates)

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> Ranking:
        """Reload `to_dict()`. Values come back as plain JSON data."""
        return as_value.dispatch(Ranking)(stored)

    def __repr__(self) -> str:
        shown = [
            f"{brief(each.text)} "
            + (f"{each.score:.2f}" if each.probability is None else f"{each.probability:.1%}")
            for each in self[:5]
        ]
        if len(self) > 5:
            shown.append(f"... {len(self) - 5} more")
        warning = " (low: the model expected none of these)" if coverage_warning(self) else ""
        return f"Ranking({', '.join(shown)}; coverage={self.coverage:.3g}{warning})"


def full_coverage(ranking: Ranking) -> float:
    """The coverage of all the choices, also if only the best are listed.

    With a prior, or ranked by a mean, it is estimated from the share that those listed have.
    """
    listed = sum(each.probability or 0.0 for each in ranking)
    return min(1.0, ranking.coverage / listed) if listed else ranking.coverage


def coverage_warning(ranking: Ranking) -> str:
    """Empty unless probabilities are shown that are shares of next to nothing."""
    coverage = full_coverage(ranking)
    if ranking.best.probability is None or coverage >= LOW_COVERAGE:
        return ""
    return (
        f"low coverage: the model gave all the choices together a probability of {coverage:.2g}, "
        "so their shares say little; check the prompt, and how the choices are spelled"
    )


def not_among(key: object, keys: Iterable[str]) -> KeyError:
    error = KeyError(key)
    error.add_note(f"{key!r} is not among {brief(list(keys))}")
    return error
