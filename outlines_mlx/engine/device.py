"""The device that MLX runs on: the lock on it, and how large a pass of a network may be there."""

import contextlib
import dataclasses
import functools
import math
import re
import sys
import threading
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.utils import get_total_parameters, maybe_set_recommended_wired_limit

from ..compat import host
from ..errors import OutlinesMLXError
from .costs import SPEEDS, PassCosts, estimate_for

# Guards the stream, and all that the calls on a model share.
LOCK = threading.RLock()
# Metal raises the error of a failed pass once, to whoever waits next, and from then on takes the
# pass's arrays for valid. So whatever keeps arrays drops them when this count has changed.
failures = 0
_this_thread = threading.local()
_MIN_POSITIONS = 16
_OUT_OF_MEMORY = re.compile(
    r"out of memory|insufficient memory|bad_alloc|unable to allocate|\[metal::malloc\]", re.I
)


class _Backend(NamedTuple):
    """Round figures for a typical device. They steer the batching, and never change a result."""

    max_rows: int
    # Of one row in one pass. A CPU's attention is not fused, so it is better off with less.
    max_tokens: int
    max_logits: int
    # How much of a pass's fixed cost to spend on padding it to a common shape, and to what
    # multiple attention is padded. cuDNN builds a plan for each shape, which takes many passes;
    # the other backends only reuse buffers of the same size.
    padding: float
    slot_step: int
    # Attention with heads of another size holds all its scores, if a pass is wide.
    fused_head_sizes: Set[int]


_BACKENDS = {
    "cpu": _Backend(128, 512, 1 << 24, 0, 16, set()),
    "metal": _Backend(128, 2048, 1 << 26, 0, 32, {64, 72, 80, 96, 128}),
    "cuda": _Backend(256, 2048, 1 << 28, 1, 256, set(range(8, 129, 8))),
}


@dataclass(frozen=True)
class Limits:
    """How large the passes of one network should be."""

    costs: PassCosts
    # What it adds to a pass to attend to a shared prefix apart, in slots attended to.
    apart_cost_in_slots: float
    rows: int
    tokens: int  # Of one row.
    positions: int  # Of all rows, padding included.
    queries: int
    is_fused: bool
    scores: int  # If attention is not fused: the positions of a pass, times its slots.
    padding: int  # Positions that may be added to reach a common shape.
    slot_step: int
    free_bytes: int  # Beside the weights.
    longest_batched: float  # A row of more tokens has its passes to itself.

    @property
    def pass_cost(self) -> int:
        return self.costs.pass_cost

    @property
    def pass_cost_in_slots(self) -> float:
        return self.costs.pass_cost_in_slots

    def halved(self) -> "Limits | None":
        """Limits for passes that take half the memory, if there are any."""
        if self.positions <= _MIN_POSITIONS:
            return None
        positions = self.positions // 2
        tokens, queries = min(self.tokens, positions), max(1, self.queries // 2)
        return dataclasses.replace(
            self, tokens=tokens, positions=positions, queries=queries, padding=0
        )


def limits_for(
    network: nn.Module,
    weight_bytes: int,
    logit_width: int,
    slot_bytes: int,
    heads: int = 32,
    head_sizes: Set[int] = frozenset(),
) -> Limits:
    """`slot_bytes` is what one token takes in the KV cache."""
    backend = _BACKENDS[backend_name()]
    layers = max(1, len(getattr(network, "layers", ())))
    parameters = max(1, get_total_parameters(network))
    speeds = SPEEDS[backend_name()]
    costs = PassCosts(estimate_for(network, speeds, parameters, weight_bytes, slot_bytes))
    pass_cost = costs.pass_cost
    apart_seconds = layers * speeds.launch_seconds / 2  # It takes half as many operations again.

    free = max(memory() - weight_bytes, memory() // 16)
    # A layer has about 12 * hidden_size ** 2 weights, and a position in it some 100 bytes of
    # activations for each unit of that size. A query holds about four float32 copies of its logits.
    position_bytes = 100 * math.sqrt(parameters / layers / 12)
    positions = min(max(backend.max_tokens, 16 * pass_cost), 8192, free / 4 / position_bytes)
    positions = 1 << int(math.log2(max(positions, _MIN_POSITIONS)))
    return Limits(
        costs=costs,
        apart_cost_in_slots=apart_seconds * speeds.bytes_per_second / max(slot_bytes, 1),
        # With this many rows, the fixed cost is at most a fifth of a decode pass.
        rows=min(max(32, 1 << (4 * pass_cost - 1).bit_length()), backend.max_rows),
        tokens=min(backend.max_tokens, positions),
        positions=positions,
        queries=max(1, min(backend.max_logits, free // 4 // 16) // logit_width),
        is_fused=head_sizes <= backend.fused_head_sizes,
        # Each head holds a score about twice, in float32 at worst.
        scores=free // 8 // (8 * heads),
        padding=int(backend.padding * pass_cost),
        slot_step=getattr(network, "slot_step", None) or backend.slot_step,
        free_bytes=free,
        # Padding may add a whole pass to a row's length.
        longest_batched=getattr(network, "batches_up_to", math.inf) - 2 * backend.max_tokens,
    )


def backend_name() -> str:
    if mx.default_device() == mx.cpu:
        return "cpu"
    return "metal" if mx.metal.is_available() else "cuda"


def memory() -> int:
    """What MLX may use. On a CPU, half is left to the rest of the machine."""
    info = mx.device_info(mx.default_device())
    size = info.get("max_recommended_working_set_size") or info.get("total_memory")
    return int(size or host.physical_memory() // 2)


def is_out_of_memory(error: Exception) -> bool:
    """MLX has no exception class for it, and each backend has words of its own."""
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextlib.contextmanager
def locked() -> Iterator[None]:
    """Run MLX on the library's one stream.

    A thread's own stream would tie its arrays to it, and leave an OS thread behind when it ends.
    """
    if not hasattr(_this_thread, "cleanup"):
        _this_thread.cleanup = _ThreadCleanup()
    with LOCK, mx.stream(_stream(mx.default_device().type)):
        try:
            yield
        except Exception as error:
            if not isinstance(error, OutlinesMLXError):
                count_failure()
            raise


def count_failure() -> None:
    global failures
    failures += 1


class _ThreadCleanup:
    """Frees what MLX keeps for a thread, as Python drops the thread's locals.

    MLX's own destructors run after `join` has returned, and abort a program that is exiting.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        # At exit, and after a fork, one thread drops the locals of all the others.
        if not sys.is_finalizing() and threading.get_ident() == self._thread:
            with LOCK:
                mx.clear_streams()


@functools.cache
def _stream(kind: mx.DeviceType) -> mx.Stream:
    return mx.new_thread_unsafe_stream(mx.Device(kind))


class WiredMemory:
    """While any of these is alive, macOS does not page the weights out. Elsewhere, nothing."""

    _holders = 0
    _limit_before: int | None = None

    def __init__(self) -> None:
        with LOCK:
            WiredMemory._holders += 1
            if WiredMemory._holders == 1:
                WiredMemory._limit_before = maybe_set_recommended_wired_limit()

    def __del__(self) -> None:
        with LOCK:
            WiredMemory._holders -= 1
            if not WiredMemory._holders and WiredMemory._limit_before is not None:
                # The limit must not change while a pass is under way.
                with locked():
                    mx.synchronize(_stream(mx.default_device().type))
                mx.set_wired_limit(WiredMemory._limit_before)
