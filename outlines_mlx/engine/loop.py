"""The one loop: add a policy, take steps."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from typing import Any

import mlx.core as mx

from ..errors import OutlinesMLXError
from .caches import Cache
from .engine import Engine
from .moves import Move, Progress, Reading, Request
from .packing import is_long, pack
from .rows import Row

# With more rows than this a pass is shared widely enough, and wrong guesses cost more than it.
_MOST_ROWS_TO_GUESS = 2
# After this many passes of long feeds the other rows get one, so that streams do not stall.
_LONG_PASSES_IN_A_ROW = 4


def _is_reading(answer: object) -> bool:
    return isinstance(answer, Reading)


class Job:
    """A policy in the loop. Once `done`, it has a `result` or an `error`."""

    def __init__(self, start: Request) -> None:
        self.progress = Progress()
        self.done = False
        self.result: Any = None
        self.error: Exception | None = None
        self._policy = start(self.progress)
        self._move: Move | None = None
        self._bytes = 0
        self._row = Row()
        self._forks: list[Row] = []
        self._readings: list[Any] = []
        self._unanswered = 0
        self._needed = 0  # The reads after these belong to a guess, and may fail.
        self._leader: tuple[Job, int] | None = None

    def _resume(self, readings: list[Reading] | None) -> None:
        try:
            self._move = self._policy.send(readings)  # type: ignore[arg-type]
        except StopIteration as stop:
            self._finish(result=stop.value)
        except Exception as error:
            self._finish(error=error)

    def _finish(self, result: Any = None, error: Exception | None = None) -> None:
        self.done, self.result, self.error = True, result, error
        self._policy.close()
        self._row, self._forks, self._move, self._leader = Row(), [], None, None


class Loop:
    """Runs jobs in shared passes. Finished ones leave and waiting ones join.

    A loop belongs to one caller. If it is abandoned or interrupted, nothing else is affected.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []
        # The caches that this loop may write to, with the rows that were gathered into each.
        self._members: dict[Cache, list[Row]] = {}
        self._long_passes = 0

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    @property
    def capacity(self) -> int:
        return self._engine.max_batch_size if self._engine.profile.paths.batching else 1

    def add(self, start: Request) -> Job:
        self._waiting.append(Job(start))
        return self._waiting[-1]

    def cancel(self, job: Job) -> None:
        if not job.done:
            job._finish()
            (self._running if job in self._running else self._waiting).remove(job)
            self._release()

    def step(self) -> None:
        """Run one forward pass, and resume the policies whose reads it completes."""
        with self._engine.lock:
            self._admit()
            owners = {row: job for job in self._running for row in self._ready_rows(job)}
            if owners:
                self._run(owners)
            self._running = [job for job in self._running if not job.done]
            self._release()

    def _admit(self) -> None:
        # Joining costs a pass and a copy of the caches, so a long queue joins in waves.
        free = self.capacity - len(self._running)
        if free < min(len(self._waiting), self.capacity // 4):
            return
        joined = []
        while self._waiting and len(self._running) < self.capacity:
            job = self._waiting[0]
            if job._move is None:
                job._resume(None)
            if job._move:
                job._bytes = self._engine.row_bytes(len(job._move.tokens) + job._move.reserve)
                # Every row of a batch takes as much room as its longest.
                needed = max(each._bytes for each in (job, *self._running))
                if self._running and needed * (len(self._running) + 1) > self._engine.batch_bytes:
                    break
                self._running.append(job)
                joined.append(job)
            self._waiting.popleft()
        for job in joined:
            self._plan(job)

    def _plan(self, job: Job) -> None:
        move, row = job._move, job._row
        assert move is not None
        job._needed = len(move.reads)
        can_guess = self._engine.profile.paths.rewinding
        if move.guess and can_guess and len(self._running) <= _MOST_ROWS_TO_GUESS:
            with contextlib.suppress(OutlinesMLXError):  # If it matters, the real path meets it.
                move = move.guess() or move
        job._readings, job._unanswered = [None] * len(move.reads), len(move.reads)
        row.plan(move)
        if row.filled == 0:
            self._start(job, may_follow=True)

    def _start(self, job: Job, may_follow: bool) -> None:
        hit = self._engine.start_row(job._row)
        if not job.progress.forward_passes:
            job.progress.cached_tokens = hit
        others = {each._row: each for each in self._running[: self._running.index(job)]}
        if may_follow and (found := self._engine.find_leader(job._row, list(others))):
            job._leader = others[found[0]], found[1]
            self._engine.save_at(*found, stop=True)

    def _ready_rows(self, job: Job) -> list[Row]:
        row = job._row
        if job._leader:
            leader, length = job._leader
            if length in leader._row.checkpoints:
                return []
            job._leader = None
            self._start(job, may_follow=False)
            row.checkpoints = [length for length in row.checkpoints if length > row.filled]
        if row.branch_reads and self._engine.profile.paths.tree:
            if len(row.tokens) == row.trunk or not row.pending:
                row.grow_tree()
        elif row.branch_reads and not row.pending and not job._forks:
            room = self._engine.batch_bytes // max(job._bytes, 1)
            for _ in range(max(1, min(room, self.capacity) // len(self._running))):
                if row.branch_reads:
                    job._forks.append(row.fork_branch())
        return job._forks or ([row] if row.pending else [])

    def _whose_turn(self, rows: list[Row]) -> list[Row]:
        short = [row for row in rows if not is_long(row)]
        self._long_passes = self._long_passes + 1 if 0 < len(short) < len(rows) else 0
        if self._long_passes > _LONG_PASSES_IN_A_ROW:
            self._long_passes = 0
            return short
        return rows

    def _run(self, owners: dict[Row, Job]) -> None:
        engine = self._engine
        batch = pack(
            self._whose_turn(list(owners)),
            engine.readout.reads_at_once,
            engine.profile.paths.skip_logits,
            engine.context_length,
        )
        jobs = dict.fromkeys(owners[row] for row, _ in batch)
        try:
            answers = engine.run(batch, self._cache_for([row for row, _ in batch]))
        except Exception as error:
            for job in jobs:
                job._finish(error=error)
            return
        for row, index, reading in answers:
            job = owners[row]
            if isinstance(reading, Exception) and index < job._needed and not job.done:
                job._finish(error=reading)
            job._readings[index] = reading
            job._unanswered -= 1
        for job in jobs:
            job.progress.forward_passes += 1
            job._forks = [fork for fork in job._forks if fork.pending]
            if not job.done and not job._unanswered:
                job._resume(list(itertools.takewhile(_is_reading, job._readings)))
                if not job.done:
                    self._plan(job)

    def _cache_for(self, rows: list[Row]) -> Cache:
        """The cache of exactly these rows: theirs already, or gathered from where they are."""
        cache = rows[0].cache
        if cache and self._members.get(cache) == rows and all(r.cache is cache for r in rows):
            return cache
        left = dict.fromkeys(row.cache for row in rows if row.cache)
        cache = self._gather(rows)
        # Rows that stay behind move out too, or each could keep a whole batch's memory alive.
        live = self._live_rows()
        for old in left:
            rest = [row for row in self._members.get(old, ()) if row.cache is old and row in live]
            if rest and len(rest) < len(self._members[old]):
                mx.eval(self._gather(rest).arrays())
        return cache

    def _gather(self, rows: list[Row]) -> Cache:
        picks = [(row.cache, row.index, row.filled) for row in rows]
        cache = self._engine.profile.empty_cache.gather(picks)
        for index, row in enumerate(rows):
            row.cache, row.index = cache, index
        self._members[cache] = rows
        return cache

    def _live_rows(self) -> set[Row]:
        return {row for job in self._running for row in (job._row, *job._forks)}

    def _release(self) -> None:
        in_use = {row.cache for row in self._live_rows()}
        self._members = {cache: rows for cache, rows in self._members.items() if cache in in_use}
