"""From the hidden states of a pass to the results of its hidden-state queries."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ..errors import NumericalError
from .layout import RowInput
from .protocol import Feature, HiddenQuery, HiddenResult
from .rows import Row


class _Chunk(NamedTuple):
    """The part of a query's span that is in this pass: the columns from `start` to `end`."""

    row: Row
    number: int
    start: int
    end: int
    is_last: bool


class Pooler:
    """Pools on the device, for all rows at once. Pass its `hooks` to the network."""

    def __init__(self, inputs: Mapping[Row, RowInput]) -> None:
        self._chunks: dict[tuple[Feature, ...], list[_Chunk]] = defaultdict(list)
        for row, fed in inputs.items():
            if row.pool_start is None:
                continue
            width = len(fed.tokens)
            for slot, number, query in row.queries:
                end = slot + 1 - fed.cached_len
                if isinstance(query, HiddenQuery) and end - query.span < width:
                    chunk = _Chunk(row, number, end - query.span, min(end, width), end <= width)
                    self._chunks[query.features].append(chunk)
        # [chunks, D] for each feature of each group of queries.
        self.arrays: list[dict[Feature, mx.array]] = [{} for _ in self._chunks]

    @property
    def hooks(self) -> dict[int, Callable[[mx.array], None]]:
        layers = {feature.layer for features in self._chunks for feature in features}
        return {layer: functools.partial(self._pool_layer, layer) for layer in layers}

    def _pool_layer(self, layer: int, hidden: mx.array) -> None:
        for (features, chunks), arrays in zip(self._chunks.items(), self.arrays, strict=True):
            for feature in features:
                if feature.layer == layer:
                    arrays[feature] = _pool(hidden, feature, chunks)

    def results(self) -> Iterator[tuple[Row, int, HiddenResult | Exception]]:
        """Wait for the device. A span that goes on in a later pass is kept with its row."""
        for chunks, arrays in zip(self._chunks.values(), self.arrays, strict=True):
            mx.eval(arrays)
            on_host = {feature: np.array(array) for feature, array in arrays.items()}
            for index, (row, number, _, _, is_last) in enumerate(chunks):
                pooled = {feature: vectors[index] for feature, vectors in on_host.items()}
                for feature, earlier in row.pooled.pop(number, {}).items():
                    if merge := _MERGES.get(feature.pooling):
                        pooled[feature] = merge(earlier, pooled[feature])
                if is_last:
                    yield row, number, _normalised(pooled)
                else:
                    row.pooled[number] = pooled


_MERGES = {"mean": np.add, "max": np.maximum}


def _pool(hidden: mx.array, feature: Feature, chunks: list[_Chunk]) -> mx.array:
    """[B, W, D] -> [chunks, D]."""
    rows, starts, ends = mx.array([(it.row.batch_index, it.start, it.end) for it in chunks]).T
    if feature.pooling == "last":
        return hidden[rows, ends - 1].astype(mx.float32)
    columns = mx.arange(hidden.shape[1])
    in_span = ((starts[:, None] <= columns) & (columns < ends[:, None]))[..., None]
    hidden = hidden[rows].astype(mx.float32)
    if feature.pooling == "mean":  # A sum will do, as only its direction is kept.
        return mx.where(in_span, hidden, 0).sum(axis=1)
    # A few tokens have far larger states than the rest, and would be every maximum.
    return mx.where(in_span, mx.fast.rms_norm(hidden, None, 1e-12), -mx.inf).max(axis=1)


def _normalised(pooled: HiddenResult) -> HiddenResult | NumericalError:
    if all(np.isfinite(vector).all() for vector in pooled.values()):
        return {feature: unit(vector) for feature, vector in pooled.items()}
    return NumericalError("the network's hidden states hold NaN or infinity; try dtype='bfloat16'")


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-20)
