"""What share of some rows truly has each value, by prediction-powered inference.

The rows are parted into those that the model gives the value, and the rest. Both parts are counted
exactly, and a random labelled sample says how much of each truly has the value. So the model's bias
is measured and taken out, and only its mistakes widen the interval (Fisch et al., 2024).

Normal intervals fail where a value or a mistake is rare. Each part has an interval for a binomial
share instead, and their distances add in squares (Zou and Donner, 2008). A row that was skipped
lacks the value at the lower end, and has it at the upper.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from .intervals import Estimate, agresti_coull
from .items import key_of


def keys_in(value: object) -> set[str]:
    """Of an option, or of a list of tags."""
    return set(map(key_of, value if isinstance(value, list) else [value]))


class Correction:
    """`sample` has the model's answer and the truth of each row; `None` if that was skipped."""

    def __init__(self, sample: Iterable[tuple[object, object]]) -> None:
        self._rows = [
            (keys_in(said), None if truth is None else keys_in(truth)) for said, truth in sample
        ]

    def shares(
        self, keys: Collection[str], said: Counter[str], count: int, among: int | None = None
    ) -> dict[str, Estimate]:
        """The model gave each key to `said` of `count` rows, which are new ones of the traffic.

        With `among`, those rows hold the sample, and are a random part of so many, all of interest.
        """
        return {key: self._share(key, said[key], count, among) for key in keys}

    def _share(self, key: str, said: int, count: int, among: int | None) -> Estimate:
        # Each is for the lower end, the estimate and the upper end.
        totals, distances = np.zeros(3), []
        for is_said, size in (True, said), (False, count - said):
            if not size:
                continue
            truths = [truth for answer, truth in self._rows if (key in answer) == is_said]
            shares = _shares_in(truths, key, is_said)
            totals += size / count * shares
            unseen = math.sqrt(1 - len(truths) / size) if among else 1
            distances.append(size / count * unseen * _distances(shares, len(truths)))
            if not among:  # New rows differ from the traffic by chance too.
                distances.append(size / count * _distances(shares, size))
        if among and among > count:
            distances.append(math.sqrt(1 - count / among) * _distances(totals, count))
        below, above = np.linalg.norm(distances, axis=0)
        return Estimate(totals[1], max(totals[0] - below, 0), min(totals[2] + above, 1))


def _shares_in(truths: list[set[str] | None], key: str, is_said: bool) -> np.ndarray:
    """At least, likely and at most. Where there is no label, the model is the best guess."""
    hits, skipped = sum(key in each for each in truths if each), truths.count(None)
    if skipped == len(truths):
        return np.array([0, is_said, 1], float)
    return np.array([hits, hits + is_said * skipped, hits + skipped]) / len(truths)


def _distances(shares: np.ndarray, count: int) -> np.ndarray:
    least, _, most = shares
    low, high = agresti_coull(least, count).low, agresti_coull(most, count).high
    return np.array([least - low, high - most])
