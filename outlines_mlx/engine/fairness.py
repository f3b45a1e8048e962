"""Fair scheduling between owners, so that a client with many jobs does not starve one with few."""

from collections import Counter
from collections.abc import Mapping, Sequence

from .jobs import Job
from .rows import Row

# Outside a batch, a row waits for about this many passes of others, so that streams do not stall.
_MAX_WAIT = 4


def starved_job(waiting: Sequence[Job], running: Sequence[Job]) -> Job | None:
    """A waiting job whose owner has none running, while another owner has several."""
    if not waiting or waiting[0].owner is None:
        return None
    owners = {job.owner for job in running}
    if len(owners) == len(running):
        return None
    return next((job for job in waiting if job.owner not in owners), None)


def job_to_preempt(running: Sequence[Job]) -> Job:
    """The youngest of the owner that has the most."""
    ((owner, _),) = Counter(job.owner for job in running).most_common(1)
    return next(job for job in reversed(running) if job.owner is owner)


def priority(rows: Sequence[Row]) -> int:
    """Of a pass over `rows`: higher, the longer that any of them has waited."""
    return max(row.waited for row in rows) // _MAX_WAIT


def age(ready: Mapping[Row, Job], scheduled: Sequence[Row], running: Sequence[Job]) -> None:
    """An owner of many jobs is served as one, and then every other owner has its turn."""
    counts = Counter(job.owner for job in running if job.owner is not None)
    bulk = {owner for row in scheduled if counts[owner := ready[row].owner] > 1}
    for row, job in ready.items():
        row.waited = 0 if job.owner in bulk else row.waited + (_MAX_WAIT if bulk else 1)
