"""A head: a ridge regression from pooled hidden states to the classes of one question.

Ridge regression gives every row's prediction as if that row had been left out, at the cost of one
fit. So each layer and pooling can be cross-validated in less time than it takes to read the rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..calibration import scaling
from ..calibration.extra import library
from ..calibration.stored import pack_array, unpack_array
from ..engine.pooler import unit
from ..engine.protocol import Feature

_PENALTIES = (0.1, 0.3, 1.0, 3.0)
# A head reads the best few features together.
_FEATURE_COUNTS = (1, 2, 4, 8, 16)
# It stops at an earlier layer if that costs it at most this share of the best log-loss.
_TOLERATED_LOSS = 0.03
_MAX_ROWS_TO_SELECT = 1500
_ARRAYS = ("centre", "spread", "weights", "biases")


class Head(NamedTuple):
    features: tuple[Feature, ...]
    centre: np.ndarray  # [features, D]
    spread: np.ndarray  # [features, D]
    weights: np.ndarray  # [groups, classes, features * D]
    biases: np.ndarray  # [groups, classes]

    @property
    def depth(self) -> int:
        return max(feature.layer for feature in self.features)

    def scores(self, states: Mapping[Feature, np.ndarray]) -> np.ndarray:
        """[groups, classes], for one text."""
        stack = np.array([states[feature] for feature in self.features])
        inputs = _standardised(stack[None], self.centre, self.spread)[0]
        return (self.weights @ inputs + self.biases).astype(float)

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: pack_array(getattr(self, name)) for name in _ARRAYS}
        return {"taps": [feature[:2] for feature in self.features], **arrays}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Its features are still to be given their suffix."""
        features = tuple(Feature(int(layer), pooling) for layer, pooling in stored["taps"])
        return cls(features, *(unpack_array(stored[name]) for name in _ARRAYS))


class _Trial(NamedTuple):
    head: Head
    held_out: np.ndarray  # [rows, groups, classes]
    loss: float


def train(
    states: Mapping[Feature, np.ndarray], targets: np.ndarray, classes: int, hints: int
) -> tuple[Head, np.ndarray]:
    """The best head, and its scores for each row while that row is left out.

    `states` are [rows, D] and `targets` [rows, groups]. The first `hints` rows are no inputs, but
    the question's options and examples: they are learnt from, and not scored.
    """

    def trial(features: Sequence[Feature], rows: int = hints + _MAX_ROWS_TO_SELECT) -> _Trial:
        stack = np.stack([states[feature][:rows] for feature in features], axis=1, dtype=np.float32)
        return _trial(tuple(features), stack, targets[:rows], classes, hints)

    losses = {feature: trial([feature]).loss for feature in states}
    ranked = sorted(states, key=losses.__getitem__)
    deepest = max(feature.layer for feature in states)
    candidates = {
        tuple([feature for feature in ranked if feature.layer <= depth][:count]): None
        for depth in (deepest // 3, 2 * deepest // 3, deepest)
        for count in _FEATURE_COUNTS
    }
    trials = [trial(features) for features in candidates if features]
    enough = min(each.loss for each in trials) * (1 + _TOLERATED_LOSS)
    best = min((it for it in trials if it.loss <= enough), key=lambda it: (it.head.depth, it.loss))
    if len(best.held_out) < len(targets) - hints:
        best = trial(best.head.features, len(targets))
    return best.head, best.held_out


def _trial(
    features: tuple[Feature, ...], stack: np.ndarray, targets: np.ndarray, classes: int, hints: int
) -> _Trial:
    """`stack` is [rows, features, D]."""
    centre, spread = stack.mean(axis=0), stack.std(axis=0)
    # What hardly varies is mostly rounding, and is not to be blown up.
    spread += 0.01 * spread.mean(axis=-1, keepdims=True) + 1e-12
    inputs, shape = _standardised(stack, centre, spread), (targets.shape[1], classes)
    one_hot = (np.arange(classes) == targets[..., None]).reshape(len(targets), -1).astype("f4")
    linear = library("sklearn.linear_model")
    # With a scorer, `cv_results_` holds predictions and not their errors.
    search = linear.RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge = search.fit(inputs, one_hot)
    held_out = ridge.cv_results_[hints:, :, _PENALTIES.index(ridge.alpha_)].astype(float)
    signals = {"head": held_out.reshape(-1, *shape)}
    logprobs = scaling.fit_temperature(signals, targets[hints:]).logprobs(signals)
    weights, biases = ridge.coef_.reshape(*shape, -1), ridge.intercept_.reshape(shape)
    loss = float(scaling.losses(logprobs, targets[hints:]).mean())
    return _Trial(Head(features, centre, spread, weights, biases), signals["head"], loss)


def _standardised(stack: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """[rows, features, D] -> [rows, features * D], of unit length and equally weighted."""
    return unit((stack - centre) / spread).reshape(len(stack), -1) / len(centre) ** 0.5
