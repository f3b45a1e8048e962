"""Continuous batching: admitting jobs, packing their rows into passes, and preempting them."""

import dataclasses
import logging
import math
from collections import deque

import mlx.core as mx

from ..errors import OutOfMemoryError
from . import budget, device, fairness, holding, packing, runner
from .draft_model import DraftRunner
from .engine import Engine
from .jobs import Job, OpenJob
from .kv.manager import CacheManager
from .protocol import ForwardRequest, Progress, Request
from .rows import Row
from .sharing import PrefixSharing
from .speculation import Speculator

# Where others may be waiting, a pass has at most this many queries, as each takes time in Python.
_MAX_SHARED_QUERIES = 512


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
        self._forked: list[Job] = []  # They wait for their forks, and have no row meanwhile.
        # Both are lowered when memory runs out.
        self._limits = engine.limits
        self._max_jobs = math.inf
        # A job was preempted for memory. None is admitted until one ends, or they would take turns.
        self._is_full = False
        self._wired: device.WiredMemory | None = None
        draft = engine.draft_model
        draft_runner = DraftRunner(draft, Scheduler(draft.engine)) if draft else None
        self._speculator = Speculator(engine, draft_runner)
        self._forget_caches()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def capacity(self) -> int:
        """How many rows may run at once."""
        batching = self._engine.profile.paths.batching
        return int(min(self._engine.max_batch_size if batching else 1, self._max_jobs))

    def add(self, start: Request, progress: Progress | None = None, owner: object = None) -> Job:
        """The jobs of one `owner` are preempted for the first job of another."""
        self._waiting.append(Job(start, progress or Progress(), owner))
        return self._waiting[-1]

    def answer(self, jobs: list[OpenJob]) -> None:
        """Run the requests that `jobs` have now. A job that finds no room is cancelled."""
        self._waiting += [job for job in jobs if job not in (*self._running, *self._waiting)]
        self._plan([job for job in jobs if job in self._running])
        self.step()
        # Other jobs may have been restarted, and must not be left in the middle of a pass.
        while self._in_flight or any(job in self._running and not job.results for job in jobs):
            self.step()
        for job in list(self._waiting):
            self.cancel(job)

    def cancel(self, job: Job) -> None:
        if not job.done:
            job.finish()
            if job in self._waiting:
                self._waiting.remove(job)
            with device.locked():
                self._retire()

    def step(self) -> None:
        """Launch the next pass, and while it runs, hand the last one's results to the policies."""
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
            self._is_full = True
        # Admit jobs in groups, to amortise prefill.
        free = 0 if self._is_full and self._running else self.capacity - len(self._running)
        if starved := fairness.starved_job(self._waiting, self._running):
            self._prioritise(starved)
        elif not (self._waiting and free) or free < min(len(self._waiting), self.capacity // 4):
            return
        admitted = []
        while self._waiting and len(self._running) < self.capacity:
            job = self._waiting[0]
            job.begin()
            if job.is_forking:
                self._fork(self._waiting.popleft())
                continue
            if not job.done:
                if self._running and not budget.admits(self._engine, self._running, job):
                    break
                self._running.append(job)
                admitted.append(job)
            self._waiting.popleft()
        self._engine.prefix_cache._make_room()
        self._wired = self._wired or device.WiredMemory()
        self._plan(admitted)
        # Only now is it known which prefix they share, and so which rows they are padded to.
        while admitted and len(self._running) > 1 and not self._fit(self._running):
            self._preempt([admitted.pop()])
            self._is_full = True

    def _prioritise(self, job: Job) -> None:
        """Put `job` first. Without room, the owner of the most jobs gives up its youngest."""
        job.begin()
        self._waiting.remove(job)
        if job.is_forking:
            self._fork(job)
        if job.done or job.forks:
            return
        is_full = len(self._running) >= self.capacity
        is_full = is_full or not budget.admits(self._engine, self._running, job)
        if is_full and not self._in_flight:
            self._preempt([fairness.job_to_preempt(self._running)])
        self._waiting.appendleft(job)

    def _fork(self, job: Job) -> None:
        self._forked.append(job)
        self._waiting.extendleft(reversed(job.fork()))
        self.is_batch |= job.owner is None

    def _join(self) -> None:
        if forking := [job for job in self._running if job.is_forking]:
            self._preempt(forking)
            self._is_full = False
        if joined := [job for job in self._forked if job.join()]:
            self._forked = [job for job in self._forked if job not in joined]
            self._waiting = deque(job for job in (*joined, *self._waiting) if not job.done)

    def _fit(self, jobs: list[Job]) -> bool:
        return budget.fits(self._engine, jobs)

    def _plan(self, jobs: list[Job]) -> None:
        drafts = self._speculator.drafts(jobs, self._running)
        starting = []
        for job in jobs:
            row = job.row
            if is_new_context := row.is_left_by(job.forward):
                self._sharing.save(row)
            job.plan(drafts.get(job))
            self._caches.step_back(row)
            if not row.cached_len or (is_new_context and row.reusable > row.cached_len):
                starting.append(row)
        if starting:
            self._sharing.start(starting, self._running, self.is_batch)

    def _launch(self) -> tuple[runner.Pass, dict[Row, Job]] | None:
        self._sharing.queue_branches(self._running, min(self.capacity, self._limits.positions))
        holding.copy_prefixes(self._engine, self._running)
        ready = {r: job for job in self._running for r in job.rows if r.pending and not r.leader}
        if not ready:
            return None
        engine, limits = self._engine, self._limits
        is_shared = self._running[0].owner is not None
        queries = min(limits.queries, _MAX_SHARED_QUERIES) if is_shared else limits.queries
        limits = dataclasses.replace(limits, queries=max(queries, self.capacity))
        groups = packing.groups(list(ready), limits)
        rows = max(groups, key=fairness.priority)
        oldest = next((row for row in ready if packing.is_prefill(row, limits)), None)
        if self.is_batch and oldest:  # Results come in order, so later rows must not starve it.
            rows = next(group for group in groups if oldest in group)
        previous = self._in_flight[0] if self._in_flight else None
        if previous and not self._can_overlap(previous, rows):
            return None

        if not self.is_batch:
            fairness.age(ready, rows, self._running)
        for row in rows:
            row.waited = 0
            if not ready[row].progress.forward_passes:
                ready[row].progress.cached_tokens = row.cached_len
        counts = packing.token_counts(rows, limits, engine.profile, engine.context_length)
        launched = runner.launch(engine, limits, self._caches, counts, previous)
        self._sharing.after_pass(rows, self._running)
        return launched, {row: ready[row] for row in rows}

    def _can_overlap(self, previous: runner.Pass, rows: list[Row]) -> bool:
        """Whether to launch `rows` before the last pass is collected. Its rows might join them."""
        is_starving = fairness.starved_job(self._waiting, self._running) is not None
        if len(self._running) > 1 and (is_starving or not self._fit(self._running)):
            return False  # A job may have to be preempted, which it cannot be during a pass.
        return packing.is_prefill(rows[0], self._limits) or all(
            r.pending for r in previous.rows if r.cache
        )

    def _sample(self, launched: runner.Pass, jobs: dict[Row, Job]) -> None:
        launched.rows = [row for row in launched.rows if not jobs[row].done]
        for job in {jobs[row] for row in launched.rows}:
            job.progress.forward_passes += 1
        runner.sample(launched)

    def _collect(self, launched: runner.Pass, jobs: dict[Row, Job]) -> None:
        for row, number, result in runner.collect(launched):
            if not jobs[row].done:
                jobs[row].set_result(number, result)
        self._plan([job for job in dict.fromkeys(jobs.values()) if job.resume()])

    def _retire(self) -> None:
        self._restart_after_failure()
        self._join()
        finished: list[Row] = []
        for job in self._running:
            if job.done:
                finished += job.drop_rows()
                self._is_full = False
                self._max_jobs += 1 / 8  # Memory may have been short for a while only.
            elif job.branches:
                finished += [row for row in job.branches if not row.pending]
                job.branches = [row for row in job.branches if row.pending]
        if finished:
            self._running = [job for job in self._running if not job.done]
            self._sharing.retire(finished)
        self._speculator.release(self._running)
        if not self._running:
            self._in_flight = None
        if not len(self):
            self._limits, self._wired = self._engine.limits, None

    def _preempt(self, jobs: list[Job]) -> None:
        self._running = [job for job in self._running if job not in jobs]
        self._waiting.extendleft(reversed(jobs))
        self._sharing.retire([row for job in jobs for row in job.drop_rows()])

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
            jobs[0].finish(error=_explained(error, jobs[0].forward))
            self._limits = self._engine.limits
        else:
            logging.getLogger("outlines_mlx").warning(
                "outlines_mlx: a pass failed (%r); going on with smaller ones.", str(error)
            )
            self._max_jobs = max(1, len(jobs) // 2)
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
        self._running, self._is_full = [], False
        self._forget_caches()
        for job in jobs:
            job.drop_rows()
        return jobs

    def _forget_caches(self) -> None:
        self._failures = device.failures
        self._in_flight = None
        self._caches = CacheManager(self._engine.profile.empty_cache)
        self._sharing = PrefixSharing(self._engine, self._caches)


def _explained(error: Exception, forward: ForwardRequest) -> Exception:
    if not device.is_out_of_memory(error):
        return error
    explained = OutOfMemoryError(
        f"a row of {len(forward.tokens):,} tokens does not fit in memory, even alone; "
        f"shorten it, or use a smaller or quantised model ({error})"
    )
    explained.__cause__ = error.with_traceback(None)  # Its frames hold the pass's arrays.
    return explained
