"""Noticing that a job's rows, as a whole, no longer look like the labelled ones.

What the model made of both is compared, which takes no labels (black box shift detection; Lipton,
Wang and Smola, 2018). Each of a few shares has a two-sample G-test, with Bonferroni's correction.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from . import guarantees, reasons
from .intervals import Estimate
from .items import Calibrated, items_of
from .report import Report, Verdict
from .shares import Correction, keys_in

# It bounds the p-values by Chernoff's inequality, so false notices are several times rarer.
_LEVEL = 0.05
# A smaller change is not worth a notice, however many rows show it.
_LEAST_CHANGE = 0.05
_UNFAMILIAR = "are unlike the texts that were learnt from"


class Drift:
    """Keeps a few counts of the calibrated results that it is given, however many they are."""

    def __init__(self, labelled: Report, options: Mapping[str, Collection[str]]) -> None:
        self._options, self._report = options, labelled
        self._said = {name: Counter[str]() for name, keys in options.items() if keys}
        self._low = {
            name: guarantees.just_below(np.quantile(labelled[name]._given[0], 0.25))
            for name in labelled.names
            if name in options
        }
        rows: dict[int, list[Verdict]] = {}
        for each in labelled._verdicts:
            if not each.is_omitted:
                rows.setdefault(each.row, []).append(each)
        self._before = Counter(
            sign
            for row in rows.values()
            for sign in self._signs((it.name, it.value, it.confidence, it.reason) for it in row)
        )
        self._labelled, self._rows, self._now = len(rows), 0, Counter[str]()

    def add(self, result: Calibrated) -> None:
        """One row of the job, as `apply` or a decider gave it."""
        answers = [(item.part, item.answer) for item in items_of(result)]
        if any(answer.accepted is None for _, answer in answers):
            raise ValueError("the result is not calibrated; pass what apply or a decider gave")
        self._now.update(self._signs((n, it.value, it.confidence, it.reason) for n, it in answers))
        self._rows += 1
        for name, answer in answers:
            if name in self._said:
                self._said[name].update(keys_in(answer.value))

    @property
    def shares(self) -> dict[str, dict[str, Estimate]]:
        """By question and option, the share of the rows so far that truly have it.

        The labelled rows say how the model errs, so after a `notice` there are none.
        """
        if self.notice or not (self._rows and self._labelled):
            return {}
        sample, shares = [*self._report._verdicts, *self._report._skipped], {}
        for name, said in self._said.items():
            correction = Correction((it.value, it.truth) for it in sample if it.name == name)
            shares[name] = correction.shares(self._options[name], said, self._rows)
        return shares

    @property
    def notice(self) -> str | None:
        """A sentence if the rows so far differ from the labelled ones, and else `None`."""
        if not (self._rows and self._labelled):
            return None
        evidence = {}
        for sign in sorted({*self._before, *self._now}):
            change = self._now[sign] / self._rows - self._before[sign] / self._labelled
            # More confidence does no harm, but another mix of labels may.
            if (abs(change) if sign.startswith("get ") else change) >= _LEAST_CHANGE:
                evidence[sign] = _evidence(
                    (self._now[sign], self._rows), (self._before[sign], self._labelled)
                )
        tests = 1 + sum(1 + 2 * len(labels) for labels in self._options.values())
        if max(evidence.values(), default=0) < math.log(tests / _LEVEL):
            return None
        sign = max(evidence, key=evidence.__getitem__)
        return (
            f"these rows no longer look like the labelled ones: {self._now[sign] / self._rows:.0%} "
            f"of them {sign}, against {self._before[sign] / self._labelled:.0%} then. The promise "
            "may not hold for them; label a random sample of them, and certify again"
        )

    def _signs(self, answers: Iterable[tuple[str, object, float, str | None]]) -> set[str]:
        """What is true of a row, in words that follow "they"."""
        signs = set()
        for name, value, confidence, reason in answers:
            where = f" for {name!r}" if name else ""
            if reason == reasons.UNFAMILIAR:
                signs.add(_UNFAMILIAR)
            if confidence < self._low.get(name, 0):
                signs.add(f"have a low confidence{where}")
            for key in keys_in(value):
                if key in self._options.get(name, ()):
                    signs.add(f"get {key!r}{where}")
        return signs


def _evidence(*samples: tuple[int, int]) -> float:
    """The log of the likelihood ratio against one share for all these (hits, rows)."""

    def log_likelihood(hits: int, rows: int) -> float:
        return sum(count * math.log(count / rows) for count in (hits, rows - hits) if count)

    pooled = log_likelihood(*map(sum, zip(*samples, strict=True)))
    return sum(log_likelihood(*each) for each in samples) - pooled
