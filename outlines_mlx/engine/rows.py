"""A row: what one sequence has in the cache, and what its move still has to feed."""

from __future__ import annotations

from collections import deque

from ..text.joining import shared_length
from .caches import Cache
from .layout import Lane
from .moves import Move, Read

# Every node of a tree attends over all the others' slots, so trees grow in parts of this size
# and are cleared when they have grown large.
_NODES_AT_ONCE = 128
_NODES_KEPT = 512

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
        self._lineages: list[tuple[int, ...]] = []
        self._nodes: dict[tuple[int, ...], tuple[int, ...]] = {}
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
        questions = list(enumerate(move.reads))
        self.reads = deque((q[1].at - 1, q) for q in questions if not q[1].branch)
        branched = [question for question in questions if question[1].branch]
        self.branch_reads = deque(sorted(branched, key=lambda question: question[1].branch))
        self._is_mid_move = False
        held = self.tokens[: min(self.filled, self.trunk)]
        if not self.reads and held == move.tokens and len(self._lineages) <= _NODES_KEPT:
            return
        self.tokens, self.trunk = list(move.tokens), len(move.tokens)
        self._lineages, self._nodes = [], {}
        self.checkpoints, self.stops = [], []
        self.filled = min(shared_length(held, move.tokens), self.reusable)
        if self.filled < self.floor:
            self.filled = self.floor = 0

    def grow_tree(self) -> None:
        """Queue nodes for the next branch reads. Shared beginnings get one node."""
        if self._lineages and self._is_mid_move:
            # Reads come in sorted order, so all that the rest share with this part is one path.
            del self.tokens[self.trunk :]
            self.filled, self._lineages, self._nodes = self.trunk, [], {}
        self._is_mid_move = True
        first_new = len(self.tokens)
        while self.branch_reads and len(self.tokens) - first_new < _NODES_AT_ONCE:
            question = self.branch_reads.popleft()
            branch = question[1].branch
            if branch in self._nodes and self._nodes[branch][-1] < first_new:
                del self._nodes[branch]  # Its logits are gone, so it is fed again.
            known = next(
                n for n in range(len(branch), -1, -1) if not n or branch[:n] in self._nodes
            )
            lineage = self._nodes.get(branch[:known], ())
            for depth in range(known, len(branch)):
                lineage = (*lineage, len(self.tokens))
                self.tokens.append(branch[depth])
                self._lineages.append(lineage)
                self._nodes[branch[: depth + 1]] = lineage
            self.reads.append((lineage[-1], question))

    def fork_branch(self) -> Row:
        """Without trees: a row of its own for the next branch and the reads along it."""
        child = Row()
        child.cache, child.index, child.filled = self.cache, self.index, self.filled
        branch: tuple[int, ...] = ()
        while self.branch_reads and self.branch_reads[0][1].branch[: len(branch)] == branch:
            question = self.branch_reads.popleft()
            branch = question[1].branch
            child.reads.append((self.trunk + len(branch) - 1, question))
        child.tokens = [*self.tokens, *branch]
        child.trunk = len(child.tokens)
        return child

    def lane(self, count: int) -> Lane:
        tokens = self.tokens[self.filled : self.filled + count]
        return Lane(self.filled, tokens, self.trunk, self._lineages)

    def take_reads(self, count: int) -> list[tuple[int, Question]]:
        """The reads on the next `count` tokens, by their place among those."""
        taken = []
        while self.reads and self.reads[0][0] < self.filled + count:
            slot, question = self.reads.popleft()
            taken.append((slot - self.filled, question))
        return taken
