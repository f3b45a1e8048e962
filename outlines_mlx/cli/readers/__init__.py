"""Users' files as data. `open_table` gives a data file of any format as a stream of records."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..console import say
from ..errors import CommandError
from . import delimited, json_records
from .grid import Notify
from .records import DEFAULT_COLUMN, Record, Table, fold
from .text import TextFile

_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".txt", ".text"), "lines"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".json": "json",
    ".csv": "csv",
    ".parquet": "parquet",
}


def is_table(path: Path) -> bool:
    return path.suffix.lower() in _BY_SUFFIX


def open_table(
    path: Path,
    wanted: Sequence[str],
    *,
    kind: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """The records of `path`. The `wanted` columns tell the header from a title above it."""
    if path.exists() and not path.is_file():
        raise CommandError(f"{path} is not a regular file, which a job needs in order to resume")
    if (kind := kind or _BY_SUFFIX.get(path.suffix.lower())) is None:
        raise CommandError(
            f"{path} is none of {', '.join(_BY_SUFFIX)}; unpack or convert it, "
            "or if only its name differs, pass --input-format"
        )

    @functools.cache  # Once, however often the file is read.
    def notify(remark: str) -> None:
        say(f"{path}, {remark}")

    if sheet is not None and kind != "xlsx":
        raise CommandError(f"--sheet is for workbooks, and {path} is none")
    if kind in ("xlsx", "parquet"):
        if encoding is not None:
            raise CommandError(f"--encoding is for text files, and {path} is none")
        return functools.partial(_binary_records, path, kind, wanted, sheet, notify)

    file = TextFile(path, encoding)
    if kind in ("json", "jsonl"):
        return functools.partial(json_records.read, file)
    if kind == "lines":
        if list(map(fold, wanted)) == [DEFAULT_COLUMN] and not _has_tabbed_header(file):
            return lambda: (
                Record({DEFAULT_COLUMN: line.removesuffix("\n")})
                for line in file.lines()
                if line.strip()
            )
        kind = "tsv"  # Spreadsheets save tab-separated tables as .txt.
    return delimited.table(file, wanted, kind == "tsv", notify)


def _has_tabbed_header(file: TextFile) -> bool:
    cells = next(file.lines(), "").split("\t")
    return len(cells) > 1 and DEFAULT_COLUMN in map(fold, cells)


def _binary_records(
    path: Path, kind: str, wanted: Sequence[str], sheet: str | None, notify: Notify
) -> Iterator[Record]:
    try:
        if kind == "xlsx":
            from . import workbook

            yield from workbook.read(path, wanted, sheet, notify)
        else:
            from . import parquet

            yield from parquet.read(path, wanted)
    except ImportError:
        raise CommandError(f"to read {path}, install the extra outlines-mlx[tables]") from None
    except CommandError:
        raise
    except Exception as error:  # A damaged file fails in the zip, XML or Thrift layer.
        what = "an .xlsx workbook without a password" if kind == "xlsx" else "Parquet"
        raise CommandError(f"{path} cannot be read as {what}: {error}") from error
