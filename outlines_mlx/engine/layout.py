"""Where the tokens of one pass go in the cache, and what each of them may attend to."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np


class Lane(NamedTuple):
    """One row of a pass.

    Its first `trunk` slots are a plain sequence. Each slot after them is a node of a tree that
    grows from the trunk's end, and `parents` has the slot of each node's parent.
    """

    filled: int
    tokens: Sequence[int]
    trunk: int
    parents: Sequence[int] = ()

    @property
    def nodes(self) -> range:
        """The slots of the nodes that the cache holds after the pass."""
        return range(self.trunk, self.filled + len(self.tokens))

    def parent(self, slot: int) -> int:
        return self.parents[slot - self.trunk]


class Layout:
    """Rows are padded on the right to one width. Padding is written, then overwritten later."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self.lanes = lanes
        self.lengths = [len(lane.tokens) for lane in lanes]
        self.width = max(self.lengths)
        self.starts = [lane.filled for lane in lanes]
        self.end = max(self.starts) + self.width
        self.is_aligned = len(set(self.starts)) == 1
        self.is_tree = any(lane.nodes for lane in lanes)
        # No later pass needs a query before this position, so windows are counted back from it.
        self.settled = min(min(lane.filled, lane.trunk) for lane in lanes)
        self.offset = self.starts[0] if self.is_aligned else mx.array(self.starts)
        # Some networks mask a wider window than they size their caches for. The mask is right.
        self.windows: dict[int | None, int] = {}
        self._slots = np.array(self.starts)[:, None] + np.arange(self.width)  # [B, W]
        self._masks: dict[tuple[int, int | None], mx.array] = {}

    def inputs(self) -> mx.array:
        rows = [list(lane.tokens) for lane in self.lanes]
        return mx.array([row + row[-1:] * (self.width - len(row)) for row in rows])

    def positions(self) -> mx.array:
        """[B, W]: each token's place in its own sequence."""
        return mx.array(np.take_along_axis(self._slot_positions, self._slots, axis=1))

    def slots(self, first: int) -> mx.array:
        return mx.array(self._slots - first)

    def mask(self, first: int, window: int | None, as_array: bool) -> mx.array | str | None:
        """Over the slots from `first` on: [B, 1, W, S], or less when the rows are alike."""
        if window and self.end - first <= window:
            window = None
        plain = self.is_aligned and not self.is_tree
        if plain and not window and (self.width == 1 or not as_array):
            return None if self.width == 1 else "causal"
        if (first, window) not in self._masks:
            visible = self._visible(first, window, rows=1 if plain else len(self.lanes))
            self._masks[first, window] = mx.array(
                visible[0] if len(visible) == 1 else visible[:, None]
            )
        return self._masks[first, window]

    def _visible(self, first: int, window: int | None, rows: int) -> np.ndarray:
        queries = self._slots[:rows]
        visible = np.arange(first, self.end) <= queries[:, :, None]
        for row, lane in enumerate(self.lanes[:rows]):
            if lane.nodes:
                _keep_ancestors(lane, visible[row, :, lane.trunk - first :])
        if window:
            positions = self._slot_positions[:rows]
            asked = np.take_along_axis(positions, queries, axis=1)
            visible &= asked[:, :, None] - positions[:, None, first:] < window
        return visible

    @functools.cached_property
    def _slot_positions(self) -> np.ndarray:
        positions = np.tile(np.arange(self.end, dtype=np.int32), (len(self.lanes), 1))
        for row, lane in enumerate(self.lanes):
            for slot in lane.nodes:
                parent = lane.parent(slot)  # -1 for a first token after an empty trunk.
                positions[row, slot] = positions[row, parent] + 1 if parent >= 0 else 0
        return positions


def _keep_ancestors(lane: Lane, seen: np.ndarray) -> None:
    """`seen` [W, slots from the trunk's end on]: of these, a node sees itself and its ancestors."""
    fed = range(max(lane.filled, lane.trunk), lane.nodes.stop)
    for slot in fed:
        own, ancestor = seen[slot - lane.filled], lane.parent(slot)
        if ancestor in fed:
            own[:] = seen[ancestor - lane.filled]
        else:
            own[:] = False
            while ancestor >= lane.trunk:
                own[ancestor - lane.trunk] = True
                ancestor = lane.parent(ancestor)
        own[slot - lane.trunk] = True
