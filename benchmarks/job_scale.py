"""How a file job's time and memory grow with its rows.

    python benchmarks/job_scale.py [--rows 10000] [--format csv]

Runs `outlines-mlx choice` in a fresh process on N rows and on ten times as many. The network is
tiny, so that the job's own costs are not hidden behind the model's. The targets: no more memory,
and at most 12 times as long. A job of one row measures the start-up, which is left out of the
ratio of times because it would flatter it.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

WORDS = "the quick brown fox jumps over lazy dog sleeps refund exchange hello world test"
TESTS = Path(__file__).resolve().parent.parent / "tests"


class Cost(NamedTuple):
    seconds: float
    peak_mib: float


def rows(count: int) -> Iterator[dict[str, str]]:
    draw, words = random.Random(0), WORDS.split()
    for number in range(count):
        text = " ".join(draw.choices(words, k=draw.randint(4, 12)))
        yield {"id": f"{number:07}", "text": text}


def write_input(path: Path, count: int) -> None:
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "text"])
            writer.writeheader()
            writer.writerows(rows(count))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def run_job(folder: Path, count: int, suffix: str) -> Cost:
    source, output = folder / f"in-{count}.{suffix}", folder / f"out-{count}.{suffix}"
    write_input(source, count)
    command = [sys.executable, "-m", "outlines_mlx", "choice", "--model", str(folder / "model")]
    command += ["--input", str(source), "--output", str(output), "--json"]
    command += ["--choice", "red", "--choice", "green", "--choice", "blue"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        _, status, usage = os.wait4(job.pid, 0)
        seconds = time.perf_counter() - started
        assert job.stdout is not None
        if status or json.load(job.stdout)["rows"] != count:
            sys.exit(f"the job of {count:,} rows failed")
    # macOS counts in bytes, Linux in KiB.
    return Cost(seconds, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))


def main() -> None:
    parser = argparse.ArgumentParser(description="How a file job grows with its rows.")
    parser.add_argument("--rows", type=int, default=10_000, help="of the smaller job")
    parser.add_argument("--format", choices=("jsonl", "csv"), default="jsonl")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        # In another process: a child's peak memory starts from that of its parent.
        build = "import sys, outlines_mlx, tiny; tiny.save_checkpoint(sys.argv[1])"
        subprocess.run([sys.executable, "-c", build, Path(name, "model")], cwd=TESTS, check=True)
        run_job(Path(name), 2, args.format)  # Warms the disk cache and MLX's compiled kernels.
        costs = []
        print(f"{'rows':>9} {'seconds':>9} {'peak MiB':>9}")
        for count in (1, args.rows, 10 * args.rows):
            costs.append(cost := run_job(Path(name), count, args.format))
            print(f"{count:9,} {cost.seconds:9.1f} {cost.peak_mib:9.1f}", flush=True)

    start, small, large = costs
    growth = (large.seconds - start.seconds) / (small.seconds - start.seconds)
    print(f"ten times the rows: {large.peak_mib / small.peak_mib:.2f} times the memory (target: 1)")
    print(f"                    {growth:.2f} times as long, start-up aside (target: at most 12)")


if __name__ == "__main__":
    main()
