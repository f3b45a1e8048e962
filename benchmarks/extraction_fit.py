"""What `fit` adds on the receipts of `extraction.py`, whose figures are those without it.

python benchmarks/extraction_fit.py FILE [--labelled N] [--rows N] [--output RESULTS.jsonl]

The labels have no items, so the schema has none here. Each field is asked for by itself, and so
the others' values are the same with and without them.
"""

import argparse
import json
from pathlib import Path

import extraction
import harness
import pydantic

import outlines_mlx

FIELDS = {name: it for name, it in extraction.Receipt.model_fields.items() if name != "items"}
Receipt = pydantic.create_model("Receipt", **{n: (it.annotation, it) for n, it in FIELDS.items()})


def split(rows, name, count):
    own = [row for row in rows if row["split"] == name][:count]
    return [row["text"] for row in own], [extraction.typed(row["record"]) for row in own]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--labelled", type=int, help="rows to fit on (default: all)")
    parser.add_argument("--rows", type=int, help="rows to test on (default: all)")
    parser.add_argument("--output", type=Path, default=Path("extraction_fit.jsonl"))
    args = parser.parse_args()
    model, rows = outlines_mlx.load(args.model), extraction.read(args.file)
    print(f"{args.model}, {harness.describe_machine()}\n")

    texts, records = split(rows, "train", args.labelled)
    extractor = model.fit(texts, Receipt, records, max_error=0.1)
    extractor.save(args.output.with_suffix(".extractor.json"))
    print(f"{extractor!r}\n", flush=True)

    (texts, records), results = split(rows, "test", args.rows), []
    with args.output.open("w", encoding="utf-8") as file:
        for result in extractor.iter_extract(texts):
            results.append(result)
            print(json.dumps(result.to_dict()), file=file, flush=True)
    print(outlines_mlx.evaluate(results, records))


if __name__ == "__main__":
    main()
