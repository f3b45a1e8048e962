"""A job: a policy, the move that it waits on, and the rows that serve the move."""

import contextlib
import itertools
from typing import Any

from ..errors import OutlinesMLXError
from .protocol import ForwardRequest, LogitsResult, Progress, Request
from .rows import Row


class Job:
    """Once `done`, it has a `result` or an `error`."""

    move: ForwardRequest

    def __init__(self, start: Request, progress: Progress, owner: object) -> None:
        self.progress, self.owner = progress, owner
        self.done = False
        self.result: Any = None
        self.error: Exception | None = None
        self.row = Row()
        # Where there are no trees, each branch that is being read is a row.
        self.branches: list[Row] = []
        self._policy = start(self.progress)
        self._has_begun = False
        self._readings: list[Any] = []
        self._unanswered = 0

    @property
    def rows(self) -> list[Row]:
        return [self.row, *self.branches]

    def begin(self) -> None:
        """Run the policy up to its first move."""
        if not self._has_begun:
            self._has_begun = True
            self._advance(None)

    def plan(self, may_speculate: bool) -> None:
        draft = None
        if may_speculate and self.move.speculate:
            with contextlib.suppress(OutlinesMLXError):  # If it matters, the real path meets it.
                draft = self.move.speculate()
        self._unanswered = len(self.move.reads) + len(draft.reads if draft else ())
        self._readings = [None] * self._unanswered
        self.row.plan(self.move, draft)

    def answer(self, index: int, reading: LogitsResult | Exception) -> None:
        self._readings[index] = reading
        self._unanswered -= 1
        # The reads of a draft may fail: the policy then gets those before them.
        if isinstance(reading, Exception) and index < len(self.move.reads):
            self.finish(error=reading)

    def resume(self) -> bool:
        """Hand the policy its readings, if it has them all. Returns whether it has a new move."""
        if self.done or self._unanswered:
            return False
        self._advance(
            list(itertools.takewhile(lambda r: isinstance(r, LogitsResult), self._readings))
        )
        return not self.done

    def finish(self, result: Any = None, error: Exception | None = None) -> None:
        if not self.done:
            self.done, self.result, self.error = True, result, error
            self._policy.close()

    def _advance(self, readings: Any) -> None:
        try:
            self.move = self._policy.send(readings)
            while not self.move.reads:
                self.move = self._policy.send([])
        except StopIteration as stop:
            self.finish(result=stop.value)
        except Exception as error:
            self.finish(error=error)

    def drop_rows(self) -> list[Row]:
        """Start afresh: a move names its whole context, so it can be planned again."""
        rows, self.row, self.branches = self.rows, Row(), []
        self._readings = []
        if self.done:
            self.move = ForwardRequest([], [])
        return rows
