"""`choice`: rank labels, abstain, and compare with the true ones."""

from __future__ import annotations

import argparse
import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...options import RankOptions
from ...results import Ranking
from ...results.decision import digest, plain
from ...results.ranking import coverage_warning, full_coverage
from .. import models
from ..console import say
from ..display import Screen, print_rows
from ..errors import CommandError, UsageError, flag
from ..readers.records import Cells, fold, text_in
from ..readers.small_files import read_choices, read_prior
from .base import Command, Query

if TYPE_CHECKING:
    from ...model import Model

_UNKNOWN = "not a choice"


class ChoiceCommand(Command):
    accepted = RankOptions
    last_columns = ("coverage", "warning", "guess")

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.choices: list[str] = args.choice or read_choices(args.choices_file)
        if len(self.choices) < 2:
            raise UsageError(f"there is only one choice, {self.choices[0]!r:.60}; give two or more")
        self._exact = set(self.choices)
        self._by_folded = {fold(choice): choice for choice in self.choices}
        self.prior: dict[str, float] | None = None
        self._prior_made_with: dict[str, object] = {}
        if args.prior not in (None, "batch"):
            path = Path(args.prior).expanduser()
            self.prior, self._prior_made_with = read_prior(path, self.choices)
        self.settings |= {
            "choice": self.choices,
            "top": args.top,
            "min_probability": args.min_probability,
            "prior": self.prior or args.prior,
            "label_column": args.label_column,
        }
        places = range(2, min(args.top or 1, len(self.choices)) + 1)
        others = [f"{name}_{place}" for place in places for name in ("label", "probability")]
        self.columns = ["label", "probability", *others]
        if args.label_column:
            self.columns.append("correct")
        if self.calibration:
            self.columns += ["accepted", "plausible"]

    def prepare(self, model: Model) -> None:
        super().prepare(model)
        if not self._prior_made_with:
            return
        # Scores on another scale would skew every ranking without a sign.
        for name, value in (self.scale | models.fingerprint(model, self.args)).items():
            if self._prior_made_with.get(name, value) != value:
                raise CommandError(
                    f"the prior was estimated with another {flag(name)}; "
                    "use the same, or estimate a new one with --prior batch"
                )

    @property
    def scale(self) -> dict[str, object]:
        """The options that decide what a score measures. One prompt comes filled in."""
        is_chat = self.options.get("chat", self.model.has_chat_template)
        scale = {"by": self.options.get("by", "sum"), "end": self.options.get("end", is_chat)}
        scale |= {"chat": is_chat, "system": digest(self.args.system)}
        if self.args.input:
            scale["template"] = digest(self.args.template)
        return scale

    def run(self, queries: Sequence[Query]) -> Iterator[Ranking | Exception]:
        prompts = (query.text for query in queries)
        options = {**self.options, "prior": self.prior}
        return self.model.iter_rank(prompts, self.choices, return_errors=True, **options)

    def finish(self, result: Ranking) -> Ranking:
        """The best `--top`. The library's `k` would prune, and so leave probabilities unknown."""
        kept = result[: self.args.top]
        if len(kept) == len(result):
            return result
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
        if self.calibration:
            answer = self.calibrated(result)
            record |= {"accepted": answer.accepted, "calibrated": answer.to_dict()}
        elif self.args.min_probability is not None:
            record["abstained"] = not self._best(result)[2]
        return record

    def to_html(self, result: Ranking) -> str:
        return self.calibrated(result).to_html()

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
                + (f"below {least:g}" if least else "which the calibration does not accept")
            )

    def cells(self, result: Ranking, row: Cells) -> Cells:
        best, probability, is_sure = self._best(result)
        cells: dict[str, object] = {"probability": probability, **self.verdict(best, is_sure, row)}
        cells["coverage"] = full_coverage(result)
        cells["warning"] = "low coverage" if coverage_warning(result) else ""
        for place, each in enumerate(result[1 : self.args.top or 1], 2):
            cells |= {f"label_{place}": each.text, f"probability_{place}": each.probability}
        if self.calibration:
            cells |= {
                "accepted": is_sure,
                "plausible": plain(self.calibrated(result).plausible),
            }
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
