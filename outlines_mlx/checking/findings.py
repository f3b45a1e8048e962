"""Running each workload, holding its numbers to the reference, and timing it beside mlx-lm."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import mlx.core as mx
import numpy as np

from ..engine.device import WiredMemory
from ..model import Model
from .reference import Reference
from .workloads import Workload, workloads

T = TypeVar("T")

# Of a batch, this many rows are held to the reference, which takes a pass for each.
_CHECKED_ROWS = 4
# A first run also builds kernels, so short work is repeated, and its best time counts.
_RUNS, _ENOUGH_SECONDS = 3, 3.0
# Float32 is off by about 3e-7 in the product below, and TF32 by 3e-4.
_FLOAT32_ERROR = 1e-5
# Rounding may tip a quantised number to its next level. At worst two passes lose independently,
# and then differ by the root of 2 times what each loses.
_TIMES_LOSS = 1.5


@dataclass(frozen=True)
class Finding:
    """`error` is the mean error of the log-probs in the worst row, and `allowed` that of rounding.

    `failure` is what was raised, if the work did not finish. `peer_failure` is the same for mlx-lm.
    """

    work: str
    paths: str
    is_right: bool
    error: float | None = None
    allowed: float | None = None
    seconds: float | None = None
    peer_seconds: float | None = None
    failure: str | None = None
    peer_failure: str | None = None


def examine(model: Model) -> Iterator[Finding]:
    wired = WiredMemory()  # For mlx-lm's side too.
    yield _float32_product()
    kv_bits = model._engine.profile.empty_cache.kv_bits
    reference = Reference(model.model, kv_bits)
    lossless = Reference(model.model) if kv_bits else None
    for workload in workloads(model):
        try:
            yield _finding(model, workload, reference, lossless)
        except Exception as error:  # That is a finding, and the other workloads may explain it.
            yield Finding(workload.name, workload.paths, False, failure=repr(error))
    del wired


def _float32_product() -> Finding:
    left, right = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
    want = left.astype(np.float64) @ right
    error = float(np.abs(np.array(mx.array(left) @ mx.array(right)) - want).mean() / want.std())
    return Finding("a float32 product", "no TF32", error <= _FLOAT32_ERROR, error, _FLOAT32_ERROR)


def _finding(
    model: Model, workload: Workload, reference: Reference, lossless: Reference | None
) -> Finding:
    peer = workload.peer
    outputs, seconds = _timed(workload.ours, model) if peer else (workload.ours(), None)
    rows = np.unique(np.linspace(0, len(outputs) - 1, _CHECKED_ROWS, dtype=int))
    errors, spreads, losses = np.array([reference.compare(*outputs[it], lossless) for it in rows]).T
    error = float(errors.max())
    allowed = float(model._engine.profile.tolerance * spreads.mean() + _TIMES_LOSS * losses.max())
    finding = Finding(workload.name, workload.paths, error <= allowed, error, allowed, seconds)
    if peer is None:
        return finding
    try:
        return replace(finding, peer_seconds=_timed(lambda: peer(outputs))[1])
    except Exception as failure:  # mlx-lm cannot batch every architecture.
        return replace(finding, peer_failure=repr(failure))


def _timed(work: Callable[[], T], model: Model | None = None) -> tuple[T, float]:
    """The last result, and the best time. Each run starts without `model`'s prefix cache."""
    times: list[float] = []
    while len(times) < _RUNS and sum(times) < _ENOUGH_SECONDS:
        if model:
            model.prefix_cache.clear()
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return result, min(times)
