"""Workbooks and Parquet files, which need the `tables` extra."""

import contextlib
import datetime
import decimal
import importlib
import itertools
import math
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ..failures import CommandError
from .grid import HEAD_ROWS, Line, Notify, find_header, likely_names, named_rows
from .rows import Row, distinct, matches, require_columns, tidy

_PARQUET_BATCH = 256
_PLAIN_FORMAT = re.compile(r"(0+)(?:\.(0+))?(%?)")


@contextlib.contextmanager
def _library(name: str, path: Path, what: str) -> Iterator[Any]:
    try:
        module = importlib.import_module(name)
    except ImportError:
        raise CommandError(f"to read {path}, install the extra outlines-mlx[tables]") from None
    try:
        yield module
    except CommandError:
        raise
    except Exception as error:  # A damaged file fails in the zip, XML or Thrift layer.
        raise CommandError(f"{path} cannot be read as {what}: {error}") from error


def workbook_rows(
    path: Path, wanted: Sequence[str], sheet_name: str | None, notify: Notify
) -> Iterator[Row]:
    # About styles and extensions that would be lost on saving, which never happens here.
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
    with _library("openpyxl", path, "a workbook") as openpyxl, path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheet, header = _find_sheet(book.worksheets, wanted, sheet_name, path)
        require_columns(header.names, wanted, str(path))
        yield from named_rows(_lines(sheet), header, notify, open_ended=True)


def _find_sheet(
    sheets: Sequence[Any], wanted: Sequence[str], name: str | None, path: Path
) -> tuple[Any, Line]:
    if name is None:
        eligible = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    elif not (eligible := [sheet for sheet in sheets if matches([sheet.title], name)]):
        titles = ", ".join(repr(sheet.title) for sheet in sheets)
        raise CommandError(f"{path} has no sheet {name!r}, only {titles}")
    heads = {sheet: list(itertools.islice(_lines(sheet), HEAD_ROWS)) for sheet in eligible}
    found = [(sheet, line) for sheet, head in heads.items() if (line := find_header(head, wanted))]
    if not found:
        require_columns(max(map(likely_names, heads.values()), key=len), wanted, str(path))
    if len(found) != 1:
        titles = ", ".join(repr(sheet.title) for sheet, _ in found)
        raise CommandError(f"{path}: the sheets {titles} all fit; choose one with --sheet")
    return found[0]


def _lines(sheet: Any) -> Iterator[Line]:
    sheet.reset_dimensions()  # Some programs state too few rows, and the rest would be dropped.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield Line(number, [_shown(cell.value, cell.number_format) for cell in cells])


def _shown(value: Any, number_format: str | None) -> str:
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
    return "" if value is None else str(value)


def parquet_rows(path: Path, wanted: Sequence[str]) -> Iterator[Row]:
    with (
        _library("pyarrow.parquet", path, "Parquet") as parquet,
        parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file,
    ):
        given = [tidy(name) for name in file.schema_arrow.names]
        require_columns(given, wanted, str(path))
        names = distinct(given)
        for batch in file.iter_batches(_PARQUET_BATCH, use_threads=False):
            for values in zip(*map(_column, batch.columns), strict=True):
                yield Row(dict(zip(names, map(_plain, values), strict=True)))


def _column(column: Any) -> list[Any]:
    if column.type == "float32":  # Widened directly, 0.1 would become 0.10000000149.
        column = column.cast("string").cast("float64")
    elif getattr(column.type, "unit", None) == "ns":  # Finer than Python's own types go.
        column = column.cast("string")
    return column.to_pylist()


def _plain(value: Any) -> Any:
    """`value` as strict JSON data."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)
