"""Where the tokens of one pass go in the KV cache, and what each of them may attend to."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np


class RowInput(NamedTuple):
    """What one row of a pass is fed, after the `cached_len` slots that it has.

    Its first `trunk_len` slots are a plain sequence. Each slot after them is a node of a tree that
    grows from the trunk's end, and `parents` has the slot of each node's parent.
    A negative token `~i` stands for the `i`th of the tokens sampled in the pass before.
    """

    cached_len: int
    tokens: Sequence[int]
    trunk_len: int
    parents: Sequence[int] = ()
    # All of the row's tokens, from its first slot on. Positions depend on the pictures in them.
    all_tokens: Sequence[int] = ()
    # If it has guesses, which may be taken back, the slot of the first.
    first_guess: int | None = None

    @property
    def nodes(self) -> range:
        """The slots of the nodes that the cache holds after the pass."""
        return range(self.trunk_len, self.cached_len + len(self.tokens))

    @property
    def settled(self) -> int:
        """How many slots no later pass will take back."""
        return min(self.cached_len, self.first_guess or self.trunk_len)

    @property
    def has_guesses(self) -> bool:
        return self.first_guess is not None and self.first_guess < self.nodes.stop

    def parent(self, slot: int) -> int:
        return self.parents[slot - self.trunk_len]


class Layout:
    """B rows, padded on the right to W tokens, attend to S slots.

    Padding is written to the cache, and overwritten later. Whatever is as long as the context is
    computed on the device.
    """

    def __init__(
        self,
        rows: Sequence[RowInput],
        width: int = 0,
        slot_step: int = 1,
        sampled: mx.array | None = None,
    ) -> None:
        self.rows = rows
        self.lengths = [len(row.tokens) for row in rows]
        self.width = max(width, *self.lengths)
        self.starts = [row.cached_len for row in rows]
        self.is_aligned = len(set(self.starts)) == 1
        self.is_tree = any(row.nodes for row in rows)
        self._is_plain = self.is_aligned and not self.is_tree
        # A pass that needs a mask anyway attends to a round number of slots, for fewer shapes.
        self.slot_step = 1 if self._is_plain else slot_step
        self.end = round_up(max(self.starts) + self.width, self.slot_step)
        # No later pass needs a query before this position, so windows are counted back from it.
        self.settled = min(row.settled for row in rows)
        self.offset = self.starts[0] if self.is_aligned else mx.array(self.starts)
        self.offset_after = self.offset + self.width
        # Some networks mask a wider window than they size their caches for. The mask is right.
        self.windows: dict[int | None, int] = {}
        # [B, W, 2]: how many slots behind and ahead each token sees, whatever else is masked.
        # A network for pictures sets it, if their tokens attend to one another.
        self.spans: mx.array | None = None
        self._sampled = sampled
        self._masks: dict[tuple[int, int | None], mx.array] = {}
        self._indices: dict[tuple[int, ...], tuple[mx.array, ...]] = {}

    def inputs(self) -> mx.array:
        """[B, W]."""
        ids = [[*it.tokens, *[it.tokens[-1]] * (self.width - len(it.tokens))] for it in self.rows]
        if self._sampled is None or all(row[0] >= 0 for row in ids):
            return mx.array(ids)
        if ids == [[~index] for index in range(len(self._sampled))]:
            return self._sampled[:, None]
        tokens = mx.array(ids)
        return mx.where(tokens < 0, self._sampled[mx.maximum(~tokens, 0)].astype(mx.int32), tokens)

    @functools.cached_property
    def positions(self) -> mx.array:
        """[B, W]: each token's place in its own sequence."""
        return self._positions_of(self._slots)

    def indices(self, first: int, shape: tuple[int, ...]) -> tuple[mx.array, ...]:
        """The row, head and slot (from `first`) of each element of `shape`: [B, heads, W, ...]."""
        if (first, *shape) not in self._indices:
            axes = mx.arange(shape[0])[:, None, None], mx.arange(shape[1])[:, None]
            rest = tuple(range(3, len(shape)))
            self._indices[first, *shape] = tuple(
                mx.broadcast_to(mx.expand_dims(axis, tuple(i - len(shape) for i in rest)), shape)
                for axis in (*axes, self._slots[:, None] - first)
            )
        return self._indices[first, *shape]

    def mask(self, first: int, window: int | None, as_array: bool) -> mx.array | str | None:
        """Over the slots from `first` on: [B, 1, W, S], or less when the rows are alike."""
        if window and self.end - first <= window:
            window = None
        is_causal = self._is_plain and not window and self.spans is None
        if is_causal and (self.width == 1 or not as_array):
            return None if self.width == 1 else "causal"
        if (first, window) not in self._masks:
            visible = self._visible(mx.arange(first, self.end)[None], window)
            self._masks[first, window] = visible[0] if len(visible) == 1 else visible[:, None]
        return self._masks[first, window]

    def _visible(self, keys: mx.array, window: int | None) -> mx.array:
        """[1, S] slots -> [B or 1, W, S]."""
        queries = self._slots[:1] if self._is_plain else self._slots
        visible = keys[:, None] <= queries[:, :, None]
        if self.is_tree:
            ancestors = mx.array(self._ancestors())
            visible &= mx.take_along_axis(ancestors, self._columns(keys)[:, None], axis=2)
        if window:
            distances = self._positions_of(queries)[:, :, None] - self._positions_of(keys)[:, None]
            visible &= distances < window
        if self.spans is not None:
            ahead = keys[:, None] - queries[:, :, None]
            visible |= (-self.spans[..., :1] <= ahead) & (ahead <= self.spans[..., 1:])
        return visible

    @functools.cached_property
    def _slots(self) -> mx.array:
        """[B, W]: where each token is written."""
        return mx.array(np.add.outer(self.starts, np.arange(self.width)).astype(np.int32))

    # The tables of a tree have a column for all of the trunk, then one for each slot after it.

    @functools.cached_property
    def _column_count(self) -> int:
        return 1 + max(row.cached_len + self.width - row.trunk_len for row in self.rows)

    def _columns(self, slots: mx.array) -> mx.array:
        last_of_trunk = mx.array([[row.trunk_len - 1] for row in self.rows])
        return mx.clip(slots - last_of_trunk, 0, self._column_count - 1)

    def _positions_of(self, slots: mx.array) -> mx.array:
        if not self.is_tree:
            return slots
        return slots - mx.take_along_axis(self._position_deltas, self._columns(slots), axis=1)

    @functools.cached_property
    def _position_deltas(self) -> mx.array:
        """[B, columns]: by how much a slot's number exceeds the position of its token."""
        deltas = np.zeros((len(self.rows), self._column_count), np.int32)
        for batch_index, row in enumerate(self.rows):
            own = [0]
            for slot in row.nodes:
                parent = row.parent(slot)
                own.append(own[parent - row.trunk_len + 1] + slot - parent - 1)
            deltas[batch_index, : len(own)] = own
        return mx.array(deltas)

    def _ancestors(self) -> np.ndarray:
        """[B, W, columns]: a node sees the trunk, itself and its ancestors. The rest see all."""
        table = np.ones((len(self.rows), self.width, self._column_count), bool)
        for seen, row in zip(table[:, :, 1:], self.rows, strict=True):
            fed = range(max(row.cached_len, row.trunk_len), row.nodes.stop)
            for slot in fed:
                own, ancestor = seen[slot - row.cached_len], row.parent(slot)
                if ancestor in fed:
                    own[:] = seen[ancestor - row.cached_len]
                else:
                    own[:] = False
                    while ancestor >= row.trunk_len:
                        own[ancestor - row.trunk_len] = True
                        ancestor = row.parent(ancestor)
                own[slot - row.trunk_len] = True
        return table


def image_overhang(tokens: Sequence[int], end: int) -> int:
    """How many more tokens a pass that stops at `end` must feed: a picture may attend ahead."""
    return getattr(tokens[end - 1], "ahead", 0) if 0 < end < len(tokens) else 0


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def bucket_size(size: int, slack: int) -> int:
    """The multiple of the largest power of two that lies from `size` to `size + slack`."""
    step = 1 << (size - 1).bit_length()
    while round_up(size, step) > size + slack:
        step //= 2
    return round_up(size, step)
