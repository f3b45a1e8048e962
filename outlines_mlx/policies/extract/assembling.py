"""From readings to a valid record, with a field for each of its values."""

import json
import math
from decimal import Decimal
from typing import Any

from ...constraints.constraint import Violation
from ...documents import Document
from ...errors import ConstraintError
from ...results.extraction import ExtractedField
from ...results.json_spans import pointer_to
from .readings import Candidate, Choice, Items, Reading, absence, is_null
from .shapes import Leaf, List, Record, RecordType, Shape

_MOST_ALTERNATIVES = 5
_MOST_ATTEMPTS = 20
# The weight of null against a required value. The schema says that documents seldom lack it.
_REQUIRED_ABSENT = 0.1


def assemble(
    record_type: RecordType, reading: dict[str, Reading], document: Document
) -> tuple[Any, dict[str, ExtractedField], int]:
    """The value, its fields and the attempts. What a validator refuses gives way to the next."""
    shape: Shape = record_type.root
    top: Reading = reading
    if record_type.is_wrapped:
        (shape,), (top,) = record_type.root.members.values(), reading.values()
    for attempt in range(1, _MOST_ATTEMPTS + 1):
        record = _Assembly(document)
        try:
            value = record_type.parse(record.add(shape, top, "") or "null")
        except Violation as violation:
            failure, choice = violation, record.choices.get(violation.pointer)
            if not choice or not choice.candidates:
                break
            del choice.candidates[0]
        else:
            return value, dict(sorted(record.fields.items(), key=record.order)), attempt
    raise ConstraintError(f"the document gives no valid record: {failure}")


class _Assembly:
    def __init__(self, document: Document) -> None:
        self.fields: dict[str, ExtractedField] = {}
        self.choices: dict[str, Choice] = {}
        self._document = document
        self._begun: dict[str, int] = {}

    def order(self, entry: tuple[str, ExtractedField]) -> int:
        return self._begun[entry[0]]

    def add(self, shape: Shape, reading: Reading, pointer: str, share: float = 1.0) -> str | None:
        """Its JSON, or None if it is left out. `share` is that of the list's item that holds it."""
        self._begun[pointer] = len(self._begun)
        if isinstance(reading, Items):
            assert isinstance(shape, List)
            if not reading.items and shape.may_be_absent and (shape.is_nullable or shape.least):
                return self._null(shape, Choice([], reading.end), pointer, share)
            items = [
                self.add(shape.item, item.reading, f"{pointer}/{index}", share * item.share)
                for index, item in enumerate(reading.items)
            ]
            inner = [self.fields.get(f"{pointer}/{index}") for index in range(len(items))]
            own = [field for field in inner if field]
            confidence = reading.end * math.prod(field.confidence for field in own)
            self.fields[pointer] = ExtractedField([field.value for field in own], confidence)
            return f"[{', '.join(filter(None, items))}]"
        if isinstance(reading, dict):
            assert isinstance(shape, Record)
            if is_null(shape, reading):
                return self._null(shape, Choice([], absence(shape, reading)), pointer, share)
            return self._record(shape, reading, pointer, share)
        self.choices[pointer] = reading
        if not reading.candidates or (shape.may_be_absent and reading.is_absent):
            return self._null(shape, reading, pointer, share)
        assert isinstance(shape, Leaf)
        best, *others = reading.candidates
        scale = 1.0 if shape.may_be_absent else 1 / (1 - reading.null * (1 - _REQUIRED_ABSENT))
        alternatives = _alternatives(others, scale)
        if shape.may_be_absent and reading.null:
            null = None, reading.null * reading.discount  # On the scale of the values.
            alternatives = tuple(sorted([*alternatives, null], key=lambda it: -it[1]))
        self.fields[pointer] = ExtractedField(
            _data(best.value),
            best.share * scale * best.certainty * share,
            tuple(best.spans),
            self._document.places(*best.spans[0]) if best.spans else (),
            alternatives,
            best.probability,
        )
        if isinstance(best.value, Decimal):
            return f'"{best.value:f}"' if shape.is_decimal else f"{best.value:f}"
        return json.dumps(best.value)

    def _record(self, shape: Record, reading: dict[str, Reading], at: str, share: float) -> str:
        members, data, confidence = [], {}, 1.0
        for name, member in shape.members.items():
            pointer = at + pointer_to([name])
            if (text := self.add(member, reading[name], pointer, share)) is not None:
                members.append(f"{json.dumps(name)}: {text}")
                data[name] = self.fields[pointer].value
            confidence *= self.fields[pointer].confidence
        self.fields[at] = ExtractedField(data, confidence)
        return f"{{{', '.join(members)}}}"

    def _null(self, shape: Shape, choice: Choice, pointer: str, share: float) -> str | None:
        """A key that cannot be null is left out. Its field is still there, for its confidence."""
        alternatives = _alternatives(choice.candidates)
        self.fields[pointer] = ExtractedField(
            None, choice.null_confidence * share, alternatives=alternatives
        )
        return "null" if shape.is_nullable else None


def _alternatives(candidates: list[Candidate], scale: float = 1.0) -> tuple[tuple[Any, float], ...]:
    shares = [(_data(each.value), each.share * scale * each.certainty) for each in candidates]
    return tuple(sorted(shares, key=lambda it: -it[1])[:_MOST_ALTERNATIVES])


def _data(value: Any) -> Any:
    return json.loads(f"{value:f}") if isinstance(value, Decimal) else value
