"""The drivers of the scheduler: a task's rows in order, one row for asyncio, or one as a stream."""

import asyncio
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .batches import in_step, only, rows_of
from .engine.jobs import Job
from .engine.protocol import Request, Result
from .engine.scheduler import Scheduler
from .results import Completion, Token
from .results.calls import CallStart
from .tasks import Task

# How far later rows may run ahead of a slow one, in batches. Their results wait in memory.
_BATCHES_AHEAD = 8


def run(
    task: Task[Result], rows: Iterable[Any], own: Mapping[str, Iterable[Any]] = {}
) -> Iterator[Result | Exception]:
    """Each row's result or error, lazily and in bounded memory.

    `own` has, for each keyword that rows do not share, its value for each row.
    """
    pairs = in_step(rows_of(rows), own)
    return run_requests(task, (task.request(row, **keywords) for row, keywords in pairs))


def run_requests(task: Task[Result], requests: Iterable[Request]) -> Iterator[Result | Exception]:
    _set_up(task)
    yield from _in_order(task, requests)


async def arun(task: Task[Result], row: Any) -> Result:
    """On the model's worker, whose passes all concurrent calls share."""
    worker = task.model._worker
    encoded, setup = await asyncio.to_thread(lambda: (task.encode(row), task.setup()))
    if setup:
        await worker.results(setup)
    (result,) = await worker.results([functools.partial(task.policy, encoded)])
    return result


def _set_up(task: Task[Any]) -> None:
    for outcome in _in_order(task, task.setup()):
        only([outcome])


def _in_order(task: Task[Any], requests: Iterable[Request]) -> Iterator[Any]:
    scheduler, upcoming, is_serial = Scheduler(task.model._engine), iter(requests), task.is_serial
    jobs: deque[Job] = deque()
    broken: Exception | None = None
    while True:
        # Enough are kept waiting to fill a wave.
        capacity = scheduler.capacity
        wanted = min(
            capacity + capacity // 4 + 1 - len(scheduler), _BATCHES_AHEAD * capacity - len(jobs)
        )
        try:
            for request in itertools.islice(
                upcoming, max(0, 1 - len(jobs) if is_serial else wanted)
            ):
                jobs.append(scheduler.add(request))
        except Exception as error:  # The caller's iterable failed: finish what it did give.
            broken, upcoming = error, iter(())
        if not jobs:
            break
        scheduler.is_batch |= len(jobs) > 1
        if not jobs[0].done:
            scheduler.step()
        while jobs and jobs[0].done:
            job = jobs.popleft()
            yield job.error or job.result
    if broken:
        raise broken


class TokenStream(Iterator[Token]):
    """Tokens as they are generated. `completion` is set once they have all been read.

    The model only works while the stream is being read, and may be used for other calls meanwhile.
    """

    def __init__(self, task: Task[Completion], row: Any, **own: Any) -> None:
        _set_up(task)
        self.completion: Completion | None = None
        self._scheduler = Scheduler(task.model._engine)
        self._job = self._scheduler.add(task.request(row, streams=True, **own))
        self._is_in_calls = False

    def __next__(self) -> Token:
        """Reasoning and calls of tools are no part of the text, and come with `completion`."""
        while True:
            item = self._next_item()
            self._is_in_calls |= isinstance(item, CallStart)
            if isinstance(item, Token) and not self._is_in_calls:
                return item

    def _next_item(self) -> object:
        job = self._job
        try:
            while not job.progress.stream and not job.done:
                self._scheduler.step()
        except BaseException:
            self.close()  # A step that was interrupted has left its rows half way.
            raise
        if job.progress.stream:
            return job.progress.stream.popleft()
        if job.error:
            raise job.error
        self.completion = job.result
        raise StopIteration

    def close(self) -> None:
        """Stop early and free the stream's memory."""
        self._scheduler.cancel(self._job)
        self._job.progress.stream.clear()
