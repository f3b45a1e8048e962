"""Telling a sure answer from the best of several that the model did not expect."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .ranking import Ranking

LOW_COVERAGE = 1e-3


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
