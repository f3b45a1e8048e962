"""Running rows through the model: each rank its own, and all of them back in order."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .ranks import Ranks
from .source import Entry
from .tasks import Item, Result, Task

# Rows in memory at once: many batches, so that the last and half-empty one costs little.
_CHUNK = 512
# Rows that a rank finishes between two exchanges. A kill loses at most these.
_ROUND = 16


def outcomes(
    task: Task, entries: Iterable[Entry], known: Callable[[int], Result | None] = lambda _: None
) -> Iterator[tuple[Entry, Result | Exception]]:
    """Each entry with its result or error. `known` gives results that need no model, by row."""
    remaining = iter(entries)
    while chunk := list(itertools.islice(remaining, _CHUNK)):
        steps = [known(entry.number) or entry.item for entry in chunk]
        answers = task.run([step for step in steps if isinstance(step, Item)])
        for entry, step in zip(chunk, steps, strict=True):
            yield entry, next(answers) if isinstance(step, Item) else step


def in_order(ranks: Ranks, numbers: Iterable[int], own: Iterator[Any]) -> Iterator[Any]:
    """The JSON data of all the rows in `numbers`, given that of those which this rank owns."""
    remaining = iter(numbers)
    size = 1 if ranks.size == 1 else _ROUND * ranks.size
    while turn := list(itertools.islice(remaining, size)):
        mine = list(itertools.islice(own, sum(map(ranks.owns, turn))))
        parts = [iter(part) for part in ranks.gather(mine)]
        for number in turn:
            yield next(parts[number % ranks.size])
