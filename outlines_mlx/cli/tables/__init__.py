"""Data files as streams of rows."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..decoding import TextFile, detect_encoding
from ..failures import CommandError, say
from . import delimited, json_rows, packed
from .rows import DEFAULT_COLUMN, Row, Table, fold

_BY_SUFFIX = {
    **dict.fromkeys((".jsonl", ".ndjson"), "jsonl"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".txt", ".text"), "lines"),
    **dict.fromkeys((".xlsx", ".xlsm"), "xlsx"),
    ".json": "json",
    ".csv": "csv",
    ".parquet": "parquet",
}
_BY_SIGNATURE = {b"PK\x03\x04": "xlsx", b"PAR1\x15": "parquet"}
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "an .xls or password-protected workbook; save it as plain .xlsx or CSV",
    b"\x1f\x8b": "compressed; unpack it first",
}


def open_table(
    path: Path,
    wanted: Sequence[str],
    *,
    kind: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """The rows of `path`. The `wanted` columns tell the header from a title above it."""
    if path.exists() and not path.is_file():
        raise CommandError(f"{path} is not a regular file, which a job needs in order to resume")
    kind = kind or _kind_of(path)

    @functools.cache  # Once, however often the file is read.
    def notify(remark: str) -> None:
        say(f"{path}, {remark}")

    if sheet is not None and kind != "xlsx":
        raise CommandError(f"--sheet is for workbooks, and {path} is none")
    if kind in ("xlsx", "parquet"):
        if encoding is not None:
            raise CommandError(f"--encoding is for text files, and {path} is none")
        if kind == "parquet":
            return functools.partial(packed.parquet_rows, path, wanted)
        return functools.partial(packed.workbook_rows, path, wanted, sheet, notify)

    with path.open("rb") as file:
        encoding = detect_encoding(file, str(path), "name its encoding with --encoding", encoding)
    source = TextFile(path, encoding)
    if kind in ("json", "jsonl"):
        return functools.partial(json_rows.read, source, kind == "jsonl")
    if kind == "lines":
        if list(map(fold, wanted)) == [DEFAULT_COLUMN] and not _has_tabbed_header(source):
            return functools.partial(_lines, source)
        kind = "tsv"  # Spreadsheets save tab-separated tables as .txt.
    return delimited.table(source, wanted, "\t" if kind == "tsv" else ",", notify)


def _kind_of(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(8)
    for signature, what in _UNREADABLE.items():
        if head.startswith(signature):
            raise CommandError(f"{path} is {what}")
    signed = (kind for signature, kind in _BY_SIGNATURE.items() if head.startswith(signature))
    kind = next(signed, _BY_SUFFIX.get(path.suffix.lower()))
    if kind is None:
        raise CommandError(f"the name {path} does not tell its format; pass --input-format")
    return kind


def _has_tabbed_header(source: TextFile) -> bool:
    cells = next(source.lines(), "").split("\t")
    return len(cells) > 1 and DEFAULT_COLUMN in map(fold, cells)


def _lines(source: TextFile) -> Iterator[Row]:
    for line in source.lines():
        if line.strip():
            yield Row({DEFAULT_COLUMN: line.removesuffix("\n")})
