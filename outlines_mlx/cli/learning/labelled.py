"""The rows of a job's output that have both a result and a label, and a count of the others."""

import argparse
import copy
import dataclasses
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ...calibration import Calibration
from ...calibration.calibration import origin_of
from ...calibration.items import items_of, type_of
from ...calibration.truths import folded, is_complete, own_value
from ...options import PENALTIES
from ...origins import COMPLETE
from ...results import Decision
from ...results.decision import Kind
from ..commands.fields import pointers_by_name
from ..console import progress, say
from ..errors import CommandError, flag
from ..jobs.answer_columns import TableRow
from ..readers.records import DEFAULT_COLUMN, Cells, matches, require_columns, text_in, value_in
from . import labels
from .outputs import StoredOutput

_WORD = re.compile(r"\b[^\W\d_]{2,}\b")


class LabelledRows:
    """Gives each row's result and truth, once. `texts` and `left_out` are filled at the end."""

    def __init__(
        self, output: StoredOutput, args: argparse.Namespace, calibration: Calibration | None
    ) -> None:
        self._output, self._args, self._calibration = output, args, calibration
        self._settings = output.settings
        self._fields = pointers_by_name(self._settings.get("schema"))
        self._label_columns: dict[str, None] = {}
        self._inputs: dict[int, Cells] = {}
        self._tag_columns: set[str] = set()
        self._skipped: dict[int, str] = {}
        self.texts: dict[int, str] = {}
        self.left_out = Counter[str]()

    def __iter__(self) -> Iterator[tuple[int, tuple[Any, Any]]]:
        path, known, highest = self._output.path, dict[str, None](), -1
        total = self._output.job.get("rows", 0)
        rows = progress(self._output, "rows", total) if total else self._output
        for number, cells, error, result in rows:
            if number in self._inputs or number in self._skipped:  # Outputs have been joined.
                number = highest + 1
            highest = max(highest, number)
            known |= dict.fromkeys(cells)
            if error is not None:
                self._skip(number, "rows that failed", error)
                continue
            try:
                result = self._calibration.apply(result) if self._calibration else result
            except ValueError as refusal:
                self._skip(number, "rows that the calibration refuses", str(refusal))
                continue
            if self._output.is_raw and (penalty := self._other_penalty(result)):
                self._skip(number, "rows retried under a penalty", f"it has another {penalty}")
                continue
            try:
                result, truth = self._with_truth(result, cells)
            except (ValueError, TypeError) as problem:
                raise CommandError(f"{path}, row {number}: {problem}") from None
            if truth is None:
                self._skip(number, "rows without a label", "it has no label")
            else:
                self._inputs[number] = cells
                yield number, (result, truth)
        require_columns(list(known), self._label_columns, str(path))
        self._finish(total)

    def _other_penalty(self, result: Any) -> str | None:
        """A calibration will not vouch for such a row, so it must not learn from one."""
        origin = origin_of(result)
        if self._calibration or not self._settings or COMPLETE not in origin:
            return None
        return next(
            (flag(it) for it in PENALTIES if origin.get(it) != self._settings.get(it)), None
        )

    def _skip(self, number: int, kind: str, cause: str) -> None:
        self._skipped[number] = cause
        self.left_out[kind] += 1

    def _finish(self, total: int) -> None:
        path, count = self._output.path, len(self._inputs) + len(self._skipped)
        if not self._inputs:
            first = next((f"; row {number}: {why}" for number, why in self._skipped.items()), "")
            raise CommandError(f"{path} has no row with both a result and a label{first}")
        labels.refuse_mostly_blank(list(self._inputs.values()), self._tag_columns, path)
        labels.tell_of_skipped(self._skipped, count)
        if total > count:
            what = "not in the file" if self._output.job["finished"] else "not yet run"
            self.left_out[f"rows {what}"] = total - count
            say(f"{total - count:,} of the job's {total:,} rows are {what}")
        shown = self._settings.get("column") if self._settings else self._text_columns()
        for number, cells in self._inputs.items():
            self.texts[number] = " ".join(text_in(cells, it) for it in shown or ()).strip()

    def _text_columns(self) -> list[str]:
        """For want of a job file. All columns together would make rows differ by their ids."""
        letters = Counter[str]()
        for cells in self._inputs.values():
            for name in cells:
                letters[name] += sum(map(len, _WORD.findall(text_in(cells, name))))
        labelled = {name for each in self._label_columns for name in matches(letters, each)}
        others = [name for name, _ in letters.most_common() if name not in labelled]
        if named := matches(others, DEFAULT_COLUMN):
            return named
        if others:
            say(f"{self._output.path} has no job file; taking {others[0]!r} for the text")
        return others[:1]

    def keys(self) -> Iterator[str]:
        """Alike for rows that put the same before the model. Read it after the rows."""
        beside = [self._settings.get(name) for name in ("image_column", "source_column")]
        for number, cells in self._inputs.items():
            others = [text_in(cells, column) for column in beside if column]
            yield "\n".join([folded(self.texts[number]), *others]).strip()

    def _with_truth(self, result: Any, cells: Cells) -> tuple[Any, Any]:
        """The part of `result` that has labels, and its truth: None if the row is unlabelled."""
        if not isinstance(result, TableRow) and type_of(result) == "record":
            return result, self._right_record(result, cells)
        names = list(result) if isinstance(result, Decision | TableRow) else [""]
        columns = labels.label_columns(self._args.label_column, names)
        self._label_columns |= dict.fromkeys(columns.values())
        if self._args.save:
            labels.require_all(columns, names)
        if isinstance(result, TableRow):
            return self._with_table_truth(result, cells, columns, names)
        if isinstance(result, Decision):
            result = dataclasses.replace(result, _answers={it: result[it] for it in columns})
        asked = {
            name: (answer.kind, answer.probabilities, is_complete(answer))
            for name, _, answer, *_ in items_of(result)
        }
        truths = self._truths(cells, columns, asked, names)
        return result, truths if truths is None or isinstance(result, Decision) else truths[""]

    def _truths(
        self, cells: Cells, columns: Mapping[str, str], asked: Mapping[str, Any], names: list[str]
    ) -> dict[str, Any] | None:
        """`asked` has each question's kind, its options, and whether those are all."""
        kinds: dict[str, Kind] = {column: asked[name][0] for name, column in columns.items()}
        self._tag_columns.update(column for column, kind in kinds.items() if kind == "tags")
        labels.refuse_unclear(cells, kinds)
        if any(labels.is_blank(cells, column, kind) for column, kind in kinds.items()):
            return None
        unlabelled = (name for name in names if name not in columns)
        self.left_out.update(f"answers to {name!r}, which has no labels" for name in unlabelled)
        return {name: labels.truth_in(cells, at, *asked[name]) for name, at in columns.items()}

    def _with_table_truth(
        self, row: TableRow, cells: Cells, columns: Mapping[str, str], names: list[str]
    ) -> tuple[TableRow, Any]:
        """The truth is by question: its kind, the answer and the label, spelled as its options."""
        row = copy.copy(row)
        for name in row.keys() - columns.keys():
            del row[name]
        asked = {n: self._asked(n, row[n].value, text_in(cells, columns[n])) for n in row}
        if (truths := self._truths(cells, columns, asked, names)) is None:
            return row, None
        return row, {
            name: (asked[name][0], own_value(row[name].value, *asked[name]), truth)
            for name, truth in truths.items()
        }

    def _asked(self, name: str, value: Any, label: str) -> tuple[Kind, list[Any], bool]:
        """From the job file, or else as far as the answer and its label show it."""
        question = self._settings.get("questions", {}).get(name)
        if isinstance(question, dict):
            return question["kind"], [each["value"] for each in question["options"]], True
        if "choice" in self._settings:
            return "choice", self._settings["choice"], True
        if isinstance(value, list):
            given = list(map(str, value))
            others = [str(tag) for tag in labels.tags_in(label) if not matches(given, str(tag))]
            return "tags", list(dict.fromkeys([*given, *others])), True
        if value.lower() in ("true", "false"):
            return "predicate", [True, False], False
        return "choice", [value], False

    def _right_record(self, result: Any, cells: Cells) -> Any:
        fields = self._fields
        if not self._settings:
            fields |= {it.name[1:].replace("/", "."): it.name for it in items_of(result) if it.name}
        columns = labels.field_columns(self._args.label_column, fields, bool(self._settings))
        self._label_columns |= dict.fromkeys(columns.values())
        if all(labels.is_blank(cells, column, "field") for column in columns.values()):
            return None
        truths = {pointer: value_in(cells, column) for pointer, column in columns.items()}
        return truths.get("", truths)
