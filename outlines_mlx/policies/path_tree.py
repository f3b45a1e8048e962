"""Token paths after one context, scored together: each shared beginning is read once."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..engine.protocol import NODES_AT_ONCE, Move, Read, Reading
from ..results.logspace import log_sum
from ..tokens.speller import Speller
from .task import Task

Path = tuple[int, ...]


class _Node(NamedTuple):
    """The first `depth` tokens of `path`. The legal tokens there are those that stay on a path."""

    path: Path
    depth: int
    legal: dict[int, int | None]  # To the node that the token leads to, if any.


class PathTree:
    """Nodes are numbered depth first, from the root's 0."""

    def __init__(self, task: Task, paths: Iterable[Path], may_end: bool = True) -> None:
        self._task = task
        self._nodes = [_Node((), 0, {})]
        self._trails: dict[Path, list[int]] = {}
        self._readings: dict[int, Reading] = {}
        for path in sorted(paths):
            trail = self._trails[path] = [0]
            for depth, token in enumerate(path, 1):
                legal = self._nodes[trail[-1]].legal
                if (child := legal.get(token)) is None:
                    child = legal[token] = len(self._nodes)
                    self._nodes.append(_Node(path, depth, {}))
                trail.append(child)
            if may_end:
                self._nodes[trail[-1]].legal.update(dict.fromkeys(task.vocabulary.end_tokens))
        self.depth = max(node.depth for node in self._nodes)

    def unread(self, path: Path, end: bool) -> list[int]:
        """The nodes that `path` still needs, nearest first."""
        nodes = self._trails[path][: len(path) + end]
        return [node for node in nodes if node not in self._readings]

    def move(
        self, context: list[int], nodes: Sequence[int], stem: Path = (), keep: int = 0
    ) -> Move:
        """Read `nodes`, in ascending order, after `context + stem`."""
        wanted = [self._nodes[node] for node in nodes]
        start = len(context) + len(stem)
        reads = [Read(start + depth, stem + path, list(legal)) for path, depth, legal in wanted]
        slots = min(len(self._nodes), max(keep, 2 * self.depth) + NODES_AT_ONCE)
        return Move(context, reads, reserve=len(stem) + slots, keep=keep)

    def absorb(self, nodes: Sequence[int], readings: Sequence[Reading]) -> None:
        top = self._task.options.top_logprobs
        for node, reading in zip(nodes, readings, strict=True):
            self._readings[node] = reading.among(list(self._nodes[node].legal), top)

    def reading_after(self, path: Path) -> Reading:
        return self._readings[self._trails[path][-1]]

    def logprob(self, path: Path, end: bool) -> float:
        """Of as much as has been read, so an upper bound until all has."""
        total, trail = 0.0, self._trails[path]
        for node, token in zip(trail, path, strict=False):
            if not (reading := self._readings.get(node)):
                return total
            total += reading.logprob(token)
        if end and trail[-1] in self._readings:
            total += self._task.end_logprob(self._readings[trail[-1]])
        return total

    def spell(self, path: Path, skip: int) -> Speller:
        speller = Speller(skip=skip)
        for node, token in zip(self._trails[path], path, strict=False):
            speller.add(self._task.describe(token, self._readings[node]))
        return speller


def extensions(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """For each path that begins others, the nearest of them."""
    longer: dict[Path, list[Path]] = {}
    begun: list[Path] = []
    for path in sorted(paths):
        while begun and path[: len(begun[-1])] != begun[-1]:
            begun.pop()
        if begun:
            longer.setdefault(begun[-1], []).append(path)
        begun.append(path)
    return longer


def less_running_on(logprob: float, of_extensions: Iterable[float]) -> float:
    """The log-probability of a path that does not go on into any of its extensions."""
    if logprob == -math.inf:
        return logprob
    # float32 cannot tell a remainder below this from none.
    return logprob + math.log(max(-math.expm1(log_sum(of_extensions) - logprob), 1e-9))
