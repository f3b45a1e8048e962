"""From a grid of cells, as CSV files and worksheets hold them, to records."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..errors import CommandError
from .records import Record, distinct, fold, matches, require_columns, tidy

# How far down the header is looked for.
HEAD_ROWS = 100
# A comment, a code fence, and the line by which Excel is told the separator.
_NO_ROW = ("# ", "```", "sep=")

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
    return found[0] if found and not _may_be_data(found[0], head) else None


def _may_be_data(line: Line, head: Sequence[Line]) -> bool:
    """Whether it may be a row that has a wanted name as a value, as `a,text` below `body,kind`."""
    above = (each for each in reversed(head) if each.number < line.number)
    adjoining = itertools.takewhile(lambda each: each.filled, above)
    as_wide = [
        each
        for each in adjoining
        if each.filled >= line.filled and not each.cells[0].startswith(_NO_ROW)
    ]
    if line.filled == 1:  # One line above one column is its title.
        return len(as_wide) > 1
    return bool(as_wide)


def no_header(head: Iterable[Line], wanted: Sequence[str], source: str) -> CommandError:
    head = list(head)
    if doubtful := next((line for line in head if line.has_names(wanted)), None):
        return CommandError(
            f"{source}, line {doubtful.number} names the columns but may be a row, as it adjoins "
            "others like it; if it is the header, put a blank line above it, and if not, name "
            "the right column with --column"
        )
    widest = max(head, key=lambda line: line.filled, default=Line(0, []))
    require_columns([name for name in widest.names if name], wanted, source)
    return CommandError(f"{source} has no header in its first {HEAD_ROWS} lines")


def named_records(
    lines: Iterable[Line], header: Line, notify: Notify, *, open_ended: bool
) -> Iterator[Record]:
    """The lines below `header`. Cells past its end are an error unless `open_ended`."""
    named, folded = header.names, list(map(fold, header.cells))
    names = distinct(name or f"column_{place}" for place, name in enumerate(named, 1))
    for line in lines:
        cells, problem = line.cells, line.problem
        if line.number < header.number and line.filled:
            notify(f"line {header.number}: taking this for the header, and skipping all above it")
        if line.number <= header.number or not line.filled:
            continue
        if cells == ["```"]:  # It was pasted from a page or a chat.
            continue
        if header.filled > 1 and list(map(fold, cells)) == folded:  # Files joined end to end.
            continue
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
