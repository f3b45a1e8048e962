"""A job's steps: check, estimate the prior, run the rows, and sum up."""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import statistics
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ...options import PENALTIES
from ...origins import Settings
from ...policies.priors import with_prior
from ...results import Ranking
from ...results.decision import digest
from .. import display, migration, models, shares
from ..commands import ChoiceCommand
from ..commands.base import Command, Query, Result
from ..console import progress, say
from ..errors import CommandError, Status, Stopped, UsageError, flag, spoken
from ..readers.records import Cells
from .documents import open_input
from .formats import CsvFormat, JsonLinesFormat, OutputFormat
from .input import InputFile, InputRow, chunks
from .output import HOW_ROWS_ARE_READ, THRESHOLDS, OutputChanged, OutputFile
from .processes import ProcessGroup

T = TypeVar("T")

PRIOR_SAMPLE_ROWS = 1000
_PRIOR_SAMPLE_SEED = 0
_LOADER_FLAGS = ("dtype", "end_token", "context_length", "reasoning_markers")


def run(
    command: Command, args: argparse.Namespace, then: "Callable[[FileJob], None] | None" = None
) -> Status:
    """The leader does `then` with the finished job."""
    group, job = ProcessGroup(), None
    try:
        with _stopping_tidily(), contextlib.ExitStack() as resources:
            job = FileJob(command, args, group)
            job.prepare(resources)
            job.work()
            summary = job.output and job.sum_up(job.output)
    except (Exception, KeyboardInterrupt) as error:
        if job and job.has_begun and not isinstance(error, UsageError | OutputChanged):
            error.add_note(job.how_to_go_on())
        elif group.size > 1:  # The launcher reports success whatever its processes do.
            error.add_note(f"the job is unfinished (rank {group.rank})")
        raise
    if then and summary:
        then(job)
    return job.print_summary(summary) if summary else Status.OK


class FileJob:
    """Every process of the group takes the same steps. Only the leader has an `output`."""

    def __init__(self, command: Command, args: argparse.Namespace, group: ProcessGroup) -> None:
        self.command, self.args, self.group = command, args, group
        labels = list(filter(None, [getattr(args, "label_column", None)]))
        self.input = open_input(args, command.query, labels)
        self.format: OutputFormat = JsonLinesFormat(command)
        if args.output.suffix.lower() == ".csv":
            self.format = CsvFormat(command, self.input.columns)
        self.output: OutputFile | None = None
        self.has_begun = False
        self._flags = _digest_of_flags(command)
        self._earlier: Settings = {}  # Those of the run that this one goes on from.
        self._done = 0
        self._to_retry: list[int] = []
        self._first_failure = ""
        # The rankings of the prior's sample by row, compressed, to save computing them again.
        self._sampled: dict[int, bytes] = {}

    def prepare(self, resources: contextlib.ExitStack) -> None:
        """Check all that can be checked, quickest first, and only then touch the output."""
        command, args = self.command, self.args
        if self.group.leads:
            self.output = resources.enter_context(OutputFile(args, self.format, self.input.total))
            self._earlier = self.output.find_earlier_work()
        earlier, prior = self.group.from_leader([self._earlier, self.output and self.output.prior])
        command.resume(earlier, prior)
        self.input.resume(earlier)
        if self.output:
            self.output.total = self.input.total
        settings = {"command": args.command, **self.input.settings, **command.settings}
        settings |= {name: getattr(args, name) for name in _LOADER_FLAGS}
        settings |= {"vision": models.vision(args), "chat_template": models.chat_template(args)}
        if self.output:
            self.output.check(settings, partly=True)
            if finished := self._needs_no_model(self.output):
                settings = finished["settings"] | {it: settings.get(it) for it in THRESHOLDS}
                command.check_calibration(settings, finished["origin"])
                self._take_over(self.output, settings, finished["origin"])
                return

        command.prepare(models.load(args))
        command.settings |= models.configs(command.model, args)
        settings |= command.settings
        for rank, theirs in enumerate(everyones := self.group.gather(settings)):
            for name in everyones[0] | theirs:
                if everyones[0].get(name) != theirs.get(name):
                    raise CommandError(f"rank {rank} has another {spoken(name)} than rank 0")
        if self.output:
            self.output.migrate(settings, lambda old: migration.task_settings(old, command))
            self._take_over(self.output, settings, command.origin)
        if isinstance(command, ChoiceCommand) and args.prior == "batch":
            if "prior" not in command.options:
                command.options["prior"] = self._estimate_prior(command.choices)
                command.prepare(command.model)
            if self.output:
                self.output.note(origin=command.origin)
                self.output.save_prior(command.options["prior"], made_with=command.scale)

    def _needs_no_model(self, output: OutputFile) -> Settings:
        """The earlier job file, if all rows are there and only the thresholds have changed."""
        needs_model = bool(self.args.retry_failed) or "--model" in self.command.calibrated_with
        needs_model |= "files" in self.input.settings  # One may have changed.
        if needs_model or self.group.size > 1 or not output.changed_thresholds:
            return {}
        finished = output.finished_under(self._flags)
        return finished if finished and sum(1 for _ in output.rows()) == self.input.total else {}

    def _take_over(self, output: OutputFile, settings: Settings, origin: Settings) -> None:
        """Go on from the rows that an earlier run left."""
        output.check(settings)
        if self._earlier:
            self._count_rows(output, settings)
        if self._done > len(self._to_retry):
            # A calibration is bound to these, and they are what made the rows that are kept.
            settings = {name: it for name, it in settings.items() if name not in PENALTIES}
            settings |= {name: self._earlier[name] for name in PENALTIES if name in self._earlier}
        self.input.check_unchanged()
        if self._done and output.changed_thresholds:
            self._decide_anew(output)
        output.begin(settings, origin=origin, flags=self._flags)
        self.has_begun = True
        if self._done:
            say(f"{output.path} already has {self._done:,} of {self.input.total:,} rows")

    def _count_rows(self, output: OutputFile, settings: Settings) -> None:
        """And refuse if the input of one that has a result is no longer the same.

        A row whose document has changed is run again instead.
        """
        retries, inputs = self.args.retry_failed, iter(self.input)
        replaced = self.input.replaced_pictures(self._earlier)
        if replaced and not retries:
            raise output.refusal(
                f"the picture {min(replaced)} has changed since {output.path} was begun "
                "(if its row has no result yet, --retry-failed goes on)"
            )
        are_files = "files" in settings
        may_differ = any(self._earlier.get(it) != settings.get(it) for it in HOW_ROWS_ARE_READ)
        for stored in output.rows():
            self._done += 1
            row = next(inputs) if may_differ or retries or are_files else None
            is_same = row is None or stored.encoded.startswith(self.format.start(row))
            if row and replaced and isinstance(self.input, InputFile):
                is_same &= replaced.isdisjoint(self.input.pictures_in(row.values))
            if stored.error is not None and retries:
                self._to_retry.append(stored.number)
            elif row and not is_same and are_files:
                # The result of a file that has been moved away is kept.
                if isinstance(row.query, Query) and os.path.exists(str(row.query.file)):
                    self._to_retry.append(stored.number)
            elif not is_same and stored.error is None:
                raise output.refusal(f"row {stored.number} has a result, but its input has changed")

    def _decide_anew(self, output: OutputFile) -> None:
        inputs = iter(self.input)

        output.decide_anew(lambda _, encoded: self.format.decided_anew(next(inputs), encoded))
        say(f"decided the stored results anew, for this {flag(output.changed_thresholds[0])}")

    def _estimate_prior(self, choices: list[str]) -> dict[str, float]:
        """As `Model.estimate_prior` on a sample, but it keeps the rankings and skips bad rows."""

        def scores_of(row: InputRow, outcome: Result | Exception) -> dict[str, float] | None:
            if not isinstance(outcome, Ranking):
                return None
            self._sampled[row.number] = zlib.compress(json.dumps(outcome.to_dict()).encode())
            return {each.text: each.score for each in outcome}

        total = self.input.total
        sample = random.Random(_PRIOR_SAMPLE_SEED).sample(
            range(total), min(PRIOR_SAMPLE_ROWS, total)
        )
        usable = [each for _, each in self._run("prior", set(sample), scores_of) if each]
        if len(usable) < 2:
            raise CommandError(
                f"--prior batch needs at least two rows that can be ranked, and found {len(usable)}"
            )
        return {text: statistics.fmean(scores[text] for scores in usable) for text in choices}

    def work(self) -> None:
        def encoded(row: InputRow, outcome: Result | Exception) -> str:
            result = outcome if isinstance(outcome, Exception) else self.command.finish(outcome)
            return (self.format.start(row) + self.format.rest(row, result)).decode()

        done, to_retry = self.group.from_leader([self._done, self._to_retry])
        for chunk in chunks(self._run("retry", set(to_retry), encoded), lambda row: len(row[1])):
            if self.output:
                self.output.replace({number: text.encode() for number, text in chunk}.get)
        for _, text in self._run("rows", range(done, self.input.total), encoded, done):
            if self.output:
                self.output.append(text.encode())
                self._done += 1

    def _run(
        self,
        title: str,
        numbers: Collection[int],
        report: Callable[[InputRow, Result | Exception], T],
        done: int = 0,
    ) -> Iterator[tuple[int, T]]:
        """Run these rows, each process its share. Gives each row's `report`, as JSON, in order."""

        def own_reports() -> Iterator[T]:
            own = (r for r in self.input if r.number in numbers and self.group.owns(r.number))
            for chunk in chunks(own, lambda row: row.size):
                steps = [self._sampled_ranking(row.number) or row.query for row in chunk]
                answers = self.command.run([step for step in steps if isinstance(step, Query)])
                for row, step in zip(chunk, steps, strict=True):
                    outcome = next(answers) if isinstance(step, Query) else step
                    self.input.check_unchanged()
                    yield report(row, outcome)
            self.input.check_unchanged()  # The rows may have ended early.

        ordered = numbers if isinstance(numbers, range) else sorted(numbers)
        rows = self.group.in_order(ordered, own_reports())
        return progress(rows, title, done + len(numbers), done=done) if self.group.leads else rows

    def _sampled_ranking(self, number: int) -> Ranking | None:
        if number not in self._sampled:
            return None
        prior = self.command.options["prior"]
        plain = Ranking.from_dict(json.loads(zlib.decompress(self._sampled.pop(number))))
        return with_prior(plain, prior, None, {"prior": prior})

    def sum_up(self, output: OutputFile) -> dict[str, Any]:
        """The summary is counted from the rows as stored, so resuming cannot change it."""
        counts = {"rows": self.input.total, "failed": 0}
        failures: Counter[str | None] = Counter()
        drift = self.command.drift()

        def results() -> Iterator[Cells]:
            for row in output.rows():
                if row.error is None:
                    if drift:
                        drift.add(row.answers)
                    yield row.cells
                else:
                    counts["failed"] += 1
                    failures[self.command.figure_of(row.error)] += 1
                    self._first_failure = self._first_failure or f"row {row.number}: {row.error}"

        output.sync()
        figures = self.command.summarise(results())
        summary: dict[str, Any] = {
            name: value + failures[name] if value is not None and math.isfinite(value) else None
            for name, value in {**counts, **figures}.items()
        }
        if drift:
            summary["drift"] = drift.notice
            summary |= shares.of_job(drift) if getattr(self.args, "decider", None) else {}
        output.note(finished=True, summary=summary)
        return summary

    def print_summary(self, summary: dict[str, Any]) -> Status:
        figures = {**summary, "output": str(self.args.output)}
        if self.args.json:
            print(json.dumps(figures))
        else:
            display.print_figures(shares.flattened(figures))
        if not summary["failed"]:
            return Status.OK
        say(
            f"{summary['failed']:,} of {summary['rows']:,} rows failed; "
            f"the first is {self._first_failure}; --retry-failed runs them again"
        )
        return Status.ROWS_FAILED

    def how_to_go_on(self) -> str:
        command = (
            "the same command without --overwrite" if self.args.overwrite else "the same command"
        )
        return (
            f"the job is unfinished, with {self._done:,} of {self.input.total:,} rows in "
            f"{self.args.output}; {command} resumes it"
        )


def _digest_of_flags(command: Command) -> str:
    """While it stays the same, so does the task, which thus need not be built to compare it."""
    args, flags = command.args, {}
    for name, value in vars(args).items():
        if name not in (*THRESHOLDS, "input", "output", "json", "overwrite", "retry_failed"):
            is_file = isinstance(value, Path) and value.is_file()
            flags[name] = models.digest(value) if is_file else value
    # An adapter is trained again in the same folder.
    adapter = sorted(args.adapter_path.glob("adapter*")) if args.adapter_path else []
    return digest([flags, command.options, [file.stat().st_mtime_ns for file in adapter]])


@contextlib.contextmanager
def _stopping_tidily() -> Iterator[None]:
    """Treat SIGTERM, which the launcher and schedulers send, like Ctrl-C."""

    def stop(*_: object) -> NoReturn:
        raise Stopped("stopped by SIGTERM")

    with contextlib.ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            undo.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, stop))
        yield
