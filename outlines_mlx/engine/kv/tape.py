"""Stepping a recurrent state back to any token of a pass.

A state cannot be cut short, as keys and values can. So a pass over guesses keeps each recurrent
layer's inputs, and the state before them. To step back, the layer is called again on the inputs
that stay. MLX is lazy, so only what the state depends on is computed, and no other layer runs.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from ..layout import Layout
from .recurrent import is_state


class _Call(NamedTuple):
    layer: Callable[..., object]
    args: list[Any]
    kwargs: dict[str, Any]
    state: Any  # As it was before the call.


class Tape:
    """The calls of one pass to its recurrent layers."""

    def __init__(self, layout: Layout) -> None:
        self._shape = len(layout.rows), layout.width
        self._calls: list[_Call] = []

    def record(self, layer: Callable[..., object], args: Any, kwargs: dict[str, Any]) -> None:
        """Before a layer of any kind is called."""
        for state in filter(is_state, (*args, *kwargs.values())):
            before = type(state)(len(state.cache))
            before.cache = list(map(_unaliased, state.cache))
            named = {name: _unaliased(value) for name, value in kwargs.items()}
            self._calls.append(_Call(layer, list(map(_unaliased, args)), named, before))

    def states(self, batch_index: int, count: int) -> list[list[Any]]:
        """The arrays of each recurrent layer for one row, after `count` of the pass's tokens."""
        return [self._replay(call, batch_index, count) for call in self._calls]

    def _replay(self, call: _Call, batch_index: int, count: int) -> list[Any]:
        row = slice(batch_index, batch_index + 1)
        state = copy.copy(call.state)
        state.cache = [None if array is None else array[row] for array in call.state.cache]

        def cut(value: Any) -> Any:
            if isinstance(value, mx.array) and value.shape[:2] == self._shape:
                return value[row, :count]
            if isinstance(value, mx.array) and value.shape == self._shape[:1]:
                return value[row]  # The rows' offsets.
            return state if is_state(value) else value

        if count:
            call.layer(*map(cut, call.args), **{name: cut(it) for name, it in call.kwargs.items()})
        return state.cache


class Undo(NamedTuple):
    """A row's part in a tape."""

    tape: Tape
    batch_index: int
    cached_len: int  # Before that pass.


def _unaliased(value: Any) -> Any:
    """A layer's `x += y` would change the array that was recorded. This copies no data."""
    return copy.copy(value) if isinstance(value, mx.array) else value
