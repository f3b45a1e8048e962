"""Whether the KV caches of some jobs fit in the memory that a batch may take."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..tokens.vocabulary import shared_length
from . import packing
from .engine import Engine
from .jobs import Job
from .protocol import ForwardRequest

# Few outputs reach `max_tokens`, so a job is admitted with room for this many more at most.
# If memory runs short after all, the youngest job waits, and is prefilled again later.
EXPECTED_OUTPUT = 256
# A tree that is kept grows and shrinks from one request to the next, by about this share. Without
# room for that, the youngest job would be admitted, prefilled and preempted over and over.
_TREE_GROWTH = 0.25


def fits(engine: Engine, jobs: Sequence[Job], output: int = 0, as_copies: bool = False) -> bool:
    """With `output` more tokens each. A shared prefix counts once, unless `as_copies`."""
    by_prefix: dict[int, list[int]] = defaultdict(list)
    for job in jobs:
        borrowed = 0 if as_copies else job.row.borrowed
        by_prefix[borrowed].append(_slots(job.forward, output) - borrowed)
    prefixes = set() if as_copies else {job.row.prefix for job in jobs}
    room = engine.batch_bytes - sum(engine.row_bytes(each.length) for each in prefixes if each)

    def fit_as(caches: Iterable[list[int]]) -> bool:
        """The rows of a cache are padded to its longest."""
        return sum(len(lengths) * engine.row_bytes(max(lengths)) for lengths in caches) <= room

    cost = engine.limits.pass_cost_in_slots
    return fit_as(by_prefix.values()) or fit_as(
        cache for lengths in by_prefix.values() for cache in packing.split(lengths, int, cost)
    )


def admits(engine: Engine, running: Sequence[Job], job: Job) -> bool:
    """Whether there is room for `job`, which may mostly be a prefix that a running job has."""
    if fits(engine, [*running, job], EXPECTED_OUTPUT):
        return True
    if engine.profile.shares_prefixes:
        tokens = job.forward.tokens[: job.forward.queries[0].at - 1]
        shared = max(shared_length(tokens, other.forward.tokens) for other in running)
        job.row.borrowed = shared if 2 * shared >= len(job.forward.tokens) else 0
    return fits(engine, [*running, job], EXPECTED_OUTPUT)


def _slots(forward: ForwardRequest, output: int) -> int:
    """The KV slots of a request: with all that it reserves for branches, or `output` of it."""
    if forward.queries[-1].at <= len(forward.tokens):
        return len(forward.tokens) + min(forward.reserve, output)
    growth = int(_TREE_GROWTH * forward.keep) if output else 0
    return len(forward.tokens) + forward.reserve + growth
