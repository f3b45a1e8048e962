"""A job's output, and beside it the record of what made it.

Rows are only ever appended, in order. The output is thus its own log: a job resumes after its last
whole row, and no second file has to be kept in step with it.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

from .failures import CommandError, flag
from .formats import Format, Stored
from .small_files import read_json, write_json

VERSION = 1
_SECONDS_BETWEEN_SYNCS = 5
_REMEDY = "name another --output, or pass --overwrite to start again"
# Settings that no single flag stands for.
_SPOKEN = {"choice": "list of choices", "command": "command"}


class OutputChanged(CommandError):
    """Another program has touched the output, so the job no longer knows what is in it."""


class Output:
    """Holds a lock, so that two jobs cannot write one file. Nothing is changed before `begin`."""

    def __init__(self, path: Path, layout: Format, *, overwrite: bool, makes_prior: bool) -> None:
        self.path = path
        self.record_path = path.with_name(path.name + ".job.json")
        self.prior_path = path.with_name(path.name + ".prior.json")
        self._layout, self._overwrite, self._makes_prior = layout, overwrite, makes_prior
        self._record: dict[str, Any] = {}
        self._kept_bytes = 0  # What an earlier run left that is sound, and all written since.
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        self._is_placeholder = not os.path.lexists(self.path)
        self._file: BinaryIO = self.path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise CommandError(f"another job is writing {self.path}") from None
        except OSError:  # Some network file systems have no locks.
            pass
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_placeholder:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def check(self, settings: Mapping[str, Any], *, partly: bool = False) -> None:
        """Refuse to touch what was not made with `settings`, or `partly` those known so far."""
        self._record = {}
        has_prior = self._makes_prior and self.prior_path.exists()
        earlier = self.path if self._holds_rows() else self.prior_path if has_prior else None
        if self._overwrite or earlier is None:
            return
        if not self.record_path.exists():
            raise CommandError(f"{earlier} exists, and no record says what made it; {_REMEDY}")
        record = self._read_record()
        old = record["settings"]
        for name in settings if partly else {**settings, **old}:
            # As text, because the order of a schema's keys decides that of the output.
            if json.dumps(old.get(name)) != json.dumps(settings.get(name)):
                what = _SPOKEN.get(name, flag(name))
                raise CommandError(f"{earlier} was made with another {what}; {_REMEDY}")
        self._record = record

    def _holds_rows(self) -> bool:
        header = self._layout.header
        with self.path.open("rb") as file:
            return file.read(len(header) + 1) not in (b"", header)

    def _read_record(self) -> dict[str, Any]:
        try:
            record = read_json(self.record_path)
            if (version := record["version"]) == VERSION and isinstance(record["settings"], dict):
                return record
            problem = f"has version {version!r}, and this release resumes version {VERSION}"
        except (CommandError, KeyError, TypeError):
            problem = "is damaged"
        raise CommandError(f"{self.record_path} {problem}; {_REMEDY}")

    def stored_rows(self, most: int) -> Iterator[Stored]:
        """The whole rows of an earlier run that `check` has accepted."""
        if not self._record:
            return
        header = self._layout.header
        with self.path.open("rb") as file:
            start = file.read(len(header))
            if not header.startswith(start):
                raise CommandError(f"the header of {self.path} has been edited; {_REMEDY}")
            self._kept_bytes = len(header) if start == header else 0
            count = 0
            for record in self._layout.records(file):
                stored = None
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    stored = self._layout.decode(record)
                if stored is None or stored.number != count or count == most:
                    raise CommandError(f"{self.path} has been edited at row {count}; {_REMEDY}")
                self._kept_bytes += len(record)
                count += 1
                yield stored
            if count == most and file.tell() > self._kept_bytes:
                raise CommandError(f"{self.path} has been edited after its last row; {_REMEDY}")

    def begin(self, settings: Mapping[str, Any], model_name: str, total: int) -> None:
        """Drop what follows the last whole row, or everything if the job starts anew."""
        # In this order, no moment shows old rows under a new record.
        if self.path.stat().st_size != self._kept_bytes:
            self._file.truncate(self._kept_bytes)
            self._sync()
        if self._makes_prior and not self._record:
            self.prior_path.unlink(missing_ok=True)
        self._is_placeholder = False
        prior = self._record.get("prior")
        self._record = {"version": VERSION, "type": "job", "finished": False, "rows": total}
        self.note(model=model_name, settings=settings, prior=prior, summary=None)
        if not self._kept_bytes:
            self.append(self._layout.header)

    @property
    def prior(self) -> dict[str, float] | None:
        """The estimated prior that the rows so far were ranked with."""
        return self._record.get("prior")

    def note(self, **facts: Any) -> None:
        self._record |= facts
        write_json(self.record_path, self._record)

    def append(self, record: bytes) -> None:
        try:
            while record:
                written = self._file.write(record)
                self._kept_bytes += written
                record = record[written:]
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                self._sync()
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from error

    def finish(self, summary: Mapping[str, Any]) -> None:
        self._sync()
        self.note(finished=True, summary=summary)

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        # An editor saves a new file under the old name, and later rows would go to the lost one.
        if not self.path.exists() or self.path.stat().st_size != self._kept_bytes:
            raise OutputChanged(
                f"{self.path} was removed or changed while the job was writing it; "
                "the same command goes on from the rows that it holds now"
            )
        self._synced = time.monotonic()
