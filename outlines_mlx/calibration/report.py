"""`evaluate`, and the figures of its `Report`, each with a 95% interval."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..pictures import without_marks
from ..questions import input_text
from ..results import html
from ..results.decision import plain
from ..results.ranking import not_among
from .extra import library
from .items import Calibrated, Result, key_of
from .truths import Labelled, is_missing, is_same, label, paired

ERROR_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
_BINS = 10
_RESAMPLES = 500


class Estimate(float):
    """A figure, with the `low` and `high` ends of its 95% interval."""

    low: float
    high: float

    def __new__(cls, value: float, low: float, high: float) -> Self:
        estimate = super().__new__(cls, value)
        estimate.low, estimate.high = float(low), float(high)
        return estimate

    def __getnewargs__(self) -> tuple[float, float, float]:  # type: ignore[override]
        return float(self), self.low, self.high

    def __repr__(self) -> str:
        return f"{self:.3f} ({self.low:.3f} to {self.high:.3f})"


class Verdict(NamedTuple):
    """One answer beside its truth. `covered` says whether `plausible` held the truth."""

    row: int
    name: str
    kind: str
    value: Any
    truth: Any
    confidence: float
    accepted: bool | None
    covered: bool | None

    @property
    def is_right(self) -> bool:
        return is_same(self.value, self.truth)


class Bin(NamedTuple):
    """The answers within a tenth of the range of confidence."""

    size: int
    confidence: float
    accuracy: Estimate


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Report:
    """How right some answers are. `report[name]` is that of one question or field.

    Print it, show it in a notebook, or write `to_html()` to a file.
    """

    _verdicts: tuple[Verdict, ...] = ()
    # The inputs by row, to show beside the mistakes.
    _texts: Mapping[int, str] = dataclasses.field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self._verdicts))

    def __getitem__(self, name: str) -> "Report":
        if not (own := tuple(each for each in self._verdicts if each.name == name)):
            raise not_among(name, self.names)
        return Report(own, self._texts)

    @property
    def count(self) -> int:
        """How many answers were judged."""
        return len(self._verdicts)

    @functools.cached_property
    def accuracy(self) -> Estimate:
        return _share_by_row(self._right, self._rows)

    @functools.cached_property
    def f1(self) -> dict[Any, Estimate]:
        """By label, or by tag. Empty for the fields of records."""
        self._check_one_question()
        hits: dict[Any, list[bool]] = {}
        for each in self._verdicts:
            if each.kind != "field":
                said, right = (it if each.kind == "tags" else [it] for it in each[3:5])
                for value in dict.fromkeys([*right, *said]):
                    hits.setdefault(value, []).append(value in said and value in right)
        # F1 is 2J / (1 + J), where J is the share of hits among hits, misses and false alarms.
        shares = {value: _share(hits[value]) for value in sorted(hits, key=key_of)}
        return {
            value: Estimate(*(2 * j / (1 + j) for j in (share, share.low, share.high)))
            for value, share in shares.items()
        }

    @functools.cached_property
    def calibration_error(self) -> Estimate:
        """The mean gap between confidence and accuracy, over ten bins of equal width (ECE)."""
        return self._bootstrapped(_calibration_error)

    @functools.cached_property
    def answerable(self) -> dict[float, Estimate]:
        """By error rate: the largest share that a threshold leaves here. It is no promise."""
        return {
            rate: self._bootstrapped(functools.partial(_answerable, rate=rate))
            for rate in ERROR_RATES
        }

    @property
    def auroc(self) -> float | None:
        """How often a right answer has more confidence than a wrong one, if there are both."""
        if len(set(self._right)) < 2:
            return None
        return float(library("sklearn.metrics").roc_auc_score(self._right, self._confidences))

    @functools.cached_property
    def accepted(self) -> Estimate | None:
        """The share of answers that were accepted. `None` unless they are calibrated."""
        return self._share_of(lambda each: each.accepted)

    @functools.cached_property
    def accepted_error(self) -> Estimate | None:
        """The share of the accepted answers that are wrong."""
        return self._share_of(lambda each: not each.is_right if each.accepted else None)

    @functools.cached_property
    def covered(self) -> Estimate | None:
        """The share of answers whose `plausible` values hold the truth."""
        return self._share_of(lambda each: each.covered)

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

    def to_dict(self) -> dict[str, Any]:
        """The figures as JSON data, and with several questions or fields also their `parts`."""

        def data(figure: Any) -> Any:
            if isinstance(figure, dict):
                return {key_of(key): data(each) for key, each in figure.items()}
            is_estimate = isinstance(figure, Estimate)
            return {"value": float(figure), **vars(figure)} if is_estimate else figure

        names = [name for name in _FIGURES if name != "f1" or len(self._questions) < 2]
        figures = {name: data(getattr(self, name)) for name in names if self.count}
        parts = {name: self[name].to_dict() for name in self.names if len(self.names) > 1}
        return {"count": self.count, **figures, **({"parts": parts} if parts else {})}

    def to_html(self) -> str:
        """A stand-alone page of the figures and their charts."""
        return html.page(self._repr_html_())

    def _repr_html_(self) -> str:
        from .report_html import view

        return view(self)

    def __str__(self) -> str:
        from .report_text import view

        return view(self)

    def __repr__(self) -> str:
        if not self.count:
            return "Report(no answers)"
        shown = f"{self.count:,} answers, {self.accuracy:.1%} right"
        if self.accepted is not None:
            shown += f"; {self.accepted:.1%} accepted"
        if self.accepted_error is not None:
            shown += f", {self.accepted_error:.1%} of them wrong"
        return f"Report({shown})"

    # For the views

    @functools.cached_property
    def _right(self) -> np.ndarray:
        if not self._verdicts:
            raise ValueError("the report has no answers, as no rows were held out")
        return np.array([each.is_right for each in self._verdicts])

    @functools.cached_property
    def _confidences(self) -> np.ndarray:
        return np.array([each.confidence for each in self._verdicts])

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        return np.array([each.row for each in self._verdicts])

    @property
    def _questions(self) -> list[str]:
        return list(dict.fromkeys(each.name for each in self._verdicts if each.kind != "field"))

    def _check_one_question(self) -> None:
        if len(names := self._questions) > 1:
            raise ValueError(f"each question has labels of its own; ask report[{names[0]!r}]")

    def _share_of(self, flag_of: Callable[[Verdict], bool | None]) -> Estimate | None:
        """Among the answers that have a flag."""
        flags = list(map(flag_of, self._verdicts))
        known = [place for place, flag in enumerate(flags) if flag is not None]
        if not known:
            return None
        return _share_by_row(np.array([flags[place] for place in known]), self._rows[known])

    def _headlines(self) -> dict[str, Estimate]:
        figures = {
            "accuracy": self.accuracy,
            "calibration error": self.calibration_error,
            "accepted": self.accepted,
            "wrong among accepted": self.accepted_error,
            "truth among plausible": self.covered,
        }
        return {name: figure for name, figure in figures.items() if figure is not None}

    @functools.cached_property
    def _bins(self) -> list[Bin]:
        places = _bin_of(self._confidences)
        return [
            Bin(int(own.sum()), float(self._confidences[own].mean()), _share(self._right[own]))
            for own in (places == place for place in np.unique(places))
        ]

    @property
    def _confused(self) -> list[tuple[Any, Any, int]]:
        """Each truth with an answer that it was taken for, and how often; the commonest first."""
        return [(*pair, n) for pair, n in self.confusion.most_common() if pair[0] != pair[1]]

    @functools.cached_property
    def _curve(self) -> tuple[np.ndarray, np.ndarray]:
        return _curve(self._confidences, self._right)

    def _bootstrapped(self, figure: Callable[[np.ndarray, np.ndarray], float]) -> Estimate:
        return _bootstrapped(lambda at: figure(self._confidences[at], self._right[at]), self._rows)

    # Making and storing

    @classmethod
    def _of(cls, rows: Iterable[Labelled], texts: Mapping[int, str]) -> Self:
        return cls(tuple(map(_verdict, rows)), texts)

    def _to_rows(self) -> list[list[Any]]:
        """What fields hold comes from users' texts, so only whether it was right is kept."""
        return [
            plain(each._replace(value=True, truth=each.is_right) if each.kind == "field" else each)
            for each in self._verdicts
        ]

    @classmethod
    def _from_rows(cls, rows: Iterable[Sequence[Any]]) -> Self:
        return cls(tuple(Verdict(*row) for row in rows))


_FIGURES = (
    *("accuracy", "f1", "calibration_error", "auroc", "answerable"),
    *("accepted", "accepted_error", "covered"),
)


def evaluate(
    results: Iterable[Result | Calibrated],
    truths: Iterable[object],
    *,
    texts: Iterable[object] | None = None,
) -> Report:
    """Compare results, calibrated or not, with their truths. `texts` are shown beside mistakes."""
    library("scipy.stats")  # Now, and not when the report is first looked at.
    pairs = paired(results, truths, "results")
    inputs = {} if texts is None else paired(texts, list(pairs), "texts")
    shown = {
        row: without_marks(input_text(given), "[picture]")
        for row, (given, _) in inputs.items()
        if not is_missing(given)
    }
    return Report._of(label(pairs)[1], shown)


def _verdict(labelled: Labelled) -> Verdict:
    row, (_, part, answer, _), truth = labelled
    covered = None
    if answer.accepted is not None:
        right = truth if answer.kind == "tags" else [truth]
        kept = answer.plausible  # None rules out nothing.
        covered = kept is None or all(any(is_same(it, each) for it in kept) for each in right)
    figures = answer.confidence, answer.accepted, covered
    return Verdict(row, part, answer.kind, answer.value, truth, *figures)


def _share(flags: Sequence[bool] | np.ndarray) -> Estimate:
    test = library("scipy.stats").binomtest(int(np.sum(flags)), len(flags))
    return Estimate(test.statistic, *test.proportion_ci(method="wilson"))


def _share_by_row(flags: np.ndarray, rows: np.ndarray) -> Estimate:
    """Wilson's interval is too narrow where the answers of a row go wrong together."""
    share = _share(flags)
    if len(np.unique(rows)) == len(rows):
        return share
    by_row = _bootstrapped(lambda at: flags[at].mean(), rows)
    return Estimate(share, min(share.low, by_row.low), max(share.high, by_row.high))


def _bootstrapped(figure: Callable[[np.ndarray], float], rows: np.ndarray) -> Estimate:
    """`figure` takes the places of some answers. Rows are drawn, each with all its answers."""
    places, (distinct, owners) = np.arange(len(rows)), np.unique(rows, return_inverse=True)
    value = figure(places)
    if len(distinct) < 2:
        return Estimate(value, 0, 1)

    def of_rows(drawn: np.ndarray) -> float:
        times = np.bincount(drawn.astype(int), minlength=len(distinct))
        return figure(np.repeat(places, times[owners]))

    bootstrap, sample = library("scipy.stats").bootstrap, (np.arange(len(distinct)),)
    found = bootstrap(sample, of_rows, n_resamples=_RESAMPLES, batch=10, method="percentile", rng=0)
    low, high = found.confidence_interval
    return Estimate(value, min(low, value), max(high, value))


def _bin_of(confidences: np.ndarray) -> np.ndarray:
    return np.minimum((confidences * _BINS).astype(int), _BINS - 1)


def _calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    gaps = np.bincount(_bin_of(confidences), weights=confidences - right)
    return float(np.abs(gaps).sum() / len(right))


def _curve(confidences: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each threshold, from the strictest: the share answered, and the error among it."""
    order = np.argsort(-confidences)
    # No threshold parts answers of the same confidence.
    counts = np.flatnonzero(np.diff(confidences[order], append=-1)) + 1
    return counts / len(right), 1 - np.cumsum(right[order])[counts - 1] / counts


def _answerable(confidences: np.ndarray, right: np.ndarray, rate: float) -> float:
    shares, errors = _curve(confidences, right)
    return float(shares[errors <= rate + 1e-12].max(initial=0))
