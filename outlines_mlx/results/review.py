"""The page that shows an extracted record beside its document, with the doubtful values first."""

from __future__ import annotations

import base64
import io
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from .. import pages
from .decision import digest
from .extraction import ExtractedField, Extraction
from .forms import as_html
from .places import Box

if TYPE_CHECKING:
    from ..documents.document import Page

# Without a calibration, a value below this confidence is shown as doubtful.
SURE = 0.8
# Of a longer document, only the pages that hold a value are drawn.
_MOST_PAGES = 12


class Entry(NamedTuple):
    """A single value. Its `number` is its place in the record, and labels its marks."""

    number: int
    name: str
    field: ExtractedField

    @property
    def is_doubtful(self) -> bool:
        accepted = self.field.accepted
        return self.field.confidence < SURE if accepted is None else not accepted


def entries(result: Extraction) -> list[Entry]:
    """The doubtful ones first, from the least confident; then the others in the record's order."""
    leaves = (
        (pointer, field)
        for pointer, field in result.fields.items()
        if not (isinstance(field.value, dict | list) and field.value)
    )
    found = [Entry(n, _name(at, result), field) for n, (at, field) in enumerate(leaves, 1)]
    return sorted(found, key=lambda it: it.field.confidence if it.is_doubtful else 2)


@as_html.register
def _extraction_html(result: Extraction, standalone: bool) -> str:
    return review_html({"": result}, standalone)


def review_html(results: Mapping[str, Extraction], standalone: bool, note: str = "") -> str:
    """`results` are by the names of their documents."""
    return pages.render(
        "extraction.html",
        standalone,
        results=results,
        note=note,
        # A notebook holds many results in one page, whose anchors must differ.
        page_id=f"v{digest([(it.source, it.fields[''].value) for it in results.values()])}",
        entries=entries,
        drawn=_drawn,
        marked=_marked,
        shown=shown,
    )


def shown(value: object) -> str:
    return value if isinstance(value, str) and value else json.dumps(value)


def _name(pointer: str, result: Extraction) -> str:
    """As in code: `items[0].price`."""
    name, holder = "", result.fields[""].value
    for step in pointer.split("/")[1:]:
        if isinstance(holder, list):
            name, holder = f"{name}[{step}]", holder[int(step)]
        else:
            key = step.replace("~1", "/").replace("~0", "~")
            name, holder = f"{name}.{key}" if name else key, holder.get(key)
    return name or "value"


def _drawn(
    all_pages: Sequence[Page], values: Sequence[Entry]
) -> Iterator[tuple[Page, str, list[tuple[Entry, tuple[Box, ...]]]]]:
    """Each page, its picture as a data URL, and the values on it."""
    on_page = defaultdict(list)
    for entry in values:
        for place in entry.field.places:
            on_page[place.page].append((entry, place.boxes))
    for page in all_pages:
        if len(all_pages) <= _MOST_PAGES or page.number in on_page or page.number == 1:
            image, file = page.draw(), io.BytesIO()
            image.thumbnail((2000, 2000))
            image.save(file, "WEBP", quality=70, method=2)
            url = f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
            yield page, url, on_page[page.number]


def _marked(source: str, values: Sequence[Entry]) -> Iterator[tuple[str, list[Entry], list[Entry]]]:
    """Each piece of the source, the values that it is part of, and those that it begins."""
    spans = [(it.field.source_spans[0], it) for it in values if it.field.source_spans]
    cuts = sorted({0, len(source), *(edge for span, _ in spans for edge in span)})
    for start, end in itertools.pairwise(cuts):
        inside = [(first, entry) for (first, last), entry in spans if first <= start < last]
        begun = [entry for first, entry in inside if first == start]
        yield source[start:end], [entry for _, entry in inside], begun
