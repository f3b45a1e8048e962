"""Typed questions: what a row and many questions cost, and how right they are without labels.

python benchmarks/questions.py speed
python benchmarks/questions.py cost FOLDER [--model NAME] [--rows N] [--plain-rows N]
python benchmarks/questions.py accuracy FOLDER [--model NAME] [--rows N]

FOLDER holds sst2.csv, clinc.csv and banking77.csv, with the columns `text` and `label`, and
banking77_labels.txt. Where a file has a column `split`, its `test` rows are used, and its `train`
rows for examples. `decide` has its defaults, but for the wording `PLAIN`.
"""

import argparse
import csv
import random
import time
from pathlib import Path

import harness
import numpy as np
from banking77 import calibration_error

import outlines_mlx
from outlines_mlx.questions import Choice, Predicate, Score, Wording

# The question, what a hand-written prompt calls the text, and the share of `--rows` to run.
SETS = {
    "sst2": ("Is the review positive or negative?", "Review", 1),
    "clinc": ("Which topic is the request about?", "Request", 1),
    "banking77": ("What is the bank customer's topic?", "Customer", 0.5),
}
# With the options first, so that they are cached, and without them, which suits small models.
BY_HAND = {
    "listed": "{question} Answer with one of: {options}.\n{name}: {text}",
    "unlisted": "{name}: {text}\n{question}",
}
PLAIN = Wording(question_first=False, abridged=False)
CLINC_DOMAINS = {
    "auto and commute": "Driving and getting around: "
    "traffic, directions, fuel, tyres, oil changes and repairs",
    "banking": "A bank account: "
    "its balance, transfers, bills, spending, fraud, cheques and the PIN",
    "credit cards": "A credit card: "
    "its limit, interest, rewards, expiry and score, or one that is lost or declined",
    "home": "Running a household: "
    "shopping and to-do lists, reminders, the calendar, music and orders",
    "kitchen and dining": "Food and eating out: "
    "recipes, ingredients, calories, cooking times and restaurant bookings",
    "meta": "Steering the assistant: "
    "its language, volume, speed and name, or yes, no, cancel and repeat",
    "small talk": "Chatting with the assistant: "
    "greetings, thanks, jokes, fun facts and questions about itself",
    "travel": "A trip: "
    "flights, hotels, rental cars, luggage, visas, vaccines, currencies and translations",
    "utility": "Everyday tools: "
    "the time, date and weather, alarms, timers, calls, texts, sums and spelling",
    "work": "A job: pay, taxes, insurance, meetings, holidays, time off and the retirement plan",
}
TOPICS = "a refund,a delay,damage,billing,a lawyer,a password,a gift,a recall,a discount,a typo"


def read_rows(folder, name, count, split="test"):
    with (folder / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row.get("split", "test") == split]
    listed = folder / f"{name}_labels.txt"
    labels = listed.read_text().splitlines() if listed.exists() else [row["label"] for row in rows]
    return random.Random(0).sample(rows, min(count, len(rows))), list(dict.fromkeys(labels))


def ranked(model, name, texts, labels):
    """For each way to use `rank` by hand, its scores as [rows, labels]."""
    question, called, _ = SETS[name]
    words = {"question": question, "options": ", ".join(labels), "name": called}
    for kind, template in BY_HAND.items():
        prompts = [template.format(text=text, **words) for text in ["N/A", *texts]]
        by_text = [{it.text: it.score for it in each} for each in model.rank_batch(prompts, labels)]
        blank, *scores = np.array([[each[label] for label in labels] for each in by_text])
        yield f"{kind}, no prior", np.array(scores)
        yield f"{kind}, prior of N/A", scores - blank
        yield f"{kind}, prior of the batch", scores - np.mean(scores, axis=0)


def accuracy(model, folder, count):
    harness.print_header("set", "rows", "way", "accuracy", "calibration error")
    for name, (question, _, share) in SETS.items():
        rows, labels = read_rows(folder, name, int(count * share))
        texts, truths = [row["text"] for row in rows], [labels.index(row["label"]) for row in rows]
        decisions = model.decide_batch(texts, {"it": Choice(question, labels)})
        ways = {"decide": np.array([[*each["it"].probabilities.values()] for each in decisions])}
        for way, scores in ranked(model, name, texts, labels):
            totals = np.logaddexp.reduce(scores, axis=1, keepdims=True)
            ways[f"rank, {way}"] = np.exp(scores - totals)
        for way, shares in ways.items():
            correct = shares.argmax(axis=1) == truths
            error = calibration_error(shares.max(axis=1), correct)
            harness.print_row(name, len(rows), way, f"{correct.mean():.1%}", f"{error:.2f}")


def cost_cases(folder, count):
    """Each case's question and texts."""
    requests, domains = read_rows(folder, "clinc", count)
    customers, topics = read_rows(folder, "banking77", count)
    examples = [(row["text"], row["label"]) for row in read_rows(folder, "clinc", 20, "train")[0]]
    asked = SETS["clinc"][0]
    cases = {
        "CLINC": (Choice(asked, domains), requests),
        "with described options": (Choice(asked, CLINC_DOMAINS), requests),
        "with 20 examples": (Choice(asked, domains, examples=examples), requests),
        "Banking77": (Choice(SETS["banking77"][0], topics), customers),
    }
    return {name: ({"it": it}, [row["text"] for row in rows]) for name, (it, rows) in cases.items()}


def cost_of_a_row(model, questions, texts, wording):
    """Positions and CPU seconds. A call before them pays for what is computed once."""
    model.prefix_cache.clear()
    model.decide("Hi.", questions, wording=wording)
    with harness.counting(model.model) as sizes:
        start = time.process_time()
        model.decide_batch(texts, questions, wording=wording)
        return sum(sizes) / len(texts), (time.process_time() - start) / len(texts)


def cost(model, folder, count, plain_count):
    harness.print_header("question", "positions a row", "plainly", "share of that time")
    for name, (questions, texts) in cost_cases(folder, count).items():
        positions, seconds = cost_of_a_row(model, questions, texts, None)
        plain, plain_seconds = cost_of_a_row(model, questions, texts[:plain_count], PLAIN)
        harness.print_row(name, round(positions), round(plain), f"{seconds / plain_seconds:.2f}")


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
    parser.add_argument("what", choices=["speed", "cost", "accuracy"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--rows", type=int, default=150)
    parser.add_argument("--plain-rows", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.what != "speed" and not args.folder:
        parser.error(f"{args.what} needs the folder of the data sets")
    model = outlines_mlx.load(args.model)
    print(f"{args.model}, {harness.describe_machine()}\n")
    if args.what == "speed":
        speed(model, args.repeats)
    elif args.what == "cost":
        cost(model, args.folder, args.rows, args.plain_rows)
    else:
        accuracy(model, args.folder, args.rows)


if __name__ == "__main__":
    main()
