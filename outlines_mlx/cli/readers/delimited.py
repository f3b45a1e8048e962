"""CSV and TSV, whichever separator the program that saved them chose."""

import csv
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from ..errors import CommandError
from .grid import HEAD_ROWS, Line, Notify, find_header, likely_names, named_records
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
    # A title above the header need not be in the table's dialect, so each line gets its own.
    dialects = [_sniff(top, start, wanted, is_tsv) for start in range(len(top))]
    head = [_line_at(top, start, dialect) for start, dialect in enumerate(dialects)]
    header = find_header(head, wanted)
    require_columns(header.names if header else likely_names(head), wanted, str(file.path))
    if header is None:
        raise CommandError(f"{file.path} has no header in its first {HEAD_ROWS} lines")
    dialect = dialects[header.number - 1]
    if dialect["delimiter"] == "\t" and not _uses_quoting(file, dialect, notify):
        dialect["quoting"] = csv.QUOTE_NONE

    def records() -> Iterator[Record]:
        try:
            yield from named_records(_lines(file, dialect), header, notify, open_ended=False)
        except csv.Error as error:
            raise CommandError(f"{file.path}, {error}") from None

    return records


def _sniff(top: list[str], start: int, wanted: Sequence[str], is_tsv: bool) -> Dialect:
    """The dialect of one line, among those under which it names the wanted columns, if any."""
    fitting = "".join(
        each
        for each in _SEPARATORS
        if _line_at(top, start, {"delimiter": each, "skipinitialspace": True}).has_names(wanted)
    )
    try:
        # With its quotes hidden, because the sniffer takes apostrophes for quotes too.
        found = csv.Sniffer().sniff(re.sub("[\"']", "_", top[start]), fitting or _SEPARATORS)
    except csv.Error:  # There is one column, so a comma in a row is part of the text.
        return {"delimiter": "\t" if is_tsv else _NO_SEPARATOR}
    return {"delimiter": found.delimiter, "skipinitialspace": found.skipinitialspace}


def _line_at(top: list[str], start: int, dialect: Dialect) -> Line:
    return Line(start + 1, next(csv.reader(top[start:], **dialect)))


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
        notify(
            f"line {joined}: quotes make one row of lines that each look like a row; "
            "if they are part of the text, save the table as CSV"
        )
    return True


def _joins_whole_rows(cells: list[str]) -> bool:
    lines = "\t".join(cells).split("\n")
    return len(lines) > 1 and all(line.count("\t") == len(cells) - 1 > 0 for line in lines)
