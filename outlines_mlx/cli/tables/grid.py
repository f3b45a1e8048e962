"""From a grid of cells, as CSV files and worksheets hold them, to named rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .rows import Row, distinct, fold, matches, tidy

# How far down the header is looked for.
HEAD_ROWS = 100


class Line(NamedTuple):
    """One record of a grid. `number` is where a user would look for it."""

    number: int
    cells: list[str]
    problem: str | None = None

    @property
    def filled(self) -> int:
        return sum(not cell.isspace() for cell in self.cells if cell)

    @property
    def names(self) -> list[str]:
        return [tidy(cell) for cell in self.cells]


def find_header(head: Sequence[Line], wanted: Sequence[str]) -> Line | None:
    """The first line that names the wanted columns, unless it is a title above a wider one."""
    found = [line for line in head if all(matches(line.names, name) for name in wanted)]
    if len(found) > 1 and found[0].filled == 1:
        following = next(line for line in head if line.number > found[0].number and line.filled)
        if following is found[1] and following.filled > 1:
            return following
    return found[0] if found else None


def likely_names(head: Sequence[Line]) -> list[str]:
    """What to show when no line has the wanted names."""
    widest = max(head, key=lambda line: line.filled, default=None)
    return [name for name in widest.names if name] if widest else []


def named_rows(lines: Iterable[Line], header: Line, *, open_ended: bool) -> Iterator[Row]:
    """The lines below `header`. Cells past its end are an error unless `open_ended`."""
    named, folded = header.names, list(map(fold, header.cells))
    names = distinct(name or f"column_{place}" for place, name in enumerate(named, 1))
    for line in lines:
        cells, problem = line.cells, line.problem
        if line.number <= header.number or not line.filled:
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
        yield Row(values, problem)
