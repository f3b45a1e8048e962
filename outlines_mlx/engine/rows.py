"""A row is one sequence: what it has in the KV cache, and what its request still has to feed."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from ..tokens.vocabulary import shared_length
from .kv.caches import Cache, CacheSlice, SharedPrefix
from .kv.tape import Tape, Undo
from .layout import RowInput
from .protocol import Draft, ForwardRequest, HiddenQuery, HiddenResult, LogitsQuery, Query
from .tree import Tree

# A new cache has this many slots to spare, if the row may need them.
_SPARE_SLOTS = 64


class PendingQuery(NamedTuple):
    slot: int  # Of the last token that it reads.
    number: int  # Its place in the request.
    query: Query


class Row:
    def __init__(self) -> None:
        self.cache: Cache | None = None
        self.batch_index = 0
        # Slot by slot: the trunk, which is a plain sequence, and then the nodes of the tree.
        self.tokens: list[int] = []
        self.trunk_len = self.cached_len = self.min_rewind_len = 0
        # What it attends to without a copy of its own, and how many slots it expects that to spare.
        self.prefix: SharedPrefix | None = None
        self.borrowed = 0
        self.started_at = 0  # How many slots it last took over from another cache.
        self.is_writing = False  # It samples tokens, so many passes are likely to follow.
        # If set, its passes end after this layer, and its cache is of no use to deeper rows.
        self.exit_layer: int | None = None
        self.queries: deque[PendingQuery] = deque()  # By slot.
        self.branch_queries: deque[tuple[int, Query]] = deque()  # Not yet in the tree.
        # The first slot whose hidden states are read, and what earlier chunks gave each query.
        self.pool_start: int | None = None
        self.pooled: dict[int, HiddenResult] = {}
        self.is_prefilled = False
        self.waited = 0  # Passes, since it was last in one.
        # It waits for this row to reach this length, and then starts from a copy of its cache.
        self.leader: tuple[Row, int] | None = None
        # Lengths at which the row goes into the prefix cache. No pass may run past a stop.
        self.checkpoints: list[int] = []
        self.stops: list[int] = []
        # Running ahead: whether its request allows it; the index of its next token among those
        # being sampled; and whether that token has been fed before any query has asked for it.
        self.may_run_ahead = False
        self.sampled: int | None = None
        self.is_ahead = False
        # On a recurrent network, the passes since its first guess. They let it step back.
        self.undos: list[Undo] = []
        self._first_guess: int | None = None
        self._given = 0  # How many of `tokens` the last request named, and were not speculative.
        self._reserve = self._keep = self._nodes_at_once = 0
        self._tree = Tree(0)
        self._is_mid_request = False

    @property
    def cache_slice(self) -> CacheSlice:
        return CacheSlice(self.cache, self.batch_index, self.cached_len)

    @property
    def room(self) -> int:
        return len(self.tokens) + min(self._reserve, _SPARE_SLOTS)

    @property
    def reusable(self) -> int:
        """How much of the trunk could come from a cache, which has no logits or hidden states."""
        length = min(self.queries[0].slot, self.trunk_len) if self.queries else self.trunk_len
        return length if self.pool_start is None else min(length, self.pool_start)

    @property
    def pending(self) -> int:
        """How many tokens the next pass could feed."""
        if self.sampled is not None:
            return 1
        if self.stops:
            return min(self.stops) - self.cached_len
        return len(self.tokens) - self.cached_len

    def is_left_by(self, forward: ForwardRequest) -> bool:
        """Whether `forward` has another context than the last request, and not a longer one."""
        # A request with branches may leave the last token to those.
        kept = min(self._given, self._first_guess or self._given) - 1
        return forward.unchanged < kept and forward.tokens[:kept] != self.tokens[:kept]

    def attend_to(self, prefix: SharedPrefix | None) -> None:
        self.prefix, self.borrowed = prefix, prefix.length if prefix else 0

    def plan(self, forward: ForwardRequest, draft: Draft | None) -> None:
        """Keep what the cache has of `forward`, and queue the rest."""
        drafted, draft_queries = draft or ([], [])
        queries = [*forward.queries, *draft_queries]
        trunk_len = min(len(forward.tokens) + len(drafted), max(query.at for query in queries))
        self._queue(queries, trunk_len)
        self.may_run_ahead = forward.runs_ahead and not draft
        self._is_mid_request, self._keep, self._reserve = False, forward.keep, forward.reserve
        self._nodes_at_once = forward.nodes_at_once
        certain = len(forward.tokens) - forward.tentative
        self._first_guess = certain if certain < trunk_len else None
        self.is_writing |= any(getattr(query, "sampling", None) for query in queries[-1:])

        known = min(forward.unchanged, self._given, trunk_len)
        rest = (forward.tokens[known:] + drafted)[: trunk_len - known]
        shared = known + shared_length(self.tokens[known : self.trunk_len], rest)
        self._given = min(len(forward.tokens), trunk_len)
        is_same_trunk = shared == trunk_len == self.trunk_len <= self.cached_len
        if is_same_trunk and not self.queries and len(self._tree) <= forward.keep:
            return
        self.tokens[known:] = rest
        self.trunk_len, self._tree, self.stops = trunk_len, Tree(trunk_len), []
        self.checkpoints = [length for length in self.checkpoints if length <= shared]
        # The logits of a token that was fed ahead are still there to be read.
        if self.is_ahead and self.reusable == self.cached_len - 1:
            self.cached_len = min(self.cached_len, shared)
        else:
            self.cached_len = min(self.cached_len, shared, self.reusable)
        self.undos = [undo for undo in self.undos if undo.cached_len <= self.cached_len]
        if self.cached_len < self.min_rewind_len and not self.undos:
            self.cached_len, self.checkpoints = 0, []
        if self.cached_len < self.borrowed:
            self.attend_to(None)

    def _queue(self, queries: list[Query], trunk_len: int) -> None:
        numbered = list(enumerate(queries))
        self.queries = deque(
            PendingQuery(it.at - 1, number, it) for number, it in numbered if it.at <= trunk_len
        )
        branched = [each for each in numbered if each[1].at > trunk_len]
        self.branch_queries = deque(sorted(branched, key=lambda each: (each[1].branch, each[1].at)))

        exit_layer, self.pool_start, self.pooled = None, None, {}
        if hidden := [query for query in queries if isinstance(query, HiddenQuery)]:
            self.pool_start = min(query.at - query.span for query in hidden)
            self.is_ahead = False  # That pass pooled nothing.
            if len(hidden) == len(queries):
                exit_layer = max(feature.layer for query in hidden for feature in query.features)
        if exit_layer != self.exit_layer:
            self.exit_layer, self.cached_len, self.checkpoints = exit_layer, 0, []

    def start_from(self, source: CacheSlice, min_rewind_len: int) -> None:
        """Continue from a part of a frozen cache."""
        self.cache, self.batch_index, self.cached_len = source
        self.min_rewind_len, self.started_at = min_rewind_len, self.cached_len
        self.attend_to(self.prefix if self.cached_len else None)
        self.is_prefilled, self.undos = False, []
        self.checkpoints = [length for length in self.checkpoints if length > self.cached_len]
        self.stops = [length for length in self.stops if length > self.cached_len]

    def feed(self, count: int) -> tuple[RowInput, list[int], list[int]]:
        """Count the next tokens as cached.

        Also returns the slots whose logits are needed, and the tokens that are scored there.
        """
        first = self.cached_len
        self.cached_len += count
        self.is_ahead = self.sampled is not None
        slots: list[int] = []
        scored: list[int] = []
        if self.sampled is not None:
            self.tokens.append(~self.sampled)  # A placeholder, until the token is known.
            self.trunk_len += 1
            self.sampled, slots = None, [first]
        for slot, _, query in self.queries:
            if slot >= self.cached_len:
                break
            if isinstance(query, LogitsQuery):
                slots.append(slot)
                scored += query.tokens
        self.is_prefilled |= self.cached_len == len(self.tokens)
        fed = self.tokens[first : self.cached_len]
        known = self.trunk_len, self._tree.parents, self.tokens, self._first_guess
        return RowInput(first, fed, *known), slots, scored

    def keep_undo(self, tape: Tape | None, fed: RowInput) -> None:
        """After a pass, keep the means to take back the guesses that the row now holds."""
        if fed.cached_len == fed.settled:
            self.undos = []
        if tape and fed.has_guesses:
            self.undos.append(Undo(tape, self.batch_index, fed.cached_len))

    def take_queries(self) -> list[PendingQuery]:
        """The queries whose tokens have all been fed."""
        self.is_ahead, taken = False, []
        while self.queries and self.queries[0].slot < self.cached_len:
            taken.append(self.queries.popleft())
        return taken

    def grow_tree(self) -> None:
        """Add the nodes for the next branch queries. Branches share the nodes of their prefix."""
        if self._is_mid_request and len(self._tree) > self._keep:
            self._prune()
        self._is_mid_request = True
        first_new, added = len(self.tokens), []
        while self.branch_queries and len(self.tokens) - first_new < self._nodes_at_once:
            branch = self._next_branch()
            known, slot = self._tree.follow(branch)
            if known == len(branch) and slot < first_new:  # Its logits are gone: feed it again.
                known, slot = self._tree.follow(branch[:-1])
            for token in branch[known:]:
                self.tokens.append(token)
                slot = self._tree.add(slot, token)
            added.append(PendingQuery(slot, *self.branch_queries.popleft()))
        self.queries += sorted(added)

    def _prune(self) -> None:
        """Branches come in sorted order, so all that the rest share with the tree is one path.

        It is kept, unless feeding it again is less than the finished nodes among which it lies.
        """
        known, slot = self._tree.follow(self._next_branch())
        self.cached_len = slot + 1 if slot + 1 - self.trunk_len <= 2 * known else self.trunk_len
        del self.tokens[self.cached_len :]
        self._tree.cut(self.cached_len)

    def fork_branch(self) -> Row:
        """Without tree attention: a row for the next branch and its queries. This one is frozen."""
        child = Row()
        child.prefix = self.prefix
        child.start_from(self.cache_slice, self.min_rewind_len)
        child.exit_layer = self.exit_layer
        branch: tuple[int, ...] = ()
        while self.branch_queries and (longer := self._next_branch())[: len(branch)] == branch:
            branch, slot = longer, self.trunk_len + len(longer) - 1
            child.queries.append(PendingQuery(slot, *self.branch_queries.popleft()))
        child.tokens = [*self.tokens, *branch]
        child.trunk_len = len(child.tokens)
        if self.pool_start is not None:
            child.pool_start = child.queries[0].slot
        return child

    def _next_branch(self) -> tuple[int, ...]:
        _, query = self.branch_queries[0]
        return query.branch[: query.at - self.trunk_len]
