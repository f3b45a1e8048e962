"""`generate`: free or constrained text, and JSON as one column for each field."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ...options import CompleteOptions
from ...origins import Settings
from ...quotes import Quote
from ...results import Answer, Completion, views
from ...results.truncation import why_cut_short
from ..console import say
from ..display import Screen, tell_verdict
from ..errors import CommandError, with_flags
from ..readers.records import Cells, as_text, distinct
from ..readers.small_files import read_schema
from ..readers.text import read_text
from .base import Command, Query, Result
from .fields import FieldColumns, has_quotes

if TYPE_CHECKING:
    from ...tasks import Task


class GenerateCommand(Command):
    accepted = CompleteOptions
    calibrates = "record"

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self.schema = args.schema and read_schema(args.schema)
        self._grammar = args.grammar and read_text(args.grammar)

        extras = ["accepted"] if self.calibration else []
        self._own = ["logprob", "finish_reason"]
        # The whole text is kept wherever the fields' columns might not hold all of it.
        if args.extra_keys or not FieldColumns(self.schema, (), ()).hold_all:
            self._own.insert(0, "text")
        taken = [*self._own, *extras]
        if args.spans or has_quotes(self.schema):
            extras.append("spans")
        self._fields = FieldColumns(self.schema, extras, taken)
        self.columns = [*self._fields.names, *taken]
        self.last_columns = ("spans",) if args.quote else self._fields.last
        if self.calibration:  # A property may have the same name.
            self.last_columns += (*distinct(["reason"], [*self.columns, *self.last_columns]),)

    def resume(self, earlier: Settings, prior: dict[str, float] | None) -> None:
        is_open = self.schema is not None and self.args.rank_fields is None
        if is_open and earlier.get("rank_fields") is False:
            self.options["rank_fields"] = self.settings["rank_fields"] = False

    def build(self, options: dict[str, Any]) -> Task[Completion]:
        from outlines.types import CFG, Regex

        from ...tasks import Generate

        args = self.args
        output_type: Any = Quote if args.quote else None
        if self.schema is not None:
            style = {
                "extra_keys": bool(args.extra_keys),
                "whitespace_pattern": args.whitespace_pattern,
            }
            output_type = self.model.compile(self.schema, **style)
        elif self._grammar is not None:
            output_type = CFG(self._grammar)
        elif args.regex is not None:
            output_type = Regex(args.regex)
        return Generate(self.model, output_type, **options)

    def _answers(self, result: Completion) -> dict[str, Answer]:
        return self.calibrated(result) if self.calibration else {}

    def run_one(self, query: Query, screen: Screen | None) -> Result | Exception:
        from ...running import TokenStream

        if screen is None:
            return super().run_one(query, screen)
        stream = TokenStream(self.task, query.text)
        screen.tokens(stream)
        assert stream.completion is not None
        return stream.completion

    def finish(self, result: Completion) -> Result | Exception:
        if not result.truncated:
            return super().finish(result)
        if result.stop_string is not None:
            return CommandError(
                f"the output was cut short after {len(result.tokens)} tokens, "
                f"at {result.text[-200:]!r}; --stop-at {result.stop_string!r} ended it"
            )
        cause, _, advice = why_cut_short(result.tokens).rpartition("; ")
        return CommandError(f"{cause}; {with_flags(advice)}")

    def to_html(self, result: Completion) -> str:
        return views.completion_html(result, standalone=True, calibrated=self._answers(result))

    def show(self, result: Completion, screen: Screen | None) -> None:
        answers = self._answers(result)
        if screen:
            screen.details(result, answers)  # The text has been streamed.
        else:
            print(result.text)
            if doubtful := [f"{at} ({it.reason})" for at, it in answers.items() if it.reason]:
                say(f"not accepted: {', '.join(doubtful)}")
        if self.calibration:
            tell_verdict(self.calibrated(result).reason, screen)

    def cells(self, result: Completion, row: Cells) -> Cells:
        cells = {name: getattr(result, name) for name in self._own}
        answers = self._answers(result)
        cells |= self._fields.cells(result, answers)
        if self.args.quote:
            cells["spans"] = list(map(list, result.fields[""].source_spans))
        if self.calibration:
            record = self.calibrated(result)
            cells |= {"accepted": record.accepted, self.last_columns[-1]: record.reason}
        return cells

    def figure_of(self, error: str) -> str | None:
        is_cut_short = error.startswith("the output was cut short")
        return "reached_limit" if is_cut_short and not error.endswith(" ended it") else None

    def summarise(self, rows: Iterable[Cells]) -> dict[str, int]:
        totals = {"reached_limit": 0} | ({"accepted": 0} if self.calibration else {})
        for cells in rows:
            totals["reached_limit"] += cells["finish_reason"] == "length"
            if self.calibration:
                totals["accepted"] += as_text(cells["accepted"]) == "true"
        return totals
