"""Scoring candidates after one context, in a trie, so that a shared prefix is fed once."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from ..engine.protocol import NODES_AT_ONCE, ForwardRequest, LogitsQuery, LogitsResult, Policy
from ..results import Candidate, Ranking
from ..results.logspace import log_sum, softmax
from ..tokens.speller import Speller
from .context import RequestContext

Path = tuple[int, ...]
Key = TypeVar("Key", bound=Hashable)
# A short source has hundreds of quotes, whose tokens would make a stored row half a megabyte.
_MOST_WITH_TOKENS = 16


class _Node(NamedTuple):
    """The first `depth` tokens of `path`. The legal tokens there are those that stay on a path."""

    path: Path
    depth: int
    legal: dict[int, int | None]  # To the node that the token leads to, if any.


class CandidateScorer(Generic[Key]):
    """`paths` has each candidate's spellings. Nodes are numbered depth first, from the root's 0.

    With `may_end`, an end token is legal after a path; with `counts_end`, it is part of the score.
    Otherwise a path that begins another is scored without the share that runs on into that one.
    """

    def __init__(
        self,
        ctx: RequestContext,
        paths: Mapping[Key, Sequence[Path]],
        may_end: bool = False,
        counts_end: bool = False,
    ) -> None:
        self.paths = paths
        self._ctx, self._counts_end = ctx, counts_end
        self._nodes = [_Node((), 0, {})]
        self._nodes_on: dict[Path, list[int]] = {}
        self._results: dict[int, LogitsResult] = {}
        self._pending: list[int] = []
        for path in sorted({path for own in paths.values() for path in own}):
            visited = self._nodes_on[path] = [0]
            for depth, token in enumerate(path, 1):
                legal = self._nodes[visited[-1]].legal
                if (child := legal.get(token)) is None:
                    child = legal[token] = len(self._nodes)
                    self._nodes.append(_Node(path, depth, {}))
                visited.append(child)
            if may_end:
                self._nodes[visited[-1]].legal.update(dict.fromkeys(ctx.vocabulary.end_tokens))
        self._longer = {} if counts_end else _extensions(self._nodes_on)
        self.depth = max(node.depth for node in self._nodes)

    def unscored(self, key: Key) -> list[int]:
        """The nodes that the candidate's score still needs, nearest first."""
        paths = [it for path in self.paths[key] for it in (path, *self._longer.get(path, ()))]
        end = None if self._counts_end else -1
        nodes = (node for path in paths for node in self._nodes_on[path][:end])
        return [node for node in nodes if node not in self._results]

    def nodes_for(self, keys: Iterable[Key]) -> set[int]:
        return {node for key in keys for node in self.unscored(key)}

    def forks(self) -> set[int]:
        """The nodes that several candidates pass. Their tokens tell all candidates apart."""
        passed = Counter(
            node
            for paths in self.paths.values()
            for node in {node for path in paths for node in self._nodes_on[path]}
        )
        return {node for node, count in passed.items() if count > 1 and self._nodes[node].legal}

    def forward(
        self, context: list[int], nodes: Iterable[int] | None = None, stem: Path = (), keep: int = 0
    ) -> ForwardRequest:
        """Ask for `nodes`, or all that are needed, after `context + stem`."""
        self._pending = sorted(self.nodes_for(self.paths) if nodes is None else set(nodes))
        wanted = [self._nodes[node] for node in self._pending]
        start = len(context) + len(stem)
        queries = [
            LogitsQuery(start + depth, stem + path, list(legal)) for path, depth, legal in wanted
        ]
        slots = min(len(self._nodes), max(keep, 2 * self.depth) + NODES_AT_ONCE)
        return ForwardRequest(context, queries, reserve=len(stem) + slots, keep=keep)

    def forward_after(self, tokens: list[int]) -> ForwardRequest:
        """The last token is left to the branches, so that the trunk never has to rewind."""
        return self.forward(tokens[:-1], stem=(tokens[-1],))

    def add_results(self, results: Iterable[LogitsResult]) -> None:
        """Take as many of `results` as the last `forward` asked for."""
        top = self._ctx.options.top_logprobs
        for node, result in zip(self._pending, results, strict=False):
            self._results[node] = result.among(list(self._nodes[node].legal), top)

    def score_all(self, tokens: list[int]) -> Policy[dict[Key, float]]:
        self.add_results((yield self.forward_after(tokens)))
        return self.logprobs()

    def logprobs(self) -> dict[Key, float]:
        return {key: self.logprob(key) for key in self.paths}

    def logprob(self, key: Key) -> float:
        """Of all its spellings. It is an upper bound while any of its nodes is unscored."""
        if self._longer and self.unscored(key):
            return log_sum(map(self._sum_along, self.paths[key]))
        return log_sum(map(self.path_logprob, self.paths[key]))

    def path_logprob(self, path: Path) -> float:
        logprob = self._sum_along(path)
        if path not in self._longer or logprob == -math.inf:
            return logprob
        running_on = log_sum(map(self._sum_along, self._longer[path]))
        # float32 cannot tell a remainder below this from none.
        return logprob + math.log(max(-math.expm1(running_on - logprob), 1e-9))

    def _sum_along(self, path: Path) -> float:
        total, visited = 0.0, self._nodes_on[path]
        for node, token in zip(visited, path, strict=False):
            if not (result := self._results.get(node)):
                return total
            total += result.logprob(token)
        if self._counts_end and visited[-1] in self._results:
            total += self._ctx.end_logprob(self._results[visited[-1]])
        return total

    def result_after(self, path: Path) -> LogitsResult:
        return self._results[self._nodes_on[path][-1]]

    def spell(self, path: Path, skip: int = 0) -> Speller:
        speller = Speller(skip=skip)
        for node, token in zip(self._nodes_on[path], path, strict=False):
            speller.add(self._ctx.describe(token, self._results[node]))
        return speller

    def ranking(
        self: "CandidateScorer[str]", logprobs: Mapping[str, float], parse: Callable[[str], object]
    ) -> Ranking:
        """The best few come with the tokens of their likeliest spelling.

        A candidate that has no paths stands for itself.
        """
        shares = dict(zip(logprobs, softmax(list(logprobs.values())), strict=True))
        candidates = []
        for place, (text, logprob) in enumerate(sorted(logprobs.items(), key=lambda it: -it[1])):
            paths, speller = self.paths.get(text), Speller()
            if paths and place < _MOST_WITH_TOKENS:
                speller = self.spell(max(paths, key=self.path_logprob))
            value = parse(text) if paths else text
            completion = self._ctx.completion(speller, None, _value=value)
            candidates.append(Candidate(value, text, logprob, logprob, shares[text], completion))
        coverage = min(1.0, math.exp(log_sum(logprobs.values())))
        return Ranking(tuple(candidates), coverage, exact=True)


def _extensions(paths: Iterable[Path]) -> dict[Path, list[Path]]:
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
