"""A job's summary. It is always counted from rows as stored, so resuming cannot change it."""

import math
from collections import defaultdict
from typing import Any

from .formats import Stored
from .tasks import Task


class Tally:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._totals: defaultdict[str, float] = defaultdict(int)
        self.rows = self.failed = 0
        self.first_failure: Stored | None = None

    def add(self, stored: Stored) -> None:
        self.rows += 1
        if stored.error is not None:
            self.failed += 1
            self.first_failure = self.first_failure or stored
            return
        for name, amount in self._task.amounts(stored.cells).items():
            self._totals[name] += amount

    def summary(self) -> dict[str, Any]:
        """Strict JSON: a figure that is not finite is None."""
        figures = {"rows": self.rows, "failed": self.failed, **self._task.figures(self._totals)}
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in figures.items()
        }
