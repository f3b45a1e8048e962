"""A place at which a text has a number, a date or a time."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...results.sources import CharRange


class Mention(NamedTuple):
    span: CharRange
    # What it may mean, and how likely each is. A reading of 0 is a last resort.
    readings: Mapping[Any, float]
    # The JSON that a model may write for it; and more, unless that is another mention's.
    spellings: tuple[str, ...]
    loose_spellings: tuple[str, ...] = ()
