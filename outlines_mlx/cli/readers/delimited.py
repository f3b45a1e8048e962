"""CSV and TSV, whichever separator the program that saved them chose."""

import csv
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..errors import CommandError
from .grid import HEAD_ROWS, Line, Notify, find_header, named_records, no_header
from .records import Record, Table, require_columns
from .text import TextFile

# The keyword arguments of `csv.reader`.
Dialect = dict[str, Any]

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"
_LONGEST_HEADER = 1 << 20

csv.field_size_limit(sys.maxsize)


def table(file: TextFile, wanted: Sequence[str], is_tsv: bool, notify: Notify) -> Table:
    top = [line[:_LONGEST_HEADER] for line in itertools.islice(file.lines(), HEAD_ROWS)]
    if not any(map(str.strip, top)):
        raise CommandError(f"{file.path} holds no rows")
    separator, header = _find_separator(top, wanted, str(file.path))
    require_columns(header.names, wanted, str(file.path))
    # With one column, a comma in a line is part of the text.
    dialect: Dialect = {"delimiter": "\t" if is_tsv else _NO_SEPARATOR}
    if len(header.cells) > 1:
        typed = top[header.number - 1]
        is_padded = typed.count(separator) == typed.count(separator + " ") > 0
        dialect = {"delimiter": separator, "skipinitialspace": is_padded}
    if dialect["delimiter"] == "\t" and not _uses_quoting(file, dialect, notify):
        dialect["quoting"] = csv.QUOTE_NONE

    def records() -> Iterator[Record]:
        try:
            lines = _with_broken_rows_marked(_lines(file, dialect), header)
            yield from named_records(lines, header, notify, open_ended=False)
        except csv.Error as error:
            raise CommandError(f"{file.path}, {error}") from None

    return records


def _find_separator(top: list[str], wanted: Sequence[str], name: str) -> tuple[str, Line]:
    """The one under which a header names the wanted columns. Free text misleads a sniffer."""
    heads = {each: list(_head(top, each)) for each in _SEPARATORS}
    found = [(each, line) for each, head in heads.items() if (line := find_header(head, wanted))]
    if not found:
        raise no_header(itertools.chain(*heads.values()), wanted, name)
    highest = min((line for _, line in found), key=lambda line: (line.number, -line.filled))
    last = highest.number
    if highest.filled == 1:  # It may be a title that happens to be the column's name.
        last = next((n for n, line in enumerate(top[last:], last + 1) if line.strip()), last)
    # The widest, since a wrong separator splits nothing.
    return max((it for it in found if it[1].number <= last), key=lambda it: len(it[1].cells))


def _head(top: list[str], separator: str) -> Iterator[Line]:
    reader, number = csv.reader(top, delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        yield Line(number, cells)
        number = reader.line_num + 1


def _lines(file: TextFile, dialect: Dialect) -> Iterator[Line]:
    """Raises `csv.Error` on a stray quote that leaves it unclear where a row ends."""
    latest = ""
    reader = csv.reader((latest := line for line in file.lines()), strict=True, **dialect)
    while True:
        number = reader.line_num + 1
        try:
            yield Line(number, next(reader))
        except StopIteration:
            return
        except csv.Error:
            if reader.line_num > number:
                raise csv.Error(f"line {number}: a quote opens and is not closed") from None
            problem = f"line {number} has a stray quote; inside a quoted cell, write it twice"
            yield Line(number, latest.removesuffix("\n").split(dialect["delimiter"]), problem)


def _with_broken_rows_marked(lines: Iterable[Line], header: Line) -> Iterator[Line]:
    """Some programs leave out a row's last empty cells, so a short line is no fault in itself.

    But two lines that would fit in one row may be the halves of a cell that lacked its quotes.
    """
    width = max(place for place, name in enumerate(header.names, 1) if name)
    previous = None
    for line in lines:
        if not line.filled:
            continue
        is_row = (
            previous and previous.number > header.number and width > 1 and line.cells != ["```"]
        )
        if previous and is_row and len(previous.cells) + len(line.cells) <= width + 1:
            problem = (
                f"lines {previous.number} and {line.number} lack cells, and may be one row; "
                "a cell with a line break needs quotes, and an empty cell its separator"
            )
            previous, line = previous._replace(problem=problem), line._replace(problem=problem)
        if previous:
            yield previous
        previous = line
    if previous:
        yield previous


def _uses_quoting(file: TextFile, dialect: Dialect, notify: Notify) -> bool:
    """Programs write TSV both with CSV's quoting and with none."""
    joined = None
    try:
        for line in _lines(file, dialect):
            if line.problem:
                raise csv.Error(f"line {line.number}: a quote does not enclose its cell")
            if joined is None and _joins_whole_rows(line.cells):
                joined = line.number
    except csv.Error as error:
        notify(f"{error}, so all the quotes in this file are read as text")
        return False
    if joined:
        raise CommandError(
            f"{file.path}, line {joined}: quotes make one row of lines that each look like a row; "
            "save the table as CSV, which leaves no doubt"
        )
    return True


def _joins_whole_rows(cells: list[str]) -> bool:
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 > 0 for line in lines)
