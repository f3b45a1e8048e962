"""Labelled rows: checked, and split into those that fit and those that certify."""

import random
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..calibration.guarantees import Promise
from ..calibration.truths import Pairs, by_name, folded, naming_row, own_value
from ..errors import warn
from ..questions import input_text
from .reading import Reader

# Fitting takes time in the cube of this.
MOST_TO_FIT = 5000


class Example(NamedTuple):
    row: int
    text: str
    tokens: list[int]
    truths: Mapping[str, Any]


def split(
    reader: Reader, rows: Pairs, to_certify: Pairs | None, promise: Promise
) -> tuple[list[Example], list[Example]]:
    """The rows to fit on, shuffled, and the rows to certify on."""
    fitting = _examples(reader, rows, "texts")
    random.Random(0).shuffle(fitting)
    # The model is shown the answers of these, so they never certify.
    shown = {folded(text) for each in reader.questions.values() for text, _ in each.examples}
    if to_certify is None:
        # A third, or up to half if the promise would else have little room for mistakes.
        count = max(len(fitting) // 3, min(len(fitting) // 2, 5 * promise.rows_needed))
        kept = min(len(fitting) - count, MOST_TO_FIT)
        return fitting[:kept], sorted(it for it in fitting[kept:] if _key(it) not in shown)

    if len(fitting) > MOST_TO_FIT:
        raise ValueError(f"at most {MOST_TO_FIT:,} rows can fit; certify on the others")
    held_out = _examples(reader, to_certify, "texts to certify")
    seen = shown.union(map(_key, fitting))
    if both := [each for each in held_out if _key(each) in seen]:
        raise ValueError(
            f"{len(both):,} of the texts to certify on are also among those to fit on or the "
            f"questions' examples, such as {both[0].text!r:.60}; that would void the promise, "
            "so remove them from one part"
        )
    return fitting, held_out


def _examples(reader: Reader, pairs: Pairs, what: str) -> list[Example]:
    questions = reader.questions
    examples: dict[str, Example] = {}
    for row, (given, truth) in pairs.items():
        with naming_row(row, "" if what == "texts" else " to certify"):
            truths = {
                name: own_value(own, questions[name].kind, questions[name].options)
                for name, own in zip(questions, by_name(truth, list(questions)), strict=True)
            }
            example = Example(row, str(text := input_text(given)), reader.tokens(text), truths)
        examples.setdefault(_key(example), example)
    if repeats := len(pairs) - len(examples):
        warn(
            f"{repeats:,} of the {what} repeat an earlier one and are left out, "
            "since a text that is counted twice would void the promise"
        )
    return list(examples.values())


def _key(example: Example) -> str:
    return folded(example.text)
