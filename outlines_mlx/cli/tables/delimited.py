"""CSV and TSV, whichever separator the program that saved them chose."""

import csv
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ..decoding import TextFile
from ..failures import CommandError
from .grid import HEAD_ROWS, Line, Notify, find_header, likely_names, named_rows
from .rows import Row, Table, require_columns

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"

csv.field_size_limit(sys.maxsize)


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool = True
    padded: bool = False

    def read(self, lines: Iterable[str], *, strict: bool) -> Iterator[Line]:
        """Raises `csv.Error` on a stray quote that leaves it unclear where a record ends."""
        latest = ""

        def remembering() -> Iterator[str]:
            nonlocal latest
            for latest in lines:  # noqa: UP028
                yield latest

        reader = csv.reader(
            remembering(),
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )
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
                yield Line(number, latest.removesuffix("\n").split(self.separator), problem)


def table(source: TextFile, wanted: Sequence[str], usual: str, notify: Notify) -> Table:
    dialect, header = _find_layout(source, wanted, usual)
    require_columns(header.names, wanted, str(source.path))
    if dialect.separator == "\t":
        dialect = replace(dialect, quoted=_uses_quoting(source, dialect, notify))

    def rows() -> Iterator[Row]:
        try:
            lines = dialect.read(source.lines(), strict=True)
            yield from named_rows(lines, header, notify, open_ended=False)
        except csv.Error as error:
            raise CommandError(f"{source.path}, {error}") from None

    return rows


def _find_layout(source: TextFile, wanted: Sequence[str], usual: str) -> tuple[_Dialect, Line]:
    top = list(itertools.islice(source.lines(), HEAD_ROWS))
    if not any(map(str.strip, top)):
        raise CommandError(f"{source.path} holds no rows")
    heads, layouts = [], []
    for separator in dict.fromkeys(usual + _SEPARATORS):
        for dialect in (_Dialect(separator), _Dialect(separator, padded=True)):
            heads.append(list(dialect.read(top, strict=False)))
            if header := find_header(heads[-1], wanted):
                is_padded = _is_padded(top[header.number - 1], separator)
                layouts.append((replace(dialect, padded=is_padded), header))
    if not layouts:
        names = max(map(likely_names, heads), key=len)
        require_columns(names, wanted, str(source.path))
        raise CommandError(f"{source.path} has no header in its first {HEAD_ROWS} lines")

    # Of those on the highest line the widest, since a wrong separator splits nothing.
    dialect, header = min(layouts, key=lambda each: (each[1].number, -len(each[1].cells)))
    if header.filled == 1:  # It may be a title that happens to be the column's name.
        near = [each for each in layouts if _is_near(each[1], header.number, top)]
        dialect, header = max(near, key=lambda each: len(each[1].cells))
    if len(header.cells) == 1:  # With one column, a comma in a line is part of the text.
        dialect = replace(dialect, separator="\t" if usual == "\t" else _NO_SEPARATOR)
    return dialect, header


def _is_near(header: Line, highest: int, top: Sequence[str]) -> bool:
    """Whether at most a title stands between the highest candidate for the header and this one."""
    return not any(map(str.strip, top[highest : header.number - 1]))


def _is_padded(header: str, separator: str) -> bool:
    """Whether the file is written as `a, b, c`, where the spaces belong to no value."""
    return separator in header and header.count(separator) == header.count(separator + " ")


def _uses_quoting(source: TextFile, dialect: _Dialect, notify: Notify) -> bool:
    """Programs write TSV both with CSV's quoting and with none."""
    joined = None
    try:
        for line in dialect.read(source.lines(), strict=True):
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
