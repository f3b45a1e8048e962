"""Quotes against free strings: how many fields are right, and how long a source takes to prepare.

python benchmarks/quotes.py accuracy FILE [--rows N] [--model NAME] [--vision]
python benchmarks/quotes.py scale FILE

FILE is snips.jsonl, whose rows have a `split`, an `intent`, a `text` and a `record`.
"""

import argparse
import itertools
import json
import random
import statistics
import time
import warnings
from pathlib import Path

import harness
from sklearn.metrics import roc_auc_score

import outlines_mlx

EXAMPLES = 3
OPTIONS = {"max_tokens": 60, "on_limit": "close"}


def schema_of(record, is_quote):
    value = {"anyOf": [{"type": "string", "x-quote": is_quote}, {"type": "null"}]}
    return {"type": "object", "properties": dict.fromkeys(record, value), "required": [*record]}


def extract(model, examples, rows, is_quote, rank_fields):
    def asking(row):
        return {"role": "user", "content": row["text"]}

    names = " and ".join(examples[0]["record"])
    chat = [{"role": "system", "content": f"Extract {names} as JSON. Use null if one is absent."}]
    for row in examples:
        answer = json.dumps(row["record"], ensure_ascii=False)
        chat += [asking(row), {"role": "assistant", "content": answer}]
    schema = schema_of(examples[0]["record"], is_quote)
    prompts = [[*chat, asking(row)] for row in rows]
    return model.complete_batch(prompts, schema, rank_fields=rank_fields, **OPTIONS)


def accuracy(model, rows, count, to_calibrate):
    harness.print_header(
        *("strings", "rank_fields", "fields", "right", "not in the text", "passes a row"),
        *("seconds a row", "AUROC, raw", "AUROC, calibrated"),
    )
    for rank_fields, is_quote in itertools.product([False, True], repeat=2):
        right, invented, passes, seconds, raw, calibrated = [], 0, [], 0.0, [], []
        for intent in sorted({row["intent"] for row in rows}):
            train, test = (
                [row for row in rows if (row["intent"], row["split"]) == (intent, split)]
                for split in ("train", "test")
            )
            examples, train = train[:EXAMPLES], train[EXAMPLES:][:to_calibrate]
            labelled = extract(model, examples, train, is_quote, rank_fields)
            calibration = outlines_mlx.calibrate(labelled, [row["record"] for row in train])
            started = time.perf_counter()
            results = extract(model, examples, test[:count], is_quote, rank_fields)
            seconds += time.perf_counter() - started
            for row, result in zip(test, results, strict=False):
                passes.append(result.usage.forward_passes)
                for pointer, answer in calibration.apply(result).items():
                    right.append(answer.value == row["record"][pointer[1:]])
                    invented += answer.value is not None and answer.value not in row["text"]
                    raw.append(result.fields[pointer].confidence)
                    calibrated.append(answer.confidence)
        harness.print_row(
            *("quotes" if is_quote else "free", "on" if rank_fields else "off", len(right)),
            *(f"{statistics.mean(right):.1%}", invented, f"{statistics.mean(passes):.1f}"),
            f"{seconds / len(passes):.2f}",
            *(f"{roc_auc_score(right, each):.2f}" for each in (raw, calibrated)),
        )


def scale(model, rows):
    """Until the mask for a quote's first token is there, which is the costliest."""
    words = list(itertools.chain(*(row["text"].split() for row in rows)))
    constraint, first = model.compile(schema_of(["name"], True)), None
    harness.print_header("characters", "seconds", "ratio")
    for size in 10_000, 100_000, 1_000_000:
        times = []
        for seed in range(3):
            source = " ".join(random.Random(seed).choices(words, k=size // 4))[:size]
            started = time.perf_counter()
            state = constraint._language.held_to(source).grammar.start(constraint._vocabulary)
            for token in constraint._vocabulary.encode(b'{"name": "'):
                state.mask()
                state.advance(token)
            state.mask()
            times.append(time.perf_counter() - started)
        seconds = statistics.median(times)
        harness.print_row(f"{size:,}", f"{seconds:.2f}", f"{seconds / first:.1f}x" if first else "")
        first = seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=["accuracy", "scale"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--vision", action="store_true", help="load the model through mlx-vlm")
    parser.add_argument("--rows", type=int, default=100, help="test rows of each intent")
    parser.add_argument("--calibration-rows", type=int, default=100, help="the same, to calibrate")
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # The promise is not what is measured here.
    rows = [json.loads(line) for line in args.file.read_text(encoding="utf-8").splitlines()]
    model = outlines_mlx.load(args.model, vision=args.vision)
    print(f"{args.model}, {harness.describe_machine()}\n")
    if args.what == "scale":
        scale(model, rows)
    else:
        accuracy(model, rows, args.rows, args.calibration_rows)


if __name__ == "__main__":
    main()
