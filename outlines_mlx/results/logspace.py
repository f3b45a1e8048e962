"""Arithmetic on log-probabilities, and their form in strict JSON."""

import math
from collections.abc import Iterable
from typing import Any

# JSON has no infinity. The lowest float32 stands for the log of zero.
_LOG_ZERO = -3.4028234663852886e38


def log_sum(logs: Iterable[float]) -> float:
    """log(sum(exp(x))), without underflow."""
    values = list(logs)
    peak = max(values, default=-math.inf)
    if math.isinf(peak):
        return peak
    return peak + math.log(math.fsum(math.exp(value - peak) for value in values))


def exp_or_inf(exponent: float) -> float:
    try:
        return math.exp(exponent)
    except OverflowError:
        return math.inf


def to_json(number: float | None) -> float | None:
    if number is None or math.isnan(number):
        return None
    return min(max(number, _LOG_ZERO), -_LOG_ZERO)


def from_json(number: Any) -> Any:
    return -math.inf if number == _LOG_ZERO else number
