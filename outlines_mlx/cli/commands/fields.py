"""The columns that the fields of a JSON record get in a spreadsheet."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ...results import Answer, Completion, Extraction
from ...results.json_spans import pointer_to
from ..readers.records import distinct

# The column before `error` in a table of extractions, and in no other.
WHOLE_CONFIDENCE = "record_confidence"


class FieldColumns:
    """For each property its value, its probability, and any of "accepted" and "spans".

    Spans, and the reasons that go with "accepted", are in the `last` columns.
    """

    def __init__(self, schema: Any, extras: Sequence[str], taken: Sequence[str]) -> None:
        fields = dict(_fields(schema, schema))
        self.hold_all = bool(fields) and not _may_have_other_keys(schema)
        # Spans come last, so that the other columns have the same names with and without them.
        figures = ["value", "probability", *(each for each in extras if each != "spans")]
        sources = [(pointer, figure) for pointer in fields for figure in figures]
        count = len(sources)
        wanted = [fields[at] if it == "value" else f"{fields[at]}_{it}" for at, it in sources]
        if "spans" in extras and schema is not None:
            # A record without properties, such as a list, has one column for all of it.
            spans = {at: f"{name}_spans" for at, name in fields.items()} or {"": "spans"}
            sources += [(pointer, "spans") for pointer in spans]
            wanted += spans.values()
        if "accepted" in extras:
            sources += [(pointer, "reason") for pointer in fields]
            wanted += [f"{name}_reason" for name in fields.values()]
        self._sources = dict(zip(distinct(wanted, ["row", "error", *taken]), sources, strict=True))
        self.names, self.last = list(self._sources)[:count], tuple(self._sources)[count:]

    def cells(self, result: Completion, answers: Mapping[str, Answer]) -> dict[str, object]:
        """`answers` are the calibrated leaves, if there are any."""
        cells: dict[str, object] = {}
        for column, (pointer, figure) in self._sources.items():
            if not (field := result.fields.get(pointer)):
                continue
            inner = [it for at, it in answers.items() if f"{at}/".startswith(f"{pointer}/")]
            if figure == "probability":
                cells[column] = math.prod([it.confidence for it in inner] or [field.confidence])
            elif figure == "spans":
                # Without a source, an empty list would call the value invented.
                cells[column] = None if result._source is None else spans_in(result, pointer)
            elif figure == "accepted":
                cells[column] = bool(inner) and all(each.accepted for each in inner)
            elif figure == "reason":
                cells[column] = next((each.reason for each in inner if each.reason), None)
            else:
                cells[column] = field.value
        return cells


def pointers_by_name(schema: Any) -> dict[str, str]:
    return {name: pointer for pointer, name in _fields(schema, schema)}


def has_quotes(schema: Any) -> bool:
    return '"x-quote"' in json.dumps(schema)


def spans_in(result: Completion | Extraction, pointer: str) -> object:
    """In the shape of the value: a list of items has a list of spans for each."""
    field = result.fields[pointer]
    if isinstance(field.value, list):
        return [spans_in(result, f"{pointer}/{place}") for place in range(len(field.value))]
    if isinstance(field.value, dict):
        return {key: spans_in(result, pointer + pointer_to([key])) for key in field.value}
    return list(map(list, field.source_spans))


def _fields(schema: Any, root: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """The JSON Pointer and column name of each property. Objects within objects are opened up."""
    schema = _resolved(schema, root)
    properties = schema.get("properties") if isinstance(schema, dict) else None
    can_open = isinstance(properties, dict) and properties and len(path) < 3  # It may recurse.
    if can_open and not (path and _may_have_other_keys(schema)):
        for name, inner in schema["properties"].items():
            yield from _fields(inner, root, (*path, name))
    elif path:
        yield pointer_to(path), ".".join(path)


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
