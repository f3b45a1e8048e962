"""The memory of the KV cache: for many rows after one long prefix, and with `kv_bits`.

python benchmarks/cache_memory.py [MODEL] [--rows 64] [--prefix 1000] [--tokens 500] [--only WORD]
"""

import argparse
from pathlib import Path

import harness
import mlx.core as mx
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


def quantised(model, length):
    """On the start of this project's manual. Sizes are those beside a cache in bfloat16."""
    text = (Path(__file__).parents[1] / "docs" / "questions.md").read_text()
    tokens = model.mlx_tokenizer.encode(text)[:length]

    def load(bits):
        return outlines_mlx.from_mlxlm(model.model, model.mlx_tokenizer, kv_bits=bits)

    def logprobs(bits):
        scored = (load(bits) if bits else model).score(tokens).tokens[1:]
        return np.array([token.logprob for token in scored])

    scores = {bits: logprobs(bits) for bits in (None, 8, 4)}
    model.model.set_dtype(mx.bfloat16)
    sizes = {bits: load(bits)._engine.profile.slot_bytes for bits in scores}
    moves = [f"{name} move of a log-prob" for name in ("mean", "largest")]
    harness.print_header("kv_bits", "bytes a token", "share", *moves, "perplexity")
    for bits, own in scores.items():
        move, share = np.abs(own - scores[None]), f"{sizes[bits] / sizes[None]:.0%}"
        moved = f"{move.mean():.3f}", f"{move.max():.2f}"
        harness.print_row(bits, sizes[bits], share, *moved, f"{np.exp(-own.mean()):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=harness.DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--prefix", type=int, default=1000)
    parser.add_argument("--tokens", type=int, default=500, help="to score with kv_bits")
    parser.add_argument("--only", choices=["prefix", "kv_bits"])
    arguments = parser.parse_args()
    print(f"{harness.describe_machine()}; {arguments.model}\n")
    model = outlines_mlx.load(arguments.model)
    if arguments.only != "kv_bits":
        shared_prefix(model, arguments.rows, arguments.prefix)
    if arguments.only != "prefix":
        quantised(model, arguments.tokens)


if __name__ == "__main__":
    main()
