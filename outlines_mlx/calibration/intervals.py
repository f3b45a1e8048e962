"""Figures with 95% intervals that hold on few rows too. All are in closed form."""

import math
from typing import Self

import numpy as np

from .extra import library

_Z = 1.959964
BINS = 10


class Estimate(float):
    """A figure, with the `low` and `high` ends of its 95% interval."""

    low: float
    high: float

    def __new__(cls, value: float, low: float, high: float) -> Self:
        estimate = super().__new__(cls, value)
        estimate.low, estimate.high = float(low), float(high)
        return estimate

    def __getnewargs__(self) -> tuple[float, float, float]:  # type: ignore[override]
        return float(self), self.low, self.high

    def __repr__(self) -> str:
        return f"{self:.3f} ({self.low:.3f} to {self.high:.3f})"


def wilson(share: float, count: float) -> Estimate:
    centre = share + _Z**2 / (2 * count)
    margin = _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2)
    low, high = ((centre + it) / (1 + _Z**2 / count) for it in (-margin, margin))
    return Estimate(share, min(max(low, 0), share), max(min(high, 1), share))


def agresti_coull(share: float, count: float) -> Estimate:
    """A little wider than Wilson's, whose lower end is too high after one or two hits."""
    centre = (share * count + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(centre * (1 - centre) / (count + _Z**2))
    return Estimate(share, max(centre - margin, 0), min(centre + margin, 1))


def design_effect(flags: np.ndarray, rows: np.ndarray) -> float:
    """How many answers are worth one independent one, as those of a row go together (Kish)."""
    _, owners, sizes = np.unique(rows, return_inverse=True, return_counts=True)
    if not (variance := flags.var() * len(flags)) or len(sizes) == 1:
        return float(sizes @ sizes / len(flags))
    return max(1.0, float(np.sum(np.bincount(owners, flags - flags.mean()) ** 2) / variance))


def bin_of(confidences: np.ndarray) -> np.ndarray:
    return np.minimum((confidences * BINS).astype(int), BINS - 1)


def calibration_error(confidences: np.ndarray, right: np.ndarray, effect: float) -> Estimate:
    """Noise in a bin widens its gap on average, so the interval reaches further down than up."""
    places = np.unique(bin_of(confidences), return_inverse=True)[1]
    sizes, hits = np.bincount(places), np.bincount(places, right)
    value = np.abs(np.bincount(places, confidences) - hits).sum() / len(right)
    shares = (hits / effect + 2) / (sizes / effect + 4)  # Agresti and Coull.
    noise = np.sqrt(effect * sizes * shares * (1 - shares)) / len(right)
    bias, margin = math.sqrt(2 / math.pi) * noise.sum(), _Z * math.sqrt(noise @ noise)
    return Estimate(value, max(value - bias - margin, 0), min(value + margin, 1))


def answerable(
    shares: np.ndarray, errors: np.ndarray, count: float, rates: tuple[float, ...]
) -> dict[float, Estimate]:
    """For each rate, the largest of the `shares` whose error is within it, might be, or must be.

    The ends invert Clopper and Pearson's intervals for the error at each threshold.
    """
    quantile = library("scipy.stats").beta.ppf
    wrong, right = count * shares * errors, count * shares * (1 - errors)
    least = np.nan_to_num(quantile(0.025, wrong, right + 1), nan=0.0)
    most = np.nan_to_num(quantile(0.975, wrong + 1, right), nan=1.0)
    found = {}
    for rate in rates:
        value, low, high = (
            shares[it <= rate + 1e-12].max(initial=0) for it in (errors, most, least)
        )
        found[rate] = Estimate(value, wilson(low, count).low, wilson(high, count).high)
    return found
