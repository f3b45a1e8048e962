"""The answers in a row of a CSV output. They are found by the header, so no job file is needed."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from ..commands.fields import WHOLE_CONFIDENCE, pointers_by_name
from ..readers.records import Cells

# What a spreadsheet would run, unless it is a number.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


@dataclasses.dataclass(frozen=True)
class TableAnswer:
    """As much of an `Answer` as a table keeps. The value is a cell's text, or a list of tags."""

    value: Any
    confidence: float
    accepted: bool | None
    reason: str | None
    _part: str = ""


class TableRow(dict[str, TableAnswer]):
    """By question or JSON Pointer; a choice has no name. The verdict is on the whole row."""

    accepted: bool | None
    reason: str | None


class AnswerColumns:
    def __init__(self, header: Sequence[str], schema: Any) -> None:
        end = header.index("error")
        is_extracted = header[end - 1] == WHOLE_CONFIDENCE
        is_generated = header[end - 1] != "warning" and "finish_reason" in header[:end]
        self.are_fields = is_extracted or is_generated
        suffix = "probability" if is_generated and not is_extracted else "confidence"
        # The input may be an earlier output, with answers of its own.
        start = header.index("input_error") if "input_error" in header[:end] else 0
        pairs = list(itertools.pairwise(header[start:end]))
        pointers = pointers_by_name(schema)

        # By the name of each answer, the columns of its value and its confidence.
        self.columns: dict[str, tuple[str, str]] = {}
        if ("label", "probability") in pairs and not is_extracted:
            self.columns[""] = "label", "probability"
        for value, confidence in [] if self.columns else pairs:
            if found := re.fullmatch(rf"(.*)_{suffix}(_\d+)?", confidence):
                name = found[1]
                if re.fullmatch(rf"{re.escape(name)}(_\d+)?", value):
                    if self.are_fields:
                        name = pointers.get(name, "/" + name.replace(".", "/"))
                    self.columns[name] = value, confidence
        first = min((header.index(value) for value, _ in self.columns.values()), default=end)
        self._own = header[first:]
        self._inputs = {name: name for name in [*header[1:first], *header[end + 1 :]]}
        self._inputs |= {it.removeprefix("input_"): it for it in header[1:first]}
        # A name that was taken has a number after it.
        self._by_plain_name = {re.sub(r"_\d+$", "", name): name for name in self._own}

    def inputs(self, cells: Cells) -> Cells:
        """Under the names that they had in the input, and with any columns that were added."""
        return {name: as_typed(cells.get(column)) for name, column in self._inputs.items()}

    def read(self, cells: Cells) -> TableRow:
        def figure(name: str) -> str | None:
            return as_typed(cells.get(self._by_plain_name.get(name, ""))) or None

        def verdict(prefix: str) -> tuple[bool | None, str | None]:
            accepted = figure(f"{prefix}accepted")
            return accepted.lower() == "true" if accepted else None, figure(f"{prefix}reason")

        row = TableRow()
        row.accepted, row.reason = verdict("")
        for name, (column, confidence) in self.columns.items():
            value: Any = as_typed(cells.get(column))
            if not name:
                value = value or figure("guess")
            elif self.are_fields or value.startswith("["):
                with contextlib.suppress(ValueError):
                    value = json.loads(value or "null")
            if cells.get(confidence) and (name or value):
                prefix = re.sub(r"(probability|confidence)(_\d+)?$", "", confidence)
                row[name] = TableAnswer(value, float(cells[confidence]), *verdict(prefix))
        return row


def inert(cell: str) -> str:
    """A leading apostrophe makes a spreadsheet show as text what it would otherwise run."""
    return "'" + cell if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def as_typed(cell: str | None) -> str:
    """The reverse of `inert`."""
    return cell[1:] if cell and inert(cell[1:]) != cell[1:] and cell[0] == "'" else cell or ""
