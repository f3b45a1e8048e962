"""What `fit` adds to `extract` on the receipts of `extraction.py`, whose figures it is set beside.

python benchmarks/extraction_fit.py FILE [--labelled N] [--rows N] [--output RESULTS.jsonl]

The labels have no items, so those are extracted but not learnt. The extractor is saved beside
`--output`, and a run that was stopped goes on with it.
"""

import argparse
import types
from pathlib import Path

import extraction
import harness

import outlines_mlx


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--labelled", type=int, help="training rows (default: all)")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--output", type=Path, default=Path("extraction_fit.jsonl"))
    parser.set_defaults(split="test", skip=0, window=None)
    args = parser.parse_args()
    model, rows = outlines_mlx.load(args.model), extraction.read(args.file)
    print(f"{args.model}, {harness.describe_machine()}\n")

    if not (saved := args.output.with_suffix(".extractor.json")).exists():
        train = [row for row in rows if row["split"] == "train"][: args.labelled]
        texts, records = zip(
            *((it["text"], extraction.typed(it["record"])) for it in train), strict=True
        )
        model.fit(texts, extraction.Receipt, records, max_error=0.1).save(saved)
    extractor = model.load_extractor(saved, extraction.Receipt)
    print(f"{extractor!r}\n", flush=True)
    fitted = types.SimpleNamespace(
        iter_extract=lambda texts, *_, **__: extractor.iter_extract(texts, return_errors=True)
    )
    extraction.receipts(fitted, rows, args)


if __name__ == "__main__":
    main()
