"""The library's own time and memory, on a tiny network with 131,072 logits.

python benchmarks/scale.py
"""

import gc
import os
import subprocess
import threading
import time

import harness
import mlx.core as mx
import numpy as np
import tiny
from mlx_lm.generate import generate_step
from outlines.types import Regex

WIDTH = 131_072


def resident_mb():
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())])) / 1000


def watched(model, work):
    """A measurement, and how far the whole process rose above idle."""
    gc.collect()
    mx.clear_cache()
    readings, done = [resident_mb()], threading.Event()

    def watch():
        while not done.wait(0.25):
            readings.append(resident_mb())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        measurement = harness.measure_once(model, work)
    finally:
        done.set()
        watcher.join()
    return measurement, max(readings) - readings[0]


def report(name, model, work):
    run, process_mb = watched(model, work)
    harness.print_row(
        name, f"{run.seconds:.1f}", run.passes, f"{run.peak_mb:.0f}", f"{process_mb:.0f}"
    )
    return run


def step_overhead(model):
    steps, prompt = 200, [5, 6, 7]
    never_end = dict.fromkeys(model.end_token_ids, float("-inf"))
    options = {"max_tokens": steps, "logit_bias": never_end, "top_logprobs": 5}
    works = {
        "mlx-lm's generate_step": lambda: list(
            generate_step(mx.array(prompt), model.model, max_tokens=steps)
        ),
        "free text, top-5": lambda: model.complete(prompt, **options),
        "under a regex, top-5": lambda: model.complete(prompt, Regex('[^"]*'), **options),
        "the same, sampled": lambda: model.complete(
            prompt, Regex('[^"]*'), temperature=1.0, **options
        ),
    }
    harness.print_header("one step", "ms")
    for name, run in zip(works, harness.compare(model, works.values(), 3), strict=True):
        harness.print_row(name, f"{1000 * run.seconds / steps:.1f}")


def changing_schemas(model):
    print("\nresident MB after each 2,500 calls with a new schema:", end=" ")
    start = time.perf_counter()
    for index in range(10_000):
        schema = {"properties": {f"key{index}": {"const": index}}, "required": [f"key{index}"]}
        model(f"This is the prompt of call number {index}.", schema | {"type": "object"})
        if index % 2500 == 2499:
            print(f"{resident_mb():.0f}", end=" ", flush=True)
    print(f"({time.perf_counter() - start:.0f} s)")


def main():
    print(harness.describe_machine() + "\n")
    tokenizer = tiny.word_tokenizer([f" w{index}" for index in range(WIDTH - 257)])
    wide = tiny.model(tokenizer=tokenizer, context_length=1024)
    step_overhead(wide)

    print()
    harness.print_header("work", "seconds", "passes", "MLX peak MB", "process peak MB")
    tokens = np.random.default_rng(0).integers(0, WIDTH - 1, 80_000).tolist()
    short = report("scoring 8,000 tokens", wide, lambda: wide.score(tokens[:8000]).logprob)
    long = report("scoring 80,000 tokens", wide, lambda: wide.score(tokens).logprob)
    labels = [f" w{index} w{index % 7}" for index in range(10_000)]
    report("ranking 10,000 choices", wide, lambda: wide.rank([5, 6], labels).best)
    small = tiny.model()
    prompts = [f"Prompt number {index}" for index in range(10_000)]
    report("10,000 prompts (420 logits)", small, lambda: small.batch(prompts, Regex(r"\d{1,4}")))
    print(f"\nten times the text takes {long.seconds / short.seconds:.1f} times as long")
    changing_schemas(small)


if __name__ == "__main__":
    main()
