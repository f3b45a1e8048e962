"""About how many more labels a labelling needs. This is a forecast, and proves nothing."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..calibration.checks import Check, likely_accepted
from ..calibration.guarantees import Promise
from ..calibration.recall import Recalls

# The head's errors are taken to fall by this power of its teaching rows.
_LEARNING = 0.5
# The head's own confidences count as much as this many errors that were seen.
_TRUST = 2.0


class Outlook(NamedTuple):
    """So many more `labels` should have this share of the rows `accepted`."""

    labels: int
    accepted: float


class Forecast:
    """From the confidences of `typical` rows, and of the `sample` with which of it was `wrong`."""

    def __init__(
        self, typical: np.ndarray, sample: np.ndarray, wrong: np.ndarray, taught: int
    ) -> None:
        ordered, self._taught = np.sort(typical)[::-1], taught
        last = np.ceil(np.arange(1, 101) / 100 * len(ordered)).astype(int) - 1
        above = sample >= ordered[last, None]  # [percents, rows]
        surprise = (above @ wrong.astype(float) + _TRUST) / (above @ (1 - sample) + _TRUST)
        self._errors = np.cumsum(1 - ordered)[last] / (last + 1) * surprise

    def accepted(self, check: Check, texts: int, promise: Promise) -> float:
        """`texts` is how many distinct ones the check's sample has."""
        errors = self._errors * min(self._taught / check.teaching, 1) ** _LEARNING
        return likely_accepted(errors, texts, promise.shared_by(1 / check.risk_share))


def has_enough(
    check: Check, counts: Mapping[str, Mapping[str, float]], recalls: Recalls, promise: Promise
) -> bool:
    """Whether a sample with these `counts` of each label can promise their recalls."""
    confidence = promise.shared_by(max(sum(map(len, recalls.values())), 1) / check.risk_share)[1]
    return all(
        counts[name][label] >= Promise(1 - recall, confidence).rows_needed
        for name, own in recalls.items()
        for label, recall in own.items()
        if recall
    )
