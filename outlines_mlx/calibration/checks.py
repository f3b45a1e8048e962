"""When a labelling tries to certify, so that stopping as soon as it succeeds keeps the promise.

A test after every batch would sooner or later pass by luck. So the tests are made at sample sizes
that are fixed before any label is seen, and share the risk of a false promise: each takes a quarter
of what is left, and the last takes the rest. By the union bound all that they certify holds at
once, whichever head each one tested and whenever the labelling stops. All else that is shown on the
way is an estimate, which spends nothing.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .guarantees import Promise

_GROWTH = 1.5
_SPENT = 0.25
# The first sample, in multiples of the fewest rows that could prove the promise in one test.
_FIRST_SAMPLE = 2.5
_FIRST_TEACHING, _TEACHING_AN_OPTION = 50, 2
# Fitting takes time in the cube of this.
_MAX_TEACHING = 2000


class Check(NamedTuple):
    """It is due once so many rows have taught, and so many of the random sample are labelled."""

    teaching: int
    sample: int
    risk_share: float


def plan(promise: Promise, options: int, is_first: Sequence[bool], most: int) -> list[Check]:
    """`is_first` says of the rows that may teach, in random order, which repeat no earlier text.

    They show how many rows a sample needs to have enough distinct texts. It has at `most` so many.
    """
    distinct, checks, left = np.cumsum(is_first), [], 1.0
    for step in itertools.count():
        growth = _GROWTH**step
        teaching = round(_FIRST_TEACHING * growth) + _TEACHING_AN_OPTION * options
        teaching = min(teaching, int(distinct[-1]), _MAX_TEACHING)
        rows = int(np.searchsorted(distinct, _FIRST_SAMPLE * promise.rows_needed * growth)) + 1
        if rows * math.sqrt(_GROWTH) > most:
            break
        checks.append(Check(teaching, rows, left * _SPENT))
        left *= 1 - _SPENT
    return [*checks, Check(teaching, most, left)]


def likely_accepted(errors: np.ndarray, count: float, promise: Promise) -> float:
    """The share that `count` rows would certify, more likely than not.

    `errors` has the rates that are expected among the most confident 1%, 2%, ... of the rows.
    """
    for percent in range(len(errors), 0, -1):
        rows, error = int(count * percent / len(errors)), errors[percent - 1]
        if error < promise.max_error and promise.tolerated(rows) >= rows * error:
            return percent / len(errors)
    return 0.0
