"""`decide`: typed questions about each text."""

import argparse
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from ...options import PromptOptions
from ...questions import Wording
from ...results import Decision
from ...results.coverage import LOW_COVERAGE
from ...results.decision import plain
from ..console import say
from ..display import Screen, print_rows
from ..errors import UsageError
from ..readers.questions import read_questions, read_wording
from ..readers.records import Cells, as_text, distinct
from .base import Command, Messages, Query


class DecideCommand(Command):
    accepted = PromptOptions

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self._questions = read_questions(args.questions)
        self._wording = read_wording(args.wording) if args.wording else Wording()
        if args.system is not None:
            if self._wording.system:
                raise UsageError(f"{args.wording} has a system message, so it excludes --system")
            self._wording = dataclasses.replace(self._wording, system=args.system)
        self.settings["questions"] = {name: repr(it) for name, it in self._questions.items()}
        self.settings["wording"] = dataclasses.asdict(self._wording)

        # For each column, its question and the attribute of the answer.
        sources = [
            (name, figure)
            for name, question in self._questions.items()
            for figure in ("value", "confidence", "expected")[: 2 + (question.kind == "score")]
        ]
        wanted = [name if figure == "value" else f"{name}_{figure}" for name, figure in sources]
        names = distinct(wanted, taken=["row", "error", "warning"])
        self._sources = dict(zip(names, sources, strict=True))
        self.columns = [*names, "warning"]

    def query(self, text: str | Messages, prompt: str | Messages | None = None) -> Query:
        return Query(text)

    def render(self, query: Query) -> str:
        prompts = self.model.render_questions(
            query.text, self._questions, wording=self._wording, **self.options
        )
        return "".join(f"--- {name} ---\n{text}\n" for name in prompts for text in prompts[name])

    def run(self, queries: Sequence[Query]) -> Iterator[Decision | Exception]:
        inputs = (query.text for query in queries)
        return self.model.iter_decide(
            inputs, self._questions, wording=self._wording, return_errors=True, **self.options
        )

    def show(self, result: Decision, screen: Screen | None) -> None:
        if screen:
            screen.decision(result)
        else:
            print_rows((n, as_text(it.value), f"{it.confidence:.6g}") for n, it in result.items())
        if warning := _warning(result):
            say(f"{warning}; the model expected none of the options, so see --show-prompt")

    def cells(self, result: Decision, row: Cells) -> Cells:
        cells = {
            c: plain(getattr(result[name], figure)) for c, (name, figure) in self._sources.items()
        }
        return cells | {"warning": _warning(result)}

    def summarise(self, rows: Iterable[Cells]) -> dict[str, int]:
        return {"low_coverage": sum(bool(cells["warning"]) for cells in rows)}


def _warning(decision: Decision) -> str:
    names = [name for name, answer in decision.items() if answer.coverage < LOW_COVERAGE]
    return f"low coverage: {', '.join(names)}" if names else ""
