"""Whether a text is like those that a decider learnt from, by its features alone.

The fitted texts vary along a few principal axes. A text is unfamiliar if it lies far outside of
them: the residual test of principal component analysis (Jackson and Mudholkar, 1979), with a limit
that is cross-validated. Only means and axes are kept, and the states of no row.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..calibration.extra import library
from ..calibration.stored import pack_array, unpack_array
from ..engine.protocol import Feature
from .encoder import EMBEDDING
from .heads import States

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
    """If it reads an encoder, that is its last feature, and weighs as much as all the others."""

    features: tuple[Feature, ...]
    blocks: list[_Axes]  # For the hidden states and for the encoder, which differ in width.
    # [2, features]: the mean and the deviation of a familiar text's log residuals.
    usual: np.ndarray
    limit: float

    @classmethod
    def fitted(cls, features: tuple[Feature, ...], states: States) -> Self:
        """`states` are of distinct texts, in random order."""
        blocks = _blocks(features, {it: states[it][:_MAX_ROWS] for it in features})
        held_out = np.hstack([_held_out(vectors) for vectors in blocks])
        least = [[np.log(_MIN_RESIDUAL)], [_MIN_DEVIATION]]
        usual = np.maximum([held_out.mean(axis=0), held_out.std(axis=0)], least)
        limit = np.quantile(_excess(features, held_out, usual), 1 - _FALSE_ALARMS, method="higher")
        return cls(features, list(map(_Axes.of, blocks)), usual, max(float(limit), _MIN_LIMIT))

    def knows(self, states: States) -> np.ndarray:
        """For each row."""
        pairs = zip(self.blocks, _blocks(self.features, states), strict=True)
        residuals = np.hstack([axes.log_residuals(vectors) for axes, vectors in pairs])
        return _excess(self.features, residuals, self.usual) <= self.limit

    def to_dict(self) -> dict[str, Any]:
        first, *more = (
            {name: pack_array(array) for name, array in axes._asdict().items()}
            for axes in self.blocks
        )
        taps = [feature[:2] for feature in self.features]
        return {
            "taps": taps,
            **first,
            "more": more,
            "usual": self.usual.tolist(),
            "limit": self.limit,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Its features are still to be given their suffix."""
        features = tuple(Feature(int(layer), pooling) for layer, pooling in stored["taps"])
        blocks = [
            _Axes(*(unpack_array(each[name]) for name in _Axes._fields))
            for each in (stored, *stored.get("more", ()))
        ]
        return cls(features, blocks, np.array(stored["usual"], float), float(stored["limit"]))


def _blocks(features: Sequence[Feature], states: States) -> list[np.ndarray]:
    """Each is [rows, features, D]."""
    groups = itertools.groupby(features, lambda feature: feature == EMBEDDING)
    return [np.stack([states[it] for it in own], axis=1, dtype=np.float32) for _, own in groups]


def _held_out(vectors: np.ndarray) -> np.ndarray:
    folds = np.arange(len(vectors)) % _FOLDS
    owns = (folds == fold for fold in np.unique(folds))
    return np.concatenate([_Axes.of(vectors[~own]).log_residuals(vectors[own]) for own in owns])


def _excess(features: Sequence[Feature], residuals: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """By how many deviations they are above the usual, as a root mean square over features."""
    mean, deviation = usual
    weights = [max(len(features) - 1, 1) if it == EMBEDDING else 1 for it in features]
    squares = np.maximum((residuals - mean) / deviation, 0) ** 2
    return np.sqrt(np.average(squares, axis=-1, weights=weights))
