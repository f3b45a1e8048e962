"""`decide`: typed questions about each text, asked of the model or of a fitted decider."""

from __future__ import annotations

import argparse
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ...calibration import Calibration, Drift, stored
from ...options import PromptOptions
from ...origins import LAYOUT_FIELDS, Settings, layout_in
from ...questions import Wording
from ...results import Decision
from ...results.decision import plain
from ...results.ranking import LOW_COVERAGE
from .. import made_with, models
from ..console import say
from ..display import Screen, print_rows, tell_verdict
from ..errors import CommandError, UsageError
from ..readers.questions import read_questions, read_wording
from ..readers.records import Cells, as_text, distinct
from .base import Command, Query, illustrated, verdict_on

if TYPE_CHECKING:
    from ...tasks import Decide, Task


class DecideCommand(Command):
    accepted = PromptOptions
    calibrates = "decision"
    task: Decide

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self._decider_path = getattr(args, "decider", None)
        if self._decider_path:
            with stored.opened(self._decider_path, "decider") as content:
                self._fitted = Calibration._from_dict(content["calibration"])
                kinds = {name: each["kind"] for name, each in content["questions"].items()}
            self.settings["decider"] = models.digest(self._decider_path)
            flags = made_with.flags(self.settings)
            made_with.check(self._decider_path, self._fitted._made_with, flags)
            if said := self._fitted.report._provenance:
                say(f"the rows of {self._decider_path} were {said}")
        else:
            self._read_questions(args)
            kinds = {name: question.kind for name, question in self.questions.items()}

        # For each column, its question and the attribute of the answer.
        self._accepts = bool(self._decider_path or self.calibration)
        sources = [(name, it) for name, kind in kinds.items() for it in self._figures(kind)]
        count = len(sources)
        if self._accepts:  # With the row's own, which has no name, they follow `error`.
            sources += [("", "accepted"), ("", "reason"), *((name, "reason") for name in kinds)]
        wanted = [name if it == "value" else f"{name}_{it}" if name else it for name, it in sources]
        names = distinct(wanted, taken=["row", "error", "warning"])
        self._sources = dict(zip(names, sources, strict=True))
        self.columns, self.last_columns = [*names[:count], "warning"], tuple(names[count:])

    def _figures(self, kind: str) -> Iterator[str]:
        yield from ("value", "confidence")
        if kind == "score":
            yield "expected"
        if self._accepts:
            yield from ("accepted", "plausible")

    def _read_questions(self, args: argparse.Namespace) -> None:
        self.questions = read_questions(args.questions)
        self._read_wording(layout_in(self.calibrated_with) if self.calibration else {})
        for name in self.questions:
            if self.calibration and name not in self.calibration.thresholds:
                raise CommandError(f"{args.calibration} was not made for the question {name!r}")

    def _read_wording(self, layout: dict[str, Any]) -> None:
        args = self.args
        self.wording = read_wording(args.wording, layout) if args.wording else Wording(**layout)
        if args.system is not None:
            if self.wording.system:
                raise UsageError(f"{args.wording} has a system message, so it excludes --system")
            self.wording = dataclasses.replace(self.wording, system=args.system)

    def resume(self, earlier: Settings, prior: dict[str, float] | None) -> None:
        if "wording" in earlier and not self._decider_path:
            self._read_wording({name: name in earlier["wording"] for name in LAYOUT_FIELDS})

    def build(self, options: dict[str, Any]) -> Task[Decision]:
        from ...tasks import Decide

        if not self._decider_path:
            return Decide(self.model, self.questions, self.wording, **options)
        try:
            return self.model.load_decider(self._decider_path)._task
        except ValueError as error:  # The file is at fault, and no flag.
            raise CommandError(str(error)) from None

    def drift(self) -> Drift | None:
        return self._fitted.drift() if self._decider_path else super().drift()

    def query(self, given: Query) -> Query:
        return Query(illustrated(given.text, given.images))

    def render(self, query: Query) -> str:
        prompts = self.task.prompts.render(query.text)
        return "".join(f"--- {name} ---\n{text}\n" for name in prompts for text in prompts[name])

    def record(self, result: Decision) -> dict[str, Any]:
        record = super().record(result)
        return record | verdict_on(result) if self._decider_path else record

    def show(self, result: Decision, screen: Screen | None) -> None:
        if screen:
            screen.decision(self.calibrated(result))
        else:
            for name, answer in self.calibrated(result).items():
                cells = [name, as_text(plain(answer.value)), f"{answer.confidence:.6g}"]
                if self._accepts:
                    cells.append("accepted" if answer.accepted else "not accepted")
                    cells += filter(None, [answer.reason])
                print_rows([cells])
        if self._accepts:
            tell_verdict(self.calibrated(result).reason, screen)
        if warning := self._warning(result):
            say(f"{warning}; the model expected none of the options, so see --show-prompt")

    def cells(self, result: Decision, row: Cells) -> Cells:
        final = self.calibrated(result)
        cells = {
            column: plain(getattr(final[name] if name else final, figure))
            for column, (name, figure) in self._sources.items()
        }
        return cells | {"warning": self._warning(result)}

    def summarise(self, rows: Iterable[Cells]) -> dict[str, int]:
        counted = [column for column, (_, figure) in self._sources.items() if figure == "accepted"]
        totals = Counter(dict.fromkeys(["low_coverage", *counted], 0))
        for cells in rows:
            totals["low_coverage"] += bool(cells["warning"])
            totals.update(column for column in counted if as_text(cells[column]) == "true")
        return dict(totals)

    def _warning(self, decision: Decision) -> str:
        """Labels have shown what calibrated answers are worth, whatever their coverage."""
        names = [name for name, answer in decision.items() if answer.coverage < LOW_COVERAGE]
        return f"low coverage: {', '.join(names)}" if names and not self._accepts else ""
