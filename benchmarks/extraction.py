"""`extract` with no option set: on receipts, on contracts, and for one fact in a long text.

python benchmarks/extraction.py receipts FILE [--rows N] [--skip N] [--output RESULTS.jsonl]
python benchmarks/extraction.py contracts FILE [--rows N] [--skip N] [--window TOKENS]
python benchmarks/extraction.py fact FILE [--tokens N ...]

FILE has JSON Lines with a `text` and its right `record`. The fact is planted in their texts.
Each row goes to `--output` as it finishes, and those that are there already are not run again.
"""

import argparse
import datetime
import itertools
import json
import re
import statistics
import time
from pathlib import Path

import dateparser
import harness
import mlx.core as mx
from pydantic import BaseModel, Field
from sklearn.metrics import roc_auc_score

import outlines_mlx


class Item(BaseModel):
    name: str = Field(description="What was bought")
    price: float


class Receipt(BaseModel):
    company: str = Field(description="The name of the shop or company that issued the receipt")
    date: datetime.date = Field(description="The date of the purchase")
    total: float = Field(description="The total amount to pay")
    email: str | None = Field(description="The shop's email address")
    items: list[Item] = Field(description="The items that were bought")


class Contract(BaseModel):
    effective_date: datetime.date | None = Field(description="The date the agreement takes effect")
    jurisdiction: str | None = Field(description="The state whose laws govern the agreement")
    term: str | None = Field(description="How long the agreement lasts, in years or months")
    parties: list[str] = Field(description="The names of the parties to the agreement")


class Fact(BaseModel):
    vault_code: str | None = Field(description="The access code of the vault")


FACT, CODE = "The access code of the vault is KX-48213.", "KX-48213"


def results_of(model, rows, output_type, args):
    """Each row's fields as stored, or None if it failed."""
    done = {each["row"]: each for each in read(args.output)} if args.output.exists() else {}
    wanted = range(len(rows))[args.skip :][: args.rows]
    due = [index for index in wanted if index not in done]
    texts = (rows[index]["text"] for index in due)
    results = model.iter_extract(texts, output_type, window=args.window, return_errors=True)
    for index, result in zip(due, results, strict=True):
        done[index] = {"row": index, "record": rows[index]["record"]}
        if isinstance(result, Exception):
            done[index]["error"] = str(result)
        else:
            done[index]["result"] = result.to_dict()
        with args.output.open("a", encoding="utf-8") as file:
            file.write(json.dumps(done[index]) + "\n")
    return [(done[index]["record"], reloaded(done[index])) for index in wanted]


def reloaded(row):
    return outlines_mlx.from_dict(row["result"]) if "result" in row else None


def typed(record):
    """A receipt's date and total are labelled as they are printed. Its shops put days first."""
    printed = record["date"].strip("()")
    order = "YMD" if re.match(r"20[012]\d", printed) else "DMY"
    date = dateparser.parse(printed, languages=["en"], settings={"DATE_ORDER": order})
    date = date or dateparser.parse(printed, languages=["en"])
    total = re.search(r"-?[\d,]*\.?\d+", record["total"] or "")
    return record | {
        "date": date and date.date().isoformat(),
        "total": total and float(total[0].replace(",", "")),
    }


def receipts(model, rows, args):
    results = results_of(model, [it for it in rows if it["split"] == args.split], Receipt, args)
    finished = [result for _, result in results if result]
    right, confidences = {}, {}
    for record, result in results:
        for name, truth in typed(record).items():
            field = result and result.fields[f"/{name}"]
            right.setdefault(name, []).append(bool(field) and field.value == truth)
            confidences.setdefault(name, []).append(field.confidence if field else 0.0)
    every, scores = (list(itertools.chain(*each.values())) for each in (right, confidences))
    harness.print_header("finished", *right, "all four", "AUROC", "items a row", "passes a row")
    harness.print_row(
        f"{len(finished)} of {len(results)}",
        *(f"{statistics.mean(each):.0%}" for each in right.values()),
        f"{statistics.mean(every):.1%}",
        f"{roc_auc_score(every, scores):.3f}",
        f"{statistics.mean(len(it.fields['/items'].value) for it in finished):.1f}",
        f"{statistics.mean(it.usage.forward_passes for it in finished):.0f}",
    )


def words(text):
    """The labels are normalised: "Acme, Inc." is "Acme Inc.", and "two (2) years" is "2 years"."""
    text = re.sub(r"^(the )?(state|commonwealth) of ", "", text.lower())
    return tuple(re.findall(r"\w+", re.sub(r"[a-z-]+ \((\d+)\)", r"\1", text)))


def contracts(model, rows, args):
    results = results_of(model, rows, Contract, args)
    harness.print_header("rows", "field", "right", "extracted", "labelled", "F1")
    for name in Contract.model_fields:
        right = extracted = labelled = 0
        for record, result in results:
            got, truth = (
                {words(it) for it in (value if isinstance(value, list) else [value]) if it}
                for value in (result and result.fields[f"/{name}"].value, record[name])
            )
            right += len(got & truth)
            extracted, labelled = extracted + len(got), labelled + len(truth)
        f1 = 2 * right / max(1, extracted + labelled)
        harness.print_row(len(results), name, right, extracted, labelled, f"{f1:.2f}")


def fact(model, rows, args):
    """The texts are repeated as needed, and the fact stands after six tenths of them."""
    tokenizer = model.mlx_tokenizer
    filler = tokenizer.encode("\n".join(row["text"] for row in rows), verbose=False)
    harness.print_header(
        *("tokens", "value", "is right", "confidence", "positions a token", "passes"),
        *("CPU seconds", "peak MB"),
    )
    for size in args.tokens:
        text = tokenizer.decode(list(itertools.islice(itertools.cycle(filler), size)))
        at = text.index(".\n", len(text) * 6 // 10) + 2
        text = f"{text[:at]}{FACT}\n{text[at:]}"
        started = time.process_time()
        run = harness.measure_once(model, lambda: model.extract(text, Fact, window=args.window))  # noqa: B023
        field = run.result.fields["/vault_code"]
        spans = [text[start:end] for start, end in field.source_spans]
        harness.print_row(
            *(f"{size:,}", field.value, spans == [CODE], f"{field.confidence:.2f}"),
            *(f"{run.positions / size:.2f}", run.passes),
            *(f"{time.process_time() - started:.0f}", f"{run.peak_mb:.0f}"),
        )
        mx.clear_cache()


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def main():
    benchmarks = {each.__name__: each for each in (receipts, contracts, fact)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default=harness.DEFAULT_MODEL)
    parser.add_argument("--split", default="test", help="of the receipts")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--skip", type=int, default=0, help="rows, to share a run out")
    parser.add_argument("--window", type=int, help="5000 holds any of the contracts in one piece")
    parser.add_argument("--tokens", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--output", type=Path, default=Path("extraction.jsonl"))
    args = parser.parse_args()
    model = outlines_mlx.load(args.model)
    print(f"{args.model}, {harness.describe_machine()}\n")
    benchmarks[args.what](model, read(args.file), args)


if __name__ == "__main__":
    main()
