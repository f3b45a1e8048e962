"""From a grid of cells, as CSV files and worksheets hold them, to records."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .records import Record, distinct, fold, matches, tidy

# How far down the header is looked for.
HEAD_ROWS = 100

# Tells the user of a reading that may not be the one they meant.
Notify = Callable[[str], None]


class Line(NamedTuple):
    """One row of a grid. `number` is where a user would look for it."""

    number: int
    cells: list[str]
    problem: str | None = None

    @property
    def filled(self) -> int:
        return sum(not cell.isspace() for cell in self.cells if cell)

    @property
    def names(self) -> list[str]:
        return [tidy(cell) for cell in self.cells]

    def has_names(self, wanted: Sequence[str]) -> bool:
        return all(matches(self.names, name) for name in wanted)


def find_header(head: Sequence[Line], wanted: Sequence[str]) -> Line | None:
    """The first line that names the wanted columns, unless it is a title above a wider one."""
    found = [line for line in head if line.has_names(wanted)]
    if len(found) > 1 and found[0].filled == 1:
        following = next(line for line in head if line.number > found[0].number and line.filled)
        if following is found[1] and following.filled > 1:
            return following
    return found[0] if found and not _is_data(found, head) else None


def _is_data(found: Sequence[Line], head: Sequence[Line]) -> bool:
    """Whether the first of `found` is a row that has a wanted name as a value, as in `7,text`."""
    first = found[0]
    above = (line for line in reversed(head) if line.number < first.number)
    adjoining = itertools.takewhile(lambda line: line.filled, above)
    return any(line.filled >= first.filled > 1 for line in adjoining) and (
        any(map(str.isdecimal, first.names)) or any(line.names != first.names for line in found)
    )


def likely_names(head: Iterable[Line]) -> list[str]:
    """What to show when no line has the wanted names: the cells of the widest."""
    widest = max(head, key=lambda line: line.filled, default=Line(0, []))
    return [name for name in widest.names if name]


def named_records(
    lines: Iterable[Line], header: Line, notify: Notify, *, open_ended: bool
) -> Iterator[Record]:
    """The lines below `header`. Cells past its end are an error unless `open_ended`."""
    named, folded = header.names, list(map(fold, header.cells))
    names = distinct(name or f"column_{place}" for place, name in enumerate(named, 1))
    width = max(place for place, name in enumerate(named, 1) if name)
    expects_all_cells, is_fenced = not open_ended, False
    for line in lines:
        cells, problem = line.cells, line.problem
        if line.number < header.number and line.filled:
            is_fenced |= cells[0].startswith("```")  # It was pasted from a page or a chat.
            notify(f"line {header.number}: taking this for the header, and skipping all above it")
        if line.number <= header.number or not line.filled:
            continue
        if is_fenced and line.filled == 1 and cells[0].strip() == "```":
            continue
        if header.filled > 1 and list(map(fold, cells)) == folded:  # Files joined end to end.
            continue
        if expects_all_cells and len(cells) < width:
            expects_all_cells = False  # Some programs leave out the empty cells of every row.
            notify(
                f"line {line.number}: only {len(cells)} of {width} cells; reading those missing "
                "here and below as empty, though a line break outside quotes looks the same"
            )
        values = {
            name: cell
            for name, given, cell in zip(names, named, cells + [""] * len(names), strict=False)
            if given or cell.strip()
        }
        beyond = enumerate(cells[len(names) :], len(names) + 1)
        if extra := {f"column_{place}": cell for place, cell in beyond if cell.strip()}:
            values = values | {name: cell for name, cell in extra.items() if name not in values}
            if not open_ended:
                problem = (
                    f"line {line.number} has {len(cells)} cells and the header {len(names)}; "
                    "a cell that holds the separator needs quotes around it"
                )
        yield Record(values, problem)
