"""The KV cache of a whole network. Only this package knows mlx-lm's cache classes.

`NativeCache` is mlx-lm's own, for one row that never rewinds. `SlotCache` holds a batch of rows,
with a slot for each token. It stands in for mlx-lm's batch caches, which move the whole buffer
after an uneven pass and whenever a row joins or leaves, and cannot rewind one row or hold a tree.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.models.cache import CacheList, make_prompt_cache

from ..layout import Layout
from .recurrent import RecurrentState, is_state
from .slots import AttentionSlots


class Cache(Protocol):
    batch_size: int
    # What all of its rows begin with, and do not hold themselves.
    prefix: SharedPrefix | None
    kv_bits: int | None

    def begin(self, layout: Layout) -> list[Any]:
        """What to call the network with, for a pass over the first rows."""

    def finish(self) -> None: ...

    def arrays(self) -> list[mx.array]: ...

    def min_rewind_len(self, cached_len: int) -> int:
        """The shortest length to which a row of `cached_len` tokens can rewind."""

    def gather(
        self, slices: Sequence[CacheSlice], room: int = 0, prefix: SharedPrefix | None = None
    ) -> Cache:
        """A new cache of these rows, from any caches of this kind, with `room` slots."""


@dataclass(frozen=True, eq=False)
class SharedPrefix:
    """The first slots of a frozen cache of one row, to which the rows of other caches attend."""

    cache: Cache
    tokens: list[int]
    min_rewind_len: int = 0
    exit_layer: int | None = None

    @property
    def length(self) -> int:
        return len(self.tokens)


class CacheSlice(NamedTuple):
    """A row of a cache, and how many of its slots are in use. By default an empty one."""

    cache: Cache | None = None
    batch_index: int = 0
    cached_len: int = 0


class RowSize(NamedTuple):
    """The bytes that a row takes in a cache."""

    state_bytes: int
    # Of one token, by the window of the layers that hold it. Full attention has an endless one.
    slot_bytes: Mapping[float, int] = {}

    def at(self, length: int, spare: int) -> int:
        """A window holds `spare` slots more than it attends to."""
        sizes = self.slot_bytes.items()
        return self.state_bytes + sum(size * int(min(length, it + spare)) for it, size in sizes)


def arrays_in(tree: Any) -> list[mx.array]:
    leaves: Any = tree_flatten(tree)
    return [leaf for _, leaf in leaves if isinstance(leaf, mx.array)]


def size_in_bytes(cache: Cache) -> int:
    return sum(array.nbytes for array in cache.arrays())


class NativeCache:
    batch_size = 1
    prefix: SharedPrefix | None = None
    kv_bits: int | None = None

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

    def gather(
        self, slices: Sequence[CacheSlice], room: int = 0, prefix: SharedPrefix | None = None
    ) -> Cache:
        (each,) = slices
        return copy.deepcopy(each.cache or self)  # A shallow copy would share its buffers.


class SlotCache:
    def __init__(
        self,
        shape: list[Any],
        layers: list[AttentionSlots | RecurrentState],
        batch_size: int,
        kv_bits: int | None,
    ) -> None:
        """`shape` is mlx-lm's cache for the network, of which `layers` replace the leaves."""
        self.batch_size, self.kv_bits = batch_size, kv_bits
        self.prefix: SharedPrefix | None = None
        self._shape = shape
        self._layers = layers
        self._attention = [layer for layer in layers if isinstance(layer, AttentionSlots)]
        self._windowed = [layer for layer in self._attention if layer.window]
        self._recurrent = [layer for layer in layers if isinstance(layer, RecurrentState)]
        self.is_recurrent = bool(self._recurrent)
        self.window = min((layer.window for layer in self._windowed), default=None)

    @classmethod
    def for_network(cls, network: nn.Module, kv_bits: int | None = None) -> SlotCache | None:
        """An empty cache, or None if the network uses a kind of layer that this cannot hold."""
        native = make_prompt_cache(network)
        layers: list[AttentionSlots | RecurrentState] = []
        for leaf in _leaves(native):
            kind = type(leaf).__name__  # mlx-vlm has classes of its own by the same names.
            if is_state(leaf):
                layers.append(RecurrentState(type(leaf), [None] * len(leaf.cache)))
            elif kind == "KVCache":
                layers.append(AttentionSlots(0, kv_bits))
            elif kind == "RotatingKVCache" and not leaf.keep:
                layers.append(AttentionSlots(leaf.max_size, kv_bits))
            else:
                return None
        return cls(native, layers, 0, kv_bits)

    @property
    def slots(self) -> int:
        """How many slots a row has room for."""
        return max((layer.size for layer in self._attention[:1]), default=0)

    @property
    def depth(self) -> int:
        """How many of the network's layers have a cache."""
        return len(self._shape)

    @property
    def is_quantised(self) -> bool:
        return any(layer.is_quantised for layer in self._attention)

    @property
    def head_sizes(self) -> set[int]:
        """Of a cache that has been used, and is not quantised."""
        return {layer.arrays[0].shape[3] for layer in self._attention if layer.arrays}

    def row_size(self) -> RowSize:
        """Of a cache that has been used."""
        states = arrays_in([layer.arrays for layer in self._recurrent])
        slot_bytes: Counter[float] = Counter()
        for layer in self._attention:
            slot_bytes[layer.window or math.inf] += layer.slot_bytes
        return RowSize(sum(array.nbytes // len(array) for array in states), slot_bytes)

    def trim_windows(self, min_rewind_len: int) -> None:
        for layer in self._windowed:
            layer.trim_window(min_rewind_len)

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

    def gather(
        self, slices: Sequence[CacheSlice], room: int = 0, prefix: SharedPrefix | None = None
    ) -> SlotCache:
        """An empty slice is taken from this cache, which must then be empty too."""
        # Neighbours from one cache are taken in one operation.
        runs: list[tuple[Any, mx.array]] = [
            (source or self, mx.array([each.batch_index for each in run]))
            for source, run in itertools.groupby(slices, key=lambda each: each.cache)
        ]
        cached_len = max(each.cached_len for each in slices)
        shared: Any = prefix and prefix.cache
        layers = [
            layer.gather(
                [(source._layers[index], indices) for source, indices in runs],
                cached_len,
                room,
                (shared._layers[index], prefix.length) if prefix else None,
            )
            for index, layer in enumerate(self._layers)
        ]
        gathered = SlotCache(self._shape, layers, len(slices), self.kv_bits)
        gathered.prefix = prefix
        return gathered

    def can_take(self, source: SlotCache) -> bool:
        return all(map(AttentionSlots.can_take, self._windowed, source._windowed))

    def put(self, indices: list[int], source: SlotCache) -> None:
        """Overwrite the rows at `indices` with `source`, in place. No other row is copied."""
        for layer, other in zip(self._attention, source._attention, strict=True):
            layer.put(indices, other)
        self.put_states(indices, [layer.arrays for layer in source._recurrent])

    def put_states(self, indices: list[int], states: list[list[Any]]) -> None:
        for layer, arrays in zip(self._recurrent, states, strict=True):
            layer.put(indices, arrays)


def _leaves(layers: Sequence[Any]) -> Iterator[Any]:
    for layer in layers:
        yield from _leaves(layer.caches) if isinstance(layer, CacheList) else [layer]


def _nest(shape: Sequence[Any], leaves: Iterator[Any]) -> list[Any]:
    return [
        CacheList(*_nest(layer.caches, leaves)) if isinstance(layer, CacheList) else next(leaves)
        for layer in shape
    ]
