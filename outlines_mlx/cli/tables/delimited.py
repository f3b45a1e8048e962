"""CSV and TSV, whichever separator the program that saved them chose."""

import csv
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from ..failures import CommandError
from .grid import HEAD_ROWS, Line, find_header, likely_names, named_rows
from .rows import Row, require_columns

_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"

csv.field_size_limit(sys.maxsize)


@dataclass(frozen=True)
class TextFile:
    path: Path
    encoding: str

    def open(self) -> TextIO:
        """Line ends of every kind become line feeds, within cells too."""
        return self.path.open(encoding=self.encoding)

    def lines(self) -> Iterator[str]:
        """Without the marks left where files were joined, or the Ctrl-Z that ends a DOS file."""
        with self.open() as file:
            yield from (line.removeprefix("\ufeff").removesuffix("\x1a") for line in file)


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


def table(source: TextFile, wanted: Sequence[str], usual: str) -> Callable[[], Iterator[Row]]:
    dialect, header = _find_layout(source, wanted, usual)
    require_columns(header.names, wanted, str(source.path))
    # Programs write TSV both with CSV's quoting and with none.
    if dialect.separator == "\t" and not _quotes_are_sound(source, dialect):
        dialect = replace(dialect, quoted=False)

    def rows() -> Iterator[Row]:
        try:
            lines = dialect.read(source.lines(), strict=True)
            yield from named_rows(lines, header, open_ended=False)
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
    highest = min(header.number for _, header in layouts)
    dialect, header = max(
        layouts, key=lambda each: (_is_near(each[1], highest, top), len(each[1].cells))
    )
    if len(header.cells) == 1:  # With one column, a comma in a line is part of the text.
        dialect = replace(dialect, separator="\t" if usual == "\t" else _NO_SEPARATOR)
    return dialect, header


def _is_near(header: Line, highest: int, top: Sequence[str]) -> bool:
    """Whether at most a title stands between the highest candidate for the header and this one."""
    return not any(map(str.strip, top[highest : header.number - 1]))


def _is_padded(header: str, separator: str) -> bool:
    """Whether the file is written as `a, b, c`, where the spaces belong to no value."""
    return separator in header and header.count(separator) == header.count(separator + " ")


def _quotes_are_sound(source: TextFile, dialect: _Dialect) -> bool:
    try:
        return not any(line.problem for line in dialect.read(source.lines(), strict=True))
    except csv.Error:
        return False
