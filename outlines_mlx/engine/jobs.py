"""A job: a policy, the request that it waits on, and the rows that serve the request."""

import itertools
from typing import Any

from .protocol import Draft, ForwardRequest, Policy, Progress, Request
from .rows import Row


class Job:
    """Once `done`, it has a `result` or an `error`."""

    forward: ForwardRequest

    def __init__(self, start: Request, progress: Progress, owner: object) -> None:
        self.progress, self.owner = progress, owner
        self.done = False
        self.result: Any = None
        self.error: Exception | None = None
        self.row = Row()
        # Without tree attention, each branch in progress is a row.
        self.branches: list[Row] = []
        self.forks: list[Job] = []
        self._policy = start(self.progress)
        self._has_begun = False
        self._results: list[Any] = []
        self._unanswered = 0

    @property
    def rows(self) -> list[Row]:
        return [self.row, *self.branches]

    @property
    def is_forking(self) -> bool:
        return not self.done and bool(self.forward.forks)

    def fork(self) -> list["Job"]:
        self.forks = [Job(start, Progress(), self.owner) for start in self.forward.forks]
        return self.forks

    def join(self) -> bool:
        """Hand the policy its forks' results, or end with an error of theirs. False until then."""
        if error := next((fork.error for fork in self.forks if fork.error), None):
            self.finish(error=error)
        elif not self.done and all(fork.done for fork in self.forks):
            forks, self.forks = self.forks, []
            self.progress.forward_passes += max(fork.progress.forward_passes for fork in forks)
            self.progress.cached_tokens += sum(fork.progress.cached_tokens for fork in forks)
            self._advance([fork.result for fork in forks])
        return self.done or not self.forks

    def begin(self) -> None:
        """Run the policy up to its first request."""
        if not self._has_begun:
            self._has_begun = True
            self._advance(None)

    def plan(self, draft: Draft | None) -> None:
        self._unanswered = len(self.forward.queries) + len(draft.queries if draft else ())
        self._results = [None] * self._unanswered
        self.row.plan(self.forward, draft)

    def set_result(self, number: int, result: object) -> None:
        self._results[number] = result
        self._unanswered -= 1
        # The queries of a draft may fail: the policy then gets those before them.
        if isinstance(result, Exception) and number < len(self.forward.queries):
            self.finish(error=result)

    def resume(self) -> bool:
        """Hand the policy its results, if it has them all. Returns whether it asks for more."""
        if self.done or self._unanswered:
            return False
        results = itertools.takewhile(lambda each: not isinstance(each, Exception), self._results)
        self._advance(list(results))
        return not (self.done or self.is_forking)

    def finish(self, result: Any = None, error: Exception | None = None) -> None:
        if not self.done:
            self.done, self.result, self.error = True, result, error
            self._policy.close()
            for fork in self.forks:
                fork.finish()

    def _advance(self, results: Any) -> None:
        try:
            self.forward = self._policy.send(results)
            while not (self.forward.queries or self.forward.forks):
                self.forward = self._policy.send([])
        except StopIteration as stop:
            self.finish(result=stop.value)
        except Exception as error:
            self.finish(error=error)

    def drop_rows(self) -> list[Row]:
        """Start afresh: a request names its whole context, so it can be planned again."""
        rows, self.row, self.branches = self.rows, Row(), []
        self._results = []
        if self.done:
            self.forward = ForwardRequest([], [])
        return rows


class OpenJob(Job):
    """A job without a policy. Its owner sets `forward`, and it keeps its row until cancelled."""

    def __init__(self) -> None:
        super().__init__(_no_policy, Progress(), None)
        self._has_begun = True

    @property
    def results(self) -> list[Any]:
        """Empty, until it has them all."""
        return [] if self._unanswered else self._results

    def resume(self) -> bool:
        return False


def _no_policy(_: Progress) -> Policy[None]:
    yield from ()
