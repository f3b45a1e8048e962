"""Excel workbooks, which need the `tables` extra."""

import datetime
import decimal
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import openpyxl

from ..errors import CommandError
from .grid import HEAD_ROWS, Line, Notify, find_header, named_records, no_header
from .records import Record, UnsavedFormula, matches, require_columns

Sheet = Any  # The class of openpyxl's read-only worksheets is private.

_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


def read(path: Path, wanted: Sequence[str], name: str | None, notify: Notify) -> Iterator[Record]:
    # About styles and extensions that would be lost on saving, which never happens here.
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet, header = _find_sheet(book.worksheets, wanted, name, path)
        require_columns(header.names, wanted, str(path))
        formulas = openpyxl.load_workbook(file, read_only=True)[sheet.title]
        yield from named_records(_lines(sheet, formulas), header, notify, open_ended=True)


def _find_sheet(
    sheets: Sequence[Sheet], wanted: Sequence[str], name: str | None, path: Path
) -> tuple[Sheet, Line]:
    if name is None:
        eligible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    elif not (eligible := [sheet for sheet in sheets if matches([sheet.title], name)]):
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise CommandError(f"{path} has no sheet {name!r}, only {titles}")
    heads = {sheet: list(itertools.islice(_lines(sheet, sheet), HEAD_ROWS)) for sheet in eligible}
    found = [(sheet, line) for sheet, head in heads.items() if (line := find_header(head, wanted))]
    if not found:
        raise no_header(itertools.chain(*heads.values()), wanted, str(path))
    if len(found) != 1:
        titles = ", ".join(repr(sheet.title) for sheet, _ in found)
        raise CommandError(f"{path}: the sheets {titles} all fit; choose one with --sheet")
    return found[0]


def _lines(values: Sheet, formulas: Sheet) -> Iterator[Line]:
    """openpyxl reads either the saved values or the formulas, and a missing value as empty."""
    for sheet in values, formulas:
        sheet.reset_dimensions()  # Programs state them wrongly, and rows would be cut off.
    for number, rows in enumerate(zip(values.rows, formulas.values, strict=True), 1):
        yield Line(number, list(map(_text, *rows)))


def _text(cell: Any, formula: object) -> str:
    if cell.value is not None:
        return _shown(cell.value, cell.number_format)
    # The type is "str" where the saved value is the empty text.
    if formula is None or cell.data_type == "str":
        return ""
    return UnsavedFormula(getattr(formula, "text", formula))


def _shown(value: object, number_format: str | None) -> str:
    """A cell as its author would type it."""
    if isinstance(value, str):
        return re.sub("_x000D_\n?|\r\n?", "\n", value)  # The first is how Excel stores a CR.
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        digits, decimals, percent = "", "", ""
        if plain := _PLAIN_FORMAT.fullmatch(number_format or ""):
            digits, decimals, percent = plain.groups("")
        # Excel works to 15 digits. A format may add zeros, as in 007 or 1.50, but never rounds.
        exact = value * 100 if percent else value
        text = f"{decimal.Decimal(exact if isinstance(exact, int) else f'{exact:.15g}'):f}"
        whole, _, fraction = text.partition(".")
        fraction = fraction.ljust(len(decimals), "0")
        return whole.zfill(len(digits) + (value < 0)) + (fraction and "." + fraction) + percent
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return str(value)
