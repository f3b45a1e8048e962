"""Parquet files, which need the `tables` extra."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from .records import Record, Unreadable, distinct, require_columns, tidy

# Few, since rows can share one huge value, and so the file does not tell the size of a batch.
_BATCH_ROWS = 8


def read(path: Path, wanted: Sequence[str]) -> Iterator[Record]:
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
        given = [tidy(name) for name in file.schema_arrow.names]
        require_columns(given, wanted, str(path))
        names = distinct(given)
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            for cells in zip(*map(_short_floats, batch.columns), strict=True):
                yield Record(dict(zip(names, map(_cell, cells), strict=True)))


def _short_floats(column: pa.Array) -> pa.Array:
    """Widened directly, a 32-bit 0.1 would become 0.10000000149."""
    return column.cast("string").cast("float64") if column.type == pa.float32() else column


def _cell(scalar: pa.Scalar) -> object:
    try:
        return _plain(scalar)
    except (ValueError, ArithmeticError, LookupError, pa.ArrowException) as error:
        return Unreadable(f"<unreadable {scalar.type}>").because(f"cannot be read: {error}")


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
