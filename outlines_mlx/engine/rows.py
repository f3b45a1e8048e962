"""A row: what one sequence has in the cache, and what its move still has to feed."""

from __future__ import annotations

from collections import deque

from ..text.joining import shared_length
from .caches import Cache
from .layout import Lane
from .moves import NODES_AT_ONCE, Move, Read
from .tree import Tree

# A read, and its place among the readings that the policy is waiting for.
Question = tuple[int, Read]


class Row:
    def __init__(self) -> None:
        self.cache: Cache | None = None
        self.index = 0  # Within `cache`.
        self.floor = 0
        # Slot by slot: the trunk, then the nodes of the tree. The first `filled` are in the cache.
        self.tokens: list[int] = []
        self.trunk = 0
        self.filled = 0
        self.reads: deque[tuple[int, Question]] = deque()  # By the slot whose logits they read.
        self.branch_reads: deque[Question] = deque()
        # Lengths at which the row goes into the prefix cache. No pass may run past a stop.
        self.checkpoints: list[int] = []
        self.stops: list[int] = []
        self._tree = Tree(0)
        self._keep = 0
        self._is_mid_move = False

    @property
    def reusable(self) -> int:
        """How much of the trunk could come from elsewhere: logits are never cached."""
        return self.reads[0][0] if self.reads else self.trunk

    @property
    def pending(self) -> int:
        stop = min((stop for stop in self.stops if stop > self.filled), default=len(self.tokens))
        return stop - self.filled

    def plan(self, move: Move) -> None:
        """Keep what the cache has of `move`, and queue the rest."""
        questions, trunk = list(enumerate(move.reads)), len(move.tokens)
        self.reads = deque((q[1].at - 1, q) for q in questions if q[1].at <= trunk)
        branched = [question for question in questions if question[1].at > trunk]
        self.branch_reads = deque(sorted(branched, key=lambda q: (q[1].branch, q[1].at)))
        self._is_mid_move, self._keep = False, move.keep
        held = self.tokens[: min(self.filled, self.trunk)]
        if not self.reads and held == move.tokens and len(self._tree) <= move.keep:
            return
        self.tokens, self.trunk, self._tree = list(move.tokens), trunk, Tree(trunk)
        self.checkpoints, self.stops = [], []
        self.filled = min(shared_length(held, move.tokens), self.reusable)
        if self.filled < self.floor:
            self.filled = self.floor = 0

    def grow_tree(self) -> None:
        """Queue nodes for the next branch reads. Shared beginnings get one node."""
        if self._is_mid_move and len(self._tree) > self._keep:
            self._prune()
        self._is_mid_move = True
        first_new, reads = len(self.tokens), []
        while self.branch_reads and len(self.tokens) - first_new < NODES_AT_ONCE:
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
        """Without trees: a row of its own for the next branch and the reads along it."""
        child = Row()
        child.cache, child.index, child.filled = self.cache, self.index, self.filled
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

    def lane(self, count: int) -> Lane:
        tokens = self.tokens[self.filled : self.filled + count]
        return Lane(self.filled, tokens, self.trunk, self._tree.parents)

    def take_reads(self, count: int) -> list[tuple[int, Question]]:
        """The reads on the next `count` tokens, by their place among those."""
        taken = []
        while self.reads and self.reads[0][0] < self.filled + count:
            slot, question = self.reads.popleft()
            taken.append((slot - self.filled, question))
        return taken
