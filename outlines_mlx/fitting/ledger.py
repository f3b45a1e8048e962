"""What has been picked, answered and taken back in a labelling, and so which rows are due."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..calibration.checks import Check
from ..calibration.truths import own_value
from .journal import Entry
from .pool import Pool

# By question name. None if the row was skipped.
Truths = Mapping[str, Any] | None
Taught = Mapping[int, Mapping[str, Any]]


class Ledger:
    """It follows from the `events` alone. A text is asked about once, for all its repeats."""

    def __init__(self, pool: Pool, checks: Sequence[Check]) -> None:
        self._pool, self._checks = pool, checks
        first = {pool.place[row]: row for row in pool.candidates}
        self._candidate_of = {row: first[pool.place[row]] for row in pool.teaching}
        self.events: list[Entry] = []
        self.history: list[tuple[int, Truths]] = []
        self.given: dict[int, Truths] = {}
        self._by_text: dict[int, Truths] = {}
        self.picked: dict[int, None] = {}
        # The answers so far, of rows that are asked one question at a time.
        self.begun: dict[int, Mapping[str, Any]] = {}
        # A check keeps the labels that had taught when it fell due, or undoing one would give
        # another head a try at no risk.
        self.made: dict[Check, Taught] = {}

    def record(self, event: Entry) -> None:
        self.events.append(event)
        self.picked |= dict.fromkeys(event.get("picked", ()))
        added = [(row, truths and self.own(truths)) for row, truths in event.get("answers", ())]
        self.history += added
        for row, _ in added:
            self.begun.pop(row, None)
        if "begun" in event:
            self.begun[event["begun"]] = event["so far"]
        if "undone" in event:
            self.history.pop()
            self.given, self._by_text, added = {}, {}, self.history
        for row, truths in added:
            self.given[row] = truths
            if row in self._pool.place:
                self._by_text[self._pool.place[row]] = truths
            if row in self._candidate_of:  # It teaches even if it was not asked for.
                self.picked[self._candidate_of[row]] = None
        if due := list(itertools.takewhile(lambda check: not self.cost(check), self.upcoming)):
            self.made[due[-1]] = self.taught

    def own(self, truths: Mapping[str, Any]) -> dict[str, Any]:
        """Checked, and as the questions' own values."""
        questions = self._pool.reader.task.questions.items()
        return {name: own_value(truths[name], it.kind, it.options) for name, it in questions}

    def is_answered(self, row: int) -> bool:
        return self._pool.place[row] in self._by_text

    def truths(self, row: int) -> Truths:
        return self.given.get(row) or self._by_text.get(self._pool.place[row])

    @property
    def taught(self) -> Taught:
        return {row: truths for row in self.picked if (truths := self.truths(row))}

    @property
    def sample(self) -> list[int]:
        """Up to the first row without an answer, or it might be the easy rows that counted."""
        return list(itertools.takewhile(self.is_answered, self._pool.sample))

    @property
    def upcoming(self) -> Sequence[Check]:
        return self._checks[max(map(self._checks.index, self.made), default=-1) + 1 :]

    def cost(self, check: Check) -> int:
        """How many labels it still takes."""
        answered = sum(map(self.is_answered, self.picked))
        return max(check.teaching - answered, 0) + len(self._unanswered(check))

    def _unanswered(self, check: Check) -> list[int]:
        rows = self._pool.sample[: check.sample]
        return self._pool.distinct(itertools.filterfalse(self.is_answered, rows))

    def wanted(self) -> Iterator[int | None]:
        """Check by check, with both kinds of row in turn. None is one that is yet to be picked."""
        places, seen = self._pool.place, set[int]()
        waiting = [row for row in self.picked if not self.is_answered(row)]
        picks = itertools.chain(waiting, itertools.repeat(None))
        count = len(self.picked) - len(waiting)
        for check in [*self.made, *self.upcoming]:
            teaching = list(itertools.islice(picks, max(check.teaching - count, 0)))
            count += len(teaching)
            sample = [row for row in self._unanswered(check) if places[row] not in seen]
            for row in _interleaved(teaching, sample):
                if row is None:
                    yield None
                elif places[row] not in seen:
                    seen.add(places[row])
                    yield row


def _interleaved(*kinds: Sequence[int | None]) -> list[int | None]:
    turns = [((n + 0.5) / len(rows), row) for rows in kinds for n, row in enumerate(rows)]
    return [row for _, row in sorted(turns, key=lambda turn: turn[0])]
