"""`choice`: rank labels, abstain, and compare with the true ones."""

from __future__ import annotations

import argparse
import math
import sys
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...options import RankOptions
from ...origins import Settings, difference
from ...results import Ranking
from ...results.decision import plain
from ...results.ranking import coverage_warning, full_coverage
from .. import made_with, migration
from ..console import say
from ..display import Screen, print_rows
from ..errors import CommandError, UsageError, spoken
from ..readers.records import Cells, fold, text_in
from ..readers.small_files import read_choices, read_prior
from .base import Command, Result, verdict_on

if TYPE_CHECKING:
    from ...model import Model
    from ...tasks import Task

_UNKNOWN = "not a choice"


class ChoiceCommand(Command):
    accepted = RankOptions
    calibrates = "answer"
    last_columns: tuple[str, ...] = ("coverage", "warning", "guess")

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.choices: list[str] = args.choice or read_choices(args.choices_file)
        if len(self.choices) < 2:
            raise UsageError(f"there is only one choice, {self.choices[0]!r:.60}; give two or more")
        self._exact = set(self.choices)
        self._by_folded = {fold(choice): choice for choice in self.choices}
        self._prior_made_with: Settings = {}
        if args.prior not in (None, "batch"):
            path = Path(args.prior).expanduser()
            self.options["prior"], self._prior_made_with = read_prior(path, self.choices)
        self.settings |= {
            "top": args.top,
            "min_probability": args.min_probability,
            "prior": self.options.get("prior", args.prior),
            "label_column": args.label_column,
        }
        known = self.calibration._parts[""].options if self.calibration else ()
        if known and (other := self._exact.symmetric_difference(known)):
            raise CommandError(
                f"{args.calibration} was made for other options; only one list has {min(other)!r}"
            )
        places = range(2, min(args.top or 1, len(self.choices)) + 1)
        others = [f"{name}_{place}" for place in places for name in ("label", "probability")]
        self.columns = ["label", "probability", *others]
        if args.label_column:
            self.columns.append("correct")
        if self.calibration:
            self.columns += ["accepted", "plausible"]
            self.last_columns += ("reason",)

    def resume(self, earlier: Settings, prior: dict[str, float] | None) -> None:
        if prior and self.args.prior == "batch" and prior.keys() == self._exact:
            self.options["prior"] = prior

    def build(self, options: dict[str, Any]) -> Task[Ranking]:
        from ...tasks import Rank

        return Rank(self.model, self.choices, **options)

    def prepare(self, model: Model) -> None:
        super().prepare(model)
        # Scores on another scale would skew every ranking without a sign.
        then, now = self._prior_made_with, self.scale
        if "adapter_path" in then:
            now = migration.prior_made_with(self)
        if not self.args.input:
            then.pop("--template", None)
        if other := difference(then, now):
            raise CommandError(
                f"the prior was estimated with another {spoken(other)}; "
                "use the same, or estimate a new one with --prior batch"
            )

    @property
    def scale(self) -> Settings:
        """What decides the scores that a prior is the mean of."""
        origin = {name: value for name, value in self.task.origin.items() if name != "prior"}
        return origin | made_with.flags(self.settings)

    def finish(self, result: Ranking) -> Result | Exception:
        """The best `--top`. The library's `k` would prune, and so leave probabilities unknown."""
        kept = result[: self.args.top]
        if len(kept) == len(result):
            return super().finish(result)
        listed = math.fsum(math.exp(each.logprob) for each in kept)
        return Ranking(kept, min(listed, result.coverage), result.exact)

    def is_sure(self, probability: float) -> bool:
        return probability >= (self.args.min_probability or 0)

    def _best(self, ranking: Ranking) -> tuple[str, float, bool]:
        """The best choice, its probability, and whether to act on it."""
        if self.calibration:
            answer = self.calibrated(ranking)
            return answer.value, answer.confidence, bool(answer.accepted)
        probability = ranking.best.probability or 0
        return ranking.best.text, probability, self.is_sure(probability)

    def record(self, result: Ranking) -> dict[str, Any]:
        record = super().record(result)
        if self.args.min_probability is not None:
            record["abstained"] = not self._best(result)[2]
        return record

    def show(self, result: Ranking, screen: Screen | None) -> None:
        best, probability, is_sure = self._best(result)
        shares = {each.text: each.probability or 0 for each in result}
        if self.calibration:
            answer = self.calibrated(result)
            shares = dict(sorted(answer.probabilities.items(), key=lambda pair: -pair[1]))
        if screen:
            screen.ranking(result, shares)
        elif is_sure:
            print_rows((text, f"{share:.6g}") for text, share in shares.items())
        if (warning := coverage_warning(result)) and not self.calibration:
            say(warning)
        if not is_sure:
            least = self.args.min_probability
            say(
                f"abstained: the best choice, {best!r}, has a probability of {probability:.3g}, "
                + (f"below {least:g}" if least else f"and is not accepted ({answer.reason})")
            )

    def cells(self, result: Ranking, row: Cells) -> Cells:
        best, probability, is_sure = self._best(result)
        cells: dict[str, object] = {"probability": probability, **self.verdict(best, is_sure, row)}
        cells["coverage"] = full_coverage(result)
        cells["warning"] = "low coverage" if coverage_warning(result) else ""
        for place, each in enumerate(result[1 : self.args.top or 1], 2):
            cells |= {f"label_{place}": each.text, f"probability_{place}": each.probability}
        if self.calibration:
            answer = self.calibrated(result)
            cells |= verdict_on(answer) | {"plausible": plain(answer.plausible)}
        return cells

    def verdict(self, best: str, is_sure: bool, row: Cells) -> dict[str, str]:
        """The cells that depend on whether to act on the best choice."""
        cells = {"label": best if is_sure else "", "guess": "" if is_sure else best}
        if self.args.label_column:
            cells["correct"] = self._compare(cells["label"], text_in(row, self.args.label_column))
        return cells

    def _compare(self, label: str, truth: str) -> str:
        if not truth.strip():
            return ""
        meant = truth if truth in self._exact else self._by_folded.get(fold(truth))
        return _UNKNOWN if meant is None else "yes" if meant == label else "no"

    def summarise(self, rows: Iterable[Cells]) -> dict[str, float | None]:
        totals: Counter[str] = Counter()
        for cells in rows:
            verdict = cells.get("correct")
            totals["abstained"] += not cells["label"]
            totals["low_coverage"] += bool(cells["warning"])
            totals["labelled"] += bool(verdict)
            totals["answered"] += bool(verdict and cells["label"])
            totals["correct"] += verdict == "yes"
            totals["unknown_labels"] += verdict == _UNKNOWN

        def share_correct(among: str) -> float | None:
            return totals["correct"] / totals[among] if totals[among] else None

        figures: dict[str, float | None] = {}
        if self.args.label_column:
            figures |= {name: totals[name] for name in ("labelled", "unknown_labels", "correct")}
            figures["accuracy"] = share_correct("labelled")
        if self.args.min_probability is not None or self.calibration:
            figures["abstained"] = totals["abstained"]
            if self.args.label_column:
                figures["accuracy_when_answered"] = share_correct("answered")
        if totals["low_coverage"] and not self.calibration and sys.stderr.isatty():
            say(
                f"rows with low coverage: {totals['low_coverage']:,}. There the model expected "
                "none of the choices, so their probabilities say little; see --show-prompt"
            )
        return figures
