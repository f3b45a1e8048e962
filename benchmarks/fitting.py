"""What `model.fit` learns from a few hundred labels, what it promises, and what it costs.

python benchmarks/fitting.py FOLDER [--model NAME] [--encoder NAME] [--vision] [--pages FOLDER]
python benchmarks/fitting.py FOLDER --promise

FOLDER holds sst2.csv, clinc.csv, banking77.csv and banking77_train.csv, with the columns `text`,
`label` and `split` (train, certify or test; without the column, test). The sentence encoder that is
compared needs `pip install onnxruntime`. `--promise` also reads clinc_out_of_scope.txt, and
measures what a CLINC decider makes of other texts, the drift notice, and `min_recall`.
"""

import argparse
import csv
import random
import time
import warnings
from pathlib import Path

import harness
import numpy as np
from huggingface_hub import hf_hub_download
from questions import SETS
from sklearn.linear_model import LogisticRegressionCV
from tokenizers import Tokenizer

import outlines_mlx
from outlines_mlx.questions import Choice, Predicate

ENCODER = "Xenova/all-MiniLM-L6-v2"
MAX_ERROR = 0.1
REVIEWS = 300
TIMED_ROWS = 24  # `decide` is too slow here for all the test rows.


def read_splits(folder, name):
    splits = {split: ([], []) for split in ("train", "certify", "test")}
    for path in sorted(folder.glob(f"{name}*.csv")):
        with path.open(encoding="utf-8", newline="") as file:
            for row in csv.DictReader(file):
                texts, labels = splits[row.get("split", "test")]
                texts.append(row["text"])
                labels.append(row["label"])
    return splits.values()


def encoder_accuracy(train, test):
    import onnxruntime  # Only this comparison needs it.

    session = onnxruntime.InferenceSession(hf_hub_download(ENCODER, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    tokenizer.no_padding()

    def embed(text):
        ids = np.array([tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        return mean / np.linalg.norm(mean)

    head = LogisticRegressionCV(Cs=[1, 10, 100, 1000], max_iter=1000)
    head.fit([embed(text) for text in train[0]], train[1])
    return head.score([embed(text) for text in test[0]], test[1])


def timed(work):
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def next_token(prompt):
    yield [outlines_mlx.Probe(top=1)]


def measure(model, name, folder, pages, encoder):
    train, certify, test = read_splits(folder, name)
    question = SETS[name][0]
    questions = {name: Choice(question, sorted(set(train[1])))}
    # The least that reading the rows can be: one pass, with the question and without its options.
    prompts = [f"Text: {text}\n\n{question}" for text in train[0] + certify[0]]
    _, reading = timed(lambda: model.run_batch(next_token, prompts))
    settings = {"max_error": MAX_ERROR, "certify": certify, "encoder": encoder}
    decider, fitting = timed(lambda: model.fit(train[0], questions, train[1], **settings))
    report = outlines_mlx.evaluate(decider.decide_batch(test[0]), test[1], texts=test[0])
    if pages:
        (pages / f"{name}.html").write_text(report.to_html(), encoding="utf-8")
        decider.save(pages / f"{name}.json")

    some = test[0][:TIMED_ROWS]
    model.decide("Warm up.", questions)
    _, unfitted = timed(lambda: model.decide_batch(some, questions))
    model.prefix_cache.clear()
    decider.decide("Warm up.")
    _, fitted = timed(lambda: decider.decide_batch(some))
    harness.print_row(
        *(name, f"{report.accuracy:.1%}", f"{encoder_accuracy(train, test):.1%}"),
        *(f"{report.calibration_error:.4f}", f"{report.accepted:.1%}"),
        "-" if report.accepted_error is None else f"{report.accepted_error:.1%}",
        *(f"{report.covered:.1%}", f"{fitting:.0f} s", f"{fitting / reading:.2f}x"),
        f"{fitting / (unfitted / len(some) * len(prompts)):.2f}x",
        *(f"{unfitted / fitted:.1f}x", repr(decider)),
    )


def share(decisions, is_counted=lambda each: each.accepted):
    return f"{np.mean([is_counted(each) for each in decisions]):.1%}"


def notices(decider, own, strangers, count):
    """Of 20 files of 600 rows, each with `count` strangers: how many get the drift notice."""
    found = 0
    for rng in map(random.Random, range(20)):
        drift = decider.drift()
        for decision in rng.sample(own, 600 - count) + rng.sample(strangers, count):
            drift.add(decision)
        found += drift.notice is not None
    return f"{found} of 20"


def measure_strangers(model, folder, encoder):
    train, certify, test = read_splits(folder, "clinc")
    questions = {"clinc": Choice(SETS["clinc"][0], sorted(set(train[1])))}
    settings = {"max_error": MAX_ERROR, "certify": certify, "encoder": encoder}
    decider = model.fit(train[0], questions, train[1], **settings)
    *_, (reviews, _) = read_splits(folder, "sst2")
    out_of_scope = (folder / "clinc_out_of_scope.txt").read_text(encoding="utf-8").splitlines()
    own, reviews, others = map(decider.decide_batch, (test[0], reviews[:REVIEWS], out_of_scope))
    print(f"{decider!r}\n{outlines_mlx.evaluate(own, test[1])!r}\n")

    least = decider._calibration.thresholds["clinc"]
    harness.print_header("texts", "rows", "accepted", "by confidence alone", "unfamiliar")
    for name, rows in ("CLINC", own), ("SST-2", reviews), ("out of scope", others):
        sure = share(rows, lambda each: each["clinc"].confidence >= least)
        unfamiliar = share(rows, lambda each: each.reason == "unfamiliar")
        harness.print_row(name, len(rows), share(rows), sure, unfamiliar)
    print(f"\nDrift notices, a third out of scope: {notices(decider, own, others, 200)}")
    print(f"Drift notices, clean files: {notices(decider, own, others, 0)}\n")


def measure_recall(model, folder, domain):
    train, certify, test = (
        (texts, [label == domain for label in labels])
        for texts, labels in read_splits(folder, "clinc")
    )
    questions = {domain: Predicate(f"Is the request about {domain}?")}
    decider = model.fit(train[0], questions, train[1], min_recall={True: 0.9}, certify=certify)
    decisions = decider.decide_batch(test[0])
    report = outlines_mlx.evaluate(decisions, test[1])
    rest = [each for each, is_it in zip(decisions, test[1], strict=True) if not is_it]
    harness.print_header("domain", "recall", "caught", "of the rest accepted", "accepted wrong")
    figures = report.recall[True], report.caught[True]
    wrong = "-" if report.accepted_error is None else f"{report.accepted_error:.1%}"
    harness.print_row(domain, *(f"{each:.1%}" for each in figures), share(rest), wrong)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--encoder", help="a sentence encoder that the heads may read")
    parser.add_argument("--vision", action="store_true", help="load the model through mlx-vlm")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--pages", type=Path, help="write each report and decider here")
    parser.add_argument("--promise", action="store_true", help="measure the promise instead")
    parser.add_argument("--domain", default="banking", help="the CLINC domain for min_recall")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Banking77 has no rows to certify on.
    model = outlines_mlx.load(args.model, vision=args.vision)
    print(f"{args.model}, {harness.describe_machine()}\n")
    if args.promise:
        measure_strangers(model, args.folder, args.encoder)
        measure_recall(model, args.folder, args.domain)
        return
    harness.print_header(
        *("set", "accuracy", "MiniLM", "calibration error", "accepted", "of them wrong"),
        *("truth plausible", "fit", "to one pass", "to decide", "answers faster", "decider"),
    )
    for name in args.sets:
        measure(model, name, args.folder, args.pages, args.encoder)


if __name__ == "__main__":
    main()
