"""From unlabelled texts to a certified decider: which rows to label, and what they prove.

Half of the rows may teach, and the head picks among them. The other half is labelled in its random
order, teaches nothing, and alone certifies. `calibration.checks` says when, and why that is sound.
"""

import dataclasses
import functools
import itertools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..calibration import Calibration, Estimate, Report, checks
from ..calibration.certifying import Split, certify, with_report
from ..calibration.extra import library
from ..calibration.guarantees import Promise
from ..calibration.intervals import wilson
from ..calibration.items import key_of
from ..calibration.recall import MinRecall, Recalls, recalls_of
from ..calibration.report import provenance
from ..calibration.shares import Correction, keys_in
from ..calibration.stored import PathLike
from ..calibration.truths import by_name, naming_row
from ..engine.protocol import Feature
from ..errors import warn
from ..options import is_integer
from ..questions import Input, Question
from ..results.decision import plain
from ..runtime import Runtime
from ..tasks import Decide
from . import journal
from .decider import Decider, SavedTask
from .encoder import Encoder
from .familiarity import Familiarity
from .ledger import Ledger, Taught
from .outlook import Forecast, Outlook, has_enough
from .pool import Pool, draw
from .reading import Reader, ShowProgress, rows_in, show_bar
from .student import Student
from .task import FittedDecide

# The features of every text stay in memory, so there are fewer than `fit` tries.
_LAYERS_TRIED = 5
_FEWEST_TO_TEACH = 8
# So many rows stand for the traffic, without their labels.
_TYPICAL_ROWS = 400
# More labels are worth asking for if they would have this much more of the rows accepted.
_WORTHWHILE = 0.05


class Labelling:
    """`Model.labelling` makes one. Label the rows of `next`, `add` them, and stop when you like."""

    def __init__(self, pool: Pool, settings: journal.Entry) -> None:
        self._pool, self._settings, self._task = pool, settings, pool.reader.task
        self._promise = Promise.of(settings["max_error"], settings["confidence"])
        self._of_a_question = self._promise.shared_by(len(self._task.questions))
        options = max(len(each.options) for each in self._task.questions.values())
        is_first = np.isin(pool.teaching, pool.candidates).tolist()
        planned = checks.plan(self._of_a_question, options, is_first, len(pool.sample))
        self._ledger = Ledger(pool, planned)
        # If there is one, each event is added to this file at once.
        self._path: Path | None = None
        self._fit_familiarity = functools.cache(self._familiarity)
        self._latest: Student | None = None
        self._certified: dict[checks.Check, tuple[object, Student, Calibration]] = {}

    def next(self, count: int = 20) -> list[int]:
        """The rows to label now. They come again until they are added or skipped."""
        if not is_integer(count) or count < 1:
            raise ValueError(f"count must be a positive integer, not {count!r}")
        while True:
            rows = list(itertools.islice(self._ledger.wanted(), count))
            if not (missing := rows.count(None)):
                return [row for row in rows if row is not None]
            # A text that the sample has too is not passed over, or the head would depend on it.
            free = [row for row in self._pool.candidates if row not in self._ledger.picked]
            student = self._student(self._ledger.taught)
            self._record({"picked": student.pick(free, missing) if student else free[:missing]})

    def add(self, truths: Mapping[int, object]) -> None:
        """A truth for each row, as in `Model.fit`. It replaces any that the row had."""
        if not hasattr(truths, "items"):
            raise TypeError(f"truths must be a dict by row, not {type(truths).__name__}")
        names, answers = list(self._task.questions), []
        for row, truth in truths.items():
            with naming_row(row):
                own = self._ledger.own(dict(zip(names, by_name(truth, names), strict=True)))
                answers.append([self._row(row), {name: plain(it) for name, it in own.items()}])
        self._record({"answers": answers})

    def skip(self, row: int) -> None:
        """If the row is of the random sample, it counts as answered wrongly until it is added."""
        self._record({"answers": [[self._row(row), None]]})

    def undo(self) -> int | None:
        """Take back the latest label or skip, and return its row."""
        if not self._ledger.history:
            return None
        row, _ = self._ledger.history[-1]
        self._record({"undone": row})
        return row

    @property
    def labels(self) -> dict[int, dict[str, Any]]:
        """By row. They are no random sample, so they must not certify in `Model.fit`."""
        return {row: dict(truths) for row, truths in self._ledger.given.items() if truths}

    def guess(self, row: int) -> dict[str, Any] | None:
        """The head's answers, but not for a text that may certify: they would sway its label."""
        place = self._pool.place.get(self._row(row))
        if not self._latest or place is None or place in self._pool.places(self._pool.sample):
            return None
        return self._latest.answers([row])[0][0]

    @property
    def accuracy(self) -> Estimate | None:
        """The share of the random sample's rows that the head now answers rightly."""
        student = self._student(self._ledger.taught)
        rows = list(filter(self._ledger.truths, self._ledger.sample))
        if not (student and rows):
            return None
        return wilson(1 - self._judged(student, rows)[1].mean(), len(rows))

    @property
    def accepted(self) -> float:
        """About what share of the rows `decider()` would accept."""
        best = self._best()
        return _accepted(best[1])[0] if best else 0.0

    @property
    def outlook(self) -> Outlook | None:
        """The fewest more labels that should have more rows accepted. `None` if none would."""
        ledger, pool, accepted = self._ledger, self._pool, self.accepted
        if not (student := self._student(ledger.taught)):
            return None
        _, typical = student.answers(pool.sample[-_TYPICAL_ROWS:])
        forecast = Forecast(typical, *self._judged(student, ledger.sample), len(student.taught))
        recalls = self._settings["min_recall"]
        shares = self._shares(student) if recalls else {}
        # Once most rows are accepted, the rest is not worth many times the labels.
        for check in ledger.upcoming[:2] if accepted > 0.5 else ledger.upcoming:
            texts = len(pool.distinct(pool.sample[: check.sample]))
            counts = {n: {k: it * texts for k, it in own.items()} for n, own in shares.items()}
            likely = forecast.accepted(check, texts, self._of_a_question)
            if likely >= accepted + _WORTHWHILE and has_enough(
                check, counts, recalls, self._promise
            ):
                return Outlook(ledger.cost(check), likely)
        return None

    def shares(self) -> dict[str, dict[Any, Estimate]]:
        """By question and value, the share of all the texts that truly have it."""
        shares = self._shares(self._current())
        return {
            name: {value: shares[name][key_of(value)] for value in question.options}
            for name, question in self._task.questions.items()
        }

    def decider(self) -> Decider:
        """The certified one that accepts most, or else the latest head, which accepts nothing."""
        if best := self._best():
            student, calibration = best
        else:
            student = self._current()
            note = f"nothing is accepted yet: {self._advice()}"
            parts = {n: dataclasses.replace(it, notes=[note]) for n, it in student.parts.items()}
            calibration = Calibration(
                *self._promise, Report(), "decision", parts, self._task.origin
            )
            split = self._split(student, self._ledger.sample)
            calibration = with_report(calibration, split.scaled(parts))
        for note in calibration.notes:
            warn(note)
        reader = self._pool.reader
        task = FittedDecide(self._task, student.heads, [], student.familiarity_test, reader.encoder)
        report = dataclasses.replace(calibration.report, teacher=self._settings["teacher"])
        task.calibration = dataclasses.replace(calibration, report=report)
        return Decider(task, reader.asked, self._pool.texts)

    def save(self, path: PathLike) -> None:
        """For `Model.load_labelling`. It holds the texts, and `PATH.features` what was read."""
        path = Path(path).expanduser()
        journal.write(path, [self._settings, *self._ledger.events])
        self._pool.save(journal.features_path(path))

    def __str__(self) -> str:
        labels, accuracy = len(self.labels), self.accuracy
        said = [f"{labels:,} labels"]
        if skipped := len(self._ledger.given) - labels:
            said.append(f"{skipped:,} skipped")
        if accuracy is not None:
            said.append(f"accuracy {accuracy:.0%} ({accuracy.low:.0%} to {accuracy.high:.0%})")
        promise = f"at most {self._promise.max_error * 100:g}% wrong"
        said.append(f"{self.accepted:.0%} accepted, with {promise}")
        return "; ".join(
            filter(None, [*said, self._advice(), provenance(self._settings["teacher"])])
        )

    def __repr__(self) -> str:
        return f"Labelling({self})"

    @property
    def _to_next_check(self) -> int | None:
        return next(map(self._ledger.cost, self._ledger.upcoming), None)

    def _advice(self) -> str:
        if outlook := self.outlook:
            return f"about {outlook.labels:,} more labels should accept {outlook.accepted:.0%}"
        if not (cost := self._to_next_check):
            return "no more labels can certify"
        if self.accepted:
            return f"more labels would add little (the next check takes {cost:,})"
        needs = f"the promise needs at least {cost:,} more labels"
        if self._ledger.made:
            needs += ", and looks out of reach: allow a larger error, or try an encoder"
        return needs

    def _row(self, row: Any) -> int:
        if not 0 <= operator.index(row) < self._settings["rows"]:
            raise ValueError(f"there is no such row among {self._settings['rows']:,}, from 0")
        return int(row)

    def _record(self, event: journal.Entry) -> None:
        if self._path:
            journal.append(self._path, event)
        self._ledger.record(event)

    def _student(self, taught: Taught) -> Student | None:
        if len(taught) < _FEWEST_TO_TEACH:
            return None
        if not self._latest or self._latest.taught != taught:
            self._latest = Student(self._pool, taught, self._fit_familiarity)
        return self._latest

    def _current(self) -> Student:
        if student := self._student(self._ledger.taught):
            return student
        raise ValueError("too few rows have taught the head; label the next 20")

    def _familiarity(self, features: tuple[Feature, ...]) -> Familiarity:
        places = self._pool.places(self._pool.candidates[:_TYPICAL_ROWS])
        return Familiarity.fitted(features, rows_in(self._pool.states, features, places))

    def _judged(self, student: Student, rows: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Each row's confidence, and whether it is wrong or skipped."""
        answers, confidences = student.answers(rows)
        truths = map(self._ledger.truths, rows)
        return confidences, np.array(list(map(operator.ne, answers, truths)), bool)

    def _split(self, student: Student, sample: Sequence[int]) -> Split:
        pool, truths = self._pool, {row: self._ledger.truths(row) for row in sample}
        rows = student.rows(truths)
        seen = {*pool.places(student.taught), *itertools.chain(*pool.hint_places.values())}
        others = [*pool.teaching, *pool.sample[len(sample) :]][-_TYPICAL_ROWS:]
        return Split(
            [],  # The teaching rows are the doubtful ones, and would hide a label that is lost.
            [row for row in rows if truths[row.number]],
            {row for row in pool.distinct(sample) if pool.place[row] not in seen},
            len(student.taught) + len(sample),
            skipped=[row for row in rows if not truths[row.number]],
            unlabelled=student.rows(dict.fromkeys(others)),
        )

    def _best(self) -> tuple[Student, Calibration] | None:
        for check, taught in self._ledger.made.items():
            sample = self._pool.sample[: check.sample]
            truths = list(map(self._ledger.truths, sample))
            known = self._certified.get(check)
            if known and known[0] == truths:
                continue
            if student := known[1] if known else self._student(taught):
                split, recalls = self._split(student, sample), self._settings["min_recall"]
                terms = self._promise, recalls, self._task.origin, check.risk_share
                calibration = certify("decision", student.parts, split, *terms, tell=lambda _: None)
                self._certified[check] = truths, student, calibration
        passed = [each[1:] for each in self._certified.values() if any(_accepted(each[2]))]
        return max(reversed(passed), key=lambda each: _accepted(each[1]), default=None)

    def _shares(self, student: Student) -> dict[str, dict[str, Estimate]]:
        """The head's answers count for the half that it has not learnt from."""
        ledger, total, shares = self._ledger, self._settings["usable"], {}
        answers, _ = student.answers(self._pool.sample)
        sample = list(zip(answers, map(ledger.truths, ledger.sample), strict=False))
        known = list(filter(None, map(ledger.truths, self._pool.texts)))
        for name, question in self._task.questions.items():
            said, hits = (
                Counter(key for each in rows for key in keys_in(each[name]))
                for rows in (answers, known)
            )
            correction = Correction((it[name], truths and truths[name]) for it, truths in sample)
            found = correction.shares([*map(key_of, question.options)], said, len(answers), total)
            # What is labelled is known.
            shares[name] = {
                key: _within(it, hits[key] / total, (hits[key] + total - len(known)) / total)
                for key, it in found.items()
            }
        return shares


def _within(share: Estimate, least: float, most: float) -> Estimate:
    return Estimate(*np.clip([share, share.low, share.high], least, most))


def _accepted(calibration: Calibration) -> tuple[float, float]:
    """The shares of whole rows and of single answers."""
    report = calibration.report
    return float(report.rows.accepted or 0), float(report.accepted or 0)


def begin_labelling(
    task: Decide,
    inputs: Sequence[Input],
    promise: Promise,
    min_recall: MinRecall | None = None,
    encoder: PathLike | None = None,
    teacher: str | None = None,
    seed: int = 0,
    show: ShowProgress = show_bar,
    kept_in: Path | None = None,
    **noted: object,
) -> Labelling:
    """If it is `kept_in` a file, all that is read, answered or `noted` goes there at once."""
    library("sklearn.linear_model")  # Before any row is read.
    if not is_integer(seed):
        raise ValueError(f"seed must be an integer, not {seed!r}")
    if not isinstance(teacher, str | None):
        raise TypeError(f"teacher is the name of a model, not {type(teacher).__name__}")
    recalls = recalls_of(min_recall, {name: it.options for name, it in task.questions.items()})
    reader = Reader(task, None if encoder is None else Encoder(encoder), _LAYERS_TRIED)
    texts, usable = draw(task, inputs, int(seed))
    settings = {
        **journal.HEADER,
        **({"labels": provenance(teacher)} if teacher else {}),
        **SavedTask.to_dict(task),
        **promise._asdict(),
        **noted,
        "made_with": task.origin,
        "min_recall": recalls,
        "encoder": reader.encoder and reader.encoder.to_dict(),
        "teacher": teacher,
        "rows": len(inputs),
        "usable": usable,
        "texts": list(texts.items()),
    }
    labelling = Labelling(pool := Pool(reader, texts), settings)
    if kept_in:
        journal.append(kept_in, settings)
        labelling._path = kept_in
    pool.read(show, kept_in and journal.features_path(kept_in))
    return labelling


def revise_labelling(
    path: Path, promise: Promise, recalls: Recalls, encoder: PathLike | None, **noted: object
) -> None:
    """When it is next loaded, its labels fall under these terms as if they had from the start."""
    named = None if encoder is None else Encoder(encoder).to_dict()
    terms = {**promise._asdict(), **noted, "min_recall": recalls, "encoder": named}
    journal.append(path, {"revised": terms})


def load_labelling(
    model: Runtime,
    path: PathLike,
    questions: Mapping[str, Question] | None = None,
    show: ShowProgress = show_bar,
) -> Labelling:
    library("sklearn.linear_model")
    path = Path(path).expanduser()
    settings, events = journal.read(path)
    with journal.blamed(path):
        saved, origin = SavedTask.from_dict(settings), settings["made_with"]
    task = saved.task(model, questions, origin, path)
    with journal.blamed(path):
        encoder = settings["encoder"] and Encoder.from_dict(settings["encoder"])
        pool = Pool(Reader(task, encoder, _LAYERS_TRIED), dict(settings["texts"]))
        labelling = Labelling(pool, settings)
        for event in events:
            labelling._record(event)
    pool.read(show, journal.features_path(path))
    return labelling
