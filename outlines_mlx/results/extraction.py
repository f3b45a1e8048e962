"""A record that was read from a document, with the place and the confidence of each value."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .forms import Presentable, as_value
from .places import Place
from .ranking import brief
from .tokens import Usage

if TYPE_CHECKING:
    from ..documents.document import Page


@dataclass(frozen=True, repr=False)
class ExtractedField:
    """One value as JSON data. The confidence of a list or an object is the product of its members'.

    `source_spans` has each place at which it stands, first the one that was meant. `places` are
    the pages and boxes of that one. `alternatives` are other values with their confidences, best
    first. `probability` is what the model gave the value with no mask, if it wrote one.
    `accepted` and `reason` are `None` unless calibrated.
    """

    value: Any = field(hash=False)
    confidence: float
    source_spans: tuple[tuple[int, int], ...] = ()
    places: tuple[Place, ...] = ()
    alternatives: tuple[tuple[Any, float], ...] = ()
    probability: float | None = None
    accepted: bool | None = None
    reason: str | None = None

    def __repr__(self) -> str:
        return f"ExtractedField({brief(self.value)}, confidence={self.confidence:.3f})"


@dataclass(frozen=True, repr=False)
class Extraction(Presentable):
    """`fields` has every value by JSON Pointer; "" is the whole record, as JSON data.

    Spans point into `source`. Once calibrated, `accepted` and `reason` are about the whole record.
    """

    value: Any = field(compare=False)
    source: str
    fields: Mapping[str, ExtractedField] = field(hash=False)
    usage: Usage
    # Of the task's settings, so that a calibration can refuse the results of another.
    _origin: Mapping[str, object] = field(default_factory=dict, compare=False)
    accepted: bool | None = None
    reason: str | None = None
    # To draw the values on. They are not stored.
    _pages: tuple[Page, ...] = field(default=(), compare=False)

    @staticmethod
    def from_dict(stored: Mapping[str, Any]) -> Extraction:
        """Reload `to_dict()`. `value` comes back as plain JSON data."""
        return as_value.dispatch(Extraction)(stored)

    def __repr__(self) -> str:
        whole = self.fields[""]
        return f"Extraction({brief(whole.value)}, confidence={whole.confidence:.3f})"
