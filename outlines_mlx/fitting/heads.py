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
from ..engine.hidden import Tap, unit

_PENALTIES = (0.1, 0.3, 1.0, 3.0)
# A head reads the best few taps together.
_TAP_COUNTS = (1, 2, 4, 8, 16)
# It stops at an earlier layer if that costs it at most this share of the best log-loss.
_TOLERATED_LOSS = 0.03
_MOST_ROWS_TO_SELECT = 1500
_ARRAYS = ("centre", "spread", "weights", "biases")


class Head(NamedTuple):
    taps: tuple[Tap, ...]
    centre: np.ndarray  # [taps, D]
    spread: np.ndarray  # [taps, D]
    weights: np.ndarray  # [groups, classes, taps * D]
    biases: np.ndarray  # [groups, classes]

    def scores(self, states: Mapping[Tap, np.ndarray]) -> np.ndarray:
        """[groups, classes], for one text."""
        stack = np.array([states[tap] for tap in self.taps])
        features = _features(stack[None], self.centre, self.spread)[0]
        return (self.weights @ features + self.biases).astype(float)

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: pack_array(getattr(self, name)) for name in _ARRAYS}
        return {"taps": [tap[:2] for tap in self.taps], **arrays}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Its taps are still to be given their ending."""
        taps = tuple(Tap(int(layer), pooling) for layer, pooling in stored["taps"])
        return cls(taps, *(unpack_array(stored[name]) for name in _ARRAYS))


class _Trial(NamedTuple):
    head: Head
    held_out: np.ndarray  # [rows, groups, classes]
    loss: float

    @property
    def depth(self) -> int:
        return max(tap.layer for tap in self.head.taps)


def train(
    states: Mapping[Tap, np.ndarray], targets: np.ndarray, classes: int, hints: int
) -> tuple[Head, np.ndarray]:
    """The best head, and its scores for each row while that row is left out.

    `states` are [rows, D] and `targets` [rows, groups]. The first `hints` rows are no inputs, but
    the question's options and examples: they are learnt from, and not scored.
    """

    def trial(taps: Sequence[Tap], rows: int = hints + _MOST_ROWS_TO_SELECT) -> _Trial:
        stack = np.stack([states[tap][:rows] for tap in taps], axis=1, dtype=np.float32)
        return _trial(tuple(taps), stack, targets[:rows], classes, hints)

    losses = {tap: trial([tap]).loss for tap in states}
    ranked = sorted(states, key=losses.__getitem__)
    deepest = max(tap.layer for tap in states)
    candidates = {
        tuple([tap for tap in ranked if tap.layer <= depth][:count]): None
        for depth in (deepest // 3, 2 * deepest // 3, deepest)
        for count in _TAP_COUNTS
    }
    trials = [trial(taps) for taps in candidates if taps]
    enough = min(each.loss for each in trials) * (1 + _TOLERATED_LOSS)
    best = min((it for it in trials if it.loss <= enough), key=lambda it: (it.depth, it.loss))
    if len(best.held_out) < len(targets) - hints:
        best = trial(best.head.taps, len(targets))
    return best.head, best.held_out


def _trial(
    taps: tuple[Tap, ...], stack: np.ndarray, targets: np.ndarray, classes: int, hints: int
) -> _Trial:
    """`stack` is [rows, taps, D]."""
    centre, spread = stack.mean(axis=0), stack.std(axis=0)
    # What hardly varies is mostly rounding, and is not to be blown up.
    spread += 0.01 * spread.mean(axis=-1, keepdims=True) + 1e-12
    features, shape = _features(stack, centre, spread), (targets.shape[1], classes)
    one_hot = (np.arange(classes) == targets[..., None]).reshape(len(targets), -1).astype("f4")
    linear = library("sklearn.linear_model")
    # With a scorer, `cv_results_` holds predictions and not their errors.
    search = linear.RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge = search.fit(features, one_hot)
    held_out = ridge.cv_results_[hints:, :, _PENALTIES.index(ridge.alpha_)].astype(float)
    signals = {"head": held_out.reshape(-1, *shape)}
    logprobs = scaling.fit_temperature(signals, targets[hints:]).logprobs(signals)
    weights, biases = ridge.coef_.reshape(*shape, -1), ridge.intercept_.reshape(shape)
    loss = float(scaling.losses(logprobs, targets[hints:]).mean())
    return _Trial(Head(taps, centre, spread, weights, biases), signals["head"], loss)


def _features(stack: np.ndarray, centre: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """[rows, taps, D] -> [rows, taps * D], of unit length and with an equal say for each tap."""
    return unit((stack - centre) / spread).reshape(len(stack), -1) / len(centre) ** 0.5
