"""Token paths after one context, scored together: each shared beginning is read once."""

from collections.abc import Iterable, Sequence

from ..engine.moves import Move, Read, Reading
from ..text.speller import Speller
from .task import Task

Path = tuple[int, ...]


class PathTree:
    """A node is the path to it. The legal tokens at a node are those that stay on some path."""

    def __init__(self, task: Task, paths: Iterable[Path], may_end: bool = True) -> None:
        self._task = task
        self.readings: dict[Path, Reading] = {}
        self._legal: dict[Path, dict[int, None]] = {}
        for path in paths:
            for depth, token in enumerate(path):
                self._legal.setdefault(path[:depth], {})[token] = None
            if may_end:
                self._legal.setdefault(path, {}).update(dict.fromkeys(task.vocabulary.end_tokens))

    def unread(self, path: Path, end: bool) -> list[Path]:
        nodes = (path[:depth] for depth in range(len(path) + end))
        return [node for node in nodes if node not in self.readings]

    def move(self, context: list[int], nodes: Sequence[Path], stem: Path = ()) -> Move:
        """Read `nodes`, the root first if at all, after `context + stem`."""
        reads = [Read(len(context), stem + node, list(self._legal[node])) for node in nodes]
        return Move(context, reads, reserve=len(stem) + max(map(len, nodes)))

    def absorb(self, nodes: Sequence[Path], readings: Sequence[Reading]) -> None:
        top = self._task.options.top_logprobs
        for node, reading in zip(nodes, readings, strict=True):
            self.readings[node] = reading.among(list(self._legal[node]), top)

    def logprob(self, path: Path, end: bool) -> float:
        """Of as much as has been read, so an upper bound until all has."""
        total = 0.0
        for depth, token in enumerate(path):
            if not (reading := self.readings.get(path[:depth])):
                return total
            total += reading.logprob(token)
        if end and path in self.readings:
            total += self._task.end_logprob(self.readings[path])
        return total

    def spell(self, path: Path, skip: int) -> Speller:
        speller = Speller(skip=skip)
        for depth, token in enumerate(path):
            speller.add(self._task.describe(token, self.readings[path[:depth]]))
        return speller
