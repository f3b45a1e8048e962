"""A bound on the work for one schema, whose keywords can multiply it in too many ways to count."""

import time

from ... import limits


class Deadline:
    """Counts the processor time of this thread alone, so a busy machine refuses no more schemas."""

    def __init__(self) -> None:
        self._start = time.thread_time()

    @property
    def spent(self) -> float:
        return time.thread_time() - self._start

    def check(self) -> None:
        limits.SCHEMA_SECONDS.check(self.spent)
