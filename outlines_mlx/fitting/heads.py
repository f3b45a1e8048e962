"""A head: a linear map from the features of a text to the classes of one question.

Ridge regression gives every row's prediction as if that row had been left out, at the cost of one
fit. So each layer and pooling can be cross-validated in less time than it takes to read the rows.
With many close classes a multinomial regression does better, so the best features try that too.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..calibration import scaling
from ..calibration.extra import library
from ..calibration.stored import pack_array, unpack_array
from ..engine.pooler import unit
from ..engine.protocol import Feature
from .encoder import EMBEDDING

# By feature, [rows, D].
States = Mapping[Feature, np.ndarray]

_PENALTIES = (0.1, 0.3, 1.0, 3.0)
_MULTINOMIAL_PENALTY = 0.01
_FOLDS = 5
# A head reads the best few hidden states together.
_FEATURE_COUNTS = (1, 2, 4, 8, 16)
# How much of its inputs' variance may be the encoder's, beside those.
_ENCODER_SHARES = (0.25, 0.5, 0.75)
# It stops at an earlier layer if that costs it at most this share of the best log-loss.
_TOLERATED_LOSS = 0.03
_MAX_ROWS_TO_SELECT = 1500
_ARRAYS = ("centre", "spread", "weights", "biases")


class Head(NamedTuple):
    """If it reads an encoder, that is its last feature, which has no centre and no spread."""

    features: tuple[Feature, ...]
    centre: np.ndarray  # [hidden states, D]
    spread: np.ndarray  # [hidden states, D]
    weights: np.ndarray  # [groups, classes, inputs]
    biases: np.ndarray  # [groups, classes]

    @property
    def depth(self) -> int:
        return max(feature.layer for feature in self.features)

    def scores(self, states: States) -> np.ndarray:
        """[rows, groups, classes]."""
        inputs = _inputs(self.features, states, self.centre, self.spread)
        return (np.tensordot(inputs, self.weights, (1, 2)) + self.biases).astype(float)

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: pack_array(getattr(self, name)) for name in _ARRAYS}
        return {"taps": [feature[:2] for feature in self.features], **arrays}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Its features are still to be given their suffix."""
        features = tuple(Feature(int(layer), pooling) for layer, pooling in stored["taps"])
        return cls(features, *(unpack_array(stored[name]) for name in _ARRAYS))


# From inputs, targets, and the numbers of classes and hints: weights, biases and held-out scores.
_Regression = Callable[[np.ndarray, np.ndarray, int, int], tuple[np.ndarray, ...]]


class _Recipe(NamedTuple):
    features: tuple[Feature, ...]
    regression: _Regression
    encoder_share: float = 0.0


class _Trial(NamedTuple):
    recipe: _Recipe
    head: Head
    held_out: np.ndarray  # [rows, groups, classes]
    loss: float


def train(states: States, targets: np.ndarray, classes: int, hints: int) -> tuple[Head, np.ndarray]:
    """The best head, and its scores for each row while that row is left out.

    `targets` are [rows, groups]. The first `hints` rows are no inputs, but the question's options
    and examples: they are learnt from, and not scored.
    """

    def trial(recipe: _Recipe, rows: int = hints + _MAX_ROWS_TO_SELECT) -> _Trial:
        own = {feature: states[feature][:rows] for feature in recipe.features}
        return _trial(recipe, own, targets[:rows], classes, hints)

    trials = []
    if hidden := [feature for feature in states if feature != EMBEDDING]:
        ranked = sorted(hidden, key=lambda feature: trial(_Recipe((feature,), _ridge)).loss)
        trials.append(_best([trial(_Recipe(each, _ridge)) for each in _combinations(ranked)]))
    if EMBEDDING in states:
        if trials:
            both = (*trials[0].recipe.features, EMBEDDING)
            trials += [trial(_Recipe(both, _ridge, share)) for share in _ENCODER_SHARES]
        trials.append(trial(_Recipe((EMBEDDING,), _ridge, 1.0)))

    best = _best(trials)
    # The hints put every class in every fold.
    if classes > 2 and len(np.unique(targets[:hints])) == classes:
        rival = trial(best.recipe._replace(regression=_multinomial))
        if rival.loss < best.loss:
            others = (
                it.recipe._replace(regression=_multinomial) for it in trials if it is not best
            )
            best = _best([rival, *map(trial, others)])
    if len(best.held_out) < len(targets) - hints:
        best = trial(best.recipe, len(targets))
    return best.head, best.held_out


def _combinations(ranked: Sequence[Feature]) -> list[tuple[Feature, ...]]:
    deepest = max(feature.layer for feature in ranked)
    found = (
        tuple([feature for feature in ranked if feature.layer <= depth][:count])
        for depth in (deepest // 3, 2 * deepest // 3, deepest)
        for count in _FEATURE_COUNTS
    )
    return [features for features in dict.fromkeys(found) if features]


def _best(trials: Sequence[_Trial]) -> _Trial:
    enough = min(each.loss for each in trials) * (1 + _TOLERATED_LOSS)
    return min((it for it in trials if it.loss <= enough), key=lambda it: (it.head.depth, it.loss))


def _trial(
    recipe: _Recipe, states: States, targets: np.ndarray, classes: int, hints: int
) -> _Trial:
    centre = spread = np.zeros((0, 0), np.float32)
    if recipe.features != (EMBEDDING,):
        stack = _stack(recipe.features, states)
        centre, spread = stack.mean(axis=0), stack.std(axis=0)
        # What hardly varies is mostly rounding, and is not to be blown up.
        spread += 0.01 * spread.mean(axis=-1, keepdims=True) + 1e-12
    inputs = _inputs(recipe.features, states, centre, spread)
    is_hidden = np.arange(inputs.shape[1]) < centre.size
    scales = np.where(is_hidden, 1 - recipe.encoder_share, recipe.encoder_share).astype("f4") ** 0.5
    weights, biases, held_out = recipe.regression(inputs * scales, targets, classes, hints)

    shape = targets.shape[1], classes
    head = Head(
        recipe.features, centre, spread, weights.reshape(*shape, -1) * scales, biases.reshape(shape)
    )
    signals = {"head": held_out.astype(float).reshape(-1, *shape)}
    logprobs = scaling.fit_temperature(signals, targets[hints:]).logprobs(signals)
    loss = float(scaling.losses(logprobs, targets[hints:]).mean())
    return _Trial(recipe, head, signals["head"], loss)


def _ridge(
    inputs: np.ndarray, targets: np.ndarray, classes: int, hints: int
) -> tuple[np.ndarray, ...]:
    one_hot = (np.arange(classes) == targets[..., None]).reshape(len(targets), -1).astype("f4")
    linear = library("sklearn.linear_model")
    # With a scorer, `cv_results_` holds predictions and not their errors.
    search = linear.RidgeCV(_PENALTIES, scoring="neg_mean_squared_error", store_cv_results=True)
    ridge = search.fit(inputs, one_hot)
    held_out = ridge.cv_results_[hints:, :, _PENALTIES.index(ridge.alpha_)]
    return ridge.coef_, ridge.intercept_, held_out


def _multinomial(
    inputs: np.ndarray, targets: np.ndarray, classes: int, hints: int
) -> tuple[np.ndarray, ...]:
    # The weights lie in the span of the rows, which are far fewer than the inputs.
    basis, triangle = np.linalg.qr(inputs.T)
    inputs, labels = triangle.T, targets[:, 0]
    regression = library("sklearn.linear_model").LogisticRegression(
        C=1 / _MULTINOMIAL_PENALTY, max_iter=1000
    )
    folds = np.append(np.full(hints, -1), np.arange(len(labels) - hints) % _FOLDS)
    held_out = np.zeros((len(labels), classes))
    for own in (folds == fold for fold in np.unique(folds[hints:])):
        held_out[own] = regression.fit(inputs[~own], labels[~own]).decision_function(inputs[own])
    regression.fit(inputs, labels)
    return regression.coef_ @ basis.T, regression.intercept_, held_out[hints:]


def _stack(features: Sequence[Feature], states: States) -> np.ndarray:
    """The hidden states, as [rows, features, D]."""
    return np.stack([states[it] for it in features if it != EMBEDDING], axis=1, dtype=np.float32)


def _inputs(
    features: Sequence[Feature], states: States, centre: np.ndarray, spread: np.ndarray
) -> np.ndarray:
    """[rows, inputs]. The hidden states are equally weighted, and together of unit length."""
    columns = []
    if centre.size:
        stack = unit((_stack(features, states) - centre) / spread)
        columns.append(stack.reshape(len(stack), centre.size) / len(centre) ** 0.5)
    if EMBEDDING in features:
        columns.append(states[EMBEDDING])
    return np.concatenate(columns, axis=1, dtype=np.float32)
