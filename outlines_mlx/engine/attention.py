"""Attention to keys and values as the cache holds them: after a shared prefix, or quantised.

MLX's fused kernels neither broadcast keys over a batch nor return what is needed to merge two of
their results. So this is unfused: the queries of all rows meet the prefix in one product.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .quantised import Quantised

_NAME = "scaled_dot_product_attention"
Stored = mx.array | Quantised


class Joined(mx.array):
    """Keys or values [B, heads, S, D], as a network expects them, and the parts they are made of.

    MLX is lazy, so the whole is only built for a network that computes on it.
    """

    shared: mx.array | None  # [1, heads, P, D]
    own: Stored  # [B, heads, S - P, D]


def join(shared: Stored | None, own: Stored) -> mx.array:
    if shared is None and not isinstance(own, Quantised):
        return own
    whole = _plain(own)
    if shared is not None:
        shared = _plain(shared)  # So many queries meet it that unpacking it once is cheaper.
        copies = mx.broadcast_to(shared, (len(whole), *shared.shape[1:]))
        whole = mx.concatenate([copies, whole], axis=2)
    joined = Joined(whole)
    joined.shared, joined.own = shared, own
    return joined


def _plain(stored: Stored) -> mx.array:
    return stored.dequantised() if isinstance(stored, Quantised) else stored


@functools.cache
def attending_apart(kind: type) -> type | None:
    """A subclass of a module's class whose attention takes `Joined` arrays apart, if it has any.

    Networks import mlx-lm's attention by name, so the methods that call it are given other globals.
    """
    methods = {}
    for name in dir(kind):
        method = getattr(kind, name, None)
        if not isinstance(method, types.FunctionType):
            continue
        if _NAME in method.__code__.co_names and _NAME in method.__globals__:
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
        if isinstance(keys, Joined) and isinstance(values, Joined) and _is_better(queries, keys):
            return _attend(queries, keys, values, scale, mask, **sinks)
        return plain(queries, keys, values, cache=cache, scale=scale, mask=mask, **sinks)

    return attention


def _is_better(queries: mx.array, keys: Joined) -> bool:
    """In a wide pass the scores would outgrow one layer's whole keys and values.

    So a GPU gives those to its fused kernel. A CPU has none, and would only hold both.
    """
    _, heads, width, size = queries.shape
    is_narrow = width * heads <= size * keys.shape[1]
    return is_narrow or (keys.shared is not None and mx.default_device() == mx.cpu)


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
    kv_heads = keys.shape[1]
    folded = (queries.astype(mx.float32) * scale).reshape(batch, kv_heads, -1, size)
    own = keys.own
    scores = own.scores(folded) if isinstance(own, Quantised) else folded @ own.swapaxes(2, 3)
    if keys.shared is not None:
        shared = _shared_product(folded, keys.shared.swapaxes(2, 3))
        scores = mx.concatenate([shared, scores], axis=-1)
    scores = _masked(scores.reshape(batch, heads, width, -1), mask)
    if sinks is None:
        weights = mx.softmax(scores, axis=-1)
    else:
        total = mx.logsumexp(scores, axis=-1, keepdims=True)
        weights = mx.exp(scores - mx.logaddexp(total, sinks[:, None, None]))
    weights = weights.reshape(batch, kv_heads, -1, keys.shape[2])

    def part(first: int, end: int | None = None) -> mx.array:
        return weights[..., first:end].astype(values.dtype)

    first, own = 0 if values.shared is None else values.shared.shape[2], values.own
    output = own.weighted(part(first)) if isinstance(own, Quantised) else part(first) @ own
    if values.shared is not None:
        output += _shared_product(part(0, first), values.shared)
    return output.reshape(batch, heads, width, -1)


def _shared_product(rows: mx.array, shared: mx.array) -> mx.array:
    """[B, K, G * W, X] @ [1, K, X, Y] -> [B, K, G * W, Y], reading `shared` once."""
    product = rows.swapaxes(0, 1).flatten(1, 2) @ shared[0]
    return mx.unflatten(product, 1, (len(rows), -1)).swapaxes(0, 1)


def _masked(scores: mx.array, mask: mx.array | str | None) -> mx.array:
    if mask is None:
        return scores
    if isinstance(mask, str):
        width, slots = scores.shape[2:]
        mask = mx.arange(slots) <= mx.arange(slots - width, slots)[:, None]
    if mask.dtype == mx.bool_:
        return mx.where(mask, scores, mx.finfo(mx.float32).min)
    return scores + mask
