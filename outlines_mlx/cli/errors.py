"""What can go wrong, and how it is put in one line."""

import contextlib
import enum
import re
from collections.abc import Container, Iterator

from ..errors import OutlinesMLXError

# Settings that are not named after a flag.
_SPOKEN = {
    "choice": "list of choices",
    "command": "command",
    "chats": "reading of chats",
    "adapter": "--adapter-path",
    "chat template": "--chat-template",
    "model config": "--model (its config or tokenizer differs)",
    "adapter config": "--adapter-path (its config differs)",
    **dict.fromkeys(["task", "class", "--class"], "task"),
}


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
    """SIGTERM, which should end a job as tidily as Ctrl-C does."""


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def spoken(setting: str) -> str:
    """What the user knows a setting as."""
    return _SPOKEN.get(setting, flag(setting) if setting.isidentifier() else setting)


def with_flags(advice: str) -> str:
    """The library's advice in the words of the command line: `a_b="c"` becomes `--a-b c`."""
    advice = re.sub(r'="(\w+)"', r" \1", advice)
    return re.sub(r"\b[a-z]+(_[a-z]+)+\b", lambda name: flag(name[0]), advice)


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
        message = message.replace("chat=True", "--chat").replace("chat=False", "--no-chat")
        if not message or not isinstance(error, OutlinesMLXError | ValueError | ImportError):
            message = f"{type(error).__name__}: {message}"
    return re.sub(r"\s*\n\s*", " ", "; ".join([message, *getattr(error, "__notes__", ())]))
