"""The standard streams, which may be closed, full, without a reader, or not UTF-8."""

import codecs
import contextlib
import io
import json
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TextIO, TypeVar

from tqdm import tqdm

from ..files import naming

T = TypeVar("T")

# Control characters and direction overrides: with them, a text could redraw the terminal.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_BARS = 0.5
_SECONDS_BETWEEN_LINES = 30


def printable(text: str, keep: str = "") -> str:
    """`text` with the characters that a terminal would obey written as escapes, but for `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    """A line on standard error. If nobody reads that any more, the job still goes on."""
    try:
        print(f"outlines-mlx: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def progress(
    rows: Iterable[T], what: str, total: int, unit: str = "row", done: int = 0
) -> Iterator[T]:
    """`rows`, with a bar on a terminal, and in a log a line now and then.

    Rows come a batch at a time. So a clock says when to draw, not a row, which would show the first
    of each batch with the time of them all.
    """
    is_bar = sys.stderr.isatty() and done < total
    count, started, stopped = done, time.monotonic(), threading.Event()
    latest = started

    def draw() -> None:
        rate = (count - done) / (latest - started) if latest > started else None
        width = shutil.get_terminal_size().columns - 1 if is_bar else 0
        elapsed, is_ascii = time.monotonic() - started, sys.stderr.encoding != "utf-8"
        meter = tqdm.format_meter(
            count, total, elapsed, width, what, is_ascii, unit, rate=rate, initial=done
        )
        if is_bar:
            print(f"\r{meter}", end="", file=sys.stderr, flush=True)
        else:
            say(meter)

    def keep_drawing() -> None:
        while not stopped.wait(_SECONDS_BETWEEN_BARS if is_bar else _SECONDS_BETWEEN_LINES):
            draw()

    clock = threading.Thread(target=keep_drawing, daemon=True)
    clock.start()
    try:
        for row in rows:
            count, latest = count + 1, time.monotonic()
            yield row
    finally:
        stopped.set()
        clock.join()
        if is_bar:
            draw()
            print(file=sys.stderr)
        elif time.monotonic() - started > _SECONDS_BETWEEN_LINES:
            draw()


@contextlib.contextmanager
def guarded_streams() -> Iterator[None]:
    """In the block, all three streams exist and take any text. A failed write is raised."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        codecs.register_error("json_escape", _json_escape)
        sys.stdout.reconfigure(errors="json_escape")
    try:
        yield
    finally:
        try:
            with naming("standard output"):
                sys.stdout.flush()
        except OSError:
            _discard(sys.stdout)
            raise


def _discard(stream: TextIO) -> None:
    """Drop what is buffered, or Python would try to write it on exit and end with status 120."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _json_escape(error: UnicodeError) -> tuple[str, int]:
    """Unlike Python's own escapes, these leave generated JSON valid and its value the same."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end
