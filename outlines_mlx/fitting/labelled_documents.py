"""Right records: checked against the schema, found in their documents, and made into examples."""

import functools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..calibration.items import is_missing
from ..calibration.records import meaning, right_record
from ..calibration.truths import Pairs, naming_row
from ..documents import Document
from ..policies.extract import dates
from ..policies.extract.shapes import Leaf, List, Record, RecordType, Shape
from ..results import sources
from ..results.json_spans import pointer_to
from ..tasks import Extract

# In characters. Of a longer document, an example has the passages around its values.
_LONGEST_EXAMPLE = 1200
_AROUND_A_VALUE = 120

_dates = functools.lru_cache(4)(dates.dates)


class LabelledDocument(NamedTuple):
    row: int
    document: Document
    record: Any


def checked(task: Extract, pairs: Pairs, which: str = "") -> list[LabelledDocument]:
    rows = []
    for number, (given, truth) in pairs.items():
        with naming_row(number, which):
            record = _typed(top_of(task.record_type), right_record(truth), "")
            rows.append(LabelledDocument(number, task.encode(given).document, record))
    return rows


def top_of(record_type: RecordType) -> Shape:
    root = record_type.root
    return next(iter(root.members.values())) if record_type.is_wrapped else root


def _typed(shape: Shape, value: Any, at: str) -> Any:
    """With the types of JSON, which a table does not keep."""
    if is_missing(value):
        return None
    if isinstance(shape, Leaf):
        readings = [value, json.dumps(value)]
        if isinstance(value, str):
            readings[1:] = [meaning(value), value.removesuffix("T00:00:00")]
        for reading in readings:
            if isinstance(reading, str | int | float) and shape.allows(reading):
                return reading
        raise ValueError(
            f"the label {value!r:.60} does not fit {at or 'the schema'}; "
            "write it as the record would hold it, such as 1250.5 or 2024-03-31"
        )
    value = right_record(value) if isinstance(value, str) else value
    if isinstance(shape, List) and isinstance(value, list):
        return [_typed(shape.item, item, f"{at}/{place}") for place, item in enumerate(value)]
    if isinstance(shape, Record) and isinstance(value, dict):
        if unknown := value.keys() - shape.members.keys():
            raise ValueError(f"the schema has no field {at + pointer_to([min(unknown)])}")
        members = ((key, inner) for key, inner in shape.members.items() if key in value)
        return {key: _typed(inner, value[key], at + pointer_to([key])) for key, inner in members}
    kind = "a list" if isinstance(shape, List) else "an object"
    raise ValueError(f"the label of {at or 'a document'} must be {kind}, not {value!r:.60}")


def _values(shape: Shape, record: Any) -> Iterator[tuple[Leaf, Any]]:
    if isinstance(shape, List):
        for item in record or ():
            yield from _values(shape.item, item)
    elif isinstance(shape, Record):
        for key, inner in (record or {}).items():
            yield from _values(shape.members[key], inner)
    elif isinstance(shape, Leaf) and record is not None:
        yield shape, record


def _date_spans(text: str, value: str, day_first: bool | None) -> list[sources.CharRange]:
    return [each.span for each in _dates(text, day_first) if value[:10] in each.readings]


def spans_for(leaf: Leaf, value: Any, text: str) -> list[sources.CharRange]:
    if value is None or leaf.labels:
        return []
    if leaf.kind in ("date", "date-time"):
        return sorted({*_date_spans(text, value, True), *_date_spans(text, value, False)})
    return list(sources.spans_of(value, text))


def day_order(shape: Shape, rows: list[LabelledDocument]) -> bool | None:
    """Whether days come first, if several labels show it and none shows the opposite."""
    shown = []
    for _, document, record in rows:
        for leaf, value in _values(shape, record):
            if leaf.kind in ("date", "date-time"):
                orders = [it for it in (True, False) if _date_spans(document.text, value, it)]
                shown += orders if len(orders) == 1 else []
    return shown[0] if len(shown) > 1 and len(set(shown)) == 1 else None


def as_example(shape: Shape, row: LabelledDocument) -> tuple[str, Any] | None:
    """None if the text lacks one of the values, which would teach the model to invent."""
    text, spans = row.document.text, []
    for leaf, value in _values(shape, row.record):
        if leaf.kind in ("label", "free", "time"):
            continue
        if not (found := spans_for(leaf, value, text)):
            return None
        spans.append(found[0])
    if len(text) > _LONGEST_EXAMPLE:
        text = "\n...\n".join(_passages(text, spans))
    is_usable = text and len(text) <= 2 * _LONGEST_EXAMPLE and not row.document.scans
    return (text, row.record) if is_usable else None


def _passages(text: str, spans: list[sources.CharRange]) -> list[str]:
    """Whole words. Passages that overlap are one."""
    ranges: list[list[int]] = []
    for start, end in sorted(spans):
        first = text.rfind(" ", 0, max(start - _AROUND_A_VALUE, 0)) + 1
        last = found if (found := text.find(" ", end + _AROUND_A_VALUE)) >= 0 else len(text)
        if ranges and first <= ranges[-1][1]:
            ranges[-1][1] = max(ranges[-1][1], last)
        else:
            ranges.append([first, last])
    return [text[first:last].strip() for first, last in ranges]
