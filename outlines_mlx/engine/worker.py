"""One scheduler on a thread of its own, for callers on event loops. Their jobs share its passes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..compat import host
from .engine import Engine
from .jobs import Job
from .protocol import ForwardRequest, LogitsQuery, Policy, Progress, Request
from .scheduler import Scheduler

# A policy yields this before a long step, which is then taken beside the passes of other jobs.
PAUSE = ForwardRequest([], [])
# So is the step that follows a request with this many scores to take in.
_MANY_SCORES = 20_000
_SIDE_THREADS = 2
# Ending the thread returns free memory to the system, which is too slow to do after each request.
_IDLE_SECONDS = 0.25


class Finished(NamedTuple):
    result: Any


class _Paused(NamedTuple):
    results: list[Any]


class OutputQueue:
    """The outputs of some requests, carried from the worker's thread to the event loop."""

    def __init__(self, requests: int) -> None:
        self.unfinished = requests
        self._event_loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[tuple[int, object]] = asyncio.Queue()

    def put(self, index: int, item: object) -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed: nobody is listening.
            self._event_loop.call_soon_threadsafe(self._items.put_nowait, (index, item))

    async def get(self) -> tuple[int, Any]:
        """A request's index, with an item of its stream or `Finished`. Raises if one has failed."""
        index, item = await self._items.get()
        if isinstance(item, Exception):
            raise item
        self.unfinished -= isinstance(item, Finished)
        return index, item

    async def results(self) -> list[Any]:
        """Of requests that stream nothing, in their order."""
        finished = dict([await self.get() for _ in range(self.unfinished)])
        return [finished[index].result for index in sorted(finished)]


class _Run:
    """A request. It leaves the scheduler for a long step, and comes back as a new job."""

    def __init__(self, request: Request, outputs: OutputQueue, index: int) -> None:
        self.outputs, self.index = outputs, index
        self.progress = Progress()
        self.job: Job | None = None
        self._policy = request(self.progress)

    def step(self, results: Any) -> ForwardRequest | Finished:
        try:
            return self._policy.send(results)
        except StopIteration as stop:
            return Finished(stop.value)

    def short_steps(
        self, first: ForwardRequest | Finished | None, _: Progress
    ) -> Policy[Finished | _Paused]:
        forward = first or self.step(None)
        while isinstance(forward, ForwardRequest):
            results = yield forward
            if not forward.queries or _score_count(forward) > _MANY_SCORES:
                return _Paused(results)
            forward = self.step(results)
        return forward


class Worker:
    """Its thread runs while there is work. Others post commands, and leave the scheduler alone."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scheduler = Scheduler(engine)
        self._runs: dict[_Run, None] = {}
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._lingers = True

    def __len__(self) -> int:
        """The requests that are running or waiting."""
        return len(self._runs)

    @contextlib.contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[OutputQueue]:
        """Start `requests`. Those that are unfinished when the block is left are cancelled."""
        outputs = OutputQueue(len(requests))
        runs = [_Run(request, outputs, index) for index, request in enumerate(requests)]
        self._post(lambda: self._add(runs))
        try:
            yield outputs
        finally:
            if outputs.unfinished:
                self._post(lambda: self._cancel(runs))

    async def results(self, requests: Sequence[Request]) -> list[Any]:
        with self.running(requests) as outputs:
            return await outputs.results()

    def settle(self) -> None:
        """Wait until what has been cancelled has stopped, and the thread too if it has no work."""
        done = threading.Event()

        def hurry() -> None:
            self._lingers = False
            done.set()

        thread = self._post(hurry)
        done.wait()
        while thread.is_alive() and not self._runs:
            thread.join(0.01)

    def _post(self, command: Callable[[], object]) -> threading.Thread:
        with self._lock:
            self._commands.put(command)
            if not self._thread:
                self._thread = threading.Thread(target=self._work, name="outlines-mlx model")
                self._thread.start()
            return self._thread

    def _work(self) -> None:
        with ThreadPoolExecutor(_SIDE_THREADS, "outlines-mlx side") as side:
            while self._has_work():
                try:
                    self._run_commands()
                    self._scheduler.step()
                    self._report(side)
                except BaseException as error:  # A panic in Rust is no Exception.
                    # The scheduler keeps a job's errors to that job. After any other it is unsound.
                    for run in self._runs:
                        run.outputs.put(run.index, _failure(error))
                    self._runs, self._scheduler = {}, Scheduler(self._engine)
        host.release_free_memory()

    def _has_work(self) -> bool:
        if self._lingers and not self._runs:
            with contextlib.suppress(queue.Empty):
                self._commands.get(timeout=_IDLE_SECONDS)()
                return True
        with self._lock:
            if not self._runs and self._commands.empty():
                self._thread = None
            return self._thread is not None

    def _run_commands(self) -> None:
        if self._runs and not len(self._scheduler):  # All are in long steps.
            self._commands.get()()
        while not self._commands.empty():
            self._commands.get()()

    def _add(self, runs: list[_Run]) -> None:
        self._lingers = True
        self._runs |= dict.fromkeys(runs)
        for run in runs:
            self._schedule(run, None)

    def _schedule(self, run: _Run, first: ForwardRequest | Finished | None) -> None:
        if run in self._runs:
            start = functools.partial(run.short_steps, first)
            run.job = self._scheduler.add(start, run.progress, owner=run.outputs)

    def _cancel(self, runs: list[_Run]) -> None:
        for run in self._runs.keys() & runs:
            del self._runs[run]
            if run.job:
                self._scheduler.cancel(run.job)

    def _report(self, side: ThreadPoolExecutor) -> None:
        for run in list(self._runs):
            while run.progress.stream:
                run.outputs.put(run.index, run.progress.stream.popleft())
            if (job := run.job) and job.done:
                run.job = None
                if isinstance(job.result, _Paused):
                    side.submit(self._take_long_step, run, job.result.results)
                else:
                    self._finish(run, job.error or job.result)

    def _finish(self, run: _Run, outcome: Finished | Exception) -> None:
        self._runs.pop(run, None)
        run.outputs.put(run.index, outcome)

    def _take_long_step(self, run: _Run, results: list[Any]) -> None:
        """On a side thread."""
        if run not in self._runs:
            return
        try:
            self._post(functools.partial(self._schedule, run, run.step(results)))
        except BaseException as error:
            failure = error if isinstance(error, Exception) else _failure(error)
            self._post(functools.partial(self._finish, run, failure))


def _score_count(forward: ForwardRequest) -> int:
    first = forward.queries[0]
    return len(forward.queries) * (1 + first.top) if isinstance(first, LogitsQuery) else 0


def _failure(error: BaseException) -> Exception:
    failure = RuntimeError(f"the engine failed: {error!r}")
    failure.__cause__ = error
    return failure
