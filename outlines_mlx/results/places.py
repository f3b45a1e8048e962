"""Where a value stands on the pages of a document."""

from dataclasses import dataclass
from typing import NamedTuple


class Box(NamedTuple):
    """In points from the top left corner of the page as it is shown: cropped and rotated."""

    left: float
    top: float
    right: float
    bottom: float


@dataclass(frozen=True)
class Place:
    """A page, counted from 1, and a box for each line of the value. A scan has no boxes."""

    page: int
    boxes: tuple[Box, ...]
