"""The thread that owns the model. Requests join its scheduler, and so share its passes."""

import asyncio
import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..compat import host
from ..engine.jobs import Job
from ..engine.protocol import Request
from ..engine.scheduler import Scheduler
from .errors import shutting_down


class Finished(NamedTuple):
    result: Any


class Feed:
    """The news of some jobs, carried from the worker's thread to the event loop."""

    def __init__(self) -> None:
        self._event_loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()

    def put(self, index: int, item: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The event loop has closed: nobody is listening.
            self._event_loop.call_soon_threadsafe(self._news.put_nowait, (index, item))

    async def get(self) -> tuple[int, Any]:
        """A job's index, with an item of its stream or `Finished`. Raises if a job has failed."""
        index, item = await self._news.get()
        if isinstance(item, Exception):
            raise item
        return index, item


class Worker:
    """Only `_run` and what it calls touch the scheduler. Other threads post errands to it."""

    def __init__(self, new_scheduler: Callable[[], Scheduler]) -> None:
        self._new_scheduler = new_scheduler
        self._scheduler = new_scheduler()
        self._jobs: dict[Job, tuple[Feed, int]] = {}
        self._errands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name="outlines-mlx model", daemon=True)

    def __len__(self) -> int:
        """The jobs that are running or waiting."""
        return len(self._jobs)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Fail every job once the current pass is over. Call it where `running` is called."""
        self._stopping = True
        self._errands.put(lambda: None)

    def join(self) -> None:
        self._thread.join()

    @contextlib.contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[Feed]:
        """Start `requests`. Those that are unfinished when the block is left are cancelled."""
        if self._stopping:
            raise shutting_down()
        feed = Feed()
        self._errands.put(functools.partial(self._add, feed, requests))
        try:
            yield feed
        finally:
            self._errands.put(functools.partial(self._cancel, feed))

    def _run(self) -> None:
        while not self._stopping:
            try:
                self._do_errands(wait=not self._jobs)
                self._scheduler.step()
                self._report()
            except BaseException as error:  # A panic in Rust is no Exception.
                # The scheduler keeps a job's own errors to that job. After any other it is unsound.
                failure = RuntimeError(f"the engine failed: {error!r}")
                failure.__cause__ = error
                self._abandon(failure)
        self._do_errands(wait=False)
        self._abandon(shutting_down())

    def _do_errands(self, wait: bool) -> None:
        if wait:
            if self._errands.empty():
                host.release_free_memory()
            self._errands.get()()
        while not self._errands.empty():
            self._errands.get()()

    def _add(self, feed: Feed, requests: Sequence[Request]) -> None:
        for index, request in enumerate(requests):
            self._jobs[self._scheduler.add(request)] = feed, index

    def _cancel(self, feed: Feed) -> None:
        for job in [job for job, (owner, _) in self._jobs.items() if owner is feed]:
            self._scheduler.cancel(job)
            del self._jobs[job]

    def _report(self) -> None:
        for job, (feed, index) in list(self._jobs.items()):
            while job.progress.stream:
                feed.put(index, job.progress.stream.popleft())
            if job.done:
                del self._jobs[job]
                feed.put(index, job.error or Finished(job.result))

    def _abandon(self, error: Exception) -> None:
        for feed, index in self._jobs.values():
            feed.put(index, error)
        self._jobs, self._scheduler = {}, self._new_scheduler()
