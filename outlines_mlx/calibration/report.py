"""`evaluate`, and the figures of its `Report`, each with a 95% interval."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..pictures import without_marks
from ..results.decision import plain
from ..results.forms import Presentable, as_text
from ..results.ranking import not_among
from . import intervals, reasons
from .extra import library
from .intervals import Estimate, wilson
from .items import Calibrated, Result, is_same, key_of
from .truths import Labelled, Numbered, Row, in_step, label, texts_by_row

ERROR_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)


class Verdict(NamedTuple):
    """One answer beside its truth. `covered` says whether `plausible` held the truth."""

    row: int
    name: str
    kind: str
    value: Any
    truth: Any
    confidence: float
    accepted: bool | None = None
    covered: bool | None = None
    reason: str | None = None

    @property
    def is_right(self) -> bool:
        return is_same(self.value, self.truth)

    @property
    def is_omitted(self) -> bool:
        return self.reason == reasons.LEFT_OUT


class Bin(NamedTuple):
    """The answers within a tenth of the range of confidence."""

    size: int
    confidence: float
    accuracy: Estimate


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report(Presentable):
    """How right some answers are. `report[name]` is that of one question or field.

    Print it, show it in a notebook, or write `to_html()` to a file. Each figure is computed once.
    """

    _verdicts: tuple[Verdict, ...] = ()
    # The inputs by row, to show beside the mistakes.
    _texts: Mapping[int, str] = dataclasses.field(default_factory=dict)
    # A verdict on each whole row, if rows are more than one answer.
    _wholes: tuple[Verdict, ...] = ()
    # How many rows or answers are in no figure, by what they are.
    left_out: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # If these answers chose the threshold: the error that they certified.
    _certified_error: float | None = None
    # The model that gave the labels, if one did. "Right" then means that it agrees.
    teacher: str | None = None
    # The answers to rows of the sample that were skipped. Their truths are None.
    _skipped: tuple[Verdict, ...] = ()

    @property
    def names(self) -> list[str]:
        return list(self._parts)

    def __getitem__(self, name: str) -> "Report":
        if name not in self._parts:
            raise not_among(name, self.names)
        return self._parts[name]

    @functools.cached_property
    def rows(self) -> "Report":
        """The report of whole rows. One is right if no answer in it is wrong or missing."""
        return self._about(self._wholes) if self._wholes else self

    @property
    def count(self) -> int:
        """How many answers were judged, with those that a record should have had."""
        return len(self._verdicts)

    @functools.cached_property
    def accuracy(self) -> Estimate:
        return wilson(self._right.mean(), self.count / self._effect)

    @functools.cached_property
    def precision(self) -> dict[Any, Estimate]:
        """By label or tag: the share of the answers that give it which are right to."""
        return self._by_label(lambda each, is_said, is_true: is_true if is_said else None)

    @functools.cached_property
    def recall(self) -> dict[Any, Estimate]:
        """By label or tag: the share of the rows that truly have it which get it."""
        return self._by_label(lambda each, is_said, is_true: is_said if is_true else None)

    @functools.cached_property
    def caught(self) -> dict[Any, Estimate]:
        """If calibrated, `recall` with the rows that are held back: what `min_recall` is about."""
        if self.accepted is None:
            return {}
        return self._by_label(
            lambda each, is_said, is_true: (is_said or not each.accepted) if is_true else None
        )

    @functools.cached_property
    def f1(self) -> dict[Any, Estimate]:
        """By label, or by tag. Empty for the fields of records."""
        # F1 is 2J / (1 + J), where J is the share of hits among hits, misses and false alarms.
        shares = self._by_label(lambda each, is_said, is_true: is_said and is_true)
        return {
            value: Estimate(*(2 * j / (1 + j) for j in (share, share.low, share.high)))
            for value, share in shares.items()
        }

    @functools.cached_property
    def calibration_error(self) -> Estimate:
        """The mean gap between confidence and accuracy, over ten bins of equal width (ECE)."""
        return intervals.calibration_error(*self._given, self._effect)

    @functools.cached_property
    def answerable(self) -> dict[float, Estimate]:
        """By error rate: the largest share that a threshold leaves here. It is no promise."""
        return intervals.answerable(*self._curve, self.count / self._effect, ERROR_RATES)

    @functools.cached_property
    def auroc(self) -> float | None:
        """How often a right answer has more confidence than a wrong one, if there are both."""
        confidences, right = self._given
        if len(set(right)) < 2:
            return None
        return float(library("sklearn.metrics").roc_auc_score(right, confidences))

    @functools.cached_property
    def accepted(self) -> Estimate | None:
        """The share of answers that were accepted. `None` unless they are calibrated."""
        return self._share_of(lambda each: each.accepted)

    @functools.cached_property
    def accepted_error(self) -> Estimate | None:
        """The share of the accepted answers that are wrong.

        Rows that chose a threshold were lucky, and their share is too low. For them this is
        Laplace's estimate, which choosing does not bias, and the upper end is the promise.
        """
        share = self._share_of(lambda each: not each.is_right if each.accepted else None)
        if share is None or self._certified_error is None:
            return share
        accepted = [each for each in self._verdicts if each.accepted]
        parts = len({each.name for each in accepted})
        value = (share * len(accepted) + parts) / (len(accepted) + 2 * parts)
        return Estimate(value, share.low, max(self._certified_error, value))

    @functools.cached_property
    def covered(self) -> Estimate | None:
        """The share of answers whose `plausible` values hold the truth."""
        return self._share_of(lambda each: each.covered)

    @functools.cached_property
    def reasons(self) -> Counter[str]:
        """How many answers were held back, or left out by the model, for each reason."""
        return Counter(each.reason for each in self._verdicts if each.reason)

    @functools.cached_property
    def confusion(self) -> Counter[tuple[Any, Any]]:
        """Counts by truth and answer, where an answer is one of some options."""
        self._check_one_question()
        own = (each for each in self._verdicts if each.kind not in ("tags", "field"))
        return Counter((each.truth, each.value) for each in own)

    @functools.cached_property
    def mistakes(self) -> list[Verdict]:
        """The most confident first. Each has `row`, `name`, `value`, `truth` and `confidence`."""
        wrong = (each for each in self._verdicts if not each.is_right)
        return sorted(wrong, key=lambda each: -each.confidence)

    def __str__(self) -> str:
        return as_text(self)

    def __repr__(self) -> str:
        if not self.count:
            return "Report(no answers)"
        shown = f"{self.count:,} answers, {self.accuracy:.1%} right"
        if self.accepted is not None:
            shown += f"; {self.accepted:.1%} accepted"
        if self.accepted_error is not None:
            shown += f", {self.accepted_error:.1%} of them wrong"
        if self.teacher:
            shown += f"; {self._provenance}"
        return f"Report({shown})"

    # For the views

    @property
    def _provenance(self) -> str | None:
        return provenance(self.teacher)

    def _about(self, verdicts: Iterable[Verdict]) -> "Report":
        return Report(tuple(verdicts), self._texts, (), {}, self._certified_error, self.teacher)

    @functools.cached_property
    def _parts(self) -> dict[str, "Report"]:
        parts: dict[str, list[Verdict]] = {}
        for each in self._verdicts:
            parts.setdefault(each.name, []).append(each)
        return {name: self._about(own) for name, own in parts.items()}

    @functools.cached_property
    def _right(self) -> np.ndarray:
        if not self._verdicts:
            raise ValueError("the report has no answers, as no rows were held out")
        return np.array([each.is_right for each in self._verdicts])

    @functools.cached_property
    def _confidences(self) -> np.ndarray:
        return np.array([each.confidence for each in self._verdicts])

    @functools.cached_property
    def _given(self) -> tuple[np.ndarray, np.ndarray]:
        """Confidence and rightness without what was left out, which would pass for well judged."""
        kept = np.array([not each.is_omitted for each in self._verdicts], bool)
        if not kept.any():
            return self._confidences, self._right
        return self._confidences[kept], self._right[kept]

    @functools.cached_property
    def _effect(self) -> float:
        return intervals.design_effect(self._right, np.array([it.row for it in self._verdicts]))

    @functools.cached_property
    def _questions(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self._verdicts if each.kind != "field"))

    def _check_one_question(self) -> None:
        if len(names := self._questions) > 1:
            raise ValueError(f"each question has labels of its own; ask report[{names[0]!r}]")

    def _share_of(self, flag_of: Callable[[Verdict], bool | None]) -> Estimate | None:
        """Among the answers that have a flag."""
        known = [(flag, it.row) for it in self._verdicts if (flag := flag_of(it)) is not None]
        if not known:
            return None
        flags, rows = np.array(known).T
        return wilson(flags.mean(), len(flags) / intervals.design_effect(flags, rows))

    def _by_label(
        self, flag_of: Callable[[Verdict, bool, bool], bool | None]
    ) -> dict[Any, Estimate]:
        """`flag_of` is told whether an answer gives the label, and whether its truth has it."""
        self._check_one_question()
        flags: dict[Any, list[bool]] = {}
        for each in self._verdicts:
            if each.kind == "field":
                continue
            said, true = (it if each.kind == "tags" else [it] for it in (each.value, each.truth))
            for value in dict.fromkeys([*true, *said]):
                if (flag := flag_of(each, value in said, value in true)) is not None:
                    flags.setdefault(value, []).append(flag)
        return {it: _share(flags[it]) for it in sorted(flags, key=key_of)}

    def _headlines(self) -> dict[str, Estimate]:
        wrong = "wrong" if self._certified_error is None else "expected wrong"
        figures = {
            "accuracy": self.accuracy,
            "calibration error": self.calibration_error,
            "accepted": self.accepted,
            f"{wrong} among accepted": self.accepted_error,
            "truth among plausible": self.covered,
        }
        return {name: figure for name, figure in figures.items() if figure is not None}

    def _label_figures(self) -> dict[str, dict[Any, Estimate]]:
        figures = {"precision": self.precision, "recall": self.recall, "caught": self.caught}
        return {name: figure for name, figure in figures.items() if figure} | {"F1": self.f1}

    @functools.cached_property
    def _bins(self) -> list[Bin]:
        confidences, right = self._given
        places = intervals.bin_of(confidences)
        return [
            Bin(int(own.sum()), float(confidences[own].mean()), _share(right[own], self._effect))
            for own in (places == place for place in np.unique(places))
        ]

    @functools.cached_property
    def _confused(self) -> list[tuple[Any, Any, int]]:
        """Each truth with an answer that it was taken for, and how often; the commonest first."""
        return [(*pair, n) for pair, n in self.confusion.most_common() if pair[0] != pair[1]]

    @functools.cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        """For each threshold, from the strictest: the share answered, and the error among it."""
        order = np.argsort(-self._confidences)
        # No threshold parts answers of the same confidence.
        counts = np.flatnonzero(np.diff(self._confidences[order], append=-1)) + 1
        return counts / self.count, 1 - np.cumsum(self._right[order])[counts - 1] / counts

    # Making and storing

    @classmethod
    def _of(cls, rows: Iterable[Row]) -> Self:
        verdicts, wholes, left_out = list[Verdict](), [], Counter[str]()
        for row in rows:
            verdicts += map(_verdict, row.written)
            accepted = None if row.accepted is None else False
            verdicts += (_verdict(each)._replace(accepted=accepted) for each in row.omitted)
            confidence = math.prod(each.item.answer.confidence for each in row.written)
            whole = Verdict(row.number, "", "field", True, row.is_right, confidence, row.accepted)
            wholes.append(whole._replace(reason=row.reason))
            left_out.update(f"answers to {part!r}, which has no labels" for part in row.unlabelled)
        are_single = [each.row for each in verdicts] == [each.row for each in wholes]
        return cls(tuple(verdicts), {}, () if are_single else tuple(wholes), dict(left_out))

    def _with_skipped(self, skipped: Sequence[Verdict]) -> Self:
        left_out = dict(self.left_out)
        if count := len({each.row for each in skipped}):
            left_out["rows that were skipped, and that the promise counts as wrong"] = count
        return dataclasses.replace(self, _skipped=tuple(skipped), left_out=left_out)

    def _to_stored(self, options: Mapping[str, Collection[str]]) -> dict[str, Any]:
        """Only options that all rows share are kept. Other values and keys are users' text."""

        def without_text(each: Verdict) -> Verdict:
            if options.get(each.name):
                return each
            name = each.name if each.name in options else "other fields"
            return each._replace(name=name, kind="field", value=True, truth=each.is_right)

        answers = plain([*map(without_text, self._verdicts)])
        of_labelling = {"skipped": plain(self._skipped), "teacher": self.teacher}
        return {"answers": answers, "rows": plain(self._wholes)} | {
            key: value for key, value in of_labelling.items() if value
        }

    @classmethod
    def _from_stored(cls, stored: Mapping[str, Any], certified_error: float) -> Self:
        verdicts, wholes = (tuple(Verdict(*it) for it in stored[k]) for k in ("answers", "rows"))
        report = cls(verdicts, {}, wholes, {}, certified_error, stored.get("teacher"))
        return report._with_skipped([Verdict(*each) for each in stored.get("skipped", ())])


def provenance(teacher: str | None) -> str | None:
    """What every view and file says of labels that a model gave."""
    return teacher and f"model-labelled by {teacher}, so right means that it agrees"


def evaluate(
    results: Iterable[Result | Calibrated | Exception | None],
    truths: Iterable[object],
    *,
    texts: Iterable[object] | None = None,
) -> Report:
    """Compare results, calibrated or not, with their truths. `texts` are shown beside mistakes.

    A row whose result is an exception or `None` is counted in `left_out`.
    """
    return evaluate_rows(in_step(results, truths, "results"), texts)


def evaluate_rows(
    pairs: Numbered, texts: Iterable[object] | None = None, left_out: Mapping[str, int] = {}
) -> Report:
    """`evaluate` for rows that have numbers of their own, of which some were `left_out` before."""
    library("scipy.stats")  # Now, and not when the report is first looked at.
    numbers, skipped = [], Counter(left_out)

    def with_results() -> Numbered:
        for number, (result, truth) in pairs:
            numbers.append(number)
            if result is None or isinstance(result, Exception):
                skipped["rows without a result" if result is None else "rows that failed"] += 1
            else:
                yield number, (result, truth)

    report = Report._of(label(with_results()))
    if not report.count:
        raise ValueError("there are no rows with a result and a label")
    shown = {
        row: without_marks(it, "[picture]") for row, it in texts_by_row(texts, numbers).items()
    }
    return dataclasses.replace(report, _texts=shown, left_out={**skipped, **report.left_out})


def _verdict(labelled: Labelled) -> Verdict:
    row, item, truth = labelled
    answer, covered = item.answer, None
    if answer.plausible is not None and (truth is not None or answer.kind != "tags"):
        right = truth if answer.kind == "tags" else [truth]
        covered = all(any(is_same(it, each) for it in answer.plausible) for each in right)
    elif answer.kind == "field" and answer.accepted is not None:
        covered = True  # Nothing is ruled out.
    figures = answer.confidence, answer.accepted, covered, answer.reason
    return Verdict(row, item.part, answer.kind, answer.value, truth, *figures)


def _share(flags: Sequence[bool] | np.ndarray, effect: float = 1.0) -> Estimate:
    return wilson(float(np.mean(flags)), len(flags) / effect)
