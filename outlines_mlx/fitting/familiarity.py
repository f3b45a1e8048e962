"""Whether a text is like those that a decider learnt from, by its features alone.

The fitted texts vary along a few principal axes. A text is unfamiliar if it lies far outside of
them: the residual test of principal component analysis (Jackson and Mudholkar, 1979), with a limit
that is cross-validated. Only means and axes are kept, and the features of no row.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from ..calibration.extra import library
from ..calibration.stored import pack_array, unpack_array

_MOST_AXES = 64
_MOST_ROWS = 1000
_FOLDS = 10
# The share of familiar texts that may be held back.
_FALSE_ALARMS = 0.04
# Texts from a few templates leave next to no residual, and another number in one is no stranger.
# So the usual residual, the deviation of its logarithm and the limit are at least these.
_LEAST_RESIDUAL, _LEAST_DEVIATION, _LEAST_LIMIT = 0.1, 0.2, 1.0


class _Axes(NamedTuple):
    centre: np.ndarray  # [views, D]
    spread: np.ndarray  # [views, D]
    axes: np.ndarray  # [views, axes, D]

    @classmethod
    def of(cls, features: np.ndarray) -> Self:
        centre, spread = features.mean(axis=0), features.std(axis=0)
        # What hardly varies is mostly rounding, and is not to be blown up.
        spread += 0.01 * spread.mean(axis=-1, keepdims=True) + 1e-6
        count = max(1, min(_MOST_AXES, len(features) // 3, features.shape[-1] // 4))
        svd = library("sklearn.utils.extmath").randomized_svd
        views = ((features - centre) / spread).swapaxes(0, 1)
        return cls(centre, spread, np.array([svd(it, count, random_state=0)[2] for it in views]))

    def log_residuals(self, features: np.ndarray) -> np.ndarray:
        """[rows, views, D] -> [rows, views], in units of the fitted texts' variance."""
        views = ((features - self.centre) / self.spread).swapaxes(0, 1)
        outside = views - views @ self.axes.swapaxes(1, 2) @ self.axes
        return np.log(np.mean(outside**2, axis=-1).T + 1e-12)


class Familiarity(NamedTuple):
    """A text's features are [views, D]. Its views, such as layers, have an equal say."""

    axes: _Axes
    usual: np.ndarray  # [2, views]: the mean and the deviation of a familiar text's log residuals.
    limit: float

    @classmethod
    def fitted(cls, features: np.ndarray) -> Self:
        """`features` are [rows, views, D], of distinct texts in random order."""
        features = features[:_MOST_ROWS].astype(np.float32)
        folds = np.arange(len(features)) % _FOLDS
        held_out = np.concatenate(
            [
                _Axes.of(features[folds != fold]).log_residuals(features[folds == fold])
                for fold in np.unique(folds)
            ]
        )
        least = [[np.log(_LEAST_RESIDUAL)], [_LEAST_DEVIATION]]
        usual = np.maximum([held_out.mean(axis=0), held_out.std(axis=0)], least)
        limit = np.quantile(_excess(held_out, usual), 1 - _FALSE_ALARMS, method="higher")
        return cls(_Axes.of(features), usual, max(float(limit), _LEAST_LIMIT))

    def knows(self, features: np.ndarray) -> bool:
        return bool(_excess(self.axes.log_residuals(features[None]), self.usual)[0] <= self.limit)

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: pack_array(array) for name, array in self.axes._asdict().items()}
        return {**arrays, "usual": self.usual.tolist(), "limit": self.limit}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        axes = _Axes(*(unpack_array(stored[name]) for name in _Axes._fields))
        return cls(axes, np.array(stored["usual"], float), float(stored["limit"]))


def _excess(log_residuals: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """By how many deviations they are above the usual, as a root mean square over the views."""
    mean, deviation = usual
    return np.sqrt(np.mean(np.maximum((log_residuals - mean) / deviation, 0) ** 2, axis=-1))
