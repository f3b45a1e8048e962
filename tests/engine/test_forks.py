"""A policy hands parts of its work to jobs of their own, which share passes."""

import asyncio
import functools

import pytest
import tiny

from outlines_mlx.engine.protocol import ForwardRequest, LogitsQuery
from outlines_mlx.engine.scheduler import Scheduler

TEXTS = [[5, 6, 7, token] for token in range(10, 16)]


def part(tokens, progress):
    if not tokens:
        raise ValueError("no tokens")
    (result,) = yield ForwardRequest(tokens, [LogitsQuery(len(tokens), tokens=(9,))])
    return result.logprob(9)


def whole(texts, progress):
    """It has a row before it forks, and another afterwards."""
    first = yield from part(texts[0], progress)
    forks = [functools.partial(part, each) for each in texts[1:-1]]
    middle = yield ForwardRequest([], [], forks=forks)
    return [first, *middle, (yield from part(texts[-1], progress))]


def test_forked_equals_one_by_one(model):
    scheduler = Scheduler(model._engine)
    job = scheduler.add(functools.partial(whole, TEXTS))
    while not job.done:
        scheduler.step()
    expected = [tiny.reference_logprobs(model, each)[-1, 9] for each in TEXTS]
    assert job.result == pytest.approx(expected, abs=1e-4)
    assert job.progress.forward_passes == 3 and not len(scheduler)

    async def on_the_worker():
        return await model._worker.results([functools.partial(whole, TEXTS)] * 2)

    assert asyncio.run(on_the_worker()) == [pytest.approx(expected, abs=1e-4)] * 2


def test_a_failed_fork_fails_its_parent_alone(model):
    scheduler = Scheduler(model._engine)
    failing = scheduler.add(functools.partial(whole, [*TEXTS[:2], [], *TEXTS[2:]]))
    other = scheduler.add(functools.partial(whole, TEXTS))
    while len(scheduler):
        scheduler.step()
    assert str(failing.error) == "no tokens" and len(other.result) == len(TEXTS)


def test_cancelling_a_job_cancels_its_forks(model):
    scheduler = Scheduler(model._engine)
    job = scheduler.add(functools.partial(whole, TEXTS))
    while not job.forks:
        scheduler.step()
    scheduler.cancel(job)
    assert not len(scheduler)
