"""What the model made of a window: a reading for each shape."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeAlias

from ...results.sources import CharRange, plain


@dataclass
class Candidate:
    """`probability` is the model's own, with no mask. `share` is that among its rivals."""

    value: Any
    written: str
    probability: float
    spans: list[CharRange]
    # That the text means this value, and not another one, as 3/4/2024 may.
    certainty: float = 1.0
    share: float = 0.0

    @property
    def key(self) -> object:
        """The same for all spellings of a value."""
        if isinstance(self.value, str):
            return plain(self.value)
        is_number = isinstance(self.value, Decimal | int | float) and not isinstance(
            self.value, bool
        )
        return self.value if is_number else (json.dumps(self.value),)


@dataclass
class Choice:
    """The candidates for one value, best first, and the share of null."""

    candidates: list[Candidate]
    null: float
    # What is left of a candidate's confidence, where the model mostly wanted something else.
    discount: float = 1.0

    @property
    def null_confidence(self) -> float:
        return 1 - (1 - self.null) * self.discount

    @property
    def is_absent(self) -> bool:
        return not self.candidates or self.null > self.candidates[0].share


@dataclass
class Item:
    reading: Reading
    # That the list has this item at all, and the places that no other item may have.
    share: float
    places: list[CharRange]


@dataclass
class Items:
    items: list[Item] = field(default_factory=list)
    # That the list ends here.
    end: float = 1.0


Reading: TypeAlias = Choice | Items | dict[str, "Reading"]


def choices_in(reading: Reading) -> Iterator[Choice]:
    if isinstance(reading, Choice):
        yield reading
    else:
        inner = (
            [it.reading for it in reading.items] if isinstance(reading, Items) else reading.values()
        )
        for each in inner:
            yield from choices_in(each)


def identity(reading: Reading) -> tuple[object, ...]:
    """Equal for items that say the same."""
    return tuple(it.candidates[0].key if it.candidates else None for it in choices_in(reading))
