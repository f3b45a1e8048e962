"""A row of a batch as it is now, safe from what the iterator that gave it does next."""

import contextlib
import copy
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import PromptError
from .pictures import Picture, is_picture


def snapshot(row: Any, is_in_picture: bool = False) -> Any:
    """Containers and arrays are copied, and pictures are read, also from their files."""
    if isinstance(row, str | int | float | Picture | None):
        return row
    if isinstance(row, Mapping):
        return {key: snapshot(it, is_in_picture or is_picture(row)) for key, it in row.items()}
    if type(row) in (list, tuple):
        return type(row)(map(snapshot, row))
    if isinstance(getattr(row, "messages", None), list):  # Outlines' `Chat`.
        return snapshot(row.messages)
    # What cannot be read or copied stays as it is, so that its own row fails with the cause.
    with contextlib.suppress(PromptError, OSError, TypeError):
        if is_picture(row):
            return Picture(getattr(row, "image", row))
        if is_in_picture and isinstance(row, Path):
            file = io.BytesIO(row.read_bytes())  # Far smaller than its pixels.
            file.name = str(row)
            return file
        return copy.deepcopy(row)
    return row
