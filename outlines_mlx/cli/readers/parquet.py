"""Parquet files, which need the `tables` extra."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from .records import Record, Unreadable, distinct, require_columns, tidy


def read(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        given = [tidy(name) for name in file.schema_arrow.names]
        require_columns(given, wanted, str(path))
        names = distinct(given)
        # A row at a time: rows can share a huge value, so the file does not tell a batch's size.
        for batch in file.iter_batches(1, use_threads=False):
            yield Record(dict(zip(names, map(_cell, batch.columns), strict=True)))


def _cell(column: pa.Array) -> object:
    if column.type == pa.float32():  # Widened directly, 0.1 would become 0.10000000149.
        column = column.cast("string").cast("float64")
    try:
        return _plain(column[0])
    except (ValueError, ArithmeticError, LookupError, pa.ArrowException) as error:
        return Unreadable(f"<unreadable {column.type}>").because(f"cannot be read: {error}")


def _plain(scalar: pa.Scalar) -> object:
    """`scalar` as strict JSON data."""
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ExtensionScalar) and scalar.type.storage_type.num_fields:
        return _plain(scalar.value)
    if isinstance(scalar, pa.StructScalar):
        return {key: _plain(each) for key, each in scalar.items()}
    if isinstance(scalar, pa.MapScalar):
        return [list(map(_plain, pair.values())) for pair in scalar.values]
    if isinstance(scalar, pa.ListScalar):
        return list(map(_plain, scalar.values))
    if getattr(scalar.type, "unit", None) == "ns":  # Finer than Python's own types go.
        scalar = scalar.cast("string")
    value = scalar.as_py()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value if isinstance(value, str | int | float) else str(value)
