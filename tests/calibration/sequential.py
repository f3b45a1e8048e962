"""Simulations of a labelling's checks and of shares. The benchmarks run more of them."""

from collections import Counter

import numpy as np

from outlines_mlx.calibration import checks, guarantees
from outlines_mlx.calibration.intervals import wilson
from outlines_mlx.calibration.shares import Correction

# The true share, and how often the model gives the value to rows that have it and that do not.
MODELS = {
    "good": (0.3, 0.93, 0.03),
    "biased": (0.2, 0.95, 0.25),
    "useless": (0.5, 0.5, 0.5),
    "rare": (0.02, 0.8, 0.005),
    "rare, and never given": (0.01, 0.0, 0.0),
}


def is_false_promise(rng, promise, after_every=None, rows=600):
    """Every head is just too often wrong, and whoever labels stops at the first certificate.

    The heads err on other rows each time, which is the worst case. With `after_every`, a test at
    the full level follows every so many rows, in place of the planned checks.
    """
    planned = checks.plan(promise, 2, [True] * rows, rows)
    if after_every:
        planned = [checks.Check(0, n, 1.0) for n in range(after_every, rows + 1, after_every)]
    for check in planned:
        confidences, typical = 1 - 0.02 * rng.random((2, check.sample))
        wrong = rng.random(check.sample) < promise.max_error * 1.001
        sample = guarantees.Sample(confidences, wrong, np.ones_like(wrong))
        tested = promise.shared_by(1 / check.risk_share)
        if guarantees.threshold(typical, sample, tested) is not None:
            return True
    return False


def share_trial(rng, model, labelled=150, rows=3000, is_job=False, skips=0.0):
    """Whether the interval covers, its width, and that of the labels alone.

    A job's rows are new ones. Only rows that have the value are skipped, the worst case.
    """
    share, recall, false_alarms = model
    truths = rng.random(2 * rows) < share
    said = rng.random(2 * rows) < np.where(truths, recall, false_alarms)
    skipped = truths & (rng.random(2 * rows) < skips)
    sample = zip(said[:labelled].tolist(), truths.tolist(), skipped, strict=False)
    correction = Correction((it, None if is_skipped else truth) for it, truth, is_skipped in sample)
    counted, meant = (slice(rows, None),) * 2 if is_job else (slice(rows // 2), slice(rows))
    counts = Counter(true=said[counted].sum()), len(said[counted])
    found = correction.shares(["true"], *counts, None if is_job else rows)["true"]
    alone = wilson(truths[:labelled].mean(), labelled)
    covers = found.low <= truths[meant].mean() <= found.high
    return covers, found.high - found.low, alone.high - alone.low
