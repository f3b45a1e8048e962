"""`calibrate`: which of the labelled results fit the probabilities, and which certify."""

import dataclasses
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from ..errors import warn
from ..origins import BATCH_PRIOR, INPUT, SharedOrigin
from ..results import Ranking
from ..results.decision import digest
from . import guarantees, reasons
from .calibration import Calibration, check_raw, origin_of, under_prior
from .calibrator import Calibrator
from .certifying import Split, certify, longest, one_a_row
from .extra import library
from .guarantees import DEFAULT, PILOT_RISK, Promise
from .items import Result, type_of
from .recall import MinRecall, labels_of, recalls_of
from .truths import (
    Labelled,
    Numbered,
    Row,
    by_part,
    first_of_each,
    in_step,
    is_complete,
    label,
    texts_by_row,
    warn_of_rare_classes,
)

# A temperature and biases take few rows to fit, and a promise takes many to certify.
_FITTING_SHARE = 0.3
# With this many times the rows that a promise needs at the least, that share is hardly missed.
_PLENTY = 4
_FEWEST_ROWS = 10


def calibrate(
    results: Iterable[Result],
    truths: Iterable[object],
    *,
    texts: Iterable[object] | None = None,
    max_error: float = DEFAULT.max_error,
    confidence: float = DEFAULT.confidence,
    min_recall: MinRecall | None = None,
) -> Calibration:
    """Learn from labelled results which answers, and which whole rows, are safe to act on.

    With probability `confidence` over the draw of these rows, at most `max_error` of what it
    accepts on new rows from the same source is wrong, also if each distinct input counts once.
    Repeats are known by their prompts, or by `texts`. Of the rows that truly have a label,
    `min_recall` get it or are held back. If the rows cannot support that, it accepts nothing, and
    warns with the cause.
    """
    promise, pairs = Promise.of(max_error, confidence), in_step(results, truths, "results")
    return calibrate_rows(pairs, promise, texts, min_recall)


def calibrate_rows(
    pairs: Numbered,
    promise: Promise,
    texts: Iterable[object] | None = None,
    min_recall: MinRecall | None = None,
) -> Calibration:
    """`calibrate` for rows that have numbers of their own. `texts` are in their order."""
    library("scipy.optimize")
    shared = SharedOrigin()
    kinds, inputs = set(), {}

    def noting_origins() -> Numbered:
        prior = None
        for number, (given, truth) in pairs:
            prior = prior or origin_of(given).get(BATCH_PRIOR)
            result = under_prior(given, prior)
            yield number, (result, truth)
            if other := shared.add(own := origin_of(result)):
                raise ValueError(
                    f"row {number} was made with another {other} than the rows before it"
                )
            kinds.add(type_of(result))
            if INPUT in own:  # The choices may be all that tells one row from another.
                choices = sorted(it.text for it in result) if isinstance(result, Ranking) else ()
                inputs[number] = digest([own[INPUT], choices])

    rows = [
        row._replace(reason=reasons.UNCERTIFIED) if row.unlabelled else row
        for row in label(noting_origins())
    ]
    origin = shared.made_with
    check_enough(len(rows))
    check_raw(each.item for row in rows for each in row.written)
    if texts is None and not inputs:
        _warn_of_repeats(rows)
    numbers = [row.number for row in rows]
    given = inputs | texts_by_row(texts, numbers)
    whole = Split([], rows, first_of_each(numbers, given), len(rows))

    answers = _common_parts(whole, promise)
    parts = {name: _raw(name, own) for name, own in answers.items()}
    if isinstance(origin.get("prior"), dict) and not all(it.options for it in parts.values()):
        origin["prior"] = digest(origin["prior"])  # It names choices that are the rows' own.
    recalls = recalls_of(min_recall, {n: labels_of(own).values() for n, own in answers.items()})

    order = np.random.default_rng(0).permutation(numbers).tolist()
    pilot = set(order[: round(_FITTING_SHARE * len(rows))])
    fitting = [row for row in rows if row.number in pilot]
    held_out = [row for row in rows if row.number not in pilot]
    new = first_of_each((row.number for row in (*fitting, *held_out)), given) - pilot
    if len(whole.new) < _PLENTY * promise.shared_by(len(parts)).rows_needed:
        # If the other rows could prove nothing alone, the pilot leaves no second try to pay for.
        carving = 1 - PILOT_RISK if len(new) >= promise.rows_needed else 1.0
        if not _needs_fitting(answers, whole, pilot, promise.shared_by(len(parts) / carving)):
            parts = {name: _with_absence(name, part, []) for name, part in parts.items()}
            return certify(kinds.pop(), parts, whole, promise, recalls, origin, carving)

    for name, own in by_part(fitting).items():
        if name in parts and len(own) > 1 and not _has_one_label(parts[name], own):
            usual = longest(own)
            parts[name] = parts[name].fitted([it for it in own if it.item.place < usual])
    parts = {name: _with_absence(name, part, fitting) for name, part in parts.items()}
    split = Split(fitting, held_out, new, len(rows))
    return certify(kinds.pop(), parts, split, promise, recalls, origin)


def check_enough(count: int) -> None:
    if count < _FEWEST_ROWS:
        raise ValueError(
            f"too few rows to learn from: {count}; label at least {_FEWEST_ROWS}, "
            "and a few hundred for a useful promise"
        )


def _warn_of_repeats(rows: Sequence[Row]) -> None:
    """A model gives the very same probabilities only to the same input."""
    distinct = {
        tuple(
            (it.item.answer.coverage, *it.item.answer.probabilities.values()) for it in row.written
        )
        for row in rows
    }
    if len(distinct) < len(rows) / 2:
        warn(
            f"{len(rows):,} rows have only {len(distinct):,} distinct results, so texts seem to "
            "repeat; pass texts= for a promise that holds for other texts too"
        )


def _common_parts(whole: Split, promise: Promise) -> dict[str, list[Labelled]]:
    """Rare fields could prove nothing. They may also be a dict's keys, which are users' text."""
    enough = min(promise.rows_needed, len(whole.new) / 2)
    answers = by_part(whole.certifying)
    counts = {n: len({it.row for it in own if it.row in whole.new}) for n, own in answers.items()}
    rare = [name for name, count in counts.items() if count < enough]
    if len(rare) == len(answers):
        raise ValueError("no question or field is in enough of the rows to learn from")
    if rare:
        growth = 2 * promise.rows_needed / max(1, *map(counts.__getitem__, rare))
        warn(
            f"nothing is accepted of {reprlib.repr(rare)[1:-1]}, which few rows have; "
            + guarantees.label_more((growth - 1) * whole.labelled)
        )
    return {name: own for name, own in answers.items() if counts[name] >= enough}


def _raw(name: str, answers: Sequence[Labelled]) -> Calibrator:
    """It has no options if they differ from row to row, as in a multiple-choice test."""
    first = answers[0].item
    kind, options = first.answer.kind, first.options
    are_shared = all(each.item.options == options for each in answers)
    for each in answers:
        if kind != "field" and not is_complete(each.item.answer):
            raise ValueError(f"row {each.row} has only the best choices; rank and keep them all")
        if each.item.answer.kind != kind or not (are_shared or kind in ("choice", "score")):
            raise ValueError(f"the rows do not all answer the same question {each.item.name!r}")
    if options and are_shared:
        warn_of_rare_classes(name, answers)
    return Calibrator.raw(first, options if are_shared else ())


def _needs_fitting(
    answers: Mapping[str, Sequence[Labelled]],
    whole: Split,
    pilot: Collection[int],
    promise: Promise,
) -> bool:
    for own in answers.values():
        drawn = [it for it in one_a_row(own, longest(own)) if not it.item.answer.reason]
        is_pilot = np.array([each.row in pilot for each in drawn], bool)
        risk = PILOT_RISK / len(answers)
        if guarantees.pilot_objects(whole.sample(drawn), is_pilot, promise, risk):
            return True
    return False


def _has_one_label(part: Calibrator, fitting: Sequence[Labelled]) -> bool:
    """Such rows would teach that the model's scores mean nothing, and so hide a rare label."""
    return bool(part.options) and len({frozenset(each.labels) for each in fitting}) == 1


def _with_absence(name: str, part: Calibrator, fitting: Sequence[Row]) -> Calibrator:
    """How often a record was right to lack the field, by Laplace's rule."""
    if part.kind != "field":
        return part
    lacking = [row for row in fitting if all(it.item.part != name for it in row.written)]
    right = sum(all(it.item.part != name for it in row.omitted) for row in lacking)
    return dataclasses.replace(part, if_absent=(right + 1) / (len(lacking) + 2))
