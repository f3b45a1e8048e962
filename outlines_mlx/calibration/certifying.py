"""From labelled rows to what may be accepted: of each question or field, and of whole rows."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import warn
from . import guarantees, reasons
from .calibration import Calibration
from .calibrator import Calibrator, probability_of, suspicion
from .guarantees import Promise, Sample
from .items import keys_given
from .recall import Recalls, labels_of
from .report import Report
from .truths import Labelled, Row, by_part

# A label is mostly lost if more than this share of its rows are accepted as something else.
_MOSTLY = 0.5


class Split(NamedTuple):
    """Only `fitting` has fitted anything. `new` has the numbers of the rows that `Sample` marks."""

    fitting: Sequence[Row]
    certifying: Sequence[Row]
    new: Collection[int]
    # How many labelled rows it took to have these, to say how many more would do.
    labelled: int
    # Rows of the sample whose truths are None. People skip what is hard, so they count as wrong.
    skipped: Sequence[Row] = ()
    # In place of `fitting`: random rows without truths, for their confidences alone.
    unlabelled: Sequence[Row] = ()

    @property
    def typical(self) -> Sequence[Row]:
        return self.unlabelled or self.fitting

    def scaled(self, parts: Mapping[str, Calibrator]) -> "Split":
        return self._replace(
            fitting=_scaled(parts, self.fitting),
            certifying=_scaled(parts, self.certifying),
            skipped=_scaled(parts, self.skipped),
            unlabelled=_scaled(parts, self.unlabelled),
        )

    def sample(self, answers: Sequence[Labelled]) -> Sample:
        return Sample.of(
            [(it.item.answer.confidence, not it.is_right, it.row in self.new) for it in answers]
        )


class _Answers(NamedTuple):
    """One part of the rows of a `Split`."""

    fitting: Sequence[Labelled]
    certifying: Sequence[Labelled]
    skipped: Sequence[Labelled]
    typical: Sequence[Labelled]


def certify(
    kind: str,
    parts: Mapping[str, Calibrator],
    split: Split,
    promise: Promise,
    recalls: Recalls,
    origin: Mapping[str, object],
    risk_share: float = 1.0,
    tell: Callable[[str], object] = warn,
) -> Calibration:
    """`risk_share` is the share of the tests' level that other tests on the same rows leave."""
    tested = promise.shared_by(1 / risk_share)
    of_a_label = tested.shared_by(sum(map(len, recalls.values())) or 1).confidence
    split = split.scaled(parts)
    fitting, certifying, certified = by_part(split.fitting), by_part(split.certifying), {}
    typical, skipped = by_part(split.typical), by_part(split.skipped)
    for name, part in parts.items():
        own = _Answers(*(it.get(name, []) for it in (fitting, certifying, skipped, typical)))
        part = dataclasses.replace(part, longest=longest(own.fitting, own.certifying))
        wanted = recalls.get(name, {})
        for label, recall in wanted.items():
            if recall:
                part = _with_recall(part, label, Promise(1 - recall, of_a_label), own, split)
        certified[name] = _certified(part, own, split, tested.shared_by(len(parts)), wanted)

    calibration = Calibration(*promise, Report(), kind, certified, origin)
    if calibration._judges_rows:
        calibration = _with_rows(calibration, split, tested)
    for note in calibration.notes:
        tell(note)
    return with_report(calibration, split)


def with_report(calibration: Calibration, scaled: Split) -> Calibration:
    certifying, skipped = (
        Report._of(_judged(calibration, row) for row in rows)
        for rows in (scaled.certifying, scaled.skipped)
    )
    report = dataclasses.replace(certifying, _certified_error=calibration.max_error)
    return dataclasses.replace(calibration, report=report._with_skipped(skipped._verdicts))


def longest(*samples: Sequence[Labelled]) -> int:
    lengths = (Counter(each.row for each in answers).values() for answers in samples)
    return guarantees.usual_length([length for own in lengths for length in own])


def one_a_row(answers: Sequence[Labelled], places: int) -> list[Labelled]:
    """The tests need independent answers, and the items of one list are not.

    Each row draws one of the `places`, and gives its item there if it has one. So every item that
    can be accepted is as likely to be drawn, however long its list is.
    """
    rows = list(dict.fromkeys(each.row for each in answers))
    drawn = dict(zip(rows, np.random.default_rng(0).integers(places, size=len(rows)), strict=True))
    return [each for each in answers if each.item.place == drawn[each.row]]


def _scaled(parts: Mapping[str, Calibrator], rows: Sequence[Row]) -> list[Row]:
    def scaled(it: Labelled) -> Labelled:
        part = parts.get(it.item.part)
        return it._replace(item=part.scaled(it.item)) if part else it

    return [row._replace(written=list(map(scaled, row.written))) for row in rows]


def _judged(calibration: Calibration, row: Row) -> Row:
    items = calibration._judged([each.item for each in row.written])
    reason = row.reason or calibration._row_reason(items)
    written = [each._replace(item=item) for each, item in zip(row.written, items, strict=True)]
    return row._replace(written=written, accepted=not reason, reason=reason)


def _certified(
    part: Calibrator, own: _Answers, split: Split, promise: Promise, has_recall: Collection[str]
) -> Calibrator:
    fitting, answers, skipped, typical = own
    drawn = one_a_row(answers, part.longest)

    def with_threshold(part: Calibrator) -> tuple[Calibrator, Sample]:
        before = [it.item.answer.confidence for it in typical if not part.held(it.item)]
        sample = split.sample([it for it in (*drawn, *skipped) if not part.held(it.item)])
        found = guarantees.threshold(np.array(before), sample, promise)
        return dataclasses.replace(part, threshold=found), sample

    part, sample = with_threshold(part)
    # Who allows most answers to be wrong has allowed a label to be lost.
    if part.threshold is not None and promise.max_error < _MOSTLY:
        guarded = _keeping_labels(part, [*fitting, *answers], has_recall)
        if guarded.guards != part.guards:
            part, sample = with_threshold(guarded)
    if part.threshold is None:
        note = f"nothing is accepted: {guarantees.why_none(sample, promise, split.labelled)}"
        if len(drawn) < len(answers):
            note += f" (of {len(answers):,} list items, a sample with at most one a row counts)"
        if held := len(drawn) + len(skipped) - len(sample.wrong):
            note += f" ({held:,} answers that are held back anyway do not count)"
        part = dataclasses.replace(part, notes=(*part.notes, note))

    of_truths = np.array([probability_of(it.truth, it.item.answer) for it in drawn])
    is_new = split.sample(drawn).is_new
    cutoff = min(guarantees.cutoff(it, promise.max_error) for it in (of_truths, of_truths[is_new]))
    rows = [*fitting, *answers]
    unlisted = Counter(
        label for it in rows for label in it.labels if suspicion(it.item.answer, label) < cutoff
    )
    cutoffs = {label: least for label, _, least in _mostly_lost(rows, unlisted)}
    return dataclasses.replace(part, cutoff=cutoff, cutoffs=cutoffs | dict(part.guards))


def _with_recall(
    part: Calibrator, label: str, loss: Promise, answers: _Answers, split: Split
) -> Calibrator:
    """`loss` bounds the share of the label's rows that are accepted as something else."""
    own = [each for each in answers.certifying if label in each.labels]
    suspicions = np.array([suspicion(each.item.answer, label) for each in own])
    of_new = suspicions[split.sample(own).is_new]
    # A skipped row may be one that is lost, and does not count among those that are not.
    unknown = [suspicion(each.item.answer, label) for each in answers.skipped]
    least = min(
        guarantees.guard(np.append(it, unknown), loss.tolerated(len(it)))
        for it in (suspicions, of_new)
    )
    notes = list(part.notes)
    if len(of_new) < loss.rows_needed:
        more = (1.3 * loss.rows_needed / max(len(of_new), 1) - 1) * split.labelled
        notes.append(
            f"no answer without {label!r} is accepted: to promise a recall of "
            f"{(1 - loss.max_error) * 100:g}% takes {loss.rows_needed:,} such rows to certify on, "
            f"and there are {len(of_new):,}; {guarantees.label_more(more)}, or lower min_recall"
        )
    guards = {**part.guards, label: least} if math.isfinite(least) else part.guards
    # A record that lacks the field would lose the label too.
    return dataclasses.replace(part, guards=guards, notes=notes, if_absent=0.0)


def _keeping_labels(
    part: Calibrator, answers: Sequence[Labelled], has_recall: Collection[str]
) -> Calibrator:
    """With a guard for each label that would be mostly lost."""
    accepted = (each for each in answers if not part.reason(each.item))
    lost = Counter(label for it in accepted for label in it.labels - keys_given(it.item.answer))
    guards, notes = dict(part.guards), list(part.notes)
    for label, count, least in _mostly_lost(answers, lost):
        if label not in has_recall:
            guards[label] = least
            notes.append(
                f"{lost[label]:,} of the {count:,} rows with the label {label!r} would be "
                "accepted as something else, so rows that may have it are held back; "
                "to allow that loss, give the label a min_recall of 0"
            )
    return dataclasses.replace(part, guards=guards, notes=notes)


def _mostly_lost(
    answers: Sequence[Labelled], lost: Counter[str]
) -> Iterator[tuple[str, int, float]]:
    """Each such label, how many rows have it, and the probability that most of them reach."""
    for label in labels_of(answers):
        if lost[label] < 2:
            continue
        own = np.array([suspicion(it.item.answer, label) for it in answers if label in it.labels])
        if lost[label] > _MOSTLY * len(own):
            misses = Promise(_MOSTLY, guarantees.DEFAULT.confidence).tolerated(len(own))
            yield label, len(own), guarantees.guard(own, max(misses, 0))


def _with_rows(calibration: Calibration, split: Split, promise: Promise) -> Calibration:
    """With the least confidence at which a whole row is accepted.

    The thresholds of the parts were chosen on these same rows. So a row that only they hold back
    proves nothing, and yet counts against the promise if it is wrong.
    """

    def sampled(rows: Sequence[Row]) -> tuple[Sample, np.ndarray]:
        found, counted = [], []
        for row in rows:
            items = [each.item for each in row.written]
            held = {row.reason, *map(calibration._reason, items)} - {None}
            if held <= {reasons.UNSURE} and (confidence := calibration._row_confidence(items)):
                found.append((confidence, not row.is_right, row.number in split.new))
                counted.append(not held)
        return Sample.of(found), np.array(counted, bool)

    before, _ = sampled(split.typical)
    sample, counted = sampled([*split.certifying, *split.skipped])
    found, note = guarantees.threshold(before.confidences, sample, promise, counted), ""
    # If no row has all its answers accepted, their own notes say why.
    if found is None and counted.any():
        tested = Sample(*(column[counted | sample.wrong] for column in sample))
        note = guarantees.why_none(tested, promise, split.labelled)
    return dataclasses.replace(calibration, _row_threshold=found, _row_note=note)
