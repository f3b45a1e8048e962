"""`choice`: rank labels, abstain, and compare with the true ones."""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...options import RankOptions
from ...results import Ranking
from .. import models
from ..choices_file import read_choices
from ..failures import UsageError
from ..prior import Prior
from ..tables.rows import fold, text_in
from .base import Item, Task

if TYPE_CHECKING:
    from ...model import Model

_UNKNOWN = "not a choice"


class Choice(Task):
    accepted = RankOptions

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.choices: list[str] = args.choice or read_choices(args.choices_file)
        if len(self.choices) < 2:
            raise UsageError(f"there is only one choice, {self.choices[0]!r:.60}; give two or more")
        self._exact = set(self.choices)
        self._by_folded = {fold(choice): choice for choice in self.choices}
        self.prior: Prior | None = None
        if args.prior not in (None, "batch"):
            self.prior = Prior.read(Path(args.prior).expanduser(), self.choices)
        self.settings |= {
            "choice": self.choices,
            "top": args.top,
            "min_probability": args.min_probability,
            "prior": self.prior.scores if self.prior else args.prior,
            "label_column": args.label_column,
        }

    def prepare(self, model: Model) -> None:
        super().prepare(model)
        if self.prior and self.prior.made_with:
            self.prior.check_fits(self.scale | models.fingerprint(model, self.args))

    @property
    def scale(self) -> dict[str, Any]:
        """The options that decide what a score measures."""
        is_chat = self.options.get("chat", self.model.has_chat_template)
        return {"by": self.options.get("by", "sum"), "end": self.options.get("end", is_chat)}

    def run(self, items: Sequence[Item]) -> Iterator[Ranking | Exception]:
        prompts = (self.prompt(item.text) for item in items)
        options = {**self.options, "prior": self.prior and self.prior.scores}
        return self.model.iter_rank(prompts, self.choices, return_errors=True, **options)

    def finish(self, result: Ranking) -> Ranking:
        """The best `--top`. The library's `k` would prune, and so leave probabilities unknown."""
        kept = result[: self.args.top]
        if len(kept) == len(result):
            return result
        listed = math.fsum(math.exp(each.logprob) for each in kept)
        return Ranking(kept, min(listed, result.coverage), result.exact)

    def abstains(self, ranking: Ranking) -> bool:
        return (ranking.best.probability or 0) < (self.args.min_probability or 0)

    def remarks(self, result: Ranking) -> dict[str, Any]:
        return {} if self.args.min_probability is None else {"abstained": self.abstains(result)}

    @property
    def columns(self) -> list[str]:
        places = range(2, min(self.args.top or 1, len(self.choices)) + 1)
        others = [f"{name}_{place}" for place in places for name in ("label", "probability")]
        return ["label", "probability", *others, *(["correct"] if self.args.label_column else [])]

    def cells(self, result: Ranking, row: Mapping[str, Any]) -> dict[str, Any]:
        label = "" if self.abstains(result) else result.best.text
        cells = {"label": label, "probability": result.best.probability}
        for place, each in enumerate(result[1 : self.args.top or 1], 2):
            cells |= {f"label_{place}": each.text, f"probability_{place}": each.probability}
        if self.args.label_column:
            cells["correct"] = self._verdict(label, text_in(row, self.args.label_column))
        return cells

    def _verdict(self, label: str, truth: str | None) -> str:
        if not truth or truth.isspace():
            return ""
        meant = truth if truth in self._exact else self._by_folded.get(fold(truth))
        return _UNKNOWN if meant is None else "yes" if meant == label else "no"

    def amounts(self, cells: Mapping[str, Any]) -> dict[str, float]:
        verdict = cells.get("correct")
        return {
            "abstained": not cells["label"],
            "labelled": bool(verdict),
            "answered": bool(verdict and cells["label"]),
            "correct": verdict == "yes",
            "unknown_labels": verdict == _UNKNOWN,
        }

    def figures(self, totals: Mapping[str, float]) -> dict[str, Any]:
        def share_correct(among: str) -> float | None:
            return totals["correct"] / totals[among] if totals[among] else None

        figures: dict[str, Any] = {}
        if self.args.label_column:
            figures |= {name: totals[name] for name in ("labelled", "unknown_labels", "correct")}
            figures["accuracy"] = share_correct("labelled")
        if self.args.min_probability is not None:
            figures["abstained"] = totals["abstained"]
            if self.args.label_column:
                figures["accuracy_when_answered"] = share_correct("answered")
        return figures
