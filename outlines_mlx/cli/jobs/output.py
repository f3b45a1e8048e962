"""A job's output, and beside it the job file, which records what made it.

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
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

from ...files import naming, replacing, write_text
from ...options import PENALTIES
from ..console import say
from ..errors import CommandError, flag
from ..readers.small_files import PRIOR_VERSION, read_json
from .formats import OutputFormat, OutputRow

# All that decides a job's results, as JSON data by the name of a flag.
Settings = Mapping[str, object]

VERSION = 1
_SECONDS_BETWEEN_SYNCS = 5
# Settings that no single flag stands for.
_SPOKEN = {"choice": "list of choices", "command": "command", "chats": "reading of chats"}
# What may differ under --retry-failed: the settings that mend a failed row.
_REMEDIES = {"input", "max_tokens", "on_limit", "retries", "context_length", *PENALTIES}
# What only decides which results to act on. If it changes, the stored results are decided anew.
_THRESHOLDS = ("min_probability", "calibration")


class OutputChanged(CommandError):
    """The output is not as this job would have left it, so the job cannot go on with it."""


class OutputFile:
    """Holds a lock, so that two jobs cannot write one file. Nothing is changed before `begin`."""

    def __init__(self, args: argparse.Namespace, format: OutputFormat, total: int) -> None:
        self.path: Path = args.output
        self._job_path = self.path.with_name(self.path.name + ".job.json")
        self._prior_path = self.path.with_name(self.path.name + ".prior.json")
        self._args, self._format, self._total = args, format, total
        self._makes_prior = getattr(args, "prior", None) == "batch"
        self._job: dict[str, Any] = {}  # What the job file holds, if it is this job's.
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

    def _earlier_work(self) -> Path | None:
        """The file that the job would go on from, if there is one."""
        with self.path.open("rb") as file:
            has_rows = file.read(len(self._format.header) + 1) not in (b"", self._format.header)
        if self._args.overwrite:
            return None
        if has_rows:
            return self.path
        return self._prior_path if self._makes_prior and self._prior_path.exists() else None

    def earlier_settings(self) -> Settings | None:
        """Those that the rows so far were made with."""
        if earlier := self._earlier_work():
            if not self._job_path.exists():
                raise self.refusal(f"{earlier} exists, and no record says what made it")
            return self._read_job()["settings"]
        if self._job_path.exists() and not self._args.overwrite:
            self._read_job()  # A file of that name that is no job's is not written over.
        return None

    def check(self, settings: Settings, *, partly: bool = False) -> None:
        """Refuse to touch what was not made with `settings`, or `partly` those known so far."""
        self._job, earlier = {}, self._earlier_work()
        if earlier is None:
            return
        job = self._read_job()
        # These two are checked row by row.
        old, free = job["settings"], {"encoding", "pictures"}
        if self._args.retry_failed:
            free |= _REMEDIES
        self.changed_thresholds = [it for it in _THRESHOLDS if old.get(it) != settings.get(it)]
        if self._format.can_decide_anew(self.changed_thresholds):
            free = free | {*_THRESHOLDS}
        for name in settings if partly else {**settings, **old}:
            # As text, because the order of a schema's keys decides that of the output.
            if name not in free and json.dumps(old.get(name)) != json.dumps(settings.get(name)):
                what = _SPOKEN.get(name, flag(name))
                raise self.refusal(f"{earlier} was made with another {what}")
        if job.get("rows") != self._total and not self._args.retry_failed:
            raise self.refusal(f"{earlier} was made by a release that found other rows in --input")
        self._job = job

    def _read_job(self) -> dict[str, Any]:
        try:
            job = read_json(self._job_path)
            if (version := job["version"]) == VERSION and isinstance(job["settings"], dict):
                if (
                    job["settings"].get("command") == "generate"
                    and job["settings"].get("schema") is not None
                ):
                    job["settings"].setdefault("rank_fields", False)  # As it once was by default.
                return job
            problem = f"has version {version!r}, and this release resumes version {VERSION}"
        except (CommandError, KeyError, TypeError):
            problem = "is damaged"
        raise self.refusal(f"{self._job_path} {problem}")

    def rows(self) -> Iterator[OutputRow]:
        """The whole rows so far, if `check` has found them to be this job's."""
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
                if count == self._total:
                    raise self.refusal(f"{self.path} has more rows than the input")
                self._kept_bytes += len(encoded)
                count += 1
                yield row
            if count == self._total and file.tell() > self._kept_bytes:
                raise self.refusal(f"{self.path} has been edited after its last row")

    def begin(self, settings: Settings) -> None:
        """Drop what follows the last whole row, or everything if the job starts anew."""
        # In this order, no moment shows old rows under a new job file.
        if self.path.stat().st_size != self._kept_bytes:
            self._file.truncate(self._kept_bytes)
            self.sync()
        if self._makes_prior and not self._job:
            self._prior_path.unlink(missing_ok=True)
        self._is_placeholder = False
        prior = self.prior
        self._job = {"version": VERSION, "type": "job", "finished": False, "rows": self._total}
        self.note(model=self._args.model, settings=settings, prior=prior, summary=None)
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
            _write_json(self._prior_path, {**stamp, "made_with": made_with, "scores": scores})
            say(f"saved the prior; for other files, pass --prior {self._prior_path}")

    def note(self, **facts: object) -> None:
        self._job |= facts
        _write_json(self._job_path, self._job)

    def append(self, encoded: bytes) -> None:
        with naming(self.path):
            while encoded:
                written = self._file.write(encoded)
                self._kept_bytes += written
                encoded = encoded[written:]
            if time.monotonic() - self._synced > _SECONDS_BETWEEN_SYNCS:
                self.sync()

    @property
    def settings_if_finished(self) -> Settings | None:
        """Those of the earlier run, if it finished and named its model as this one does."""
        is_same = self._job.get("finished") and self._job.get("model") == self._args.model
        return self._job["settings"] if is_same else None

    def decide_anew(self, revised: Callable[[int, bytes], bytes]) -> None:
        # If this is interrupted, no threshold may pass for that of the rows.
        self._file.truncate(self._kept_bytes)
        self.note(settings=self._job["settings"] | dict.fromkeys(self.changed_thresholds, "?"))
        self.replace(revised)

    def replace(self, revised: Callable[[int, bytes], bytes]) -> None:
        """Put in the place of each row what `revised` makes of its number and its bytes."""
        with replacing(self.path) as draft, self.path.open("rb") as old:
            draft.write(old.read(len(self._format.header)))
            draft.writelines(itertools.starmap(revised, enumerate(self._format.split(old))))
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


def _write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, ensure_ascii=False, indent=2) + "\n")
