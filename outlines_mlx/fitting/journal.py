"""A labelling's two files. Both only grow, so a kill can tear nothing but their last record.

The first is JSON Lines: the settings with the texts, and then a line for each thing that was done.
The second has the texts' features, as a row of NumPy arrays. If it is lost, they are read again.
"""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..files import naming, replacing, write_text

VERSION = 1
HEADER = {"version": VERSION, "type": "labelling"}
Entry = Mapping[str, Any]


def features_path(path: Path) -> Path:
    return path.with_name(path.name + ".features")


def write(path: Path, entries: Iterable[Entry]) -> None:
    write_text(path, "".join(json.dumps(each) + "\n" for each in entries))


def mend(path: Path) -> bool:
    """Drop a torn last line, so that more can be added. Returns whether anything is left."""
    content = path.read_bytes()
    if content.startswith(b'{"version":'):  # Else it is another program's, which `read` refuses.
        os.truncate(path, content.rfind(b"\n") + 1)
    return bool(path.stat().st_size)


def append(path: Path, event: Entry) -> None:
    with naming(path), path.open("ab") as file:
        file.write(json.dumps(event).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> tuple[Entry, list[Entry]]:
    """The settings, as they were last revised, and the other events."""
    *lines, _torn = path.read_bytes().split(b"\n")
    try:
        header, *events = map(json.loads, lines)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no saved labelling, or is damaged: {error}") from None
    if not isinstance(header, dict) or header.get("type") != "labelling":
        raise ValueError(f"{path} is no saved labelling")
    if (version := header.get("version")) != VERSION:
        raise ValueError(f"{path} has version {version!r}; this release reads up to {VERSION}")
    with blamed(path):
        for event in events:
            header |= event.get("revised", {})
    return header, [event for event in events if "revised" not in event]


def has_answers(path: Path) -> bool:
    return any("picked" not in event for event in read(path)[1])


@contextlib.contextmanager
def blamed(path: Path) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"the labelling in {path} is damaged: {error!r}") from error


def write_features(path: Path, key: str, arrays: Iterable[np.ndarray]) -> None:
    with replacing(path) as file:
        file.write(_title(key))
        for array in arrays:
            np.save(file, array)


def append_features(path: Path, arrays: Iterable[np.ndarray]) -> None:
    with naming(path), path.open("ab") as file:
        for array in arrays:
            np.save(file, array)


def features_in(path: Path, key: str, count: int) -> Iterator[list[np.ndarray]]:
    """Chunks of `count` arrays. Afterwards the file holds just those, ready for more."""
    if path.exists():
        with path.open("rb") as file:
            if file.readline(100) == _title(key):
                while file.peek(1):
                    whole = file.tell()
                    try:
                        yield [np.load(file) for _ in range(count)]
                    except (ValueError, EOFError):
                        os.truncate(path, whole)
                        break
                return
    write_features(path, key, [])


def _title(key: str) -> bytes:
    return f"features, version {VERSION}, of {key}\n".encode()
