"""The right numbers: one row, on mlx-lm's own cache, with none of our engine in between."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from ..engine.quantised import Quantised, can_quantise, quantise
from ..results import Completion, Token

_CHUNK = 256


class Reference:
    def __init__(self, network: nn.Module, kv_bits: int | None = None) -> None:
        self._network = network
        self._kv_bits = kv_bits
        # The whole chunks of the last long prompt. Several workloads begin with the same one.
        self._known: tuple[Sequence[int], Any] = ([], None)

    def compare(
        self, prompt: Sequence[int], completion: Completion, lossless: "Reference | None" = None
    ) -> tuple[float, float, float]:
        """The mean error of the log-probs in `completion`, the spread of the right ones, and their
        mean distance from those of `lossless`.

        It is a mean because in half precision one token may take other experts, by rounding alone.
        """
        steps = _steps(completion)
        answer = [token.id for token in steps]
        right = self._logprobs(prompt, answer)
        pairs = []
        for token, row in zip(steps, right, strict=True):
            pairs.append((token.logprob, row[token.id]))
            pairs += [(each.logprob, row[each.id]) for each in token.alternatives]
            if token.rank == 1:
                pairs.append((token.logprob, row.max()))
        got, want = np.array(pairs, np.float64).T
        is_possible = right > -1e3
        exact = lossless._logprobs(prompt, answer) if lossless else right
        loss = float(np.abs(right[is_possible] - exact[is_possible]).mean())
        return float(np.abs(got - want).mean()), float(np.std(right, where=is_possible)), loss

    def _logprobs(self, prompt: Sequence[int], answer: Sequence[int]) -> np.ndarray:
        """[len(answer), V]"""
        head = prompt[: (len(prompt) - 1) // _CHUNK * _CHUNK]
        tail = mx.array([[*prompt[len(head) :], *answer[:-1]]])
        logits = self._network(tail, cache=self._cache_after(head))[0, -len(answer) :]
        logits = logits.astype(mx.float32)
        return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))

    def _cache_after(self, tokens: Sequence[int]) -> Any:
        if tokens and tokens == self._known[0]:
            return copy.deepcopy(self._known[1])
        cache = make_prompt_cache(self._network)
        for leaf in (leaf for layer in cache for leaf in getattr(layer, "caches", [layer])):
            if self._kv_bits and hasattr(leaf, "update_and_fetch"):
                kind: type = type(leaf)
                leaf.__class__ = _lossy(kind, self._kv_bits)
        for start in range(0, len(tokens), _CHUNK):
            self._network(mx.array([tokens[start : start + _CHUNK]]), cache=cache)
            mx.eval([layer.state for layer in cache])
        if tokens:
            self._known = tokens, copy.deepcopy(cache)
        return cache


def _steps(completion: Completion) -> list[Token]:
    return [*completion.tokens, *filter(None, [completion.end])]


@functools.cache
def _lossy(kind: type, bits: int) -> type:
    """mlx-lm's cache of plain arrays, which have lost what `kv_bits` loses."""

    def update_and_fetch(self: Any, *arrays: mx.array) -> Any:
        if all(map(can_quantise, arrays)):
            stored = (Quantised._make([*quantise(array, bits), bits]) for array in arrays)
            arrays = tuple(each.dequantised() for each in stored)
        return kind.update_and_fetch(self, *arrays)  # type: ignore[attr-defined]

    return type(kind.__name__, (kind,), {"update_and_fetch": update_and_fetch})
