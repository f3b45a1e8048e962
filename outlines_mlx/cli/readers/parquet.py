"""Parquet files, which need the `tables` extra."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from .records import Record, distinct, require_columns, tidy

# Few, since rows can share one huge value, and so the file does not tell the size of a batch.
_BATCH_ROWS = 8


def read(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        given = [tidy(name) for name in file.schema_arrow.names]
        require_columns(given, wanted, str(path))
        names = distinct(given)
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            for cells in zip(*map(_as_typed, batch.columns), strict=True):
                yield Record(dict(zip(names, map(_plain, cells), strict=True)))


def _as_typed(column: pa.Array) -> pa.Array:
    if column.type == pa.float32():  # Widened directly, 0.1 would become 0.10000000149.
        return column.cast("string").cast("float64")
    if getattr(column.type, "unit", None) == "ns":  # Finer than Python's own types go.
        return column.cast("string")
    return column


def _plain(cell: pa.Scalar) -> object:
    """`cell` as strict JSON data."""
    text = json.dumps(cell.as_py(), default=_text)
    return json.loads(text, parse_constant=lambda word: None if word == "NaN" else str(float(word)))


def _text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
