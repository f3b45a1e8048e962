"""Whether a text is like those that a decider learnt from, by its hidden states alone.

The fitted texts vary along a few principal axes. A text is unfamiliar if it lies far outside of
them: the residual test of principal component analysis (Jackson and Mudholkar, 1979), with a limit
that is cross-validated. Only means and axes are kept, and the states of no row.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ..calibration.extra import library
from ..calibration.stored import pack_array, unpack_array

_MAX_AXES = 64
_MAX_ROWS = 1000
_FOLDS = 10
# The share of familiar texts that may be held back.
_FALSE_ALARMS = 0.04
# Texts from a few templates leave next to no residual, and another number in one is no stranger.
# So the usual residual, the deviation of its logarithm and the limit are at least these.
_MIN_RESIDUAL, _MIN_DEVIATION, _MIN_LIMIT = 0.1, 0.2, 1.0


class _Axes(NamedTuple):
    centre: np.ndarray  # [features, D]
    spread: np.ndarray  # [features, D]
    axes: np.ndarray  # [features, axes, D]

    @classmethod
    def of(cls, vectors: np.ndarray) -> Self:
        centre, spread = vectors.mean(axis=0), vectors.std(axis=0)
        # What hardly varies is mostly rounding, and is not to be blown up.
        spread += 0.01 * spread.mean(axis=-1, keepdims=True) + 1e-6
        count = max(1, min(_MAX_AXES, len(vectors) // 3, vectors.shape[-1] // 4))
        svd = library("sklearn.utils.extmath").randomized_svd
        by_feature = ((vectors - centre) / spread).swapaxes(0, 1)
        return cls(
            centre, spread, np.array([svd(it, count, random_state=0)[2] for it in by_feature])
        )

    def log_residuals(self, vectors: np.ndarray) -> np.ndarray:
        """[rows, features, D] -> [rows, features], in units of the fitted texts' variance."""
        by_feature = ((vectors - self.centre) / self.spread).swapaxes(0, 1)
        outside = by_feature - by_feature @ self.axes.swapaxes(1, 2) @ self.axes
        return np.log(np.mean(outside**2, axis=-1).T + 1e-12)


class Familiarity(NamedTuple):
    """A text's vectors are [features, D]. The features are weighted equally."""

    axes: _Axes
    usual: (
        np.ndarray
    )  # [2, features]: the mean and the deviation of a familiar text's log residuals.
    limit: float

    @classmethod
    def fitted(cls, vectors: np.ndarray) -> Self:
        """`vectors` are [rows, features, D], of distinct texts in random order."""
        vectors = vectors[:_MAX_ROWS].astype(np.float32)
        folds = np.arange(len(vectors)) % _FOLDS
        held_out = np.concatenate(
            [
                _Axes.of(vectors[folds != fold]).log_residuals(vectors[folds == fold])
                for fold in np.unique(folds)
            ]
        )
        least = [[np.log(_MIN_RESIDUAL)], [_MIN_DEVIATION]]
        usual = np.maximum([held_out.mean(axis=0), held_out.std(axis=0)], least)
        limit = np.quantile(_excess(held_out, usual), 1 - _FALSE_ALARMS, method="higher")
        return cls(_Axes.of(vectors), usual, max(float(limit), _MIN_LIMIT))

    def knows(self, vectors: np.ndarray) -> bool:
        return bool(_excess(self.axes.log_residuals(vectors[None]), self.usual)[0] <= self.limit)

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: pack_array(array) for name, array in self.axes._asdict().items()}
        return {**arrays, "usual": self.usual.tolist(), "limit": self.limit}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        axes = _Axes(*(unpack_array(stored[name]) for name in _Axes._fields))
        return cls(axes, np.array(stored["usual"], float), float(stored["limit"]))


def _excess(log_residuals: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """By how many deviations they are above the usual, as a root mean square over features."""
    mean, deviation = usual
    return np.sqrt(np.mean(np.maximum((log_residuals - mean) / deviation, 0) ** 2, axis=-1))
