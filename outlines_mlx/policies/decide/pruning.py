"""Which options must be scored to their ends, for all probabilities to be near the exact ones.

An option's weight is its probability before normalising. Further tokens only lower it, so that of
an unfinished option lies between 0 and what it has so far. It is counted as half of that.
"""

import bisect

import numpy as np

# No probability is further from the exact one than this,
MAX_ERROR = 0.03
# nor than this share of what it lacks to 1, as thresholds lie there. Less is lost in rounding.
_SHARE_OF_DOUBT = 0.1
_ROUNDING = 1e-4


def to_finish(scores: np.ndarray, costs: np.ndarray, at_least: int) -> list[int]:
    """The options to finish next: none once the bound holds, or as many as should make it hold.

    `scores` are the logs of the weights so far, and `costs` the nodes that each has left.
    """
    weights, unfinished = np.exp(scores - scores.max()), np.flatnonzero(costs)
    order = unfinished[np.argsort(-weights[unfinished] / costs[unfinished], kind="stable")]
    estimates = np.where(costs, weights / 2, weights)

    def is_enough(count: int) -> bool:
        return _is_close(estimates, order[count:])

    count = bisect.bisect_left(range(len(order)), True, key=is_enough)
    return order[: max(count, at_least)].tolist() if count else []


def _is_close(estimates: np.ndarray, unfinished: np.ndarray) -> bool:
    """Whether the bound holds, and the likeliest option is known, whatever the rest comes to."""
    low, high = estimates.copy(), estimates.copy()
    low[unfinished], high[unfinished] = 0, 2 * estimates[unfinished]
    if high[unfinished].max() >= low.max():
        return False
    shares = estimates / estimates.sum()
    least, most = low / (high.sum() - high + low), high / (low.sum() - low + high)
    allowed = np.clip(_SHARE_OF_DOUBT * (1 - shares), _ROUNDING, MAX_ERROR)
    return bool((np.maximum(most - shares, shares - least) <= allowed).all())
