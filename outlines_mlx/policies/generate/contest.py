"""A decision between a few texts, by the likelihood of each whole."""

import functools
import math
from collections.abc import Callable, Mapping

from ...engine.protocol import Move, Policy, Reading
from ...results import Candidate, Ranking
from ...results.logspace import log_sum, softmax
from ...tokens.speller import Speller
from ..path_tree import Path, PathTree
from ..task import Task


class Contest:
    """`paths` has, for each option, the ways to spell it after `tokens`."""

    def __init__(self, task: Task, tokens: list[int], paths: Mapping[str, list[Path]]) -> None:
        self._task, self._paths = task, paths
        every = [path for each in paths.values() for path in each]
        self._tree = PathTree(task, every, may_end=False)
        self._nodes = sorted({node for path in every for node in self._tree.unread(path, False)})
        # The last token is left to the branches, so that the trunk never has to step back.
        self.move: Move = self._tree.move(tokens[:-1], self._nodes, stem=(tokens[-1],))
        self.fits = all(paths.values()) and task.room(len(tokens) + self._tree.depth) >= 0

    def run(self) -> Policy[dict[str, float]]:
        """Each option's log-probability."""
        spellings = self.absorb((yield self.move))
        return {option: log_sum(each.values()) for option, each in spellings.items()}

    def absorb(self, readings: list[Reading]) -> dict[str, dict[Path, float]]:
        """Takes the readings of `move`, and gives the log-probability of each path."""
        self._tree.absorb(self._nodes, readings[: len(self._nodes)])
        return {
            option: {path: self._tree.logprob(path, False) for path in paths}
            for option, paths in self._paths.items()
        }

    def ranking(self, logprobs: Mapping[str, float], parse: Callable[[str], object]) -> Ranking:
        """An option that has no paths stands for itself."""
        candidates = []
        shares = softmax(list(logprobs.values()))
        for (text, logprob), share in zip(logprobs.items(), shares, strict=True):
            value: object = text
            speller = Speller()
            if paths := self._paths.get(text):
                likeliest = max(paths, key=functools.partial(self._tree.logprob, end=False))
                value, speller = parse(text), self._tree.spell(likeliest, skip=0)
            completion = self._task.completion(speller, None, _value=value)
            candidates.append(Candidate(value, text, logprob, logprob, share, completion))
        coverage = min(1.0, math.exp(log_sum(logprobs.values())))
        return Ranking(tuple(sorted(candidates, key=lambda it: -it.score)), coverage, exact=True)
