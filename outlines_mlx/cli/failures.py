"""What can go wrong, and how it is put in one line."""

import contextlib
import enum
import re
import signal
import sys
from collections.abc import Container, Iterator

from ..errors import OutlinesMLXError
from . import streams

# Control characters and direction overrides: with them, a text could redraw the terminal.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Status(enum.IntEnum):
    OK = 0
    ERROR = 1
    USAGE = 2
    ROWS_FAILED = 3


class CommandError(OutlinesMLXError):
    """The command cannot go on. The message names the cause and, if there is one, the remedy."""


class UsageError(CommandError):
    """The arguments are wrong, whatever the files and the model hold."""


class Stopped(KeyboardInterrupt):
    """A signal that should end a job as tidily as Ctrl-C does."""

    def __init__(self, number: int) -> None:
        self.signal = signal.Signals(number)
        super().__init__(f"stopped by {self.signal.name}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@contextlib.contextmanager
def blaming_flags(names: Container[str]) -> Iterator[None]:
    """The library refuses an option with a plain `ValueError` that begins with its name."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, OutlinesMLXError):  # These blame an input.
            raise
        name, _, complaint = str(error).partition(" ")
        raise UsageError(f"{flag(name)} {complaint}" if name in names else str(error)) from None


def describe(error: BaseException) -> str:
    """`error` with its notes on one line, without the row number that a batch call gave it."""
    if isinstance(error, KeyboardInterrupt):
        message = str(error) or "interrupted"
    elif isinstance(error, OSError) and error.strerror:
        message = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        message = str(error).removeprefix(f"row {getattr(error, 'index', None)}: ")
        if not message or not isinstance(error, OutlinesMLXError | ValueError | ImportError):
            message = f"{type(error).__name__}: {message}"
    return re.sub(r"\s*\n\s*", " ", "; ".join([message, *getattr(error, "__notes__", ())]))


def printable(text: str, keep: str = "") -> str:
    """`text` with the characters that a terminal would obey written as escapes, but for `keep`."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def say(message: str) -> None:
    """A job outlives the reader of its log."""
    try:
        print(f"outlines-mlx: {printable(message)}", file=sys.stderr, flush=True)
    except OSError:
        streams.discard(sys.stderr)
