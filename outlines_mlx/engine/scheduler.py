"""The owner of jobs and rows: it admits them, packs them into passes and retires them."""

import dataclasses
import logging
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

import mlx.core as mx

from ..errors import OutOfMemoryError
from . import device, packing, runner
from .engine import Engine
from .jobs import Job
from .kv.lanes import Lanes
from .prefixes import Prefixes
from .protocol import ForwardRequest, Progress, Request
from .rows import Row

# Outside a batch, a row waits for about this many passes of others, so that streams do not stall.
_PATIENCE = 4
# Few outputs reach `max_tokens`, so a job is admitted with room for this many more at most.
# If memory runs short after all, the youngest job waits, and is prefilled again later.
_EXPECTED_OUTPUT = 256
# Where others may be waiting, a pass has at most this many reads, as each takes time in Python.
_SHARED_READS = 512


class Scheduler:
    """Runs jobs in shared passes. It belongs to one caller, who may abandon it at any time."""

    # The pass that the device is working on, and the job of each of its rows.
    _in_flight: tuple[runner.Pass, dict[Row, Job]] | None
    _failures: int  # The device's count, as it was when the rows' caches were last known good.

    def __init__(self, engine: Engine) -> None:
        # In a batch, only the time until the last result matters.
        self.is_batch = False
        self._engine = engine
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        # Both are lowered when memory runs out.
        self._limits = engine.limits
        self._most_jobs = math.inf
        self._wired: device.WiredMemory | None = None
        self._forget_caches()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def capacity(self) -> int:
        """How many rows may run at once."""
        batching = self._engine.profile.paths.batching
        return int(min(self._engine.max_batch_size if batching else 1, self._most_jobs))

    def add(self, start: Request, progress: Progress | None = None, owner: object = None) -> Job:
        """The jobs of one `owner` make way for the first job of another."""
        self._waiting.append(Job(start, progress or Progress(), owner))
        return self._waiting[-1]

    def cancel(self, job: Job) -> None:
        if not job.done:
            job.finish()
            if job in self._waiting:
                self._waiting.remove(job)
            with device.locked():
                self._retire()

    def step(self) -> None:
        """Launch the next pass, and while it runs, hand the last one's readings to the policies."""
        with device.locked():
            try:
                self._restart_after_failure()
                self._admit()
                self._restart_after_failure()  # A policy that has just begun may have met one.
                previous, self._in_flight = self._in_flight, self._launch()
                if previous:
                    self._collect(*previous)
                if self._in_flight:
                    self._sample(*self._in_flight)
                self._retire()
            except Exception as error:
                self._recover(error)

    def _admit(self) -> None:
        while len(self._running) > 1 and not self._in_flight and not self._fit(self._running):
            self._preempt(self._running[-1:])
        # Joining costs a pass, so a long queue joins in waves.
        free = self.capacity - len(self._running)
        if newcomer := self._newcomer():
            self._make_way(newcomer)
        elif not self._waiting or free < min(len(self._waiting), self.capacity // 4):
            return
        joined = []
        while self._waiting and len(self._running) < self.capacity:
            job = self._waiting[0]
            job.begin()
            if not job.done:
                if self._running and not self._fit([*self._running, job], _EXPECTED_OUTPUT):
                    break
                self._running.append(job)
                joined.append(job)
            self._waiting.popleft()
        self._wired = self._wired or device.WiredMemory()
        self._plan(joined)

    def _newcomer(self) -> Job | None:
        """A waiting job whose owner has none running, while another owner has several."""
        if not self._waiting or self._waiting[0].owner is None:
            return None
        owners = {job.owner for job in self._running}
        if len(owners) == len(self._running):
            return None
        return next((job for job in self._waiting if job.owner not in owners), None)

    def _make_way(self, job: Job) -> None:
        """Put `job` first. Without room, the owner of the most jobs gives up its youngest."""
        job.begin()
        self._waiting.remove(job)
        if job.done:
            return
        is_full = len(self._running) >= self.capacity
        is_full = is_full or not self._fit([*self._running, job], _EXPECTED_OUTPUT)
        if is_full and not self._in_flight:
            ((owner, _),) = Counter(each.owner for each in self._running).most_common(1)
            self._preempt([each for each in self._running if each.owner is owner][-1:])
        self._waiting.appendleft(job)

    def _fit(self, jobs: list[Job], output: int = 0) -> bool:
        """Whether the KV caches of `jobs` stay within `batch_bytes` for `output` more tokens."""
        engine = self._engine
        lengths = [_slots(job.move, output) for job in jobs]
        # Every lane of a cache takes as much room as its longest.
        if len(jobs) * engine.row_bytes(max(lengths)) <= engine.batch_bytes:
            return True
        caches = packing.split(lengths, int, self._limits.pass_cost_in_slots)
        return sum(len(each) * engine.row_bytes(each[0]) for each in caches) <= engine.batch_bytes

    def _plan(self, jobs: Iterable[Job]) -> None:
        # With many rows a pass is shared widely enough, and wrong drafts cost more than they save.
        is_roomy = len(self._running) <= max(2, self._limits.pass_cost // 64)
        empty: dict[Row, None] = {}
        for job in jobs:
            job.plan(is_roomy and self._engine.profile.paths.rewinding)
            if not job.row.filled:
                empty[job.row] = None
        if empty:
            others = [job.row for job in self._running if job.row not in empty and not job.done]
            self._prefixes.start(list(empty), others, self.is_batch)

    def _launch(self) -> tuple[runner.Pass, dict[Row, Job]] | None:
        self._branch()
        ready = {r: job for job in self._running for r in job.rows if r.pending and not r.leader}
        if not ready:
            return None
        engine, limits = self._engine, self._limits
        is_shared = self._running[0].owner is not None
        reads = min(limits.reads, _SHARED_READS) if is_shared else limits.reads
        limits = dataclasses.replace(limits, reads=max(reads, self.capacity))
        groups = packing.groups(list(ready), limits)
        rows = max(groups, key=lambda group: max(row.waited for row in group) // _PATIENCE)
        oldest = next((row for row in ready if packing.is_prefill(row, limits)), None)
        if self.is_batch and oldest:  # Results come in order, so later rows must not starve it.
            rows = next(group for group in groups if oldest in group)
        previous = self._in_flight[0] if self._in_flight else None
        if previous and not self._can_overlap(previous, rows):
            return None

        if not self.is_batch:
            self._age(ready, rows)
        for row in rows:
            row.waited = 0
            if not ready[row].progress.forward_passes:
                ready[row].progress.cached_tokens = row.filled
        skips = engine.profile.paths.skip_logits
        batch = dict(
            zip(rows, packing.counts(rows, limits, skips, engine.context_length), strict=True)
        )
        launched = runner.launch(engine, limits, self._lanes, batch, previous)
        self._prefixes.after_pass(rows)
        return launched, {row: ready[row] for row in rows}

    def _age(self, ready: dict[Row, Job], served: list[Row]) -> None:
        """An owner of many jobs is served as one, and then every other owner has its turn."""
        counts = Counter(job.owner for job in self._running if job.owner is not None)
        bulk = {owner for row in served if counts[owner := ready[row].owner] > 1}
        for row, job in ready.items():
            row.waited = 0 if job.owner in bulk else row.waited + (_PATIENCE if bulk else 1)

    def _can_overlap(self, previous: runner.Pass, rows: list[Row]) -> bool:
        """Whether to launch `rows` before the last pass is collected. Its rows might join them."""
        if len(self._running) > 1 and (self._newcomer() or not self._fit(self._running)):
            return False  # A job may have to leave, which it cannot during a pass.
        return packing.is_prefill(rows[0], self._limits) or all(
            r.pending for r in previous.rows if r.cache
        )

    def _branch(self) -> None:
        """Queue the next branches of rows that have read the last ones."""
        jobs = [job for job in self._running if job.row.branch_reads and not job.row.leader]
        if self._engine.profile.paths.tree:
            for row in (job.row for job in jobs):
                if len(row.tokens) == row.trunk or not row.pending:
                    row.grow_tree()
            return
        jobs = [job for job in jobs if not job.row.pending and not job.branches]
        trunks = defaultdict(list)
        for job in jobs:
            trunks[job.row.cache].append(job.row)
        for rows in trunks.values():
            self._lanes.freeze(rows)
        for job in jobs:
            longest = max(read.at for read in job.move.reads)
            room = self._engine.batch_bytes // max(1, self._engine.row_bytes(longest))
            count = min(room, self.capacity, self._limits.positions) // len(self._running)
            job.branches = self._prefixes.fork(job.row, max(1, count))
        if jobs:
            self._prefixes.share([row for job in jobs for row in job.branches])

    def _sample(self, launched: runner.Pass, owners: dict[Row, Job]) -> None:
        launched.rows = [row for row in launched.rows if not owners[row].done]
        for job in {owners[row] for row in launched.rows}:
            job.progress.forward_passes += 1
        runner.sample(launched)

    def _collect(self, launched: runner.Pass, owners: dict[Row, Job]) -> None:
        for row, index, reading in runner.collect(launched):
            if not owners[row].done:
                owners[row].answer(index, reading)
        self._plan([job for job in dict.fromkeys(owners.values()) if job.resume()])

    def _retire(self) -> None:
        self._restart_after_failure()
        finished: list[Row] = []
        for job in self._running:
            if job.done:
                finished += job.drop_rows()
                self._most_jobs += 1 / 8  # Memory may have been short for a while only.
            elif job.branches:
                finished += [row for row in job.branches if not row.pending]
                job.branches = [row for row in job.branches if row.pending]
        if finished:
            self._running = [job for job in self._running if not job.done]
            self._prefixes.retire(finished)
        if not self._running:
            self._in_flight = None
        if not len(self):
            self._limits, self._wired = self._engine.limits, None

    def _preempt(self, jobs: list[Job]) -> None:
        self._running = [job for job in self._running if job not in jobs]
        self._waiting.extendleft(reversed(jobs))
        self._prefixes.retire([row for job in jobs for row in job.drop_rows()])

    def _recover(self, error: Exception) -> None:
        """A pass has failed. Go on with fewer jobs, until the one at fault fails by itself."""
        device.count_failure()
        jobs = self._drop_running()
        smaller = None
        if device.is_out_of_memory(error):
            mx.clear_cache()
            smaller = self._limits.halved()
            self._limits = smaller or self._limits
        if len(jobs) == 1 and not smaller:
            jobs[0].finish(error=_explained(error, jobs[0].move))
            self._limits = self._engine.limits
        else:
            logging.getLogger("outlines_mlx").warning(
                "outlines_mlx: a pass failed (%r); going on with smaller ones.", str(error)
            )
            self._most_jobs = max(1, len(jobs) // 2)
            self._waiting.extendleft(reversed(jobs))
        self._retire()

    def _restart_after_failure(self) -> None:
        """The error that another caller got may have come from a pass of ours."""
        if self._failures != device.failures and self._running:
            self._waiting.extendleft(reversed(self._drop_running()))
        self._failures = device.failures

    def _drop_running(self) -> list[Job]:
        """The unfinished jobs, without their rows. Whatever was saved of those goes too."""
        self._engine.prefix_cache.clear()
        jobs = [job for job in self._running if not job.done]
        self._running = []
        self._forget_caches()
        for job in jobs:
            job.drop_rows()
        return jobs

    def _forget_caches(self) -> None:
        self._failures = device.failures
        self._in_flight = None
        self._lanes = Lanes(self._engine.profile.empty_cache)
        self._prefixes = Prefixes(self._engine, self._lanes)


def _slots(move: ForwardRequest, output: int) -> int:
    """What a move needs: all that it reserves if that is for branches, else `output` of it."""
    has_branches = move.reads[-1].at > len(move.tokens)
    return len(move.tokens) + (move.reserve if has_branches else min(move.reserve, output))


def _explained(error: Exception, move: ForwardRequest) -> Exception:
    if not device.is_out_of_memory(error):
        return error
    explained = OutOfMemoryError(
        f"a row of {len(move.tokens):,} tokens does not fit in memory, even alone; "
        f"shorten it, or use a smaller or quantised model ({error})"
    )
    explained.__cause__ = error.with_traceback(None)  # Its frames hold the pass's arrays.
    return explained
