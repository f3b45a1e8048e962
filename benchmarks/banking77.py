"""Accuracy and calibration of each way to pick a label, on Banking77.

    python benchmarks/banking77.py ROWS.csv LABELS.txt

The rows have the columns `text` and `label`. The labels are not listed in the prompt.
"""

import argparse
import csv
import re
from pathlib import Path

import harness
import numpy as np
from outlines.types import Regex

import outlines_mlx

PROMPT = "A bank customer wrote: {}\nName the topic in a few lowercase words."
BINS = 10


def calibration_error(confidences, correct):
    """The gap between confidence and accuracy in equal-width bins, weighted by their sizes."""
    bins = np.minimum((confidences * BINS).astype(int), BINS - 1)
    return np.abs(np.bincount(bins, weights=confidences - correct)).sum() / len(correct)


def report(name, scores, truth):
    """`scores` is [rows, labels]."""
    shares = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    correct = scores.argmax(axis=1) == truth
    error = calibration_error(shares.max(axis=1), correct)
    harness.print_row(
        name, f"{correct.mean():.1%}", f"{shares.max(axis=1).mean():.1%}", f"{error:.3f}"
    )


def greedy(ranking):
    """The label reached by always taking the likeliest token that stays on some label."""
    paths = {each.text: [*each.completion.tokens, each.completion.end] for each in ranking}
    depth = 0
    while len(paths) > 1:
        taken = max((path[depth] for path in paths.values()), key=lambda token: token.logprob)
        paths = {text: path for text, path in paths.items() if path[depth].id == taken.id}
        depth += 1
    return next(iter(paths))


def report_picks(name, picks, rows):
    accuracy = np.mean([pick == row["label"] for pick, row in zip(picks, rows, strict=True)])
    harness.print_row(name, f"{accuracy:.1%}", "", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", type=Path)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    arguments = parser.parse_args()
    with arguments.rows.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    labels = arguments.labels.read_text(encoding="utf-8").splitlines()
    prompts = [PROMPT.format(row["text"]) for row in rows]
    truth = np.array([labels.index(row["label"]) for row in rows])
    model = outlines_mlx.load(arguments.model)

    print(f"{harness.describe_machine()}; {arguments.model}; {len(rows)} rows\n")
    harness.print_header(
        "how the label is picked", "accuracy", "mean confidence", "calibration error"
    )
    # One ranking a row serves every line: a prior is a number subtracted from each score.
    rankings = model.rank_batch(prompts, labels)
    scores = np.array(
        [[{c.text: c.score for c in each}[label] for label in labels] for each in rankings]
    )
    blank = model.estimate_prior([PROMPT.format("N/A")], labels)
    report_picks("greedy, masked to the labels' own tokens", map(greedy, rankings), rows)
    report("whole candidates", scores, truth)
    report("less the scores for the text N/A", scores - [blank[label] for label in labels], truth)
    report("less each label's mean over the rows", scores - scores.mean(axis=0), truth)

    # A plain alternation would be ranked. With a quantifier it is masked token by token.
    masked = Regex(f"(?:{'|'.join(map(re.escape, labels))}){{1}}")
    report_picks("greedy, masked to any spelling of them", model.batch(prompts, masked), rows)


if __name__ == "__main__":
    main()
