"""What the model made of a window: a reading for each shape."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, TypeAlias

from ...results.sources import CharRange, plain
from .shapes import List, Record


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

    @property
    def caseless_key(self) -> object:
        """Headings and signatures repeat a name in capitals, which makes it no other item."""
        return key.casefold() if isinstance(key := self.key, str) and self.spans else key


@dataclass
class Choice:
    """The candidates for one value, best first, and the share of null."""

    candidates: list[Candidate]
    null: float
    # What is left of a candidate's confidence, where the model mostly wanted something else.
    discount: float = 1.0
    null_certainty: float = 1.0

    @property
    def probability(self) -> float:
        """Of all candidates together."""
        return sum(each.probability for each in self.candidates)

    @property
    def best_share(self) -> float:
        return self.candidates[0].share if self.candidates else 0.0

    @property
    def null_confidence(self) -> float:
        return (1 - (1 - self.null) * self.discount) * self.null_certainty

    @property
    def is_absent(self) -> bool:
        return not self.candidates or self.null > self.best_share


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
    choices = choices_in(reading)
    return tuple(it.candidates[0].caseless_key if it.candidates else None for it in choices)


def is_null(shape: Record, members: dict[str, Reading]) -> bool:
    return shape.may_be_absent and absence(shape, members) > 0.5


def absence(shape: Record, members: dict[str, Reading]) -> float:
    """The share of null for a whole object: as its required members have it, or else all."""
    shares = {}
    for name, reading in members.items():
        member = shape.members[name]
        if isinstance(reading, Choice):
            share = reading.null
        elif isinstance(reading, Items):
            share = 0.0 if reading.items else reading.end
        else:
            assert isinstance(member, Record)
            share = absence(member, reading)
        shares[name] = share
    required = [
        share
        for name, share in shares.items()
        if not shape.members[name].may_be_absent and not isinstance(shape.members[name], List)
    ]
    if 1.0 in required:
        return 1.0
    return sum(required) / len(required) if required else min(shares.values())
