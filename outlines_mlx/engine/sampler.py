"""From the logits of a pass to results: masking and sampling, for all queries at once."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import mlx.core as mx

from ..errors import NumericalError
from ..tokens.vocabulary import Mask, allows, count_tokens
from . import numerics
from .protocol import LogitsQuery, LogitsResult, SamplingParams

# The most logits that are copied to find ranks: 64 MB in float32.
_LOGITS_AT_ONCE = 1 << 24
# A thread is worth waking for masks over this many tokens in all.
_TOKENS_PER_THREAD = 1 << 18
_MASK_THREADS = min(8, os.cpu_count() or 1)


class Sampler:
    """Computes the result of `queries[i]` from `logits[i]`. One's failure touches no other."""

    def __init__(self, logits: mx.array, queries: Sequence[LogitsQuery]) -> None:
        logits = logits.astype(mx.float32)
        self._queries = queries
        self._width = logits.shape[1]
        self._failures: dict[int, Exception] = {}
        self._masks = self._fill_masks()
        self._arrays = {"totals": mx.logsumexp(logits, axis=-1, keepdims=True)}
        # [Q]: each query's sampled token, or else the first that it names, for the next pass.
        self.tokens: mx.array | None = None

        # Forced and merely scored tokens need no pass over the vocabulary but their rank.
        self._dense = [
            i for i, query in enumerate(queries) if i in self._masks or query.top or query.sampling
        ]
        sampling_at = [i for i in self._dense if queries[i].sampling]
        if self._dense:
            masked = self._mask_and_list(_rows(logits, self._dense))
            if sampling_at:
                among = [index for index, i in enumerate(self._dense) if queries[i].sampling]
                self.tokens = self._sample(_rows(masked, among), sampling_at)
        self._score(logits, sampling_at)
        if groups := next((query.groups for query in queries if query.groups), None):
            shares = mx.exp(logits[:, mx.array(groups.ids)] - self._arrays["totals"])
            self._arrays["masses"] = shares @ mx.array(groups.members)
        mx.async_eval(self._arrays)

    def results(self) -> list[LogitsResult | Exception]:
        """Wait for the device, and copy back a few numbers for each query."""
        host: dict[str, Any] = {name: array.tolist() for name, array in self._arrays.items()}
        results = [LogitsResult({}, {}, total, total, self._width) for (total,) in host["totals"]]
        scores = zip(self._query_of, host["tokens"], host["logits"], host["above"], strict=True)
        for position, (i, token, (logit,), above) in enumerate(scores):
            results[i].logits[token], results[i].ranks[token] = logit, above + 1
            if position < len(results) and self._queries[i].sampling:
                results[i].sampled = token
        for result, masses in zip(results, host.get("masses", ()), strict=False):
            result.masses = masses
        legal_counts = {mask: count_tokens(mask) for mask in set(self._masks.values())}
        for index, i in enumerate(self._dense):
            result = results[i]
            if i in self._masks:
                result.allowed = host["allowed"][index]
                result.legal_count = legal_counts[self._masks[i]]
            if count := self._queries[i].top:
                best = zip(host["top"][index][:count], host["top_logits"][index], strict=False)
                listed = {token: logit for token, logit in best if logit > -math.inf}
                result.logits |= listed
                result.top = list(listed)
        return [
            self._failures.get(i)
            or _error_in(result, self._queries[i], self._masks.get(i))
            or result
            for i, result in enumerate(results)
        ]

    def _fill_masks(self) -> dict[int, Mask]:
        """On several threads if there are many: llguidance works without the GIL."""
        makers = list({query.mask: None for query in self._queries if query.mask})
        threads = max(1, min(_MASK_THREADS, len(makers) * self._width // _TOKENS_PER_THREAD))
        shares = [makers[first::threads] for first in range(threads)]
        others = [_mask_threads().submit(_call_each, share) for share in shares[1:]]
        made = _call_each(shares[0])
        for future in others:
            made |= future.result()
        masks = {}
        for i, query in enumerate(self._queries):
            if isinstance(mask := made.get(query.mask), Exception):
                self._failures[i] = mask
            elif mask:
                masks[i] = mask
        return masks

    def _mask_and_list(self, logits: mx.array) -> mx.array:
        """The dense queries' logits with their masks added as a bias."""
        if self._masks:
            everything = b"\xff" * len(next(iter(self._masks.values())))
            masks = [self._masks.get(i, everything) for i in self._dense]
            masks = masks[:1] if len(set(masks)) == 1 else masks
            logits = logits + numerics.masks_to_bias(masks, self._width)
            self._arrays["allowed"] = mx.logsumexp(logits, axis=-1)
        if count := min(max(self._queries[i].top for i in self._dense), self._width):
            self._arrays["top"] = top = numerics.top_tokens(logits, count)
            self._arrays["top_logits"] = mx.take_along_axis(logits, top, axis=-1)
        return logits

    def _sample(self, masked: mx.array, sampling_at: list[int]) -> mx.array:
        """[len(sampling_at)]. Only the user's own functions are called row by row."""
        params: list[Any] = [self._queries[i].sampling for i in sampling_at]
        options = [each.options for each in params]
        processed = masked
        if any(each.logits_processors for each in options):
            processed = mx.stack(self._each(_custom_process, sampling_at, list(masked), masked))
        if any(each.counts for each in params):
            processed = numerics.penalise(processed, options, [each.counts for each in params])
        if biased := [(i, *item) for i, each in enumerate(params) for item in each.bias.items()]:
            rows, tokens, biases = zip(*biased, strict=True)
            flat = mx.array(
                [row * self._width + token for row, token in zip(rows, tokens, strict=True)]
            )
            processed = processed.reshape(-1).at[flat].add(mx.array(biases)).reshape(masked.shape)
        if processed is not masked:
            # If every legal token has been banned, the model's own preference decides.
            processed = mx.where(processed.max(axis=-1, keepdims=True) > -mx.inf, processed, masked)
        sampled = numerics.sample(processed, options, [each.key for each in params])
        if any(each.sampler for each in options):
            sampled = mx.stack(self._each(_custom_sample, sampling_at, list(sampled), processed))
        return sampled

    def _each(
        self,
        call: Callable[[mx.array, SamplingParams], mx.array | None],
        sampling_at: list[int],
        defaults: list[mx.array],
        logits: mx.array,
    ) -> list[mx.array]:
        """`call` on each row of `logits`. Where it fails or gives None, the default stands."""
        mx.eval(logits)  # Or the user's function would get the blame for a failed pass.
        for index, i in enumerate(sampling_at):
            try:
                if i not in self._failures and (sampling := self._queries[i].sampling):
                    result = call(logits[index], sampling)
                    defaults[index] = defaults[index] if result is None else result
            except Exception as error:
                self._failures[i] = error
        return defaults

    def _score(self, logits: mx.array, sampling_at: list[int]) -> None:
        """The logit of each token sampled or named, and how many are above it."""
        queries, count = self._queries, len(self._queries)
        if self.tokens is None or len(sampling_at) < count:
            firsts = mx.array(
                [query.tokens[0] if query.tokens else 0 for query in queries], mx.uint32
            )
            if self.tokens is not None:
                firsts[mx.array(sampling_at)] = self.tokens
            self.tokens = firsts
        parts = [_compared(logits, self.tokens)]
        # Any further token needs a copy of its query's logits, so these go a part at a time.
        pairs = [
            (i, token)
            for i, query in enumerate(queries)
            for token in (query.tokens if query.sampling else query.tokens[1:])
        ]
        size = max(1, _LOGITS_AT_ONCE // self._width)
        for start in range(0, len(pairs), size):
            if start:
                mx.eval(parts[-1])
            rows, tokens = zip(*pairs[start : start + size], strict=True)
            parts.append(_compared(logits[mx.array(rows)], mx.array(tokens, mx.uint32)))
        self._query_of = [*range(count), *(i for i, _ in pairs)]
        for name, arrays in zip(
            ("tokens", "logits", "above"), zip(*parts, strict=True), strict=True
        ):
            self._arrays[name] = mx.concatenate(list(arrays)) if pairs else arrays[0]


def _rows(array: mx.array, rows: list[int]) -> mx.array:
    """`rows` is ascending."""
    return array if len(rows) == len(array) else array[mx.array(rows)]


def _compared(logits: mx.array, tokens: mx.array) -> tuple[mx.array, mx.array, mx.array]:
    """Tied tokens share the better rank."""
    values = mx.take_along_axis(logits, tokens[:, None], axis=-1)
    return tokens, values, (logits > values).sum(axis=-1)


def _custom_process(masked: mx.array, sampling: SamplingParams) -> mx.array | None:
    if not sampling.options.logits_processors:
        return None
    processed = masked[None] + 0  # mlx-lm's processors take [1, V], and some write into it.
    for processor in sampling.options.logits_processors:
        processed = processor(mx.array(sampling.history), processed)
    return mx.where(masked > -mx.inf, processed.reshape(masked.shape), -mx.inf)


def _custom_sample(logits: mx.array, sampling: SamplingParams) -> mx.array | None:
    if not sampling.options.sampler:
        return None
    picked = mx.array(sampling.options.sampler((logits - mx.logsumexp(logits))[None]))
    return mx.clip(picked.reshape(()), 0, logits.size - 1).astype(mx.uint32)


@functools.cache
def _mask_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MASK_THREADS, "outlines-mlx masks")


def _call_each(makers: Sequence[Callable[[], Mask | None]]) -> dict[Any, Mask | Exception | None]:
    made: dict[Any, Mask | Exception | None] = {}
    for maker in makers:
        try:
            made[maker] = maker()
        except Exception as error:
            made[maker] = error
    return made


def _error_in(result: LogitsResult, query: LogitsQuery, mask: Mask | None) -> Exception | None:
    """MLX picks a token from NaN or fully banned logits without complaint."""
    if not math.isfinite(result.total):
        return NumericalError(
            "the network's logits hold NaN or infinity; its weights may be damaged, "
            "or overflow in float16 (try dtype='bfloat16' or 'float32')"
        )
    if query.sampling and not result.allowed > -math.inf:
        return NumericalError("the network gives every legal token a probability of zero")
    if query.sampling and mask and not allows(mask, result.sampled):
        return ValueError(f"the sampler picked token {result.sampled}, which is not legal here")
    return None
