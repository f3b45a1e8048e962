"""What held-out rows prove: a threshold with a bounded error rate, and sets that cover the truth.

The threshold is found by Learn then Test (Angelopoulos et al., 2021). Each candidate threshold is a
hypothesis, "the answers above it are wrong more often than allowed", with an exact binomial test.
They are tested from the strictest down, in an order that the fitting rows have fixed beforehand.
"""

import math
from typing import NamedTuple

import numpy as np

from .extra import library

# The candidates would accept 1%, 2%, ... of the fitting rows.
_SHARES = np.arange(1, 101) / 100


class Promise(NamedTuple):
    """With probability `confidence`, at most `max_error` of the accepted answers are wrong."""

    max_error: float
    confidence: float

    @classmethod
    def of(cls, max_error: float | None, confidence: float | None) -> "Promise":
        """Checked. `None` means the default."""
        max_error = DEFAULT.max_error if max_error is None else max_error
        confidence = DEFAULT.confidence if confidence is None else confidence
        for name, value in ("max_error", max_error), ("confidence", confidence):
            if not (isinstance(value, float | np.floating) and 0 < value < 1):
                raise ValueError(f"{name} must be above 0 and below 1, not {value!r}")
        return cls(float(max_error), float(confidence))

    def shared_by(self, parts: int) -> "Promise":
        """What each of several parts must keep for all to keep this one together (Bonferroni)."""
        return Promise(self.max_error, 1 - (1 - self.confidence) / parts)

    @property
    def rows_needed(self) -> int:
        """The fewest accepted answers that can prove it, if all of them are right."""
        return math.ceil(math.log(1 - self.confidence) / math.log1p(-self.max_error))


DEFAULT = Promise(max_error=0.05, confidence=0.95)


def threshold(
    fitting: np.ndarray, confidences: np.ndarray, wrong: np.ndarray, promise: Promise
) -> float | None:
    """The least confidence to accept, or None. `fitting` has the confidences of the other rows."""
    candidates = np.append(np.quantile(fitting, 1 - _SHARES[:-1]), 0.0)
    accepted = confidences >= candidates[:, None]
    binomial = library("scipy.stats").binom
    p_values = binomial.cdf((accepted & wrong).sum(axis=1), accepted.sum(axis=1), promise.max_error)

    # Wiens's fallback procedure: a test that succeeds hands its level on, one that fails loses it.
    best, level = None, 0.0
    stakes = _stakes(fitting, len(confidences), promise)
    for candidate, p_value, stake in zip(candidates, p_values, stakes, strict=True):
        level += stake
        if level and p_value <= level:
            best = float(candidate)
        else:
            level = 0.0
    return best


def _stakes(fitting: np.ndarray, count: int, promise: Promise) -> np.ndarray:
    """How the risk of a false promise is spread over the candidates.

    The strictest accept too few rows to prove anything. So testing starts where the fitting rows
    expect the clearest proof and, in case they are too hopeful, also at half that share.
    """
    doubts = np.cumsum(1 - np.sort(fitting)[::-1])
    kept = np.ceil(_SHARES * len(fitting)).astype(int)
    rows = _SHARES * count
    errors = rows * doubts[kept - 1] / kept
    # The binomial distribution function, for counts that are not whole.
    expected = library("scipy.special").betainc(rows - errors, errors + 1, 1 - promise.max_error)
    starts = [int(np.argmin(np.nan_to_num(expected, nan=1.0)))]
    if rows[starts[0] // 2] >= promise.shared_by(2).rows_needed:
        starts.append(starts[0] // 2)
    return np.bincount(starts, minlength=len(_SHARES)) * (1 - promise.confidence) / len(starts)


def why_none(confidences: np.ndarray, wrong: np.ndarray, promise: Promise) -> str:
    """For when there is no threshold: the cause, and what would help."""
    count, needed, rate = len(wrong), promise.rows_needed, f"{promise.max_error * 100:g}%"
    if count < needed:
        return (
            f"to promise at most {rate} wrong takes {needed:,} rows to certify on even if all are "
            f"right, and there are {count:,}; label more rows, or allow a larger error"
        )
    surest = wrong[np.argsort(-confidences, kind="stable")][: max(needed, count // 4)]
    is_hopeful = surest.mean() < promise.max_error
    remedy = "label more rows" if is_hopeful else "improve the prompt or the model"
    return (
        f"{count:,} rows do not prove at most {rate} wrong: of their {len(surest):,} most "
        f"confident answers, {surest.sum():,} were wrong; {remedy}, or allow a larger error"
    )


def cutoff(of_truths: np.ndarray, max_error: float) -> float:
    """Split conformal prediction: on at most `max_error` of rows is the truth less likely."""
    rank = math.floor(max_error * (len(of_truths) + 1))
    return float(np.sort(of_truths)[rank - 1]) if rank else 0.0
