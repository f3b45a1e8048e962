"""Calibrations and deciders as versioned JSON files."""

import base64
import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..files import write_text
from .migration import from_version_1, with_layout

# A decider of version 3 may have an encoder, skipped rows and a teacher, and is else as one of 2.
_VERSIONS = defaultdict(lambda: 2, decider=3)
PathLike = str | os.PathLike[str]


def save(path: PathLike, kind: str, content: Mapping[str, Any]) -> None:
    text = json.dumps({"version": _VERSIONS[kind], "type": kind, **content}, allow_nan=False)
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
    if (version := stored.get("version")) not in range(1, (latest := _VERSIONS[kind]) + 1):
        raise ValueError(f"{path} has version {version!r}; this release reads up to {latest}")
    try:
        yield with_layout(from_version_1(stored) if version == 1 else stored)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the {kind} in {path} is damaged: {error!r}") from error


def pack_array(array: np.ndarray) -> dict[str, Any]:
    data = base64.b64encode(array.astype("<f4").tobytes()).decode()
    return {"shape": array.shape, "float32": data}


def unpack_array(packed: Mapping[str, Any]) -> np.ndarray:
    return np.frombuffer(base64.b64decode(packed["float32"]), "<f4").reshape(packed["shape"])
