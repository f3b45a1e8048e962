"""The only file that knows mlx-lm's caches.

`NativeCache` is mlx-lm's own, for one row that only moves forward. `SlotCache` holds many rows of
different lengths. It stands in for mlx-lm's batch caches, which align rows by moving the whole
buffer after every uneven pass, and cannot step back on one row or hold a tree.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache, make_prompt_cache

from .layout import Layout

# Python takes milliseconds to describe a pass. At these layers, what it has so far is set going.
_EARLY_STARTS = (0, 2, 6, 14, 30)


class Cache(Protocol):
    layers: list[Any]  # What the network is called with.

    def begin(self, layout: Layout) -> None: ...

    def arrays(self) -> list[mx.array]: ...

    def floor(self, filled: int) -> int:
        """The shortest length to which a row of `filled` tokens can step back."""

    def gather(self, picks: Sequence[Pick]) -> Cache:
        """A new cache of the rows picked, from any caches of this kind."""


# A row of a cache (None for an empty row), and how many of its slots are in use.
Pick = tuple[Cache | None, int, int]


def arrays_in(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def size_in_bytes(cache: Cache) -> int:
    return sum(array.nbytes for array in cache.arrays())


class NativeCache:
    def __init__(self, network: Any) -> None:
        self.layers = make_prompt_cache(network)

    def begin(self, layout: Layout) -> None:
        pass

    def arrays(self) -> list[mx.array]:
        return arrays_in([getattr(layer, "state", None) for layer in self.layers])

    def floor(self, filled: int) -> int:
        return filled

    def gather(self, picks: Sequence[Pick]) -> Cache:
        ((source, _, _),) = picks
        return copy.deepcopy(source or self)  # A shallow copy would share its buffers.


class SlotCache:
    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self._leaves = list(_leaves(layers))
        self._attention = [leaf for leaf in self._leaves if isinstance(leaf, _Slots)]
        self.is_recurrent = len(self._attention) < len(self._leaves)

    @classmethod
    def for_network(cls, network: Any) -> SlotCache | None:
        """An empty cache, or None if the network uses a kind of layer that this cannot hold."""
        native = make_prompt_cache(network)
        leaves: list[Any] = []
        for leaf in _leaves(native):
            if type(leaf) is ArraysCache:
                leaves.append(leaf)
            elif type(leaf) is KVCache:
                leaves.append(_Slots(None))
            elif type(leaf) is RotatingKVCache and not leaf.keep:
                leaves.append(_Slots(leaf.max_size))
            else:
                return None
        return cls(_nest(native, iter(leaves)))

    def begin(self, layout: Layout) -> None:
        for index, leaf in enumerate(self._leaves):
            if isinstance(leaf, _Slots):
                leaf.layout, leaf.offset = layout, layout.offset
                leaf.starts_early = index in _EARLY_STARTS and len(self._leaves) > 4
            else:
                leaf.finalize()
                if min(layout.lengths) < layout.width:
                    leaf.prepare(lengths=layout.lengths)

    def arrays(self) -> list[mx.array]:
        held = [
            (leaf.keys, leaf.values) if isinstance(leaf, _Slots) else leaf.cache
            for leaf in self._leaves
        ]
        return [array for arrays in held for array in arrays if array is not None]

    def floor(self, filled: int) -> int:
        if self.is_recurrent:
            return filled
        return max((leaf.floor for leaf in self._attention), default=0)

    def window(self) -> int | None:
        return min((leaf.window for leaf in self._attention if leaf.window), default=None)

    def gather(self, picks: Sequence[Pick]) -> Cache:
        # Neighbours from one cache are taken in one operation.
        runs: list[tuple[Any, list[int]]] = []
        for source, row, _ in picks:
            if not runs or runs[-1][0] is not (source or self):
                runs.append((source or self, []))
            runs[-1][1].append(row)
        indices = [mx.array(rows) for _, rows in runs]
        end = max(filled for _, _, filled in picks)
        leaves = []
        for index, leaf in enumerate(self._leaves):
            sources = [source._leaves[index] for source, _ in runs]
            if isinstance(leaf, _Slots):
                leaves.append(_Slots.gather(sources, indices, end))
            else:
                leaves.append(_gather_states(sources, indices))
        return SlotCache(_nest(self.layers, iter(leaves)))


class _Slots:
    """One attention layer: keys and values [B, heads, S, D], every row's from slot 0.

    The rows' lengths live in the `Layout`, so stepping back costs nothing. A sliding-window layer
    forgets the slots before `start`.
    """

    layout: Layout
    offset: int | mx.array
    starts_early: bool

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.start = 0
        self.keys: Any = None
        self.values: Any = None

    @property
    def floor(self) -> int:
        return self.start + self._reach - 1 if self.start else 0

    @property
    def _reach(self) -> int:
        return self.layout.windows.get(self.window, self.window or 0)

    @property
    def _first_visible(self) -> int:
        return max(self.start, self.layout.settled - self._reach + 1) if self.window else 0

    def make_mask(
        self, length: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str | None:
        if self.window and window_size and window_size > self.window:
            self.layout.windows[self.window] = window_size
        return self.layout.mask(self._first_visible, window_size or self.window, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        layout = self.layout
        if self.keys is None or layout.end - self.start > self.keys.shape[2]:
            self._grow(keys, values)
        if layout.is_aligned:
            here = slice(layout.starts[0] - self.start, layout.end - self.start)
            self.keys[:, :, here] = keys
            self.values[:, :, here] = values
        else:
            rows, slots = mx.arange(len(layout.starts))[:, None], layout.slots(self.start)
            self.keys[rows, :, slots] = keys.transpose(0, 2, 1, 3)
            self.values[rows, :, slots] = values.transpose(0, 2, 1, 3)
        self.offset = self.offset + layout.width
        if self.starts_early:
            mx.async_eval(self.keys, self.values)
        return self.keys_and_values()

    def keys_and_values(self) -> tuple[mx.array, mx.array]:
        visible = slice(self._first_visible - self.start, self.layout.end - self.start)
        return self.keys[:, :, visible], self.values[:, :, visible]

    def _grow(self, keys: mx.array, values: mx.array) -> None:
        first = self._first_visible
        size = self.layout.end - first
        size += min(max(16, size // 4), 256)

        def grown(held: mx.array | None, new: mx.array) -> mx.array:
            kept = new[:, :, :0] if held is None else held[:, :, first - self.start :]
            return _pad(kept, 0, size)

        self.keys, self.values = grown(self.keys, keys), grown(self.values, values)
        self.start = first

    @staticmethod
    def gather(sources: list[_Slots], indices: list[mx.array], end: int) -> _Slots:
        merged = _Slots(sources[0].window)
        if all(source.keys is None for source in sources):
            return merged
        merged.start = min(source.start for source in sources)

        def gathered(arrays: list[Any]) -> mx.array:
            parts = [
                None
                if array is None
                else _pad(
                    mx.take(array[:, :, : max(end - source.start, 1)], rows, axis=0),
                    source.start - merged.start,
                    max(end - merged.start, 1),
                )
                for source, array, rows in zip(sources, arrays, indices, strict=True)
            ]
            return _stack(parts, indices)

        merged.keys = gathered([source.keys for source in sources])
        merged.values = gathered([source.values for source in sources])
        return merged


def _gather_states(sources: list[Any], indices: list[mx.array]) -> Any:
    """Recurrent layers: a few arrays [B, ...], which start as zeros."""
    merged = ArraysCache(len(sources[0].cache))
    for index in range(len(merged.cache)):
        parts = [
            None if source[index] is None else source[index][rows]
            for source, rows in zip(sources, indices, strict=True)
        ]
        if any(part is not None for part in parts):
            merged[index] = _stack(parts, indices)
    return merged


def _stack(parts: list[Any], indices: list[mx.array]) -> mx.array:
    like = next(part for part in parts if part is not None)
    filled = [
        mx.zeros((len(rows), *like.shape[1:]), like.dtype) if part is None else part
        for part, rows in zip(parts, indices, strict=True)
    ]
    return filled[0] if len(filled) == 1 else mx.concatenate(filled)


def _pad(array: mx.array, before: int, size: int) -> mx.array:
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
