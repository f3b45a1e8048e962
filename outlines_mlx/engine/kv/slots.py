"""The keys and values of one attention layer, for a batch of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..attention import join
from ..layout import Layout, round_up
from .rowwise import put_rows, stack

_KEYS, _VALUES = 0, 1


class AttentionSlots:
    """Keys and values [B, heads, slots, D], every row's from the slot `start` on.

    The rows' lengths live in the `Layout`, so rewinding costs nothing. The slots before `start`
    are those of `shared`, which has one row for all, or else a sliding `window` has forgotten them.
    """

    layout: Layout
    offset: int | mx.array

    def __init__(self, window: int, batch_size: int = 0, room: int = 0) -> None:
        self.window = window
        self.start = self.min_rewind_len = 0
        self.keys: Any = None
        self.values: Any = None
        self._shared: AttentionSlots | None = None
        self._batch_size = batch_size
        self._room = room

    @property
    def arrays(self) -> tuple[mx.array | None, ...]:
        return self.keys, self.values

    @property
    def size(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def begin(self, layout: Layout) -> AttentionSlots:
        self.layout, self.offset = layout, layout.offset
        return self

    def finish(self) -> None:
        if self._oldest:
            self.min_rewind_len = self._oldest + self._reach - 1
        del self.layout  # It holds the pass's masks.

    # The network calls the next three, as it would on mlx-lm's `KVCache`.

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        if self.window and window_size and window_size > self.window:
            self.layout.windows[self.window] = window_size
        return self.layout.mask(self._first_visible, window_size or self.window, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        layout = self.layout
        if self.keys is None:
            self.keys, self.values = (_no_slots(new, self._batch_size) for new in (keys, values))
        if layout.end - self.start > self.size:
            self._resize(max(self.start, self._first_visible), layout.end)
        self.keys, self.values = self._written(self.keys, keys), self._written(self.values, values)
        self.offset = layout.offset_after
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        return self._visible(_KEYS), self._visible(_VALUES)

    def _visible(self, which: int) -> mx.array:
        first, batch = self._first_visible, len(self.layout.rows)
        own = self._slots(which, first, self.layout.end, batch)
        if self._shared and first < self.start:
            return join(self._shared._slots(which, first, self.start, 1), own)
        return own

    def _slots(self, which: int, first: int, end: int, rows: int | None = None) -> mx.array:
        """Those from `first` to `end` that this holds itself."""
        held = self.values if which == _VALUES else self.keys
        return held[:rows, :, max(first - self.start, 0) : max(end - self.start, 0)]

    def _written(self, buffer: mx.array, new: mx.array) -> mx.array:
        """One operation, in place: `new` is [B, heads, W, D]."""
        layout, batch = self.layout, len(self.layout.rows)
        if layout.is_aligned:
            first = layout.starts[0] - self.start
            buffer[:batch, :, first : first + layout.width] = new
        elif batch == self._batch_size:  # Quicker than the general scatter.
            return mx.put_along_axis(buffer, layout.indices(self.start, new.shape)[2], new, axis=2)
        else:
            buffer[layout.indices(self.start, new.shape[:3])] = new
        return buffer

    @property
    def _oldest(self) -> int:
        return self._shared.start if self._shared else self.start

    @property
    def _reach(self) -> int:
        return self.layout.windows.get(self.window, self.window)

    @property
    def _first_visible(self) -> int:
        if not self.window:
            return 0
        first = self.layout.settled - self._reach + 1
        return max(self._oldest, first - first % self.layout.slot_step)

    def _resize(self, start: int, end: int) -> None:
        size = self._size_for(start, end)
        self.keys, self.values = (
            _pad(self._slots(which, start, start + size), 0, size) for which in (_KEYS, _VALUES)
        )
        if start > self.start:  # The window has left the prefix behind.
            self.start, self._shared = start, None

    def _size_for(self, start: int, end: int) -> int:
        """From 256 on in mlx-lm's steps, for which MLX's CUDA backend has a fast path."""
        if self._shared and start == self.start:  # Spare slots would soon outweigh the prefix.
            return round_up(max(end - start, 1), 16)
        size = end - start + 32 if self.window else max(end, self._room)
        return round_up(size, 256 if size > 192 else 32)

    def gather(
        self,
        runs: Sequence[tuple[AttentionSlots, mx.array]],
        cached_len: int,
        room: int,
        prefix: tuple[AttentionSlots, int] | None,
    ) -> AttentionSlots:
        """Each run is some rows of a layer like this. The slots of `prefix` are not copied."""
        merged = AttentionSlots(self.window, sum(len(indices) for _, indices in runs), room)
        if all(source.keys is None for source, _ in runs):
            return merged
        start = merged.start = min(source._oldest for source, _ in runs)
        if prefix and start < prefix[1]:
            merged._shared, start = prefix
            merged.start = start
        size = merged._size_for(start, cached_len) if room else max(cached_len - start, 1)
        like = next(source for source, _ in runs if source.keys is not None)
        merged.keys, merged.values = (
            stack(
                [(each._copy(which, rows, start, cached_len, size), rows) for each, rows in runs],
                _pad(like._slots(which, 0, 0), 0, size),
            )
            for which in (_KEYS, _VALUES)
        )
        return merged

    def _copy(self, which: int, rows: mx.array, first: int, end: int, size: int) -> mx.array | None:
        """`size` slots from `first` on, with zeros from `end` on. None if all are zeros."""
        if self.keys is None:
            return None
        parts = []
        if self._shared and first < self.start:
            shared = self._shared._slots(which, first, min(end, self.start), 1)
            parts.append(mx.broadcast_to(shared, (len(rows), *shared.shape[1:])))
        if (own := self._slots(which, first, end)).size:
            parts.append(mx.take(own, rows, axis=0))
        if not parts:
            return None
        # A slice alone would keep all of its buffer alive.
        used = mx.contiguous(parts[0]) if len(parts) == 1 else mx.concatenate(parts, axis=2)
        return _pad(used, max(self._oldest - first, 0), size)

    def can_take(self, source: AttentionSlots) -> bool:
        """False if the window has moved past slots that `source` still has."""
        return self._oldest <= source._oldest and self.start <= source.start

    def put(self, indices: list[int], source: AttentionSlots) -> None:
        if self.keys is None:  # The network does not use this layer.
            return
        if source.start + source.size > self.start + self.size:
            self._resize(self.start, source.start + source.size)
        # Whole rows are overwritten: a NaN that the last row left would get past any mask.
        for buffer, new in zip((self.keys, self.values), source.arrays, strict=True):
            padded = None if new is None else _pad(new, source.start - self.start, self.size)
            put_rows(buffer, indices, padded)


def _no_slots(like: mx.array, batch_size: int) -> mx.array:
    return mx.zeros((batch_size, like.shape[1], 0, like.shape[3]), like.dtype)


def _pad(array: mx.array, before: int, size: int) -> mx.array:
    if not array.size:
        return mx.zeros((*array.shape[:2], size, array.shape[3]), array.dtype)
    after = size - before - array.shape[2]
    return mx.pad(array, [(0, 0), (0, 0), (before, after), (0, 0)]) if before or after else array
