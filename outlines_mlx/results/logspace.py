"""Arithmetic on log-probabilities."""

import math
from collections.abc import Iterable, Sequence

from ..errors import NumericalError


def log_sum(logs: Iterable[float]) -> float:
    """log(sum(exp(x))), without underflow."""
    values = list(logs)
    peak = max(values, default=-math.inf)
    if math.isinf(peak):
        return peak
    return peak + math.log(math.fsum(math.exp(value - peak) for value in values))


def log_product(logs: Iterable[float | None]) -> float:
    """The sum of the known terms. NaN if there are terms and none is known."""
    terms = list(logs)
    known = [term for term in terms if term is not None]
    return math.fsum(known) if known or not terms else math.nan


def softmax(scores: Sequence[float]) -> list[float]:
    total = log_sum(scores)
    if total == -math.inf:
        raise NumericalError("the network gives every candidate a probability of zero")
    return [math.exp(score - total) for score in scores]


def exp_or_inf(exponent: float) -> float:
    try:
        return math.exp(exponent)
    except OverflowError:
        return math.inf
