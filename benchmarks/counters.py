"""Counting the operations that some work launches, and the bytes of KV cache that it copies."""

import contextlib
import io
from dataclasses import dataclass
from unittest import mock

import harness  # noqa: F401  # Before MLX.
import mlx.core as mx
from mlx_lm.models.cache import BatchKVCache, KVCache

from outlines_mlx.engine.kv import caches
from outlines_mlx.engine.kv.slots import AttentionSlots


@dataclass
class Counts:
    operations: int = 0
    copied: int = 0


def count(model, work):
    """Run `work` from an empty prefix cache. Counting is slow, so this run is never timed."""
    counts = Counts()

    def launching(evaluate):
        def counted(*arrays):
            graph = io.StringIO()
            mx.export_to_dot(graph, *caches.arrays_in(list(arrays)))
            counts.operations += graph.getvalue().count("shape=rectangle")
            return evaluate(*arrays)

        return counted

    def copying(method, size):
        """`size` has the object before the call, and returns a function of the result."""

        def counted(self, *args, **kwargs):
            measure = size(self, *args)
            result = method(self, *args, **kwargs)
            counts.copied += measure(result)
            return result

        return counted

    def of_result(*_):
        return _bytes

    def of_self(self, *_):
        return lambda _: _bytes(self)

    def if_grown(self, *_):
        before = _bytes(self)
        return lambda _: before * (_bytes(self) != before)

    def if_rolled(self):
        is_rolled = self._right_padding is not None
        return lambda _: _bytes(self) * is_rolled

    copies = [
        (AttentionSlots, "gather", of_result),
        (AttentionSlots, "put", lambda _, indices, source: lambda _: _bytes(source)),
        (AttentionSlots, "update_and_fetch", if_grown),
        (KVCache, "update_and_fetch", if_grown),
        (BatchKVCache, "update_and_fetch", if_grown),
        (BatchKVCache, "filter", of_self),
        (BatchKVCache, "extend", of_self),
        (BatchKVCache, "finalize", if_rolled),
    ]
    model.prefix_cache.clear()
    with contextlib.ExitStack() as stack:
        for name in ("eval", "async_eval"):
            stack.enter_context(mock.patch.object(mx, name, launching(getattr(mx, name))))
        tolist = launching(lambda array, plain=mx.array.tolist: plain(array))
        stack.enter_context(mock.patch.object(mx.array, "tolist", tolist))
        for kind, name, size in copies:
            stack.enter_context(mock.patch.object(kind, name, copying(getattr(kind, name), size)))
        work()
    return counts


def _bytes(layer):
    return 0 if layer.keys is None else layer.keys.nbytes + layer.values.nbytes
