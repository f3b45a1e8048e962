"""What a forward pass costs: estimated from the network, and corrected by the passes that run.

Costs choose the shapes of passes and the lengths of drafts. They never choose a token.
"""

import functools
import math
import os
import statistics
import time
from collections import defaultdict, deque
from typing import NamedTuple

import mlx.nn as nn
from mlx.utils import tree_flatten

# With "0" nothing is timed, so the same calls make the same passes in every run.
_TIMING_VARIABLE = "OUTLINES_MLX_TIME_PASSES"
# A shape's first pass may build kernels, so one time alone is not believed.
_MIN_TIMES, _MAX_TIMES = 2, 5
_TOLERANCE = 0.05
# A shape that has not run for this many passes is forgotten, and so gets another chance.
_MEMORY = 2048
# After this many timed passes, drafts wait until a pass without one has been timed too.
_PASSES_ON_TRUST = 16
_WIDE_PASS = 256  # positions
# From about this many positions on, Metal's quantised products read the weights once for all.
_TILED_POSITIONS = 12
_CONTEXT_STEP = 128
# What mlx-lm's layers of experts call the number that a token uses.
_TOP_K_NAMES = ("top_k", "num_experts_per_tok", "k")
_USUAL_TOP_K = 2


class Speeds(NamedTuple):
    """Round figures for a typical device."""

    launch_seconds: float  # To launch the operations of one layer.
    position_seconds: float  # The least that a position takes in one layer, however thin.
    bytes_per_second: float
    flops: float
    reread: float  # The share of quantised weights that one more position reads again.


SPEEDS = {
    "cpu": Speeds(1e-3, 2e-6, 6e9, 4e10, 0),
    "metal": Speeds(1e-4, 1e-7, 2e11, 6e12, 0.3),
    "cuda": Speeds(2e-4, 1e-8, 2e12, 3e14, 0),
}


class Shape(NamedTuple):
    rows: int
    width: int
    context: int = 0  # The slots that the longest row has before the pass.


class Estimate(NamedTuple):
    """The parts of a pass, in seconds."""

    fixed: float  # To launch it, and to read the weights that every token uses.
    position: float
    slot: float  # To attend to one slot of one row.
    reread: float = 0  # For each further position, until the product is tiled.
    experts: float = 0  # To read them all.
    active_share: float = 1  # Of the experts, for one token.
    # Unless a row is fed a single token, latent attention expands each slot for every head.
    latent_slot: float = 0

    def seconds(self, shape: Shape) -> float:
        positions = shape.rows * shape.width
        slot = self.slot + self.latent_slot if shape.width > 1 else self.slot
        return (
            self.fixed
            + self.position * positions
            + self.reread * (min(positions, _TILED_POSITIONS) - 1)
            + self.experts * min(1, positions * self.active_share)
            + slot * shape.rows * shape.context
        )


def estimate_for(
    network: nn.Module, speeds: Speeds, parameters: int, weight_bytes: int, slot_bytes: int
) -> Estimate:
    layers = max(1, len(getattr(network, "layers", ())))
    modules = network.modules()
    experts = [each for each in modules if type(each).__name__.endswith("SwitchLinear")]
    latent = [each for each in modules if type(each).__name__.endswith("MultiLinear")]
    active_share = min(1, _top_k(modules) / len(experts[0].weight)) if experts else 1
    expert_bytes = sum(map(_bytes, experts))
    active = parameters - (1 - active_share) * sum(map(_parameters, experts))
    read_seconds = (weight_bytes - expert_bytes) / speeds.bytes_per_second
    is_quantised = any("scales" in each for each in modules)
    return Estimate(
        fixed=layers * speeds.launch_seconds + read_seconds,
        position=layers * speeds.position_seconds + 2 * active / speeds.flops,
        slot=max(slot_bytes, 1) / speeds.bytes_per_second,
        reread=speeds.reread * read_seconds if is_quantised else 0,
        experts=expert_bytes / speeds.bytes_per_second,
        active_share=active_share,
        latent_slot=2 * sum(map(_parameters, latent)) / speeds.flops,
    )


def _top_k(modules: list[nn.Module]) -> int:
    counts = (getattr(each, name, None) for name in _TOP_K_NAMES for each in modules)
    return next((count for count in counts if isinstance(count, int)), _USUAL_TOP_K)


def _parameters(layer: nn.Module) -> int:
    return layer.weight.size * 32 // getattr(layer, "bits", 32)


def _bytes(layer: nn.Module) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(layer.parameters())).values())


class _Bucket(NamedTuple):
    """Shapes that are alike enough to share their times."""

    positions: int  # In half octaves.
    is_wide: bool
    context: int  # In octaves, from 512 on.

    @classmethod
    def of(cls, shape: Shape) -> "_Bucket":
        positions = round(2 * math.log2(shape.rows * shape.width))
        return cls(positions, shape.width > 1, (shape.context // 512).bit_length())


class PassCosts:
    """The estimate, times what it was found to be off by for such shapes, or for the nearest."""

    def __init__(self, estimate: Estimate, is_timed: bool = True) -> None:
        self._estimate = estimate
        self._is_timed = is_timed and os.environ.get(_TIMING_VARIABLE) != "0"
        # Logarithms of a time over its estimate: the last few, and their medians.
        self._errors: dict[_Bucket, deque[float]] = defaultdict(lambda: deque(maxlen=_MAX_TIMES))
        self._corrections: dict[_Bucket, float] = {}
        self._recent: set[_Bucket] = set()
        self._passes = 0
        self._seconds = functools.lru_cache(1024)(self._corrected)

    @classmethod
    def pinned(cls, pass_cost: float, pass_cost_in_slots: float = math.inf) -> "PassCosts":
        """Costs that never change, in units of one position."""
        return cls(Estimate(pass_cost, 1, pass_cost / pass_cost_in_slots), is_timed=False)

    def seconds(self, rows: int, width: int, context: int = 0) -> float:
        return self._seconds(rows, width, context - context % _CONTEXT_STEP)

    @property
    def pass_cost(self) -> int:
        """The fixed cost of a pass, in the positions of a wide one that would cost as much."""
        one, wide = self.seconds(1, 1), self.seconds(1, _WIDE_PASS)
        # A measured difference may be all noise, so a position costs at least half its estimate.
        least = one * self._estimate.position / self._estimate.seconds(Shape(1, 1)) / 2
        return max(1, round(one / max((wide - one) / (_WIDE_PASS - 1), least)) - 1)

    @property
    def pass_cost_in_slots(self) -> float:
        """The same, in slots of KV cache attended to."""
        estimate = self._estimate
        return estimate.seconds(Shape(1, 1)) / estimate.slot if estimate.slot else math.inf

    def lacks_baseline(self, rows: int, context: int) -> bool:
        """Whether it is time to find out what the passes that drafts replace would cost."""
        is_known = _Bucket.of(Shape(rows, 1, context)) in self._corrections
        return self._passes >= _PASSES_ON_TRUST and not is_known

    def record(self, shape: Shape, seconds: float) -> None:
        if not self._is_timed or seconds <= 0:
            return
        bucket = _Bucket.of(shape)
        errors = self._errors[bucket]
        errors.append(math.log(seconds / self._estimate.seconds(shape)))
        median = statistics.median_low(errors)
        has_moved = abs(median - self._corrections.get(bucket, math.inf)) > _TOLERANCE
        if len(errors) >= _MIN_TIMES and has_moved:
            self._corrections[bucket] = median
            self._seconds.cache_clear()
        self._recent.add(bucket)
        self._passes += 1
        if self._passes % _MEMORY == 0:
            self._forget_stale()

    def _forget_stale(self) -> None:
        for bucket in self._errors.keys() - self._recent:
            del self._errors[bucket]
            self._corrections.pop(bucket, None)
        self._recent.clear()
        self._seconds.cache_clear()

    def _corrected(self, rows: int, width: int, context: int) -> float:
        shape = Shape(rows, width, context)
        return self._estimate.seconds(shape) * math.exp(self._correction(_Bucket.of(shape)))

    def _correction(self, bucket: _Bucket) -> float:
        if bucket in self._corrections or not self._corrections:
            return self._corrections.get(bucket, 0.0)
        weights = [math.dist(bucket, other) ** -3 for other in self._corrections]
        return statistics.fmean(self._corrections.values(), weights)


class PassTimer:
    """Runs from its making, but only while the engine works on its pass or waits for it.

    What the caller does between two steps, such as reading a stream, is no cost of the pass.
    """

    def __init__(self, costs: PassCosts) -> None:
        self.shape: Shape | None = None  # A pass without one is not recorded.
        self._costs = costs
        self._seconds = 0.0
        self.resume()

    def resume(self) -> None:
        self._resumed = time.perf_counter()

    def pause(self) -> None:
        self._seconds += time.perf_counter() - self._resumed

    def stop(self) -> None:
        self.pause()
        if self.shape:
            self._costs.record(self.shape, self._seconds)
