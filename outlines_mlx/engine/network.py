"""The only forward pass.

mlx-lm's networks take no positions, no choice of outputs and no precision, and give no hidden
states. These are supplied by calling a shallow copy of the network with a few modules wrapped. The
network is never changed.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .attention import attending_apart
from .kv.caches import Cache, arrays_in
from .kv.tape import Tape
from .layout import Layout, bucket_size

_Path = tuple[str | int, ...]
_Patches = dict[_Path, Callable[[Any], Any]]
_BACKBONES: tuple[_Path, ...] = (
    ("language_model", "model"),
    ("model",),
    ("backbone",),
    ("transformer",),
    ("language_model", "norm"),  # A network without a backbone of its own ends in this.
)
# The layers whose arrays all have a row for each token, if they serve as the output layer.
_HEADS = (nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.QuantizedEmbedding)


class Network:
    def __init__(self, module: Any) -> None:
        self.module = module
        self._backbone = next(
            (path for path in _BACKBONES if _find(module, path) is not None), None
        )
        # A network for pictures is given the layout, and may then place tokens itself.
        self._takes_layout = getattr(module, "takes_layout", False)
        self._takes_positions = getattr(module, "takes_positions", False)
        ropes = [path for path, node in _walk(module) if _is_rope(path, node)]
        self._ropes = [] if self._takes_positions else ropes
        self._heads: list[_Path] = []
        self._attentions = [path for path, node in _walk(module) if _attends(node)]
        paths = {id(node): path for path, node in _walk(module)}
        self._layers = [paths[id(it)] for it in getattr(module, "layers", ()) if id(it) in paths]

    @property
    def depth(self) -> int:
        """How many layers there are."""
        return len(self._layers)

    def find_heads(self, logit_width: int) -> bool:
        """Whether any layer could be the output layer, and has less precision than float32."""
        self._heads = [
            path
            for path, node in _walk(self.module)
            if type(node) in _HEADS
            and len(node.weight) == logit_width
            and node.get("scales", node.weight).dtype != mx.float32
        ]
        return bool(self._heads)

    @property
    def can_skip_logits(self) -> bool:
        return self._backbone is not None

    @property
    def can_place_tokens(self) -> bool:
        return self._takes_positions or bool(self._ropes)

    @property
    def can_attend_apart(self) -> bool:
        """If not, each layer joins a shared prefix to every row for as long as it runs."""
        return bool(self._attentions)

    def setting(self, name: str) -> Any:
        """What the arguments of any part of the network set `name` to, at any depth, or None."""
        names = ("args", "config")  # As mlx-lm and mlx-vlm call them.
        parts = (getattr(part, each, None) for part in self.module.modules() for each in names)
        settings: Any = tree_flatten([getattr(args, "__dict__", None) for args in parts])
        # A wrapper's raw `text_config` also holds what the network inside it ignores.
        used = ((path, value) for path, value in settings if ".text_config." not in path and value)
        return next((value for path, value in used if path.endswith(f".{name}")), None)

    def share_after(self, layer: int) -> float:
        """The share of the layers' weights that come after this one, counted from 1."""
        sizes = [sum(a.nbytes for a in arrays_in(it.parameters())) for it in self.module.layers]
        return sum(sizes[layer:]) / sum(sizes)

    def forward(
        self,
        layout: Layout,
        cache: Cache,
        wanted: list[int],
        skip: bool,
        precise: Sequence[int] = (),
        hooks: Mapping[int, Callable[[mx.array], None]] = {},
        exit_layer: int | None = None,
        tape: Tape | None = None,
    ) -> mx.array:
        """Lazy logits [len(wanted), V]; `wanted` indexes the flattened [B, W] inputs.

        With `skip`, the output layer only sees those positions. It computes the logits of the
        tokens in `precise` in float32. A hook gets the output [B, W, D] of its layer, counted
        from 1. No layer after `exit_layer` runs, and then there are no logits. A `tape` records
        the calls to the layers.
        """
        patches: _Patches = {}
        if layout.is_tree:
            positions = layout.positions.reshape(-1)
            patches = dict.fromkeys(self._ropes, lambda rope: _PerTokenRope(rope, positions))
        if cache.prefix or cache.kv_bits:
            patches |= dict.fromkeys(self._attentions, _attending_apart)
        if precise:
            extra = bucket_size(len(precise), len(precise)) - len(precise)  # For fewer shapes.
            tokens = mx.array([*precise, *[precise[-1]] * extra])
            patches |= dict.fromkeys(self._heads, lambda head: _Float32Head(head, tokens))
        rows = None
        if wanted != list(range(len(layout.rows) * layout.width)):
            rows = mx.array(wanted, mx.int32)
        if skip and wanted and rows is not None and self._backbone:
            selected, rows = rows, None
            patches[self._backbone] = lambda backbone: _SelectingBackbone(backbone, selected)

        uncalled = dict(hooks)

        def after_layer(layer: int, hidden: mx.array) -> None:
            if hidden.shape[:2] != (len(layout.rows), layout.width):
                raise ValueError(f"its layers put out arrays of the shape {hidden.shape}")
            if hook := uncalled.pop(layer, None):
                hook(hidden.flatten(2))
            if layer == exit_layer:
                raise _EarlyExit

        def wrapped(number: int, layer: Any) -> Any:
            layer = _TapedLayer(layer, tape) if tape else layer
            if number in hooks or number == exit_layer:
                return _HookedLayer(layer, functools.partial(after_layer, number))
            return layer

        for number in range(1, self.depth + 1) if tape else filter(None, {*hooks, exit_layer}):
            patches[self._layers[number - 1]] = functools.partial(wrapped, number)

        module = _patched(self.module, patches) if patches else self.module
        extras = {"layout": layout} if self._takes_layout else {}
        try:
            logits = module(layout.inputs(), cache=cache.begin(layout), **extras)
        except _EarlyExit:
            logits = None
        if uncalled:
            raise ValueError("it does not call its layers one by one")
        cache.finish()
        if logits is None:
            return mx.zeros((0, 0))
        logits = logits.reshape(-1, logits.shape[-1])
        return logits if rows is None else logits[rows]


class _EarlyExit(Exception):
    """Ends a forward pass after its exit layer."""


class _Wrapper:
    def __init__(self, inner: Any, argument: Any) -> None:
        self._inner = inner
        self._argument = argument

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


class _SelectingBackbone(_Wrapper):
    """Hidden states [B, W, D] -> [1, wanted, D]. The network applies its own head and scaling."""

    def __call__(self, *args: Any, **kwargs: Any) -> mx.array:
        hidden = self._inner(*args, **kwargs)
        return hidden.reshape(-1, hidden.shape[-1])[self._argument][None]


class _LayerWrapper(_Wrapper):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Some networks choose a layer's mask by `isinstance`."""
        return self._inner.__class__


class _HookedLayer(_LayerWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self._inner(*args, **kwargs)
        self._argument(output if isinstance(output, mx.array) else output[0])
        return output


class _TapedLayer(_LayerWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._argument.record(self._inner, args, kwargs)
        return self._inner(*args, **kwargs)


class _PerTokenRope(_Wrapper):
    """`mx.fast.rope` takes one offset a row, so each token is made a row of its own."""

    def __call__(self, x: mx.array, offset: Any = None) -> mx.array:
        batch, heads, width, size = x.shape
        tokens = x.transpose(0, 2, 1, 3).reshape(batch * width, heads, 1, size)
        turned = self._inner(tokens, offset=self._argument)
        return turned.reshape(batch, width, heads, size).transpose(0, 2, 1, 3)


class _Float32Head(_Wrapper):
    """In bfloat16, logits near 20 are an eighth apart, so that candidates often tie exactly.

    Casting the whole layer would copy gigabytes, so only some tokens' rows of it are cast. The
    network still applies its own scaling to the result.
    """

    def __call__(self, x: mx.array) -> mx.array:
        is_linear = isinstance(self._inner, nn.Linear | nn.QuantizedLinear)
        return self._logits("__call__", x) if is_linear else self._inner(x)

    def as_linear(self, x: mx.array) -> mx.array:
        return self._logits("as_linear", x)

    def _logits(self, method: str, x: mx.array) -> mx.array:
        tokens = self._argument
        arrays = [(name,) for name, array in self._inner.items() if isinstance(array, mx.array)]
        few = _patched(self._inner, dict.fromkeys(arrays, lambda array: array[tokens]))
        logits = getattr(self._inner, method)(x).astype(mx.float32)
        logits[..., tokens] = getattr(few, method)(x.astype(mx.float32))
        return logits


def _find(node: Any, path: _Path) -> Any:
    for key in path:
        node = node.get(key) if isinstance(node, dict) else None
    return node if isinstance(node, nn.Module) else None


def _is_rope(path: _Path, node: Any) -> bool:
    return path[-1:] in (("rope",), ("rotary_emb",)) and callable(node)


def _attends(node: Any) -> bool:
    return isinstance(node, nn.Module) and attending_apart(type(node)) is not None


def _attending_apart(module: nn.Module) -> nn.Module:
    return _shallow_copy(module, attending_apart(type(module)))


def _shallow_copy(node: Any, kind: Any) -> Any:
    copy = dict.__new__(kind)
    dict.update(copy, node)
    if isinstance(node, nn.Module):
        vars(copy).update(vars(node))
    return copy


def _walk(node: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    yield path, node
    if isinstance(node, dict | list) and not _is_rope(path, node):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _walk(child, (*path, key))


def _patched(node: Any, patches: _Patches) -> Any:
    """A copy of `node` that shares all but the modules on the paths to the patches."""
    below: dict[str | int, _Patches] = {}
    for path, wrap in patches.items():
        if path:
            below.setdefault(path[0], {})[path[1:]] = wrap
    if below:
        original = node
        node = list(node) if isinstance(node, list) else _shallow_copy(node, type(node))
        for key, inner in below.items():
            node[key] = _patched(original[key], inner)
    return patches[()](node) if () in patches else node
