"""The standard streams, which may be closed, full, without a reader, or not UTF-8."""

import codecs
import contextlib
import io
import json
import os
import sys
from collections.abc import Iterator
from typing import TextIO


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Inside, all three exist and take any text. A write that fails raises by the end."""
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
            sys.stdout.flush()
        except OSError:
            discard(sys.stdout)
            raise


def discard(stream: TextIO) -> None:
    """Or Python would try what is still buffered again on exit, and end with status 120."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def _json_escape(error: UnicodeError) -> tuple[str, int]:
    """Unlike Python's own escapes, these leave generated JSON valid and its value the same."""
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end
