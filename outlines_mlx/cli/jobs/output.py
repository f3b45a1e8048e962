"""A job's output.

Rows are appended in order. The output is thus its own log: a job resumes after its last whole row,
and no second file has to be kept in step with it.
"""

import argparse
import contextlib
import fcntl
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

from ...files import naming, replacing
from ...options import OPTIONS
from ...origins import Settings
from .. import migration
from ..console import say
from ..errors import CommandError, spoken
from ..readers.small_files import PRIOR_VERSION
from . import job_file
from .formats import OutputFormat, OutputRow

_SECONDS_BETWEEN_SYNCS = 5
# A job goes on under others of these, if each row that has a result is still the same.
HOW_ROWS_ARE_READ = ("encoding", "input_format", "pictures", "files")
# What may differ under --retry-failed: the settings that mend a failed row.
_REMEDIES = {"input", "context_length", "skip_scans"}
_REMEDIES |= {name for name, it in OPTIONS.items() if it.remedy}
# What only decides which results to act on. If it changes, the stored results are decided anew.
THRESHOLDS = ("min_probability", "calibration")


class OutputChanged(CommandError):
    """The output is not as this job would have left it, so the job cannot go on with it."""


class OutputFile:
    """Holds a lock, so that two jobs cannot write one file. No row is changed before `begin`."""

    def __init__(self, args: argparse.Namespace, format: OutputFormat, total: int) -> None:
        self.path: Path = args.output
        self._job_path = job_file.path_of(self.path)
        self._prior_path = job_file.path_of(self.path, "prior")
        self._args, self._format, self.total = args, format, total
        self._makes_prior = getattr(args, "prior", None) == "batch"
        self._job: dict[str, Any] = {}  # What the job file holds; empty if the job starts anew.
        self.changed_thresholds: list[str] = []
        self._kept_bytes = 0  # What an earlier run left that is sound, and all written since.
        self._synced = time.monotonic()

    def __enter__(self) -> Self:
        self._is_placeholder = not os.path.lexists(self.path)
        self._open()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_placeholder:
            self.path.unlink(missing_ok=True)
        self._file.close()

    def _open(self) -> None:
        self._file: BinaryIO = self.path.open("ab", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise CommandError(f"another job is writing {self.path}") from None
        except OSError:  # Some network file systems have no locks.
            pass

    def refusal(self, problem: str) -> OutputChanged:
        return OutputChanged(
            f"{problem}; name another --output, or pass --overwrite to start again"
        )

    def find_earlier_work(self) -> Settings:
        """The settings of the rows or the prior that an earlier run left. Empty if it left none."""
        if self._args.overwrite:
            return {}
        with self.path.open("rb") as file:
            has_rows = file.read(len(self._format.header) + 1) not in (b"", self._format.header)
        has_work = has_rows or (self._makes_prior and self._prior_path.exists())
        if not self._job_path.exists():
            if has_work:
                found = self.path if has_rows else self._prior_path
                raise self.refusal(f"{found} exists, and no record says what made it")
            return {}
        try:  # Also without work, so that another program's file of that name is spared.
            job = job_file.read(self._job_path)
        except CommandError as error:
            raise self.refusal(str(error)) from None
        self._job = job if has_work else {}
        return self._job.get("settings", {})

    def check(self, settings: Settings, *, partly: bool = False) -> None:
        """Refuse to touch what was not made with `settings`, or `partly` those known so far."""
        if not self._job:
            return
        old, free = self._job["settings"], {*HOW_ROWS_ARE_READ}
        if self._args.retry_failed:
            free |= _REMEDIES
        self.changed_thresholds = [it for it in THRESHOLDS if old.get(it) != settings.get(it)]
        if self._format.can_decide_anew(self.changed_thresholds):
            free |= {*THRESHOLDS}
        for name in settings if partly else {**settings, **old}:
            # As text, because the order of a schema's keys decides that of the output.
            if name not in free and json.dumps(old.get(name)) != json.dumps(settings.get(name)):
                problem = f"{self.path} was made with another {spoken(name)}"
                if name == "input":
                    problem += " (if its finished rows are still the same, --retry-failed goes on)"
                raise self.refusal(problem)
        may_grow = self._args.retry_failed or settings.get("files")
        if self._job["rows"] != self.total and not may_grow:
            raise self.refusal(f"{self.path} was made by a run that found other rows in --input")

    def migrate(self, settings: Settings, earlier: Callable[[Settings], Settings]) -> None:
        """Bring a job of version 1 up to date, if `earlier` of its settings are `settings`."""
        if self._job.get("version") != 1:
            return
        self._job |= {"version": job_file.VERSION, "settings": earlier(self._job["settings"])}
        self.check(settings)
        with self.path.open("rb") as file:
            rows, header = self._format.split(file), self._format.header
            if missing := migration.missing_columns(next(rows, b""), header):
                self._rewrite(migration.padded(rows, missing))

    def rows(self) -> Iterator[OutputRow]:
        """The whole rows so far, once `check` has found them to be this job's."""
        if not self._job:
            return
        header, count = self._format.header, 0
        with self.path.open("rb") as file:
            start = file.read(len(header))
            if not header.startswith(start):
                raise self.refusal(f"the header of {self.path} is not that of this job")
            self._kept_bytes = len(header) if start == header else 0
            for encoded in self._format.split(file):
                row = None
                with contextlib.suppress(ValueError, LookupError, TypeError):
                    row = self._format.decode(encoded)
                if row is None or row.number != count:
                    raise self.refusal(f"{self.path} has been edited at row {count}")
                if count == self.total:
                    raise self.refusal(f"{self.path} has more rows than the input")
                self._kept_bytes += len(encoded)
                count += 1
                yield row
            if count == self.total and file.tell() > self._kept_bytes:
                raise self.refusal(f"{self.path} has been edited after its last row")

    def begin(self, settings: Settings, **facts: object) -> None:
        """Drop what follows the last whole row, or everything if the job starts anew."""
        # In this order, no moment shows old rows under a new job file.
        if self.path.stat().st_size != self._kept_bytes:
            self._file.truncate(self._kept_bytes)
            self.sync()
        if self._makes_prior and not self._job:
            self._prior_path.unlink(missing_ok=True)
        self._is_placeholder = False
        prior = self.prior
        self._job = {
            "version": job_file.VERSION,
            "type": "job",
            "finished": False,
            "rows": self.total,
        }
        self.note(model=self._args.model, settings=settings, **facts, prior=prior, summary=None)
        if not self._kept_bytes:
            self.append(self._format.header)

    @property
    def prior(self) -> dict[str, float] | None:
        """The estimated prior that the rows so far were ranked with."""
        return self._job.get("prior")

    def save_prior(self, scores: Mapping[str, float], made_with: Settings) -> None:
        self.note(prior=scores)
        if not self._prior_path.exists():
            stamp = {"version": PRIOR_VERSION, "type": "prior"}
            job_file.write(self._prior_path, {**stamp, "made_with": made_with, "scores": scores})
            say(f"saved the prior; for other files, pass --prior {self._prior_path}")

    def note(self, **facts: object) -> None:
        self._job |= facts
        job_file.write(self._job_path, self._job)

    def append(self, encoded: bytes) -> None:
        with naming(self.path):
            while encoded:
                written = self._file.write(encoded)
                self._kept_bytes += written
                encoded = encoded[written:]
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                self.sync()

    def finished_under(self, flags: str) -> dict[str, Any]:
        """The job file of the earlier run, if that finished under flags of this digest."""
        return self._job if self._job.get("finished") and self._job.get("flags") == flags else {}

    def decide_anew(self, revised: Callable[[int, bytes], bytes]) -> None:
        # If this is interrupted, no threshold may pass for that of the rows.
        self._file.truncate(self._kept_bytes)
        self.note(settings=self._job["settings"] | dict.fromkeys(self.changed_thresholds, "?"))
        self.replace(revised)

    def replace(self, revised: Callable[[int, bytes], bytes]) -> None:
        """Put in the place of each row what `revised` makes of its number and its bytes."""
        self.sync()
        with self.path.open("rb") as file:
            file.seek(len(self._format.header))
            self._rewrite(itertools.starmap(revised, enumerate(self._format.split(file))))

    def _rewrite(self, rows: Iterable[bytes]) -> None:
        self._kept_bytes = self.path.stat().st_size
        with replacing(self.path) as draft:
            draft.write(self._format.header)
            draft.writelines(rows)
            self.sync()
            self._kept_bytes = draft.tell()
        with self._file:  # The lock is on the old file, so take one on the new.
            self._open()

    def sync(self) -> None:
        with naming(self.path):
            os.fsync(self._file.fileno())
        # An editor saves a new file under the old name, and later rows would go to the lost one.
        if not self.path.exists() or self.path.stat().st_size != self._kept_bytes:
            raise OutputChanged(
                f"{self.path} was removed or changed while the job was writing it; "
                "the same command goes on from the rows that it holds now"
            )
        self._synced = time.monotonic()
