"""Attention to a prefix that the rows of a pass share, without a copy of it for each.

MLX's fused kernels neither broadcast keys over a batch nor return what is needed to merge two of
their results. So this is unfused: the queries of all rows meet the prefix in one product.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import mlx.core as mx

_NAME = "scaled_dot_product_attention"


class Joined(mx.array):
    """Keys or values [B, heads, S, D], as a network expects them, and the parts they are made of.

    MLX is lazy, so the whole is only built for a network that computes on it.
    """

    shared: mx.array  # [1, heads, P, D]
    own: mx.array  # [B, heads, S - P, D]


def join(shared: mx.array, own: mx.array) -> Joined:
    copies = mx.broadcast_to(shared, (len(own), *shared.shape[1:]))
    joined = Joined(mx.concatenate([copies, own], axis=2))
    joined.shared, joined.own = shared, own
    return joined


@functools.cache
def attending_apart(kind: type) -> type | None:
    """A subclass of a module's class whose attention takes `Joined` arrays apart, if it has any.

    Networks import mlx-lm's attention by name, so the methods that call it are given other globals.
    """
    methods = {}
    for name in dir(kind):
        method = getattr(kind, name, None)
        is_function = isinstance(method, types.FunctionType)
        if is_function and _NAME in method.__code__.co_names and _NAME in method.__globals__:
            names = method.__globals__ | {_NAME: _dispatching(method.__globals__[_NAME])}
            methods[name] = types.FunctionType(
                method.__code__, names, name, method.__defaults__, method.__closure__
            )
            methods[name].__kwdefaults__ = method.__kwdefaults__
    return type(kind.__name__, (kind,), methods) if methods else None


def _dispatching(plain: Callable[..., mx.array]) -> Callable[..., mx.array]:
    def attention(
        queries: mx.array,
        keys: mx.array,
        values: mx.array,
        cache: Any,
        scale: float,
        mask: mx.array | str | None,
        **sinks: mx.array | None,
    ) -> mx.array:
        if isinstance(keys, Joined) and isinstance(values, Joined) and _is_narrow(queries, keys):
            return _attend(queries, keys, values, scale, mask, **sinks)
        return plain(queries, keys, values, cache=cache, scale=scale, mask=mask, **sinks)

    return attention


def _is_narrow(queries: mx.array, keys: mx.array) -> bool:
    """In a wider pass the scores would outgrow one layer's copies of the prefix.

    So a GPU gives those copies to its fused kernel. A CPU has none.
    """
    _, heads, width, size = queries.shape
    return mx.default_device() == mx.cpu or width * heads <= size * keys.shape[1]


def _attend(
    queries: mx.array,
    keys: Joined,
    values: Joined,
    scale: float,
    mask: mx.array | str | None,
    sinks: mx.array | None = None,
) -> mx.array:
    """With K heads of keys, each serving G heads of queries. Scores are float32, as when fused."""
    batch, heads, width, size = queries.shape
    kv_heads, shared = keys.shared.shape[1:3]
    folded = (queries.astype(mx.float32) * scale).reshape(batch, kv_heads, -1, size).swapaxes(0, 1)
    scores = mx.concatenate(
        [
            _shared_product(folded, keys.shared.swapaxes(2, 3)),
            folded @ keys.own.transpose(1, 0, 3, 2),
        ],
        axis=-1,
    )
    scores = _masked(scores.reshape(kv_heads, batch, -1, width, keys.shape[2]), mask)
    if sinks is None:
        weights = mx.softmax(scores, axis=-1)
    else:
        total = mx.logsumexp(scores, axis=-1, keepdims=True)
        weights = mx.exp(scores - mx.logaddexp(total, sinks.reshape(kv_heads, 1, -1, 1, 1)))
    weights = weights.astype(values.dtype).flatten(2, 3)
    output = _shared_product(weights[..., :shared], values.shared)
    output += weights[..., shared:] @ values.own.swapaxes(0, 1)
    return output.swapaxes(0, 1).reshape(batch, heads, width, -1)


def _shared_product(rows: mx.array, shared: mx.array) -> mx.array:
    """[K, B, G * W, X] @ [1, K, X, Y] -> [K, B, G * W, Y], reading `shared` once."""
    return (rows.flatten(1, 2) @ shared[0]).reshape(*rows.shape[:3], -1)


def _masked(scores: mx.array, mask: mx.array | str | None) -> mx.array:
    """`scores` are [K, B, G, W, S], and `mask` is made for [B, K * G, W, S]."""
    if mask is None:
        return scores
    kv_heads, _, _, width, slots = scores.shape
    if isinstance(mask, str):
        mask = mx.arange(slots) <= mx.arange(slots - width, slots)[:, None]
    if mask.ndim == 4 and mask.shape[1] > 1:
        mask = mx.unflatten(mask, 1, (kv_heads, -1)).swapaxes(0, 1)
    if mask.dtype == mx.bool_:
        return mx.where(mask, scores, mx.finfo(mx.float32).min)
    return scores + mask
