"""Writing users' files, so that a kill or a full disk leaves the old one or the new one."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        # Text from JSON can hold half a surrogate pair, which UTF-8 cannot.
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A draft that takes the place of `path` in one step, with its permissions and its owner."""
    with naming(path):
        old = path.stat() if path.exists() else None
        if old and not stat.S_ISREG(old.st_mode):  # A pipe or a device must stay what it is.
            with path.open("wb") as file:
                yield file
            return
        target = path.resolve()  # A link stays a link.
        draft = target.with_name(f".outlines-mlx-{secrets.token_hex(8)}.tmp")
        try:
            draft.touch(0o600 if old else 0o666, exist_ok=False)
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if old:
                _copy_access(old, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _copy_access(old: os.stat_result, draft: Path) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    with contextlib.suppress(OSError):
        os.chown(draft, -1, old.st_gid)
        os.chown(draft, old.st_uid, -1)
    with contextlib.suppress(OSError):
        draft.chmod(stat.S_IMODE(old.st_mode))


@contextlib.contextmanager
def naming(path: Path | str) -> Iterator[None]:
    """The error of a failed write does not say which file it was."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
