"""What labelled rows prove: a bounded error rate, a bounded loss of a label, and sets that cover.

The threshold is found by Learn then Test (Angelopoulos et al., 2021). Each candidate threshold is a
hypothesis, "the answers above it are wrong more often than allowed", with an exact binomial test.
They are tested from the strictest down, in an order that no certifying label has a say in.

NumPy is enough here, since opening an old file runs these tests and needs no extra.
"""

import bisect
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

# The candidates would accept 1%, 2%, ... of the rows.
_SHARES = np.arange(1, 101) / 100
# How often a pilot may turn down raw confidences that would keep the promise.
PILOT_RISK = 0.2
# The same input gives slightly other probabilities in another batch.
ROUNDING = 1e-3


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

    def shared_by(self, parts: float) -> "Promise":
        """What each of several parts must keep for all to keep this one together (Bonferroni)."""
        return Promise(self.max_error, 1 - (1 - self.confidence) / parts)

    @property
    def rows_needed(self) -> int:
        """The fewest accepted answers that can prove it, if all of them are right."""
        return math.ceil(math.log(1 - self.confidence) / math.log1p(-self.max_error))

    def tolerated(self, count: int) -> int:
        """The most errors with which so many answers prove it; -1 if they are too few."""
        return int(np.sum(binomial_cdf(count, self.max_error) <= 1 - self.confidence)) - 1


DEFAULT = Promise(max_error=0.05, confidence=0.95)


class Sample(NamedTuple):
    """Independent answers. `is_new` marks one of each text, and none of a text that was fitted."""

    confidences: np.ndarray
    wrong: np.ndarray
    is_new: np.ndarray

    @classmethod
    def of(cls, answers: list[tuple[float, bool, bool]]) -> "Sample":
        confidences, wrong, is_new = np.array(answers, float).reshape(-1, 3).T
        return cls(confidences, wrong > 0, is_new > 0)


def binomial_cdf(count: int, chance: float) -> np.ndarray:
    """The probabilities of at most 0, 1, ... `count` events."""
    events = np.arange(count)
    steps = np.log((count - events) / (events + 1) * chance / (1 - chance))
    return np.cumsum(np.exp(count * math.log1p(-chance) + np.append(0, np.cumsum(steps))))


def threshold(
    fitting: np.ndarray, sample: Sample, promise: Promise, counted: np.ndarray | None = None
) -> float | None:
    """The least confidence to accept, or None. `fitting` has the confidences of any other rows.

    A candidate must pass both on all the answers and on those to new texts (an intersection-union
    test). Answers that are not `counted` prove nothing, though their errors are held against it.
    """
    confidences, wrong, is_new = sample
    counted = np.ones_like(wrong) if counted is None else counted
    if promise.tolerated(count := int(np.sum(is_new & counted))) < 0:
        return None
    if len(fitting):
        candidates, starts = _candidates(fitting), _starts(fitting, count, promise)
    else:
        candidates = _candidates(confidences[is_new])
        starts = [_raw_start(confidences[is_new & counted], promise)]

    # Wiens's fallback procedure: a test that succeeds hands its level on, one that fails loses it.
    best, level = None, 0.0
    for place, candidate in enumerate(candidates):
        level += starts.count(place) * (1 - promise.confidence) / len(starts)
        above = confidences >= candidate
        if level and all(
            binomial_cdf(int(np.sum(own & (counted | wrong))), promise.max_error)[wrong[own].sum()]
            <= level
            for own in (above, above & is_new)
        ):
            best = candidate
        else:
            level = 0.0
    # The test says nothing of confidences that no row had.
    return None if best is None else just_below(confidences[confidences >= best].min())


def just_below(confidence: float) -> float:
    return max(float(confidence - ROUNDING * (1 - confidence)) - 1e-9, 0.0)


def _candidates(confidences: np.ndarray) -> np.ndarray:
    return np.append(np.quantile(confidences, 1 - _SHARES[:-1], method="lower"), 0.0)


def _starts(fitting: np.ndarray, count: int, promise: Promise) -> list[int]:
    """The candidates among which the risk of a false promise is shared.

    The strictest accept too few rows to prove anything. So testing starts where the fitting rows
    expect the clearest proof and, in case they are too hopeful, also at half that share.
    """
    doubts = 1 - np.sort(fitting)[::-1]
    kept, rows, allowed = np.ceil(_SHARES * len(doubts)), _SHARES * count, promise.max_error
    rates = np.clip(np.cumsum(doubts)[kept.astype(int) - 1] / kept, 1e-12, 1 - 1e-12)
    # Chernoff's bound on the p-value is exp(-rows * divergence).
    divergence = rates * np.log(rates / allowed) + (1 - rates) * np.log((1 - rates) / (1 - allowed))
    clarity = rows * divergence * np.sign(allowed - rates)
    best = int(np.argmax(np.where(rows >= promise.rows_needed, clarity, -np.inf)))
    return [best, best // 2] if rows[best // 2] >= promise.shared_by(2).rows_needed else [best]


def _raw_start(confidences: np.ndarray, promise: Promise) -> int:
    """Without fitting rows: the first candidate with room for two errors, or else for the most.

    Raw confidences are trusted only where they plainly expect that to fail, and a stricter to pass.
    """
    rows = (_SHARES * len(confidences)).astype(int)
    expected, chances = np.cumsum(1 - np.sort(confidences)[::-1]), {}
    for errors in range(min(promise.tolerated(len(confidences)), 2) + 1):
        place = bisect.bisect_left(rows, errors, key=promise.tolerated)
        doubt = np.clip(expected[rows[place] - 1] / rows[place], 1e-12, 1 - 1e-12)
        chances[place] = binomial_cdf(rows[place], doubt)[errors]
    best = max(chances, key=chances.__getitem__)
    return best if chances[best] > 0.75 and chances[max(chances)] < 0.5 else max(chances)


def pilot_objects(sample: Sample, is_pilot: np.ndarray, promise: Promise, risk: float) -> bool:
    """Whether the pilot's raw answers are too often wrong, among those that are tested first.

    If not, the pilot's rows may certify too. A pilot passes at least 1 - `risk` of the time where
    the promise can be kept, so a test at that share of its level is valid given that it has
    passed (data carving; Fithian, Sun and Taylor, 2014).
    """
    confidences, wrong, is_new = sample
    if not (count := int(is_new.sum())):
        return False
    start = _raw_start(confidences[is_new], promise) if promise.tolerated(count) >= 0 else -1
    errors = wrong[is_pilot & is_new & (confidences >= _candidates(confidences[is_new])[start])]
    fewer = binomial_cdf(len(errors), promise.max_error)[: errors.sum()]
    return bool(len(fewer) and 1 - fewer[-1] <= risk)


def why_none(sample: Sample, promise: Promise, labelled: int) -> str:
    """For when there is no threshold: the cause, and what to add to the `labelled` rows."""
    order = np.argsort(-sample.confidences, kind="stable")
    wrong, is_new = sample.wrong[order], sample.is_new[order]
    count, needed, rate = int(is_new.sum()), promise.rows_needed, f"{promise.max_error * 100:g}%"
    rows = "rows" if is_new.all() else "distinct new texts"
    if count < needed:
        growth = _enough(wrong.mean() if count else 0.0, promise) / max(count, 1)
        more = (growth - 1) * labelled if count else 2 * growth
        cause = (
            f"to promise at most {rate} wrong takes {needed:,} {rows} to certify on even if all "
            f"are right, and there are {count:,}"
        )
    else:
        sizes = {max(needed, len(wrong) * quarters // 4) for quarters in range(1, 5)}
        growths = {size: _growth(wrong[:size], is_new[:size], promise) for size in sizes}
        size = min(sorted(sizes), key=growths.__getitem__)
        more = max(growths[size] - 1, 0.25) * labelled
        cause = (
            f"{len(wrong):,} rows do not prove at most {rate} wrong: of their {size:,} most "
            f"confident answers, {wrong[:size].sum():,} were wrong"
        )
    remedy = label_more(more) if math.isfinite(more) else "improve the prompt or the model"
    return f"{cause}; {remedy}, or allow a larger error"


def label_more(rows: float) -> str:
    return f"label more rows (about {float(f'{max(rows, 10):.2g}'):,.0f})"


def _growth(wrong: np.ndarray, is_new: np.ndarray, promise: Promise) -> float:
    """How many times as many answers like these would prove the promise."""
    return max(
        _enough(own.mean(), promise) / len(own) if len(own) else math.inf
        for own in (wrong, wrong[is_new])
    )


def _enough(error: float, promise: Promise) -> float:
    """How many answers with this error rate prove the promise 4 times in 5."""
    allowed, score = promise.max_error, NormalDist().inv_cdf
    error = max(error, allowed / 5)  # A few right answers do not show that none is wrong.
    if error > 0.9 * allowed:
        return math.inf
    margin = score(promise.confidence) * math.sqrt(allowed * (1 - allowed))
    margin += score(0.8) * math.sqrt(error * (1 - error))
    return max((margin / (allowed - error)) ** 2, 1.5 * promise.rows_needed)


def guard(suspicions: np.ndarray, misses: int) -> float:
    """The probability of a label from which other answers are held back, so as not to lose it.

    `suspicions` has that probability for the rows that truly have the label, or infinity where it
    is not lost anyway. With the `misses` that a promise tolerates, this order statistic is the
    Neyman-Pearson umbrella algorithm (Tong, Feng and Li, 2018).
    """
    return float(np.sort(suspicions)[misses]) * (1 - ROUNDING) if misses >= 0 else 0.0


def cutoff(of_truths: np.ndarray, max_error: float) -> float:
    """Split conformal prediction: on at most `max_error` of rows is the truth less likely."""
    rank = math.floor(max_error * (len(of_truths) + 1))
    return float(np.sort(of_truths)[rank - 1]) if rank else 0.0


def usual_length(lengths: list[int]) -> int:
    """How many items of a list are vouched for. One that looped must not set it."""
    return int(np.quantile(lengths, 0.98, method="higher")) if lengths else 1
