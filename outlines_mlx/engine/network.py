"""The only forward pass.

mlx-lm's networks take neither positions nor a choice of outputs. Both are supplied by calling a
shallow copy of the network with a few modules wrapped; the caller's network is never changed.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .caches import Cache
from .layout import Layout

_Path = tuple[str | int, ...]
_TRUNKS: tuple[_Path, ...] = (
    ("language_model", "model"),
    ("model",),
    ("backbone",),
    ("transformer",),
)


class Network:
    def __init__(self, module: Any) -> None:
        self.module = module
        self._trunk = next((path for path in _TRUNKS if _find(module, path) is not None), None)
        self._ropes = _rope_paths(module, ())

    @property
    def can_skip_logits(self) -> bool:
        return self._trunk is not None

    @property
    def can_place_tokens(self) -> bool:
        return bool(self._ropes)

    def has_setting(self, name: str) -> bool:
        """Whether the arguments of any part of the network set `name`, at any depth."""
        parts = (getattr(part, "args", None) for part in self.module.modules())
        settings: Any = tree_flatten([getattr(args, "__dict__", None) for args in parts])
        # A wrapper's raw `text_config` also holds what the network inside it ignores.
        used = (path for path, value in settings if ".text_config." not in path and value)
        return any(path.endswith(f".{name}") for path in used)

    def forward(self, layout: Layout, cache: Cache, wanted: list[int], skip: bool) -> mx.array:
        """Lazy logits [len(wanted), V]; `wanted` indexes the flattened [B, W] inputs.

        With `skip`, the output layer only sees those positions.
        """
        everything = wanted == list(range(len(layout.lanes) * layout.width))
        rows = mx.array(wanted, mx.int32)
        swaps: dict[_Path, Callable[[Any], Any]] = {}
        if layout.is_tree:
            positions = layout.positions().reshape(-1)
            swaps = dict.fromkeys(self._ropes, lambda rope: _PlacedRope(rope, positions))
        skips = bool(skip and wanted and not everything)
        if skips and self._trunk:
            swaps[self._trunk] = lambda trunk: _SelectingTrunk(trunk, rows)

        cache.begin(layout)
        module = _swapped(self.module, swaps) if swaps else self.module
        logits = module(layout.inputs(), cache=cache.layers)
        logits = logits.reshape(-1, logits.shape[-1])
        return logits if everything or skips else logits[rows]


class _Wrapper:
    def __init__(self, inner: Any, argument: mx.array) -> None:
        self._inner = inner
        self._argument = argument

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _SelectingTrunk(_Wrapper):
    """Hidden states [B, W, D] -> [1, wanted, D]. The network applies its own head and scaling."""

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        hidden = self._inner(*args, **kwargs)
        return hidden.reshape(-1, hidden.shape[-1])[self._argument][None]


class _PlacedRope(_Wrapper):
    """`mx.fast.rope` takes one offset a row, so each token is made a row of its own."""

    def __call__(self, x: mx.array, offset: Any = None) -> mx.array:
        batch, heads, width, size = x.shape
        tokens = x.transpose(0, 2, 1, 3).reshape(batch * width, heads, 1, size)
        turned = self._inner(tokens, offset=self._argument)
        return turned.reshape(batch, width, heads, size).transpose(0, 2, 1, 3)


def _find(node: Any, path: _Path) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, nn.Module) else None


def _rope_paths(node: Any, path: _Path) -> list[_Path]:
    if path[-1:] in (("rope",), ("rotary_emb",)) and callable(node):
        return [path]
    children: Any = node.items() if isinstance(node, dict) else ()
    children = enumerate(node) if isinstance(node, list) else children
    return [found for key, child in children for found in _rope_paths(child, (*path, key))]


def _swapped(node: Any, swaps: dict[_Path, Callable[[Any], Any]]) -> Any:
    """A copy of `node` that shares all but the modules on the paths to the swaps."""
    below: dict[str | int, dict[_Path, Callable[[Any], Any]]] = {}
    for path, wrap in swaps.items():
        if path:
            below.setdefault(path[0], {})[path[1:]] = wrap
    if below:
        original = node
        if isinstance(original, list):
            node = list(original)
        else:
            node = dict.__new__(type(original))
            dict.update(node, original)
            if isinstance(original, nn.Module):
                vars(node).update(vars(original))
        for key, inner in below.items():
            node[key] = _swapped(original[key], inner)
    return swaps[()](node) if () in swaps else node
