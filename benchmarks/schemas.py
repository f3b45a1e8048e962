"""Real JSON Schemas: how many are followed exactly, and how soon the first mask is ready.

    python benchmarks/schemas.py FILE.jsonl [--stock 40]

Each line has a `schema` and `tests`, a list of {"valid": ..., "data": ...}, as in MaskBench.
"""

import argparse
import json
import multiprocessing
import statistics
import time
from collections import Counter
from pathlib import Path

import harness
import outlines

import outlines_mlx

STOCK_TIME_LIMIT = 10  # seconds


def judge(model, case):
    """The verdict on one schema, and the seconds to its first mask (`compile` computes one)."""
    start = time.perf_counter()
    try:
        constraint = model.compile(case["schema"], extra_keys=True)
        seconds = time.perf_counter() - start
        wrong = {
            test["valid"]
            for test in case["tests"]
            if constraint.accepts(json.dumps(test["data"], ensure_ascii=False)) != test["valid"]
        }
    except outlines_mlx.ConstraintError as error:
        print(f"refused {case['name']}: {error}")
        return "refused", None
    if not wrong:
        return "right", seconds
    verdict = "accepts an invalid instance" if False in wrong else "rejects a valid instance"
    print(f"{case['name']} {verdict}")
    return verdict, seconds


def time_stock(stock, schema):
    """In a child process, as its compiler cannot be stopped. None if it refuses the schema."""

    def build():
        try:
            outlines.Generator(stock, outlines.json_schema(schema))
        except Exception:
            raise SystemExit(1) from None

    child = multiprocessing.get_context("fork").Process(target=build)
    start = time.perf_counter()
    child.start()
    child.join(STOCK_TIME_LIMIT)
    seconds, status = time.perf_counter() - start, child.exitcode
    child.kill()
    return None if status else seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument(
        "--stock", type=int, default=40, help="how many to time with stock Outlines"
    )
    arguments = parser.parse_args()
    cases = [json.loads(line) for line in arguments.file.read_text(encoding="utf-8").splitlines()]
    model = outlines_mlx.load(arguments.model)
    model.compile(dict)  # The vocabulary is prepared once for a model, not for each schema.

    verdicts, times = zip(*(judge(model, case) for case in cases), strict=True)
    print(f"\n{harness.describe_machine()}\n{len(cases)} schemas: {dict(Counter(verdicts))}")
    print(f"median time to the first mask: {1000 * statistics.median(filter(None, times)):.1f} ms")
    if not arguments.stock:
        return
    stock = outlines.from_mlxlm(model.model, model.mlx_tokenizer)
    sample = range(0, len(cases), max(1, len(cases) // arguments.stock))
    pairs = [(times[index], time_stock(stock, cases[index]["schema"])) for index in sample]
    ours, theirs = map(statistics.median, zip(*filter(all, pairs), strict=True))
    print(
        f"on the {sum(map(all, pairs))} of {len(pairs)} evenly spaced schemas that both take: "
        f"{1000 * ours:.1f} ms against {theirs:.2f} s for stock Outlines "
        f"(stopped at {STOCK_TIME_LIMIT} s), a ratio of 1/{theirs / ours:.0f}"
    )


if __name__ == "__main__":
    main()
