"""The arrays of the KV cache. This is the only file that knows mlx-lm's cache classes.

`NativeCache` is mlx-lm's own, for one row that never rewinds. `SlotCache` holds a batch of rows,
with a slot for each token. It stands in for mlx-lm's batch caches, which move the whole buffer
after an uneven pass and whenever a row joins or leaves, and cannot rewind one row or hold a tree.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import CacheList, make_prompt_cache

from ..layout import Layout, round_up


class Cache(Protocol):
    batch_size: int

    def begin(self, layout: Layout) -> list[Any]:
        """What to call the network with, for a pass over the first rows."""

    def finish(self) -> None: ...

    def arrays(self) -> list[mx.array]: ...

    def min_rewind_len(self, cached_len: int) -> int:
        """The shortest length to which a row of `cached_len` tokens can rewind."""

    def gather(self, slices: Sequence[CacheSlice], room: int = 0) -> Cache:
        """A new cache of these rows, from any caches of this kind, with `room` slots."""


class CacheSlice(NamedTuple):
    """A row of a cache, and how many of its slots are in use. By default an empty one."""

    cache: Cache | None = None
    batch_index: int = 0
    cached_len: int = 0


def arrays_in(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def size_in_bytes(cache: Cache) -> int:
    return sum(array.nbytes for array in cache.arrays())


class NativeCache:
    batch_size = 1

    def __init__(self, network: nn.Module) -> None:
        self._layers = make_prompt_cache(network)

    def begin(self, layout: Layout) -> list[Any]:
        return self._layers

    def finish(self) -> None:
        pass

    def arrays(self) -> list[mx.array]:
        return arrays_in([getattr(layer, "state", None) for layer in self._layers])

    def min_rewind_len(self, cached_len: int) -> int:
        return cached_len

    def gather(self, slices: Sequence[CacheSlice], room: int = 0) -> Cache:
        (each,) = slices
        return copy.deepcopy(each.cache or self)  # A shallow copy would share its buffers.


class SlotCache:
    def __init__(
        self, shape: list[Any], layers: list[_Attention | _Recurrent], batch_size: int
    ) -> None:
        """`shape` is mlx-lm's cache for the network, of which `layers` replace the leaves."""
        self.batch_size = batch_size
        self._shape = shape
        self._layers = layers
        self._attention = [layer for layer in layers if isinstance(layer, _Attention)]
        self._windowed = [layer for layer in self._attention if layer.window]
        self.is_recurrent = len(self._attention) < len(layers)
        self.window = min((layer.window for layer in self._windowed), default=None)

    @classmethod
    def for_network(cls, network: nn.Module) -> SlotCache | None:
        """An empty cache, or None if the network uses a kind of layer that this cannot hold."""
        native = make_prompt_cache(network)
        layers: list[_Attention | _Recurrent] = []
        for leaf in _leaves(native):
            kind = type(leaf).__name__  # mlx-vlm has classes of its own by the same names.
            if kind == "ArraysCache":
                layers.append(_Recurrent(type(leaf), [None] * len(leaf.cache), 0))
            elif kind == "KVCache":
                layers.append(_Attention(0))
            elif kind == "RotatingKVCache" and not leaf.keep:
                layers.append(_Attention(leaf.max_size))
            else:
                return None
        return cls(native, layers, 0)

    @property
    def slots(self) -> int:
        """How many slots a row has room for."""
        return max((layer.size for layer in self._attention[:1]), default=0)

    def begin(self, layout: Layout) -> list[Any]:
        return _nest(self._shape, (layer.begin(layout) for layer in self._layers))

    def finish(self) -> None:
        for layer in self._layers:
            layer.finish()

    def arrays(self) -> list[mx.array]:
        return [array for layer in self._layers for array in layer.arrays if array is not None]

    def min_rewind_len(self, cached_len: int) -> int:
        if self.is_recurrent:
            return cached_len
        return max((layer.min_rewind_len for layer in self._windowed), default=0)

    def gather(self, slices: Sequence[CacheSlice], room: int = 0) -> SlotCache:
        # Neighbours from one cache are taken in one operation.
        runs: list[tuple[Any, mx.array]] = [
            (source or self, mx.array([each.batch_index for each in run]))
            for source, run in itertools.groupby(slices, key=lambda each: each.cache)
        ]
        cached_len = max(each.cached_len for each in slices)
        layers = [
            layer.gather(
                [(source._layers[index], indices) for source, indices in runs], cached_len, room
            )
            for index, layer in enumerate(self._layers)
        ]
        return SlotCache(self._shape, layers, len(slices))

    def can_take(self, source: SlotCache) -> bool:
        """False if a sliding window here has moved past slots that `source` still has."""
        pairs = zip(self._windowed, source._windowed, strict=True)
        return all(own.start <= other.start for own, other in pairs)

    def put(self, indices: list[int], source: SlotCache) -> None:
        """Overwrite the rows at `indices` with `source`, in place. No other row is copied."""
        where = mx.array(indices)
        for layer, other in zip(self._layers, source._layers, strict=True):
            layer.put(where, other)  # type: ignore[arg-type]


class _Attention:
    """One attention layer: keys and values [B, heads, slots, D], every row's from slot 0.

    The rows' lengths live in the `Layout`, so rewinding costs nothing. A layer with a sliding
    `window` forgets the slots before `start`.
    """

    layout: Layout
    offset: int | mx.array

    def __init__(self, window: int, batch_size: int = 0, room: int = 0) -> None:
        self.window = window
        self.start = self.min_rewind_len = 0
        self.keys: Any = None
        self.values: Any = None
        self._batch_size = batch_size
        self._room = room

    @property
    def arrays(self) -> tuple[mx.array | None, ...]:
        return self.keys, self.values

    @property
    def size(self) -> int:
        return 0 if self.keys is None else self.keys.shape[2]

    def begin(self, layout: Layout) -> _Attention:
        self.layout, self.offset = layout, layout.offset
        return self

    def finish(self) -> None:
        if self.start:
            self.min_rewind_len = self.start + self._reach - 1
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
        if layout.end - self.start > self.keys.shape[2]:
            self._resize(self._first_visible, layout.end)
        self.keys, self.values = self._written(self.keys, keys), self._written(self.values, values)
        self.offset = layout.offset_after
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        batch = len(self.layout.rows)
        first, end = self._first_visible - self.start, self.layout.end - self.start
        return self.keys[:batch, :, first:end], self.values[:batch, :, first:end]

    def _written(self, buffer: mx.array, new: mx.array) -> mx.array:
        """One operation, in place: `new` is [B, heads, W, D]."""
        layout, batch = self.layout, len(self.layout.rows)
        if layout.is_aligned:
            first = layout.starts[0] - self.start
            buffer[:batch, :, first : first + layout.width] = new
        elif (
            batch == self._batch_size
        ):  # Quicker than the general scatter, but for a full batch only.
            return mx.put_along_axis(buffer, layout.indices(self.start, new.shape)[2], new, axis=2)
        else:
            buffer[layout.indices(self.start, new.shape[:3])] = new
        return buffer

    @property
    def _reach(self) -> int:
        return self.layout.windows.get(self.window, self.window)

    @property
    def _first_visible(self) -> int:
        if not self.window:
            return 0
        first = self.layout.settled - self._reach + 1
        return max(self.start, first - first % self.layout.slot_step)

    def _resize(self, start: int, end: int) -> None:
        size = self._size_for(start, end)
        self.keys, self.values = (
            _pad(held[:, :, start - self.start :], 0, size) for held in (self.keys, self.values)
        )
        self.start = start

    def _size_for(self, start: int, end: int) -> int:
        """From 256 on in mlx-lm's steps, for which MLX's CUDA backend has a fast path."""
        size = end - start + 32 if self.window else max(end, self._room)
        return round_up(size, 256 if size > 192 else 32)

    def gather(
        self, runs: list[tuple[_Attention, mx.array]], cached_len: int, room: int
    ) -> _Attention:
        merged = _Attention(self.window, sum(len(indices) for _, indices in runs), room)
        if all(source.keys is None for source, _ in runs):
            return merged
        merged.start = min(source.start for source, _ in runs)
        size = (
            merged._size_for(merged.start, cached_len)
            if room
            else max(cached_len - merged.start, 1)
        )

        def taken(array: mx.array | None, start: int, indices: mx.array) -> mx.array | None:
            if array is None:
                return None
            used = mx.take(array[:, :, : max(cached_len - start, 1)], indices, axis=0)
            return _pad(used, start - merged.start, size)

        merged.keys, merged.values = (
            _stack(
                [(taken(each.arrays[i], each.start, indices), indices) for each, indices in runs]
            )
            for i in range(2)
        )
        return merged

    def put(self, indices: mx.array, source: _Attention) -> None:
        if self.keys is None:  # The network does not use this layer.
            return
        if source.start + source.size > self.start + self.size:
            self._resize(self.start, source.start + source.size)
        # Whole rows are overwritten: a NaN that the last row left would get past any mask.
        for buffer, new in zip((self.keys, self.values), source.arrays, strict=True):
            buffer[indices] = 0 if new is None else _pad(new, source.start - self.start, self.size)


class _Recurrent:
    """One recurrent or convolutional layer: a few arrays [B, ...], which start as zeros."""

    def __init__(self, kind: type, arrays: list[Any], batch_size: int) -> None:
        self._kind = kind
        self.arrays = arrays
        self._batch_size = batch_size

    def begin(self, layout: Layout) -> Any:
        self._fed = fed = len(layout.rows)
        self._native = self._kind(len(self.arrays))
        self._native.cache = [
            array if array is None or fed == self._batch_size else array[:fed]
            for array in self.arrays
        ]
        if min(layout.lengths) < layout.width:
            self._native.prepare(lengths=layout.lengths)
        return self._native

    def finish(self) -> None:
        # The rows that were not fed are free, so what they hold does not matter.
        free = [(0, self._batch_size - self._fed)]
        self.arrays = [
            array
            if array is None or self._fed == self._batch_size
            else mx.pad(array, free + [(0, 0)] * (array.ndim - 1))
            for array in self._native.cache
        ]
        del self._native

    def gather(
        self, runs: list[tuple[_Recurrent, mx.array]], cached_len: int, room: int
    ) -> _Recurrent:
        arrays = []
        for index in range(len(self.arrays)):
            held = [(source.arrays[index], indices) for source, indices in runs]
            parts = [
                (None if array is None else array[indices], indices) for array, indices in held
            ]
            arrays.append(_stack(parts) if any(part is not None for part, _ in parts) else None)
        return _Recurrent(self._kind, arrays, sum(len(indices) for _, indices in runs))

    def put(self, indices: mx.array, source: _Recurrent) -> None:
        for array, new in zip(self.arrays, source.arrays, strict=True):
            if array is not None:
                array[indices] = 0 if new is None else new


def _stack(parts: list[tuple[Any, mx.array]]) -> mx.array:
    """Each part has its batch indices beside it. One that is None is zeros."""
    like = next(part for part, _ in parts if part is not None)
    cached_len = [
        mx.zeros((len(indices), *like.shape[1:]), like.dtype) if part is None else part
        for part, indices in parts
    ]
    return cached_len[0] if len(cached_len) == 1 else mx.concatenate(cached_len)


def _no_slots(like: mx.array, batch_size: int) -> mx.array:
    return mx.zeros((batch_size, like.shape[1], 0, like.shape[3]), like.dtype)


def _pad(array: mx.array, before: int, size: int) -> mx.array:
    if not array.size:
        return mx.zeros((*array.shape[:2], size, array.shape[3]), array.dtype)
    after = size - before - array.shape[2]
    return mx.pad(array, [(0, 0), (0, 0), (before, after), (0, 0)]) if before or after else array


def _leaves(layers: Sequence[Any]) -> Iterator[Any]:
    for layer in layers:
        yield from _leaves(layer.caches) if isinstance(layer, CacheList) else [layer]


def _nest(shape: Sequence[Any], leaves: Iterator[Any]) -> list[Any]:
    return [
        CacheList(*_nest(layer.caches, leaves)) if isinstance(layer, CacheList) else next(leaves)
        for layer in shape
    ]
