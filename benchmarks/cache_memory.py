"""The memory of the KV cache when many rows follow one long prefix.

python benchmarks/cache_memory.py [MODEL] [--rows 64] [--prefix 1000]
"""

import argparse

import harness
import numpy as np

import outlines_mlx


def shared_prefix(model, rows, length):
    """The peak is all of MLX's memory above the weights, so it counts activations and logits."""
    rng = np.random.default_rng(0)
    prefix = rng.integers(1000, 9000, length).tolist()
    prompts = [prefix + rng.integers(1000, 9000, 4 + row % 5).tolist() for row in range(rows)]
    one_copy = length * model._engine.profile.slot_bytes / 1e6
    works = {
        "4 tokens each": lambda: model.complete_batch(prompts, max_tokens=4),
        "ranking 3 labels": lambda: model.rank_batch(prompts, [" yes", " no", " not sure"]),
    }
    harness.print_header(f"{rows} rows after {length:,} tokens", "positions", "peak MB", "copies")
    for name, work in works.items():
        run = harness.measure_once(model, work)
        harness.print_row(name, run.positions, round(run.peak_mb), f"{run.peak_mb / one_copy:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=harness.DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--prefix", type=int, default=1000)
    arguments = parser.parse_args()
    print(f"{harness.describe_machine()}; {arguments.model}\n")
    shared_prefix(outlines_mlx.load(arguments.model), arguments.rows, arguments.prefix)


if __name__ == "__main__":
    main()
