"""Getting the jobs' drafts, and choosing how much of them the next pass verifies."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

from ..errors import OutlinesMLXError
from . import device
from .draft_model import DraftRunner
from .engine import Engine
from .jobs import Job
from .protocol import MIN_SPEEDUP, Draft, DraftBudget, DraftToken, LogitsResult

# With more rows a pass is shared widely enough, and wrong drafts cost more than they save.
_MAX_ROWS = 8
# Of a pass with drafts. In a batch, a wider row would count as prefill and get a pass of its own.
_MAX_WIDTH, _MAX_BATCHED_WIDTH = 32, 16


class Speculator:
    def __init__(self, engine: Engine, runner: DraftRunner | None) -> None:
        self._engine = engine
        self._runner = runner
        # A failed pass of the draft model restarts these jobs too, so asking again would never end.
        self._barred: weakref.WeakSet[Job] = weakref.WeakSet()

    def drafts(self, jobs: Sequence[Job], running: Sequence[Job]) -> dict[Job, Draft]:
        """For those of `jobs` that are better off with one. An empty draft ends running ahead."""
        engine, rows = self._engine, len(running)
        drafting = [job for job in jobs if job.forward.speculate and self._may_draft(job)]
        is_possible = engine.profile.paths.rewinding and engine.draft_tokens != 0
        if not (drafting and is_possible and rows <= _MAX_ROWS):
            return {}
        costs, context = engine.limits.costs, max(len(job.forward.tokens) for job in jobs)
        if engine.draft_tokens is None and costs.lacks_baseline(rows, context):
            return {}
        due = max(map(_due, jobs))

        def seconds(width: int) -> float:
            return costs.seconds(rows, width, context)

        budgets = {job: self._budget(job, rows, due, seconds) for job in drafting}
        failures = device.failures
        proposals, asked, spent = self._propose(budgets)
        if device.failures != failures:
            self._barred.update(asked)
        if engine.draft_tokens is None:
            width = _best_width(proposals, rows, due, seconds, spent)
            proposals = {job: own[: max(0, width - _due(job))] for job, own in proposals.items()}
        drafts = {job: Draft([], []) for job in asked}
        for job, own in proposals.items():
            if own:
                own = [] if _is_ahead(job) else own
                drafts[job] = Draft([each.token for each in own], [each.query for each in own])
        return drafts

    def release(self, running: Sequence[Job]) -> None:
        """Free what the draft model holds for any other job."""
        if self._runner:
            self._runner.release(running)

    def _may_draft(self, job: Job) -> bool:
        """A recurrent state must be kept as the prompt leaves it, so no draft joins that pass."""
        if self._engine.profile.rewind_limit:
            return True
        return job.row.is_prefilled and not job.row.is_left_by(job.forward)

    def _budget(
        self, job: Job, rows: int, due: int, seconds: Callable[[int], float]
    ) -> DraftBudget:
        widest = _MAX_WIDTH if rows == 1 else _MAX_BATCHED_WIDTH
        runner = None if job in self._barred else self._runner
        return DraftBudget(
            verifying=lambda count: seconds(max(due, _due(job) + count)),
            stepping=seconds,
            max_tokens=widest - _due(job),
            guesses=self._engine.draft_tokens,
            model=runner.costs_for(job, rows) if runner else None,
        )

    def _propose(
        self, budgets: dict[Job, DraftBudget]
    ) -> tuple[dict[Job, list[DraftToken]], set[Job], float]:
        """The drafts, the jobs that asked the draft model, and the seconds that its passes cost.

        Drafts grow in step, so that their rows share those passes.
        """
        drafters = {job: job.forward.speculate(it) for job, it in budgets.items()}  # type: ignore[misc]
        answers: dict[Job, LogitsResult | None] = dict.fromkeys(drafters)
        proposals, asked, spent = {}, set(), 0.0
        while answers:
            requests = {}
            for job, answer in answers.items():
                try:
                    request = drafters[job].send(answer)
                except StopIteration as stop:
                    proposals[job] = stop.value
                except OutlinesMLXError:  # If it matters, the real path meets it.
                    continue
                else:
                    asked.add(job)
                    if not _is_ahead(job):
                        requests[job] = request
            answers = self._runner.answer(requests) if self._runner and requests else {}
            spent += max((it.seconds for job in requests if (it := budgets[job].model)), default=0)
        return proposals, asked, spent


def _due(job: Job) -> int:
    """How many tokens it feeds anyway, a prompt aside: one for each query."""
    return len(job.forward.queries)


def _is_ahead(job: Job) -> bool:
    """Whether the pass for its request has been launched already. A draft waits for the next."""
    return job.row.is_ahead and _due(job) == 1


def _best_width(
    proposals: dict[Job, list[DraftToken]],
    rows: int,
    due: int,
    seconds: Callable[[int], float],
    spent: float,
) -> int:
    """Every row pays for the widest draft, so the savings count by their mean over all rows."""

    @functools.cache
    def speedup(width: int) -> float:
        fed = (each for job, own in proposals.items() for each in own[: max(0, width - _due(job))])
        saved = sum(each.saving for each in fed) / rows
        return (seconds(due) + saved) / (seconds(width) + spent)

    widest = max((_due(job) + len(own) for job, own in proposals.items()), default=due)
    best = max(range(due, max(due, widest) + 1), key=speedup)
    return best if speedup(best) > MIN_SPEEDUP * speedup(due) else due
