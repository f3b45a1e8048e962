"""Excel workbooks, which need the `tables` extra."""

import datetime
import decimal
import itertools
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import openpyxl
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.worksheet._read_only import ReadOnlyWorksheet as Sheet
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from ..errors import CommandError
from .grid import HEAD_ROWS, Line, Notify, find_header, named_records, no_header
from .records import Record, Unreadable, matches, require_columns

_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")
_NOT_SAVED = "is a formula with no saved value; open the workbook in a spreadsheet and save it"


def read(path: Path, wanted: Sequence[str], name: str | None, notify: Notify) -> Iterator[Record]:
    # About styles and extensions that would be lost on saving, which never happens here.
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True)
        sheet, header = _find_sheet(book.worksheets, wanted, name, path)
        require_columns(header.names, wanted, str(path))
        yield from named_records(_lines(sheet), header, notify, open_ended=True)


def _find_sheet(
    sheets: Sequence[Sheet], wanted: Sequence[str], name: str | None, path: Path
) -> tuple[Sheet, Line]:
    if name is None:
        eligible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    elif not (eligible := [sheet for sheet in sheets if matches([sheet.title], name)]):
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise CommandError(f"{path} has no sheet {name!r}, only {titles}")
    heads = {sheet: list(itertools.islice(_lines(sheet), HEAD_ROWS)) for sheet in eligible}
    found = [(sheet, line) for sheet, head in heads.items() if (line := find_header(head, wanted))]
    if not found:
        raise no_header(itertools.chain(*heads.values()), wanted, str(path))
    if len(found) != 1:
        titles = ", ".join(repr(sheet.title) for sheet, _ in found)
        raise CommandError(f"{path}: the sheets {titles} all fit; choose one with --sheet")
    return found[0]


class _SheetParser(WorkSheetParser):
    """What openpyxl's `iter_rows` reads with. That method pads a row up to its last formatted
    cell, which can be the 16,384th, and shows a formula without a saved value as an empty cell.
    """

    def parse_cell(self, element: Element) -> dict[str, Any]:
        cell, formula = super().parse_cell(element), element.find(FORMULA_TAG)
        # The type is "str" where the saved value is the empty text.
        if formula is not None and cell["value"] is None and cell["data_type"] != "str":
            cell["value"] = Unreadable(f"={formula.text or ''}").because(_NOT_SAVED)
        return cell


def _lines(sheet: Sheet) -> Iterator[Line]:
    book, previous = sheet.parent, 0
    dates = book.epoch, book._date_formats, book._timedelta_formats
    with sheet._get_source() as xml:
        for number, cells in _SheetParser(xml, sheet._shared_strings, True, *dates).parse():
            if number > previous + 1:  # A blank line sets a title apart from the header.
                yield Line(number - 1, [])
            filled = (ReadOnlyCell(sheet, **cell) for cell in cells if cell["value"] is not None)
            texts = {cell.column: _shown(cell.value, cell.number_format) for cell in filled}
            yield Line(number, [texts.get(place + 1, "") for place in range(max(texts, default=0))])
            previous = number


def _shown(value: object, number_format: str | None) -> str:
    """A cell as its author would type it."""
    if isinstance(value, Unreadable):
        return value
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
