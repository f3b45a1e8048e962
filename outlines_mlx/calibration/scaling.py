"""Probabilities as the softmax of weighted signals and a bias for each class.

With a model's log-probabilities as the only signal, its weight is the inverse of a temperature.
With two classes and many signals, this is a logistic regression.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from .extra import library
from .items import Signals

_FOLDS = 5
# Standard deviations of the priors, for signals of unit spread. With many classes and few rows,
# free biases would mostly learn noise, so cross-validation says how free they are.
_BIAS_SPREADS = (0.0, 0.5, 3.0)
_WEIGHT_SPREAD = 5.0
_FIELD_WEIGHT_SPREAD = 0.7


class Scaling(NamedTuple):
    weights: Mapping[str, float]
    biases: np.ndarray  # [groups, classes], or [1, 1] if rows differ in their classes.

    def logprobs(self, signals: Signals) -> np.ndarray:
        """Of one row, or of a stack of rows."""
        weighted = (weight * signals[name] for name, weight in self.weights.items())
        return _log_softmax(sum(weighted, self.biases))


def losses(logprobs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Each row's negative log-likelihood."""
    return -np.take_along_axis(logprobs, targets[..., None], axis=-1).sum(axis=(1, 2))


def fit_options(signals: Signals, targets: np.ndarray) -> tuple[Scaling, np.ndarray]:
    """For rows that share their options. Also gives each row's log-probabilities as held out."""
    folds = np.arange(len(targets)) % _FOLDS

    def held_out(spread: float) -> np.ndarray:
        logprobs = np.zeros(next(iter(signals.values())).shape)
        for own in (folds == fold for fold in set(folds)):
            scaling = _fit_options(_rows(signals, ~own), targets[~own], spread)
            logprobs[own] = scaling.logprobs(_rows(signals, own))
        return logprobs

    trials = {spread: held_out(spread) for spread in _BIAS_SPREADS}
    best = min(trials, key=lambda spread: losses(trials[spread], targets).sum())
    return _fit_options(signals, targets, best), trials[best]


def fit_temperature(signals: Signals, targets: np.ndarray) -> Scaling:
    weights, _ = _fit(list(signals.values()), targets, _WEIGHT_SPREAD, 0.0, least=0.0)
    return Scaling(dict(zip(signals, weights.tolist(), strict=True)), np.zeros((1, 1)))


def fit_field(signals: Signals, targets: np.ndarray) -> Scaling:
    means = np.array([each.mean(axis=0) for each in signals.values()])
    centred = [each - mean for each, mean in zip(signals.values(), means, strict=True)]
    weights, biases = _fit(centred, targets, _FIELD_WEIGHT_SPREAD, max(_BIAS_SPREADS), least=None)
    named = dict(zip(signals, weights.tolist(), strict=True))
    return Scaling(named, biases - np.tensordot(weights, means, 1))


def _fit_options(signals: Signals, targets: np.ndarray, spread: float) -> Scaling:
    """Most of a model's bias shows in each option's mean score, which takes no labels to learn.

    So the means get a weight of their own, and the biases only have to learn the rest.
    """
    means = [each.mean(axis=0) for each in signals.values()]
    centred = [each - mean for each, mean in zip(signals.values(), means, strict=True)]
    repeated = [np.broadcast_to(mean, centred[0].shape) for mean in means]
    weights, biases = _fit(centred + repeated, targets, _WEIGHT_SPREAD, spread, least=0.0)
    own, of_means = np.split(weights, 2)
    biases = biases + np.tensordot(of_means - own, np.array(means), 1)
    return Scaling(dict(zip(signals, own.tolist(), strict=True)), biases)


def _fit(
    signals: list[np.ndarray],
    targets: np.ndarray,
    weight_spread: float,
    bias_spread: float,
    least: float | None,
) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest weights, each at least `least`, and biases, under Gaussian priors."""
    stack = np.array(signals)  # [signals, rows, groups, classes]
    absent, count = np.where(np.isnan(stack[0]), np.nan, 0), len(signals)
    stack = np.nan_to_num(stack - np.nanmean(stack, axis=-1, keepdims=True))
    spreads = np.sqrt(np.mean(stack**2, axis=(1, 2, 3))) * 2
    # The variables are scaled so that each has a standard normal prior.
    units = np.where(spreads > 1e-9, weight_spread / np.maximum(spreads, 1e-9), 0)
    stack *= units[:, None, None, None]
    shape = stack.shape[2:]
    is_target = np.arange(shape[1]) == targets[..., None]

    def loss_and_gradient(x: np.ndarray) -> tuple[float, np.ndarray]:
        biases = bias_spread * x[count:].reshape(shape)
        logprobs = _log_softmax(np.tensordot(x[:count], stack, 1) + biases + absent)
        errors = np.exp(logprobs) - is_target
        slopes = np.append(np.tensordot(stack, errors, 3), bias_spread * errors.sum(axis=0))
        return x @ x / 2 - logprobs[is_target].sum(), x + slopes

    bounds = [(least, None)] * count + [(None, None)] * math.prod(shape)
    minimize = library("scipy.optimize").minimize
    x = minimize(loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds, tol=1e-7).x
    return x[:count] * units, bias_spread * x[count:].reshape(shape)


def _rows(signals: Signals, kept: np.ndarray) -> Signals:
    return {name: each[kept] for name, each in signals.items()}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    """NaN stands for a class that the row does not have."""
    logits = np.where(np.isnan(logits), -np.inf, logits)
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
