"""Driving the scheduler for a caller: one result, a stream of tokens, or many results in order."""

from __future__ import annotations

import dataclasses
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from tqdm import tqdm

from .constraints.compiler import is_collection, is_table
from .engine.engine import Engine
from .engine.jobs import Job
from .engine.protocol import Request, Result
from .engine.scheduler import Scheduler
from .errors import PromptError, TruncationWarning, warn
from .options import Options
from .results import Completion, Token
from .results.calls import CallStart
from .results.truncation import why_cut_short
from .snapshots import snapshot

# How far later rows may run ahead of a slow one, in batches. Their results wait in memory.
_BATCHES_AHEAD = 8
_SECONDS_BEFORE_BAR = 2


def only(outcomes: Iterable[Result | Exception]) -> Result:
    (result,) = outcomes
    if isinstance(result, Exception):
        raise result
    return result


def in_order(
    engine: Engine, requests: Iterable[Request], one_at_a_time: bool = False
) -> Iterator[Any]:
    """Each request's result or error, in bounded memory."""
    scheduler, upcoming = Scheduler(engine), iter(requests)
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
                upcoming, max(0, 1 - len(jobs) if one_at_a_time else wanted)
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


def lazily(outcomes: Iterable[Any], return_errors: bool) -> Iterator[Any]:
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Exception):
            _name_row(outcome, index)
            if not return_errors:
                raise outcome
        yield outcome


def collect(outcomes: Iterable[Any], total: int, return_errors: bool) -> list[Any]:
    """All rows are run even if one fails, so that the error can hold the others' results."""
    # disable=None: only on a terminal.
    bar = tqdm(
        outcomes, total=total, disable=None, delay=_SECONDS_BEFORE_BAR, leave=False, unit="row"
    )
    results = list(lazily(bar, return_errors=True))
    error = next((each for each in results if isinstance(each, Exception)), None)
    if error and not return_errors:
        error.results = results  # type: ignore[attr-defined]
        raise error
    return results


def _name_row(error: Exception, index: int) -> None:
    # A failed pass gives one error to all of its rows.
    if getattr(error, "index", None) is None:
        error.index = index  # type: ignore[attr-defined]
        if error.args and isinstance(error.args[0], str):
            error.args = (f"row {index}: {error.args[0]}", *error.args[1:])


class TokenStream(Iterator[Token]):
    """Tokens as they are generated. `completion` is set once they have all been read.

    The model only works while the stream is being read, and may be used for other calls meanwhile.
    """

    def __init__(self, engine: Engine, request: Request) -> None:
        self.completion: Completion | None = None
        self._scheduler = Scheduler(engine)
        self._job = self._scheduler.add(request)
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


def refuse_tools(options: Mapping[str, object]) -> None:
    if options.get("tools"):
        raise TypeError("this call returns the answer alone, and would lose calls; use complete")


def stream_text(stream: TokenStream, options: Mapping[str, Any]) -> Iterator[str]:
    yield from (token.text for token in stream if token.text)
    assert stream.completion is not None
    text_of(stream.completion, options)


def text_of(completion: Completion, options: Mapping[str, Any], row: str = "") -> str:
    """Warns if it was cut short, unless it is free text that has the caller's own `max_tokens`."""
    count, limit = completion.usage.completion_tokens, options.get("max_tokens")
    is_as_asked = options.get("on_limit") == "close" or (limit is not None and count >= limit)
    if completion.truncated:
        warn(f"{row}{why_cut_short(completion.tokens)}; it is not valid", TruncationWarning)
    elif completion.finish_reason == "length" and not is_as_asked:
        warn(
            f"{row}the text was cut short after {count:,} tokens, by the end of the context or "
            f"by max_tokens, which is {limit or Options.max_tokens:,}",
            TruncationWarning,
        )
    return completion.text


def rows_of(rows: Any) -> Iterable[Any]:
    if is_table(rows):
        raise PromptError('a batch call takes one column of a table, such as table["text"]')
    if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable):
        raise PromptError(f"a batch call takes a list of rows, not a {type(rows).__name__}")
    # An iterator may change or close a row once it is asked for the next, and rows are read ahead.
    return rows if isinstance(rows, list | tuple) else map(snapshot, rows)


def peek_at_choices(choices: Any) -> tuple[Any, bool]:
    """`choices`, still whole, and whether it holds a list of choices for each prompt."""
    if not is_collection(choices) or is_table(choices):
        return choices, False
    rest = iter(choices)
    head = list(itertools.islice(rest, 1))
    is_each = any(isinstance(each, list | tuple) or getattr(each, "ndim", 0) for each in head)
    return choices if isinstance(choices, Sized) else itertools.chain(head, rest), is_each


def split_sources(given: Mapping[str, Any]) -> tuple[Mapping[str, Any], Iterable[Any] | None]:
    """The options that a batch shares, and the source of each row if they have their own."""
    if isinstance(sources := given.get("source"), str | None):
        return given, None
    return {**given, "source": ""}, rows_of(sources)


def with_sources(
    rows: Iterable[Any], sources: Iterable[Any] | None, options: Options
) -> Iterator[tuple[Any, Options]]:
    """Each row with its options."""
    if sources is None:
        return zip(rows, itertools.repeat(options))
    pairs = paired(rows, sources, "rows and sources")
    return ((row, dataclasses.replace(options, source=source)) for row, source in pairs)


def paired(first: Iterable[Any], second: Iterable[Any], what: str) -> Iterable[tuple[Any, Any]]:
    if isinstance(first, Sequence) and isinstance(second, Sequence) and len(first) != len(second):
        raise ValueError(f"{what} differ in number: {len(first)} and {len(second)}")
    return zip(first, second, strict=True)
