"""Calibrations and deciders as versioned JSON files, and what each of them was made with."""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..files import write_text

VERSION = 1
PathLike = str | os.PathLike[str]


def save(path: PathLike, kind: str, content: Mapping[str, Any]) -> None:
    text = json.dumps({"version": VERSION, "type": kind, **content}, allow_nan=False)
    write_text(Path(path).expanduser(), text + "\n")


@contextlib.contextmanager
def opened(path: PathLike, kind: str) -> Iterator[dict[str, Any]]:
    """The file's content. Whatever goes wrong in the block is blamed on the file."""
    try:
        stored = json.loads(Path(path).expanduser().read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no saved {kind}, or is damaged: {error}") from None
    found = stored.get("type") if isinstance(stored, dict) else None
    if found != kind:
        what = f"a {found}, not a {kind}" if isinstance(found, str) else f"no saved {kind}"
        raise ValueError(f"{path} is {what}")
    if (version := stored.get("version")) != VERSION:
        raise ValueError(f"{path} has version {version!r}; this release reads version {VERSION}")
    try:
        yield stored
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the {kind} in {path} is damaged: {error!r}") from error


def difference(made_with: Mapping[str, object], now: Mapping[str, object]) -> str | None:
    """The name of the first thing that both know of, and that is not the same."""
    return next(
        (name for name in made_with if now.get(name, made_with[name]) != made_with[name]), None
    )
