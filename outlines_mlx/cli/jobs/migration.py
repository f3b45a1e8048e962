"""A job of version 1 as version 2 has it. No other code knows how the two differ."""

import csv
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 left out what was not in use, and ranked fields only if it was asked to."""
    unstated: dict[str, Any] = {"chats": False, "pictures": {}, "vision": False}
    if stored["command"] == "generate" and stored["schema"] is not None:
        unstated["rank_fields"] = False
    return unstated | dict(stored)


def missing_columns(stored_header: bytes, header: bytes) -> int:
    """How many columns a CSV output lacks. Version 1 could end at `error`."""
    shared = stored_header.removesuffix(b"\r\n") + b","
    if not (shared.endswith(b",error,") and header.startswith(shared)):
        return 0
    return len(next(csv.reader([header.removeprefix(shared).decode()])))


def padded(rows: Iterable[bytes], columns: int) -> Iterator[bytes]:
    return (row.rstrip(b"\r\n") + b"," * columns + b"\r\n" for row in rows)
