"""The keys and values of one attention layer, for a batch of rows."""

from __future__ import annotations

from collections.abc import Sequence

import mlx.core as mx

from ..attention import Stored, join
from ..layout import Layout, round_up
from ..quantised import Quantised, can_quantise, quantise
from .rowwise import put_rows, stack


class AttentionSlots:
    """Keys and values [B, heads, slots, D], every row's from the slot `start` on.

    The rows' lengths live in the `Layout`, so rewinding costs nothing. The slots before `start`
    are those of `shared`, which has one row for all, or else a sliding `window` has forgotten them.
    """

    layout: Layout
    offset: int | mx.array

    def __init__(
        self, window: int, kv_bits: int | None = None, batch_size: int = 0, room: int = 0
    ) -> None:
        self.window = self._reach = window
        self.start = self.min_rewind_len = 0
        # Keys and then values: one array each, or three if quantised. Empty until it is used.
        self.arrays: list[mx.array] = []
        self._kv_bits = kv_bits
        self._shared: AttentionSlots | None = None
        self._batch_size = batch_size
        self._room = room

    @property
    def size(self) -> int:
        return self.arrays[0].shape[2] if self.arrays else 0

    @property
    def is_quantised(self) -> bool:
        return len(self.arrays) > 2

    @property
    def slot_bytes(self) -> int:
        return sum(array.shape[1] * array.shape[3] * array.itemsize for array in self.arrays)

    def begin(self, layout: Layout) -> AttentionSlots:
        self.layout, self.offset = layout, layout.offset
        return self

    def finish(self) -> None:
        if self._oldest:
            self.min_rewind_len = self._oldest + self._reach - 1
        del self.layout  # It holds the pass's masks.

    # The network uses these, as it would on mlx-lm's `KVCache`.

    @property
    def keys(self) -> mx.array | None:
        return self.arrays[0] if self.arrays else None

    @keys.setter
    def keys(self, array: mx.array) -> None:
        self.arrays[0] = array

    @property
    def values(self) -> mx.array | None:
        return self.arrays[len(self.arrays) // 2] if self.arrays else None

    @values.setter
    def values(self, array: mx.array) -> None:
        self.arrays[len(self.arrays) // 2] = array

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        if self.window and window_size and window_size > self.window:
            self.layout.windows[self.window] = window_size
        return self.layout.mask(self._first_visible(), window_size or self.window, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        layout, new = self.layout, [keys, values]
        if self._kv_bits and all(map(can_quantise, new)):
            new = [*quantise(keys, self._kv_bits), *quantise(values, self._kv_bits)]
        if not self.arrays:
            self.arrays = [_no_slots(array, self._batch_size) for array in new]
        if layout.end - self.start > self.size:
            start = max(self.start, self._first_visible())
            self._move(start, self._size_for(start, layout.end))
        self.arrays = list(map(self._written, self.arrays, new))
        self.offset = layout.offset_after
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        first = self._first_visible()
        keys, values = self._stored(first, self.layout.end, len(self.layout.rows))
        if not self._shared or first >= self.start:
            return join(None, keys), join(None, values)
        shared_keys, shared_values = self._shared._stored(first, self.start, 1)
        return join(shared_keys, keys), join(shared_values, values)

    def _stored(self, first: int, end: int, rows: int) -> Sequence[Stored]:
        arrays = self._slots(first, end, rows)
        if self._kv_bits and self.is_quantised:
            return [Quantised._make([*each, self._kv_bits]) for each in (arrays[:3], arrays[3:])]
        return arrays

    def _slots(self, first: int, end: int, rows: int | None = None) -> list[mx.array]:
        """Those from `first` to `end` that this holds itself."""
        first, end = max(first - self.start, 0), max(end - self.start, 0)
        return [array[:rows, :, first:end] for array in self.arrays]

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

    def _first_visible(self) -> int:
        if not self.window:
            return 0
        self._reach = self.layout.windows.get(self.window, self.window)
        first = self.layout.settled - self._reach + 1
        return max(self._oldest, first - first % self.layout.slot_step)

    def _move(self, start: int, size: int) -> None:
        self.arrays = [_pad(array, 0, size) for array in self._slots(start, start + size)]
        if start > self.start:  # The window has left any prefix behind.
            self.start, self._shared = start, None

    def _size_for(self, start: int, end: int) -> int:
        """From 256 on in mlx-lm's steps, for which MLX's CUDA backend has a fast path."""
        if self._shared and start == self.start:  # Spare slots would soon outweigh the prefix.
            return round_up(max(end - start, 1), 16)
        size = end - start + 32 if self.window else max(end, self._room)
        return round_up(size, 256 if size > 192 else 32)

    def trim_window(self, min_rewind_len: int) -> None:
        """Forget the slots that no token from `min_rewind_len` on attends to."""
        if self.window and (start := min_rewind_len - self._reach + 1) > self.start:
            # A slice alone would keep all of its buffer alive.
            self.arrays = [
                mx.contiguous(each) for each in self._slots(start, self.start + self.size)
            ]
            self.start, self.min_rewind_len = start, min_rewind_len

    def gather(
        self,
        runs: Sequence[tuple[AttentionSlots, mx.array]],
        cached_len: int,
        room: int,
        prefix: tuple[AttentionSlots, int] | None,
    ) -> AttentionSlots:
        """Each run is some rows of a layer like this. The slots of `prefix` are not copied."""
        batch_size = sum(len(indices) for _, indices in runs)
        merged = AttentionSlots(self.window, self._kv_bits, batch_size, room)
        if not (used := next((source for source, _ in runs if source.arrays), None)):
            return merged
        merged._reach = used._reach
        merged.start = min(source._oldest for source, _ in runs)
        if prefix and merged.start < prefix[1]:
            merged._shared, merged.start = prefix
        start = merged.start
        size = merged._size_for(start, cached_len) if room else max(cached_len - start, 1)
        copies = [(source._copy(rows, start, cached_len, size), rows) for source, rows in runs]
        merged.arrays = [
            stack(
                [(arrays[index] if arrays else None, rows) for arrays, rows in copies],
                _pad(_no_slots(like, 0), 0, size),
            )
            for index, like in enumerate(used.arrays)
        ]
        return merged

    def _copy(self, rows: mx.array, first: int, end: int, size: int) -> list[mx.array]:
        """`size` slots from `first` on, with zeros from `end` on. No arrays, if all are zeros."""
        parts = []
        if self._shared and first < self.start:
            shared = self._shared._slots(first, max(first + 1, min(end, self.start)), 1)
            parts.append([mx.take(array, mx.zeros_like(rows), axis=0) for array in shared])
        if (own := self._slots(first, end)) and own[0].size:
            parts.append([mx.take(array, rows, axis=0) for array in own])
        return [
            _pad(mx.concatenate(list(each), axis=2), max(self._oldest - first, 0), size)
            for each in zip(*parts, strict=True)
        ]

    def can_take(self, source: AttentionSlots) -> bool:
        """False if the window has moved past slots that `source` still has."""
        return self._oldest <= source._oldest and self.start <= source.start

    def put(self, indices: list[int], source: AttentionSlots) -> None:
        if (end := source.start + source.size) > self.start + self.size and self.arrays:
            self._move(self.start, self._size_for(self.start, end))
        # Whole rows are overwritten: a NaN that the last row left would get past any mask.
        padded = (_pad(new, source.start - self.start, self.size) for new in source.arrays)
        for buffer in self.arrays:
            put_rows(buffer, indices, next(padded, None))


def _no_slots(like: mx.array, batch_size: int) -> mx.array:
    return mx.zeros((batch_size, like.shape[1], 0, like.shape[3]), like.dtype)


def _pad(array: mx.array, before: int, size: int) -> mx.array:
    if not array.size:
        return mx.zeros((*array.shape[:2], size, array.shape[3]), array.dtype)
    after = size - before - array.shape[2]
    return mx.pad(array, [(0, 0), (0, 0), (before, after), (0, 0)]) if before or after else array
