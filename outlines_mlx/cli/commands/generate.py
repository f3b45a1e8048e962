"""`generate`: free or constrained text, and JSON as one column for each field."""

from __future__ import annotations

import argparse
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ...calibration import Calibration
from ...options import CompleteOptions
from ...results import Answer, Completion, html
from ..console import say
from ..display import Screen
from ..errors import CommandError
from ..readers.records import Cells, as_text, distinct
from ..readers.small_files import read_schema
from ..readers.text import read_text
from .base import Command, Query, Result

if TYPE_CHECKING:
    from ...constraints.constraint import Constraint
    from ...model import Model


class GenerateCommand(Command):
    accepted = CompleteOptions

    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args)
        self._schema = args.schema and read_schema(args.schema)
        self._grammar = args.grammar and read_text(args.grammar)
        self._style = {
            name: getattr(args, name)
            for name in ("extra_keys", "whitespace_pattern")
            if getattr(args, name) is not None
        }
        self._constraint: Constraint | None = None
        self.settings |= {"regex": args.regex, "schema": self._schema, "grammar": self._grammar}
        self.settings |= self._style

        fields = dict(_fields(self._schema, self._schema))
        # The whole text is kept wherever the fields' columns might not hold all of it.
        self._own = ["logprob", "finish_reason"]
        if not fields or args.extra_keys or _may_have_other_keys(self._schema):
            self._own.insert(0, "text")
        ends = ("", "_probability", "_accepted")[: 2 + bool(self.calibration)]
        verdict = ["accepted"] * bool(self.calibration)
        wanted = [name + end for name in fields.values() for end in ends]
        names = distinct(wanted, taken=["row", "error", *self._own, *verdict])
        self._field_columns = {
            pointer: names[len(ends) * place :][: len(ends)] for place, pointer in enumerate(fields)
        }
        self.columns = [*names, *self._own, *verdict]

    def prepare(self, model: Model) -> None:
        from outlines.types import CFG, Regex

        if self._schema is not None:
            self._constraint = model.compile(self._schema, **self._style)
        elif self._grammar is not None:
            self._constraint = model.compile(CFG(self._grammar))
        elif self.args.regex is not None:
            self._constraint = model.compile(Regex(self.args.regex))
        super().prepare(model)

    def try_calibration(self, calibration: Calibration) -> None:
        if calibration._type != "record":
            raise CommandError(f"{self.args.calibration} was not made from JSON records")

    def _answers(self, result: Completion) -> dict[str, Answer]:
        return self.calibration.apply(result) if self.calibration else {}

    def run(self, queries: Sequence[Query]) -> Iterator[Completion | Exception]:
        prompts = (query.text for query in queries)
        return self.model.iter_complete(
            prompts, self._constraint, return_errors=True, **self.options
        )

    def run_one(self, query: Query, screen: Screen | None) -> Result | Exception:
        if screen is None:
            return super().run_one(query, screen)
        stream = self.model.stream_tokens(query.text, self._constraint, **self.options)
        screen.tokens(stream)
        assert stream.completion is not None
        return stream.completion

    def finish(self, result: Completion) -> Completion | Exception:
        if not result.truncated:
            try:
                self._answers(result)
            except ValueError as error:
                return error
            return result
        remedy = "raise --max-tokens or pass --on-limit close"
        if result.stop_string is not None:
            remedy = f"--stop-at {result.stop_string!r} ended it"
        return CommandError(
            f"the output was cut short after {len(result.tokens)} tokens, "
            f"at {result.text[-200:]!r}; {remedy}"
        )

    def record(self, result: Completion) -> dict[str, Any]:
        record, answers = super().record(result), self._answers(result)
        if self.calibration:
            record["accepted"] = _are_accepted(answers.values())
            record["calibrated"] = {pointer: it.to_dict() for pointer, it in answers.items()}
        return record

    def to_html(self, result: Completion) -> str:
        return html.page(html.completion_view(result, self._answers(result)))

    def show(self, result: Completion, screen: Screen | None) -> None:
        answers = self._answers(result)
        if screen:
            screen.details(result, answers)  # The text has been streamed.
        else:
            print(result.text)
            if doubtful := [pointer for pointer, it in answers.items() if not it.accepted]:
                say(f"not accepted: {', '.join(doubtful)}")

    def cells(self, result: Completion, row: Cells) -> Cells:
        cells = {name: getattr(result, name) for name in self._own}
        answers = self._answers(result)
        for pointer, columns in self._field_columns.items():
            if field := result.fields.get(pointer):
                inner = [it for at, it in answers.items() if f"{at}/".startswith(f"{pointer}/")]
                share = math.prod(it.confidence for it in inner) if inner else field.confidence
                cells |= zip(columns, (field.value, share, _are_accepted(inner)), strict=False)
        return cells | ({"accepted": _are_accepted(answers.values())} if self.calibration else {})

    def summarise(self, rows: Iterable[Cells]) -> dict[str, int]:
        totals = {"reached_limit": 0} | ({"accepted": 0} if self.calibration else {})
        for cells in rows:
            totals["reached_limit"] += cells["finish_reason"] == "length"
            if self.calibration:
                totals["accepted"] += as_text(cells["accepted"]) == "true"
        return totals


def _are_accepted(answers: Collection[Answer]) -> bool:
    return bool(answers) and all(each.accepted for each in answers)


def _fields(schema: Any, root: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The JSON Pointer and column name of each property. Objects within objects are opened up."""
    schema = _resolved(schema, root)
    properties = schema.get("properties") if isinstance(schema, dict) else None
    can_open = isinstance(properties, dict) and properties and len(path) < 3  # It may recurse.
    if can_open and not (path and _may_have_other_keys(schema)):
        for name, inner in schema["properties"].items():
            yield from _fields(inner, root, (*path, name))
    elif path:
        escaped = (name.replace("~", "~0").replace("/", "~1") for name in path)
        yield "/" + "/".join(escaped), ".".join(path)


def _resolved(schema: Any, root: Any) -> Any:
    """The definition that `schema` refers to, as Pydantic writes nested models; else itself."""
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        section, _, name = schema["$ref"].removeprefix("#/").partition("/")
        if isinstance(root.get(section), dict):
            return root[section].get(name, schema)
    return schema


def _may_have_other_keys(schema: dict[str, Any]) -> bool:
    widening = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref")
    required = schema.get("required")
    return any(schema.get(keyword, False) is not False for keyword in widening) or (
        isinstance(required, list) and any(str(key) not in schema["properties"] for key in required)
    )
