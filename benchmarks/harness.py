"""What the benchmarks share: timing, counting, and stock Outlines made to run on any backend."""

import contextlib
import platform
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import outlines_mlx  # isort: skip  # Before MLX, so that OpenBLAS is used.

import mlx.core as mx

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # For `tiny`.

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Measurement:
    seconds: float
    passes: int
    positions: int
    peak_mb: float
    result: object


@contextlib.contextmanager
def counting(network):
    """Collects the number of positions in each forward pass of `network`, padding included."""
    kind, sizes = type(getattr(network, "model", network)), []  # A peer may call the trunk alone.
    forward, layers = kind.__call__, len(network.layers)

    def counted(self, inputs, *args, **kwargs):
        if len(getattr(self, "layers", network.layers)) == layers:  # Not a draft model of its kind.
            sizes.append(inputs.size)
        return forward(self, inputs, *args, **kwargs)

    kind.__call__ = counted
    try:
        yield sizes
    finally:
        kind.__call__ = forward


def measure_once(model, work, setup=None):
    """After an empty prefix cache and any `setup`. The peak is MLX's memory above idle."""
    model.prefix_cache.clear()
    if setup:
        setup()
    mx.synchronize()
    idle = mx.get_active_memory()
    mx.reset_peak_memory()
    with counting(model.model) as sizes:
        start = time.perf_counter()
        result = work()
        mx.synchronize()
        seconds = time.perf_counter() - start
    peak = max(0, mx.get_peak_memory() - idle) / 1e6
    return Measurement(seconds, len(sizes), sum(sizes), peak, result)


def compare(model, works, repeats, setups=None):
    """The median run of each work. They take turns, so that drift affects them alike."""
    pairs = list(zip(works, setups or [None] * len(works), strict=True))
    rounds = [[measure_once(model, *pair) for pair in pairs] for _ in range(repeats)]
    medians = []
    for runs in zip(*rounds, strict=True):
        middle = statistics.median_low(run.seconds for run in runs)
        medians.append(next(run for run in runs if run.seconds == middle))
    return medians


def let_stock_outlines_run_without_metal():
    """Its mask kernel exists for Metal alone. Elsewhere the same is done with `mx.where`."""
    if mx.metal.is_available():
        return
    from outlines_core.kernels import mlx as kernels

    def apply_token_bitmask(logits, bitmask):
        bits = (mx.array(bitmask)[..., None] >> mx.arange(32)) & 1
        return mx.where(bits.reshape(1, -1)[:, : logits.shape[-1]], logits, -mx.inf)

    kernels.apply_token_bitmask = apply_token_bitmask


def describe_machine():
    return (
        f"outlines_mlx {outlines_mlx.__version__}, MLX {mx.__version__} on "
        f"{mx.default_device().type.name}, {platform.system()} {platform.machine()}"
    )


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|" + "---|" * len(cells))
