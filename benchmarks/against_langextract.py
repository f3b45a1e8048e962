"""LangExtract on the receipts of `extraction.py`, with the same model through our server.

outlines-mlx serve
python benchmarks/against_langextract.py FILE [--rows N] [--examples N] [--port 8080]

It needs `langextract[openai]`, best in an environment of its own, and talks only to 127.0.0.1.
LangExtract gets real examples and a schema, and is spared the list of items. The schema limits the
number of extractions, since a small model otherwise repeats one until its output is cut.
"""

import argparse
import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["OTEL_SDK_DISABLED"] = "true"

import langextract as lx

FIELDS = ("company", "date", "total", "email")
TASK = (
    "Extract from the receipt: company (the name of the shop), date (of the purchase), "
    "total (the amount to pay) and email (only if there is one). Use the exact text."
)


def schema():
    def closed(properties):
        strict = {"required": [*properties], "additionalProperties": False}
        return {"type": "object", "properties": properties, **strict}

    kinds = [closed({it: {"type": "string"}, f"{it}_attributes": closed({})}) for it in FIELDS]
    values = {"type": "array", "items": {"anyOf": kinds}, "maxItems": len(FIELDS)}
    return closed({"extractions": values})


def example_of(row):
    found = [(name, text) for name, text in row["record"].items() if text]
    found.sort(key=lambda pair: row["text"].find(pair[1]))
    return lx.data.ExampleData(row["text"], [lx.data.Extraction(*pair) for pair in found])


def record_of(text, examples, port):
    """The first value of each class, and how many values it could place in the text."""
    settings = {"base_url": f"http://127.0.0.1:{port}/v1", "api_key": "none"}
    settings |= {"temperature": 0, "max_output_tokens": 200}
    config = lx.factory.ModelConfig("local", provider="openai", provider_kwargs=settings)
    options = {"output_schema": schema(), "max_char_buffer": 4000, "show_progress": False}
    found = lx.extract(text, TASK, examples, config=config, **options).extractions
    record = {each.extraction_class: each.extraction_text for each in reversed(found)}
    return record, sum(each.char_interval is not None for each in found), len(found)


def is_right(name, value, truth):
    """LangExtract parses nothing, so a date or an amount is right if it has the printed one."""
    if value is None or truth is None:
        return value == truth
    if name == "total":
        return re.findall(r"[\d.,]*\d", value)[:1] == re.findall(r"[\d.,]*\d", truth)[:1]
    value, truth = (re.sub(r"\W", "", each).casefold() for each in (value, truth))
    return truth in value if name == "date" else truth == value


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--examples", type=int, default=3, help="the shortest labelled rows")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    rows = [json.loads(line) for line in args.file.read_text().splitlines()]
    train = sorted((it for it in rows if it["split"] == "train"), key=lambda it: len(it["text"]))
    examples = list(map(example_of, train[: args.examples]))
    test = [row for row in rows if row["split"] == "test"][: args.rows]

    totals = Counter()
    with ThreadPoolExecutor(12) as pool:
        found = pool.map(lambda row: record_of(row["text"], examples, args.port), test)
        for row, (record, placed, values) in zip(test, found, strict=True):
            totals.update(rows=1, finished=bool(values), values=values, placed=placed)
            totals.update(it for it in FIELDS if is_right(it, record.get(it), row["record"][it]))
            print(json.dumps(record), flush=True)
    right = sum(totals[name] for name in FIELDS)
    print(dict(totals), f"fields right: {right / (len(FIELDS) * len(test)):.1%}")


if __name__ == "__main__":
    main()
