"""Reading and comparing what jobs write."""

import csv
import json
from pathlib import Path

import pytest

COLOURS = ["red", "green", "blue"]
CHOICES = [word for colour in COLOURS for word in ("--choice", colour)]
SCHEMA = {
    "type": "object",
    "properties": {
        "kind": {"enum": ["billing", "=1+1"]},
        "customer": {
            "type": "object",
            "properties": {"paid": {"type": "boolean"}},
            "required": ["paid"],
        },
    },
    "required": ["kind", "customer"],
}


def files(source="reviews.csv", output="out.jsonl"):
    return ["--input", source, "--output", output]


def read_output(path="out.jsonl"):
    if str(path).endswith(".csv"):
        with open(path, newline="", encoding="utf-8-sig") as file:
            return list(csv.DictReader(file))
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def leaves(data):
    """All the values, but for those that depend on what else was in the batch.

    These are `usage` and a token's rank, which rounding moves when two tokens are nearly tied.
    """
    if isinstance(data, dict):
        return [x for key, value in data.items() if key != "usage" for x in (key, *leaves(value))]
    if isinstance(data, list):
        is_token = len(data) >= 8 and isinstance(data[6], bool)
        data = data[:5] + data[6:] if is_token else data
        return [leaf for each in data for leaf in leaves(each)]
    try:
        return [float(data) if isinstance(data, str) and "." in data else data]
    except ValueError:
        return [data]


def assert_same(actual, expected):
    """Equal, to the rounding by which batches of other sizes differ."""
    assert leaves(actual) == [
        pytest.approx(leaf, rel=1e-3, abs=1e-3) if isinstance(leaf, float) else leaf
        for leaf in leaves(expected)
    ]
