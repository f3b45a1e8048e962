"""A row: what one sequence has in the KV cache, and what its move still has to feed."""

from __future__ import annotations

from collections import deque

from ..tokens.vocabulary import shared_length
from .kv.caches import Cache, Pick
from .layout import RowInput
from .protocol import Draft, ForwardRequest, LogitsQuery
from .tree import Tree

# A read, and its place among the readings that the policy is waiting for.
Asked = tuple[int, LogitsQuery]
# A new cache has this many slots to spare, if the row may need them.
_SPARE_SLOTS = 64


class Row:
    def __init__(self) -> None:
        self.cache: Cache | None = None
        self.lane = 0
        # Slot by slot: the trunk, then the nodes of the tree. The first `filled` are in the cache,
        # which can step back as far as `min_rewind_len`.
        self.tokens: list[int] = []
        self.trunk = self.filled = self.min_rewind_len = 0
        self.reads: deque[tuple[int, Asked]] = deque()  # By the slot whose logits they read.
        self.branch_reads: deque[Asked] = deque()
        self.is_prefilled = False
        self.waited = 0  # Passes, since it was last in one.
        # It waits for this row to reach this length, and then starts from a copy of it.
        self.leader: tuple[Row, int] | None = None
        # Lengths at which the row goes into the prefix cache. No pass may run past a stop.
        self.checkpoints: list[int] = []
        self.stops: list[int] = []
        # Running ahead: whether its move allows it; the index of its next token among those that
        # are being drawn; and whether that token has been fed before any read has asked for it.
        self.may_run_ahead = False
        self.drawn: int | None = None
        self.is_ahead = False
        self._given = 0  # How many of `tokens` the last move named, as against drafted or drew.
        self._reserve = self._keep = self._nodes_at_once = 0
        self._tree = Tree(0)
        self._is_mid_move = False

    @property
    def pick(self) -> Pick:
        return Pick(self.cache, self.lane, self.filled)

    @property
    def room(self) -> int:
        return len(self.tokens) + min(self._reserve, _SPARE_SLOTS)

    @property
    def reusable(self) -> int:
        """How much of the trunk could come from elsewhere: logits are never cached."""
        return min(self.reads[0][0], self.trunk) if self.reads else self.trunk

    @property
    def pending(self) -> int:
        """How many tokens the next pass could feed."""
        if self.drawn is not None:
            return 1
        if self.stops:
            return min(self.stops) - self.filled
        return len(self.tokens) - self.filled

    def plan(self, move: ForwardRequest, draft: Draft | None) -> None:
        """Keep what the cache has of `move`, and queue the rest."""
        drafted, reads = (draft.tokens, move.reads + draft.reads) if draft else ([], move.reads)
        trunk = min(len(move.tokens) + len(drafted), max(read.at for read in reads))
        self.reads = deque(
            (each[1].at - 1, each) for each in enumerate(reads) if each[1].at <= trunk
        )
        branched = [each for each in enumerate(reads) if each[1].at > trunk]
        self.branch_reads = deque(sorted(branched, key=lambda each: (each[1].branch, each[1].at)))
        self.may_run_ahead = move.runs_ahead and not draft
        self._is_mid_move, self._keep, self._reserve = False, move.keep, move.reserve
        self._nodes_at_once = move.nodes_at_once

        known = min(move.unchanged, self._given, trunk)
        rest = (move.tokens[known:] + drafted)[: trunk - known]
        shared = known + shared_length(self.tokens[known : self.trunk], rest)
        self._given = min(len(move.tokens), trunk)
        is_same_trunk = shared == trunk == self.trunk <= self.filled
        if is_same_trunk and not self.reads and len(self._tree) <= move.keep:
            return
        self.tokens[known:] = rest
        self.trunk, self._tree, self.stops = trunk, Tree(trunk), []
        self.checkpoints = [length for length in self.checkpoints if length <= shared]
        # The logits of a token that was fed ahead are still there to be read.
        has_logits = self.is_ahead and self.reusable == self.filled - 1
        self.filled = min(self.filled, shared, self.reusable + has_logits)
        if self.filled < self.min_rewind_len:
            self.filled, self.checkpoints = 0, []

    def start_from(self, cache: Cache | None, lane: int, filled: int, min_rewind_len: int) -> None:
        """Take the first `filled` slots from a frozen cache."""
        self.cache, self.lane, self.filled, self.min_rewind_len = (
            cache,
            lane,
            filled,
            min_rewind_len,
        )
        self.is_prefilled = False
        self.checkpoints = [length for length in self.checkpoints if length > filled]
        self.stops = [length for length in self.stops if length > filled]

    def feed(self, count: int) -> tuple[RowInput, list[int]]:
        """Count the next tokens as fed. Also returns those of their slots that may be read."""
        first = self.filled
        self.filled += count
        self.is_ahead = self.drawn is not None
        if self.drawn is not None:
            self.tokens.append(~self.drawn)  # Until the token is known.
            self.trunk += 1
            self.drawn, slots = None, [first]
        else:
            slots = []
            for slot, _ in self.reads:
                if slot >= self.filled:
                    break
                slots.append(slot)
        self.is_prefilled |= self.filled == len(self.tokens)
        fed = self.tokens[first : self.filled]
        return RowInput(first, fed, self.trunk, self._tree.parents, self.tokens), slots

    def take_reads(self) -> list[tuple[int, Asked]]:
        """The reads on the tokens that have been fed."""
        self.is_ahead, taken = False, []
        while self.reads and self.reads[0][0] < self.filled:
            taken.append(self.reads.popleft())
        return taken

    def grow_tree(self) -> None:
        """Queue nodes for the next branch reads. Shared beginnings get one node."""
        if self._is_mid_move and len(self._tree) > self._keep:
            self._prune()
        self._is_mid_move = True
        first_new, reads = len(self.tokens), []
        while self.branch_reads and len(self.tokens) - first_new < self._nodes_at_once:
            branch = self._next_branch()
            known, slot = self._tree.follow(branch)
            if known == len(branch) and slot < first_new:  # Its logits are gone: feed it again.
                known, slot = self._tree.follow(branch[:-1])
            for token in branch[known:]:
                self.tokens.append(token)
                slot = self._tree.add(slot, token)
            reads.append((slot, self.branch_reads.popleft()))
        self.reads += sorted(reads, key=lambda read: read[0])

    def _prune(self) -> None:
        """Reads come in sorted order, so all that the rest share with the tree is one path.

        It is kept, unless feeding it again is less than the finished nodes among which it lies.
        """
        known, slot = self._tree.follow(self._next_branch())
        self.filled = slot + 1 if slot + 1 - self.trunk <= 2 * known else self.trunk
        del self.tokens[self.filled :]
        self._tree.cut(self.filled)

    def fork_branch(self) -> Row:
        """Without trees: a row for the next branch and the reads along it. This one is frozen."""
        child = Row()
        child.start_from(self.cache, self.lane, self.filled, self.min_rewind_len)
        branch: tuple[int, ...] = ()
        while self.branch_reads and (longer := self._next_branch())[: len(branch)] == branch:
            branch = longer
            child.reads.append((self.trunk + len(branch) - 1, self.branch_reads.popleft()))
        child.tokens = [*self.tokens, *branch]
        child.trunk = len(child.tokens)
        return child

    def _next_branch(self) -> tuple[int, ...]:
        _, read = self.branch_reads[0]
        return read.branch[: read.at - self.trunk]
