"""Typed questions: what many of them cost, and how right they are without any labels.

python benchmarks/questions.py speed
python benchmarks/questions.py accuracy FOLDER [--model NAME] [--rows N]

FOLDER holds sst2.csv, clinc.csv and banking77.csv, with the columns `text` and `label`, and
banking77_labels.txt. Where a file has a column `split`, its `test` rows are used.
"""

import argparse
import csv
import random
from pathlib import Path

import harness
import numpy as np
from banking77 import calibration_error

import outlines_mlx
from outlines_mlx.questions import Choice, Predicate, Score

# The question, what a hand-written prompt calls the text, and the share of `--rows` to run.
SETS = {
    "sst2": ("Is the review positive or negative?", "Review", 1),
    "clinc": ("Which topic is the request about?", "Request", 1),
    "banking77": ("What is the bank customer's topic?", "Customer", 0.5),
}
# Options first, as one writes a prompt whose beginning is to be cached.
BY_HAND = "{question} Answer with one of: {options}.\n{name}: {text}"
# Reversing the options changes no token that `decide` feeds, so a few rows are enough to show it.
REVERSED_ROWS = 10
TOPICS = "a refund,a delay,damage,billing,a lawyer,a password,a gift,a recall,a discount,a typo"


def read_rows(folder, name, count):
    with (folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row.get("split", "test") == "test"]
    listed = folder / f"{name}_labels.txt"
    labels = listed.read_text().splitlines() if listed.exists() else [row["label"] for row in rows]
    return random.Random(0).sample(rows, min(count, len(rows))), list(dict.fromkeys(labels))


def accuracy(model, folder, count):
    harness.print_header("set", "rows", "way", "accuracy", "calibration error", "changed")
    for name, (question, called, share) in SETS.items():
        rows, labels = read_rows(folder, name, int(count * share))
        texts, truths = [row["text"] for row in rows], np.array([row["label"] for row in rows])

        def by_hand(texts, options, question=question, called=called):
            words = {"question": question, "options": ", ".join(options), "name": called}
            prompts = [BY_HAND.format(text=text, **words) for text in texts]
            return [
                (it.best.value, it.best.probability) for it in model.rank_batch(prompts, options)
            ]

        def decided(texts, options, question=question):
            decisions = model.decide_batch(texts, {"it": Choice(question, options)})
            return [(each["it"].value, each["it"].confidence) for each in decisions]

        for way, run, again in [("rank", by_hand, len(rows)), ("decide", decided, REVERSED_ROWS)]:
            values, confidences = map(np.array, zip(*run(texts, labels), strict=True))
            others = np.array([value for value, _ in run(texts[:again], labels[::-1])])
            correct = values == truths
            harness.print_row(
                *(name, len(rows), way, f"{correct.mean():.1%}"),
                f"{calibration_error(confidences, correct):.2f}",
                f"{(others != values[:again]).sum()} of {len(others)}",
            )


def speed(model, repeats):
    words = random.Random(0).choices(
        ["the", "parcel", "came", "late", "and", "my", "card", "was", "charged", "twice"], k=4000
    )
    text = " ".join(words)
    topics = TOPICS.split(",")
    yes_no = [
        Predicate(f"Does it {verb} {topic}?") for verb in ("mention", "ask for") for topic in topics
    ]
    choices = [
        Choice(f"Who handles {it}?", ["billing", "shipping", "support"]) for it in topics[:5]
    ]
    scores = [Score(f"How bad is {it}?", ["minor", "serious", "critical"]) for it in topics[:5]]
    sets = {
        "1 yes or no": yes_no[:1],
        "20 yes or no": yes_no,
        "20 of three kinds": yes_no[:10] + choices + scores,
    }

    harness.print_header("questions", "asked", "time", "seconds", "passes", "positions")
    model.decide("Warm up.", {"it": yes_no[0]})
    for is_known in (False, True):
        asked = [{str(i): it for i, it in enumerate(each)} for each in sets.values()]
        works = [lambda questions=questions: model.decide(text, questions) for questions in asked]
        # A short input leaves the questions' priors, but nothing of the long input, in the caches.
        setups = [lambda questions=questions: model.decide("Hi.", questions) for questions in asked]
        runs = harness.compare(model, works, repeats, setups if is_known else None)
        for name, run in zip(sets, runs, strict=True):
            harness.print_row(
                *(name, "before" if is_known else "for the first time"),
                *(f"{run.seconds / runs[0].seconds:.2f}x", f"{run.seconds:.1f}"),
                *(run.passes, run.positions),
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["speed", "accuracy"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=150)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.what == "accuracy" and not args.folder:
        parser.error("accuracy needs the folder of the data sets")
    model = outlines_mlx.load(args.model)
    print(f"{args.model}, {harness.describe_machine()}\n")
    if args.what == "speed":
        speed(model, args.repeats)
    else:
        accuracy(model, args.folder, args.rows)


if __name__ == "__main__":
    main()
