"""The k likeliest outputs of a language, by best-first search over canonical tokenisations."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

from ..constraints import walks
from ..constraints.constraint import Language, State, Violation
from ..engine.protocol import NODES_AT_ONCE, NODES_KEPT, ForwardRequest, LogitsQuery, Policy
from ..errors import ConstraintError
from ..results import Candidate, Ranking
from ..tokens.speller import Speller
from ..tokens.vocabulary import BYTES, Vocabulary
from .context import RequestContext
from .generate import think
from .healing import healed_start
from .rank import rank
from .scorer import Path

_SMALL_LANGUAGE = 256  # strings
_NODES_PER_PASS = 12
_FIRST_CHILDREN = 16


def search(ctx: RequestContext, language: Language, k: int) -> Policy[Ranking]:
    ctx = yield from think(ctx)
    language = yield from ctx.held(language)
    if choices := _all_strings(ctx, language):
        options = dataclasses.replace(ctx.options, end=True)
        ctx = dataclasses.replace(ctx, options=options)
        ranking = yield from rank(ctx, dataclasses.replace(language, choices=choices), k)
        candidates = (dataclasses.replace(each, probability=None) for each in ranking)
        return dataclasses.replace(ranking, candidates=tuple(candidates))
    return (yield from _Search(ctx, language, k).run())


def _all_strings(ctx: RequestContext, language: Language) -> dict[str, Any]:
    """A small language is ranked outright, which is quicker and always exact."""
    strings = [text.encode() for text in language.choices]
    try:
        strings = (
            strings or walks.list_strings(language.grammar.start(BYTES), _SMALL_LANGUAGE) or []
        )
    except ConstraintError:  # The grammar names tokens.
        return {}
    vocabulary, choices = ctx.vocabulary, {}
    for data in strings:
        tokens = vocabulary.encode(data)
        if len(tokens) > _max_tokens(ctx):
            return {}
        try:
            if vocabulary.decode(tokens) == data:
                choices[data.decode()] = language.parse(data.decode())
        except Violation:
            continue
    return choices


def _max_tokens(ctx: RequestContext) -> float:
    return min(ctx.options.max_tokens, ctx.room(len(ctx.prompt.tokens)))


@dataclass(order=True)
class _Node:
    """Stands for the outputs that start with `path` and go on with none of the tokens `taken`."""

    cost: float  # Minus an upper bound on their log-probabilities.
    path: Path
    logprob: float = field(compare=False)
    # The state before the last token, shared between siblings; after it, if anything is `taken`.
    state: State = field(compare=False)
    taken: frozenset[int] = field(compare=False, default=frozenset())


class _Search:
    def __init__(self, ctx: RequestContext, language: Language, k: int) -> None:
        self._ctx, self._language, self._k = ctx, language, k
        self._start = start = healed_start(ctx, language.grammar)
        self._overlap = len(ctx.vocabulary.decode(start.echo))
        # The last prompt token starts every branch, so that the root can be queried more than once.
        self._trunk, self._stem = start.context[:-1], tuple(start.context[-1:])
        self._frontier = [_Node(0.0, (), 0.0, start.state)]
        self._found: list[tuple[float, Path, Any]] = []
        self._best_cut_short = -math.inf

    @property
    def _threshold(self) -> float:
        return self._found[-1][0] if len(self._found) == self._k else -math.inf

    def run(self) -> Policy[Ranking]:
        budget = self._ctx.options.budget
        newest: list[_Node] = []
        while budget > 0:
            # Beam search until k outputs set a threshold: best-first alone might finish none.
            is_beam = len(self._found) < self._k
            width = min(_NODES_PER_PASS, budget, max(1, budget // 64) if is_beam else budget)
            nodes = self._take(newest, width) if is_beam else []
            for node in newest:
                heapq.heappush(self._frontier, node)
            if not (nodes := nodes or self._take(self._frontier, width)):
                break
            budget -= len(nodes)
            newest = yield from self._expand(nodes)
        else:
            self._frontier = sorted(self._frontier + newest)

        if not self._found:
            raise ConstraintError(
                "the search finished no valid output; raise its budget or max_tokens"
            )
        exact = not self._take(self._frontier, 1) and self._best_cut_short <= self._threshold
        candidates = yield from self._describe()
        coverage = min(1.0, sum(math.exp(each.logprob) for each in candidates))
        return Ranking(tuple(candidates), coverage, exact)

    def _take(self, heap: list[_Node], count: int) -> list[tuple[_Node, Path]]:
        """Pop the best nodes that can still matter, each with its forced tokens appended."""
        taken: list[tuple[_Node, Path]] = []
        while heap and len(taken) < count and -heap[0].cost > self._threshold:
            node = heapq.heappop(heap)
            path, state = node.path, node.state
            if not node.taken:
                state = state.fork()
                for token in path[-1:]:
                    state.advance(token)
                while not self._is_too_long(path):
                    if (forced := state.forced_token()) is None:
                        break
                    state.advance(forced)
                    path += (forced,)
            if not _may_be_canonical(self._ctx.vocabulary, path):
                continue
            if self._is_too_long(path):
                self._best_cut_short = max(self._best_cut_short, -node.cost)
                continue
            taken.append((dataclasses.replace(node, state=state), path))
        return taken

    def _is_too_long(self, path: Path) -> bool:
        length = len(path) - self._start.echoed(path)
        room = self._ctx.room(len(self._start.context) + len(path))
        return length > self._ctx.options.max_tokens or room < 0

    def _expand(self, nodes: list[tuple[_Node, Path]]) -> Policy[list[_Node]]:
        ends, queries = self._ctx.vocabulary.end_tokens, []
        for node, path in nodes:
            queries += [self._query(path[:n], (path[n],)) for n in range(len(node.path), len(path))]
            top = max(_FIRST_CHILDREN, 4 * len(node.taken))
            queries.append(self._query(path, ends, node.state, top))
        results = iter((yield self._forward(queries)))

        children = []
        for node, path in nodes:
            logprob = node.logprob + sum(next(results).logprob(t) for t in path[len(node.path) :])
            result = next(results)
            if node.state.accepting() and not node.taken:
                self._finish(path, logprob + self._ctx.end_logprob(result))
            for token in result.top:
                if token not in ends and token not in node.taken:
                    total = logprob + result.logprob(token)
                    children.append(_Node(-total, (*path, token), total, node.state))
            if len(result.top) > len(node.taken) and len(result.top) < result.legal_count:
                cost = -(logprob + result.logprob(result.top[-1]))
                taken = node.taken.union(result.top)
                heapq.heappush(self._frontier, _Node(cost, path, logprob, node.state, taken))
        return sorted(children)

    def _forward(self, queries: list[LogitsQuery]) -> ForwardRequest:
        """The tree must hold the paths of a few passes, or each pass would feed them anew."""
        depth = max(len(query.branch) for query in queries)
        keep = min(NODES_KEPT + 2 * _NODES_PER_PASS * depth, 8 * NODES_KEPT + 2 * depth)
        return ForwardRequest(self._trunk, queries, reserve=keep + NODES_AT_ONCE, keep=keep)

    def _query(
        self, path: Path, tokens: Path, state: State | None = None, top: int = 0
    ) -> LogitsQuery:
        at = len(self._start.context) + len(path)
        return LogitsQuery(at, self._stem + path, tokens, state.mask if state else None, top)

    def _finish(self, path: Path, logprob: float) -> None:
        data = self._ctx.vocabulary.decode(path)[self._overlap :]
        if logprob > self._threshold and _is_canonical(self._ctx.vocabulary, path):
            try:
                self._found.append((logprob, path, self._language.parse(data.decode())))
            except Violation:
                return
            self._found = sorted(self._found, key=lambda found: -found[0])[: self._k]

    def _describe(self) -> Policy[list[Candidate]]:
        """Score the winners once more, for the ranks and alternatives that the search skipped."""
        ctx, ends = self._ctx, self._ctx.vocabulary.end_tokens
        named: dict[Path, tuple[State, set[int]]] = {}
        for _, path, _ in self._found:
            state = self._start.state.fork()
            for depth, token in enumerate(path):
                named.setdefault(path[:depth], (state.fork(), set()))[1].add(token)
                state.advance(token)
            named.setdefault(path, (state, set()))[1].update(ends)
        top = ctx.options.top_logprobs
        queries = [
            self._query(node, tuple(tokens), at, top) for node, (at, tokens) in named.items()
        ]
        results = dict(zip(named, (yield self._forward(queries)), strict=True))

        # As in a ranking, what all the winners have of the prompt's own tokens is not counted.
        shared = min(self._start.echoed(path) for _, path, _ in self._found)
        candidates = []
        for _, path, value in self._found:
            speller = Speller(skip=len(ctx.vocabulary.decode(self._start.echo[shared:])))
            for depth, token in enumerate(path[shared:], shared):
                speller.add(ctx.describe(token, results[path[:depth]]))
            end = ctx.describe_end(results[path])
            whole = ctx.completion(speller, end, language=self._language, _value=value)
            candidates.append(
                Candidate(value, whole.text, whole.logprob, whole.logprob, None, whole)
            )
        return sorted(candidates, key=lambda each: -each.score)


def _is_canonical(vocabulary: Vocabulary, path: Path) -> bool:
    runs = itertools.groupby(path, key=vocabulary.control.__contains__)
    texts = [list(run) for is_control, run in runs if not is_control]
    return all(vocabulary.encode(vocabulary.decode(text)) == text for text in texts)


def _may_be_canonical(vocabulary: Vocabulary, path: Path) -> bool:
    """Whether some text that starts like `path` is tokenised like it.

    A prefix of a canonical tokenisation is canonical itself, with two exceptions: how a run of
    whitespace is split depends on what follows it, and so does all of a character cut in two.
    """
    data = vocabulary.decode(path)
    if len(data.decode(errors="ignore").encode()) < len(data) or _is_canonical(vocabulary, path):
        return True
    return data[-1:].isspace() and any(
        vocabulary.encode(data + continuation)[: len(path)] == list(path)
        for continuation in (b"x", b" x", b"1")
    )
