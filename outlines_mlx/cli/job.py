"""A command on a whole file."""

import argparse
import contextlib
import itertools
import json
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from . import display, models, progress, sharing
from .failures import CommandError, Status, Stopped, UsageError, flag, say
from .formats import format_for
from .output import Output, OutputChanged
from .prior import Prior
from .prior_sample import Sample
from .ranks import Ranks
from .small_files import write_json
from .source import Source
from .tally import Tally
from .tasks import Choice, Task

_LOADER_FLAGS = ("dtype", "end_token", "context_length")


def run(task: Task, args: argparse.Namespace) -> Status:
    ranks, job = Ranks(), None
    try:
        with _stopping_tidily(), contextlib.ExitStack() as resources:
            job = _Job(task, args, ranks)
            job.prepare(resources)
            job.work()
    except (Exception, KeyboardInterrupt) as error:
        if job and job.has_begun and not isinstance(error, UsageError | OutputChanged):
            error.add_note(job.how_to_resume())
        elif ranks.size > 1:  # The launcher reports success whatever its ranks do.
            error.add_note(f"the job is unfinished (rank {ranks.rank})")
        raise
    return job.report() if ranks.leads else Status.OK


class _Job:
    """All ranks take the same steps. Only the leader, rank 0, has an `output`."""

    def __init__(self, task: Task, args: argparse.Namespace, ranks: Ranks) -> None:
        self.task, self.args, self.ranks = task, args, ranks
        self.source = Source(args)
        self.layout = format_for(args.output, task, self.source.columns)
        self.tally = Tally(task)
        self.sample = Sample()
        self.output: Output | None = None
        self.has_begun = False

    def prepare(self, resources: contextlib.ExitStack) -> None:
        """Check all that can be checked, quickest first, and only then touch the output."""
        task, args = self.task, self.args
        settings = {"command": args.command, **self.source.settings, **task.settings}
        settings |= {name: getattr(args, name) for name in _LOADER_FLAGS}
        settings["chat_template"] = models.chat_template(args)
        makes_prior = getattr(args, "prior", None) == "batch"
        if self.ranks.leads:
            overwrite = bool(args.overwrite)
            output = Output(args.output, self.layout, overwrite=overwrite, makes_prior=makes_prior)
            self.output = resources.enter_context(output)
            self.output.check(settings, partly=True)

        task.prepare(models.load(args))
        fingerprint = models.fingerprint(task.model, args)
        settings |= fingerprint
        self._check_ranks_agree(settings)
        if self.output:
            self.output.check(settings)
            for stored in self.output.stored_rows(self.source.total):
                self.tally.add(stored)
            self.output.begin(settings, args.model, self.source.total)
            self.has_begun = True
            if self.tally.rows:
                say(f"{args.output} already has {self.tally.rows:,} of {self.source.total:,} rows")

        if makes_prior:
            assert isinstance(task, Choice)
            self._settle_prior(task, task.scale | fingerprint)

    def _check_ranks_agree(self, settings: dict[str, Any]) -> None:
        leaders, *others = self.ranks.gather(settings)
        for rank, theirs in enumerate(others, 1):
            for name in leaders | theirs:
                if leaders.get(name) != theirs.get(name):
                    raise CommandError(f"rank {rank} has another {flag(name)} than rank 0")

    def _settle_prior(self, task: Choice, made_with: dict[str, Any]) -> None:
        saved = self.ranks.from_leader(self.output and self.output.prior)
        task.prior = Prior(saved or self.sample.estimate(task, self.source, self.ranks), made_with)
        if self.output:
            self.output.note(prior=task.prior.scores)
            if not self.output.prior_path.exists():
                write_json(self.output.prior_path, task.prior.to_dict())
                say(f"saved the prior; for other files, pass --prior {self.output.prior_path}")

    def work(self) -> None:
        done, total = self.ranks.from_leader(self.tally.rows), self.source.total
        records = sharing.in_order(self.ranks, range(done, total), self._own_records(done))
        with progress.meter("rows", total, done, shown=self.ranks.leads) as count_one:
            for record in map(str.encode, records):
                if self.output:
                    self.output.append(record)
                    self.tally.add(self.layout.decode(record))
                count_one()
        if self.output:
            self.output.finish(self.tally.summary())

    def _own_records(self, done: int) -> Iterator[str]:
        entries = itertools.islice(self.source, done, None)
        own = (entry for entry in entries if self.ranks.owns(entry.number))
        for entry, outcome in sharing.outcomes(self.task, own, self.sample.ranking):
            self.source.check_unchanged()
            result = outcome if isinstance(outcome, Exception) else self.task.finish(outcome)
            yield self.layout.encode(entry, result).decode()
        self.source.check_unchanged()  # The rows may have ended early.

    def how_to_resume(self) -> str:
        command = "the same command" + " without --overwrite" * bool(self.args.overwrite)
        return (
            f"the job is unfinished, with {self.tally.rows:,} of {self.source.total:,} rows in "
            f"{self.args.output}; {command} resumes it"
        )

    def report(self) -> Status:
        summary = self.tally.summary() | {"output": str(self.args.output)}
        if self.args.json:
            print(json.dumps(summary))
        else:
            display.print_figures(summary)
        if first := self.tally.first_failure:
            say(
                f"{self.tally.failed:,} of {self.tally.rows:,} rows failed; "
                f"the first is row {first.number}: {first.error}"
            )
        return Status.ROWS_FAILED if self.tally.failed else Status.OK


@contextlib.contextmanager
def _stopping_tidily() -> Iterator[None]:
    """Treat SIGTERM, which the launcher and schedulers send, like Ctrl-C."""

    def stop(number: int, _frame: object) -> NoReturn:
        raise Stopped(number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
