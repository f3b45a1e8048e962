"""A document's text, and the way from a span of it to its places."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from ..pictures import Picture
from ..results.places import Box, Place

if TYPE_CHECKING:
    from PIL.Image import Image

_PAGE_BREAK = "\n\n"


@dataclass(frozen=True, eq=False)
class Page:
    """`boxes` is [characters, 4], with NaN for a character that is not drawn."""

    number: int
    width: float
    height: float
    text: str
    boxes: np.ndarray
    draw: Callable[[], Image]
    # It shows more than `text` holds, so only a vision model can read it.
    is_scan: bool = False

    def with_transcript(self, text: str) -> Page:
        return replace(self, text=text, boxes=np.full((len(text), 4), np.nan), is_scan=False)


@dataclass(frozen=True, eq=False, repr=False)
class Document:
    """A text file has no `pages`."""

    text: str
    name: str = ""
    pages: tuple[Page, ...] = ()

    @classmethod
    def of_pages(cls, pages: list[Page], name: str) -> Document:
        return cls(_PAGE_BREAK.join(page.text for page in pages), name, tuple(pages))

    @property
    def scans(self) -> tuple[int, ...]:
        """The numbers of the pages whose words are missing from `text`."""
        return tuple(page.number for page in self.pages if page.is_scan)

    @functools.cached_property
    def pictures(self) -> tuple[Picture, ...]:
        """One for each of `scans`."""
        return tuple(Picture(page.draw()) for page in self.pages if page.is_scan)

    def with_transcripts(self, texts: Mapping[int, str]) -> Document:
        """With what was read off the scans, by page number."""
        pages = [
            page.with_transcript(texts[page.number]) if page.number in texts else page
            for page in self.pages
        ]
        return Document.of_pages(pages, self.name)

    def without_scans(self) -> Document:
        """For those who know that its scans hold nothing that they look for."""
        pages = tuple(replace(page, is_scan=False) for page in self.pages)
        return replace(self, pages=pages)

    def start_of(self, page: int) -> int:
        """The offset in `text` of the page with this number."""
        return sum(len(each.text) + len(_PAGE_BREAK) for each in self.pages[: page - 1])

    def places(self, start: int, end: int) -> tuple[Place, ...]:
        """One for each page that holds some of `text[start:end]`."""
        places, offset = [], 0
        for page in self.pages:
            part = slice(max(start - offset, 0), max(end - offset, 0))
            if page.text[part].strip():
                boxes = _lines(page.text[part], page.boxes[part])
                places.append(Place(page.number, tuple(boxes)))
            offset += len(page.text) + len(_PAGE_BREAK)
        return tuple(places)

    def __repr__(self) -> str:
        return f"Document({self.name!r}, {len(self.text):,} characters, {len(self.pages)} pages)"


def _lines(text: str, boxes: np.ndarray) -> Iterator[Box]:
    """A box for each line, and for each column in it. Lines may run in any direction."""
    for line in re.finditer(".+", text):
        drawn = boxes[line.start() : line.end()]
        drawn = drawn[~np.isnan(drawn[:, 0])]
        if not len(drawn):
            continue
        lows, highs = drawn[:, :2], drawn[:, 2:]
        gaps = np.maximum(lows[1:], lows[:-1]) - np.minimum(highs[1:], highs[:-1])
        is_apart = gaps.max(axis=1) > (highs - lows).max()
        for run in np.split(drawn, np.flatnonzero(is_apart) + 1):
            corners = *run[:, :2].min(axis=0), *run[:, 2:].max(axis=0)
            yield Box(*(round(float(each), 2) for each in corners))
