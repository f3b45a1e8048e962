"""The state of one recurrent or convolutional layer, for a batch of rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..layout import Layout
from .rowwise import put_rows, stack


def is_state(value: object) -> bool:
    """Whether it is mlx-lm's cache for such a layer, or mlx-vlm's of the same name."""
    return type(value).__name__ == "ArraysCache"


class RecurrentState:
    """A few arrays [B, ...], which start as zeros. Free rows at the end may be missing."""

    def __init__(self, kind: type, arrays: list[Any]) -> None:
        """`kind` is mlx-lm's class for such a state."""
        self._kind = kind
        self.arrays = arrays

    def begin(self, layout: Layout) -> Any:
        self._native = self._kind(len(self.arrays))
        self._native.cache = [_with_rows(array, len(layout.rows)) for array in self.arrays]
        if min(layout.lengths) < layout.width:
            self._native.prepare(lengths=layout.lengths)
        return self._native

    def finish(self) -> None:
        self.arrays = list(self._native.cache)
        del self._native

    def gather(self, runs: Sequence[tuple[RecurrentState, mx.array]], *_: object) -> RecurrentState:
        arrays = []
        for index in range(len(self.arrays)):
            held = [(source.arrays[index], indices) for source, indices in runs]
            parts = [
                (None if array is None else array[indices], indices) for array, indices in held
            ]
            like = next((part for part, _ in parts if part is not None), None)
            arrays.append(None if like is None else stack(parts, like))
        return RecurrentState(self._kind, arrays)

    def put(self, indices: list[int], arrays: Sequence[mx.array | None]) -> None:
        for index, (array, new) in enumerate(zip(self.arrays, arrays, strict=True)):
            if array is not None:
                self.arrays[index] = _with_rows(array, max(len(array), max(indices) + 1))
                put_rows(self.arrays[index], indices, new)


def _with_rows(array: Any, count: int) -> Any:
    if array is None or len(array) == count:
        return array
    if len(array) > count:
        return array[:count]
    return mx.pad(array, [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1))
