"""Labelled rows: checked, and split into those that fit and those that certify."""

import random
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..calibration.guarantees import Promise
from ..calibration.truths import Pairs, by_name, folded, naming_row, own_value
from ..questions import input_text
from ..tasks import Decide

# Fitting takes time in the cube of this.
_MAX_TO_FIT = 5000


class Example(NamedTuple):
    row: int
    text: str
    tokens: list[int]
    truths: Mapping[str, Any]


class Examples(NamedTuple):
    """Each text fits once, but certifies as often as it came: the traffic has repeats too.

    `new` has the certifying rows that are the first of a text which the decider has never seen.
    """

    fitting: list[Example]
    certifying: list[Example]
    new: set[int]


def split(task: Decide, rows: Pairs, to_certify: Pairs | None, promise: Promise) -> Examples:
    """The rows to fit on are shuffled."""
    fitting = _examples(task, rows, "")
    random.Random(0).shuffle(fitting)
    shown = {folded(text) for each in task.questions.values() for text, _ in each.examples}
    if to_certify is None:
        # A third, or up to half if the promise would else have little room for mistakes.
        count = max(len(fitting) // 3, min(len(fitting) // 2, 5 * promise.rows_needed))
        kept = min(len(fitting) - count, _MAX_TO_FIT)
        fitting, held_out = fitting[:kept], sorted(fitting[kept:])
    else:
        held_out = _examples(task, to_certify, " to certify")
    distinct, first = _by_text(fitting), _by_text(held_out)
    if len(distinct) > _MAX_TO_FIT:
        raise ValueError(f"at most {_MAX_TO_FIT:,} rows can fit; certify on the others")

    seen = [each for key, each in first.items() if key in distinct or key in shown]
    # Two samples of the same traffic share their common texts, but not most of them.
    if to_certify is not None and len(seen) > len(first) / 2:
        raise ValueError(
            f"{len(seen):,} of the texts to certify on are also among those to fit on or the "
            f"questions' examples, such as {seen[0].text!r:.60}; that would void the promise, "
            "so remove them from one part"
        )
    # The row that an example was picked from is no random draw.
    picked = {first[key].row for key in shown & first.keys()}
    new = {each.row for each in first.values()} - {each.row for each in seen}
    return Examples([*distinct.values()], [it for it in held_out if it.row not in picked], new)


def _examples(task: Decide, pairs: Pairs, which: str) -> list[Example]:
    questions, examples = task.questions, []
    for row, (given, truth) in pairs.items():
        with naming_row(row, which):
            truths = {
                name: own_value(own, questions[name].kind, questions[name].options)
                for name, own in zip(questions, by_name(truth, list(questions)), strict=True)
            }
            text = input_text(given)
            examples.append(Example(row, str(text), task.encode(text), truths))
    return examples


def _by_text(examples: Iterable[Example]) -> dict[str, Example]:
    first: dict[str, Example] = {}
    for each in examples:
        first.setdefault(folded(each.text), each)
    return first
