"""From the logits of a pass to readings: masks, normalising and draws, for all reads at once."""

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
from .protocol import Draw, LogitsQuery, LogitsResult

# The most logits that are copied to find ranks: 64 MB in float32.
_LOGITS_AT_ONCE = 1 << 24
# A thread is worth waking for masks over this many tokens in all.
_TOKENS_PER_THREAD = 1 << 18
_MASK_THREADS = min(8, os.cpu_count() or 1)


class Sample:
    """The answers to `reads[i]` from `logits[i]`, on their way. One's failure touches no other."""

    def __init__(self, logits: mx.array, reads: Sequence[LogitsQuery]) -> None:
        logits = logits.astype(mx.float32)
        self._reads = reads
        self._width = logits.shape[1]
        self._failures: dict[int, Exception] = {}
        self._masks = self._fill_masks()
        self._arrays = {"totals": mx.logsumexp(logits, axis=-1, keepdims=True)}
        # [R]: each read's drawn token, or else the first that it names. The next pass may feed it.
        self.tokens: mx.array | None = None

        # Forced and merely scored tokens need no pass over the vocabulary but their rank.
        self._dense = [
            i for i, read in enumerate(reads) if i in self._masks or read.top or read.draw
        ]
        drawing = [i for i in self._dense if reads[i].draw]
        if self._dense:
            masked = self._mask_and_list(_rows(logits, self._dense))
            if drawing:
                among = [index for index, i in enumerate(self._dense) if reads[i].draw]
                self.tokens = self._draw(_rows(masked, among), drawing)
        self._score(logits, drawing)
        if groups := next((read.groups for read in reads if read.groups), None):
            shares = mx.exp(logits[:, mx.array(groups.ids)] - self._arrays["totals"])
            self._arrays["masses"] = shares @ mx.array(groups.members)
        mx.async_eval(self._arrays)

    def readings(self) -> list[LogitsResult | Exception]:
        """Wait for the device, and copy a few numbers a read back."""
        host: dict[str, Any] = {name: array.tolist() for name, array in self._arrays.items()}
        readings = [LogitsResult({}, {}, total, total, self._width) for (total,) in host["totals"]]
        scores = zip(self._owners, host["tokens"], host["logits"], host["above"], strict=True)
        for position, (i, token, (logit,), above) in enumerate(scores):
            readings[i].logits[token], readings[i].ranks[token] = logit, above + 1
            if position < len(readings) and self._reads[i].draw:
                readings[i].drawn = token
        for reading, masses in zip(readings, host.get("masses", ()), strict=False):
            reading.masses = masses
        legal_counts = {mask: count_tokens(mask) for mask in set(self._masks.values())}
        for index, i in enumerate(self._dense):
            reading = readings[i]
            if i in self._masks:
                reading.allowed = host["allowed"][index]
                reading.legal_count = legal_counts[self._masks[i]]
            if count := self._reads[i].top:
                best = zip(host["top"][index][:count], host["top_logits"][index], strict=False)
                listed = {token: logit for token, logit in best if logit > -math.inf}
                reading.logits |= listed
                reading.top = list(listed)
        return [
            self._failures.get(i)
            or _problem(reading, self._reads[i], self._masks.get(i))
            or reading
            for i, reading in enumerate(readings)
        ]

    def _fill_masks(self) -> dict[int, Mask]:
        """On several threads if there are many: llguidance works without the GIL."""
        makers = list({read.mask: None for read in self._reads if read.mask})
        threads = max(1, min(_MASK_THREADS, len(makers) * self._width // _TOKENS_PER_THREAD))
        shares = [makers[first::threads] for first in range(threads)]
        others = [_mask_threads().submit(_call_each, share) for share in shares[1:]]
        made = _call_each(shares[0])
        for future in others:
            made |= future.result()
        masks = {}
        for i, read in enumerate(self._reads):
            if isinstance(mask := made.get(read.mask), Exception):
                self._failures[i] = mask
            elif mask:
                masks[i] = mask
        return masks

    def _mask_and_list(self, logits: mx.array) -> mx.array:
        """The dense reads' logits with their masks added as a bias."""
        if self._masks:
            everything = b"\xff" * len(next(iter(self._masks.values())))
            masks = [self._masks.get(i, everything) for i in self._dense]
            masks = masks[:1] if len(set(masks)) == 1 else masks
            logits = logits + numerics.masks_to_bias(masks, self._width)
            self._arrays["allowed"] = mx.logsumexp(logits, axis=-1)
        if count := min(max(self._reads[i].top for i in self._dense), self._width):
            self._arrays["top"] = top = numerics.top_tokens(logits, count)
            self._arrays["top_logits"] = mx.take_along_axis(logits, top, axis=-1)
        return logits

    def _draw(self, masked: mx.array, drawing: list[int]) -> mx.array:
        """[len(drawing)]. Only the user's own functions are called row by row."""
        draws: list[Any] = [self._reads[i].draw for i in drawing]
        steered = masked
        if any(draw.options.logits_processors for draw in draws):
            steered = mx.stack(self._each(_processed, drawing, list(masked), masked))
        if any(draw.counts for draw in draws):
            steered = numerics.penalise(
                steered, [d.options for d in draws], [d.counts for d in draws]
            )
        if biased := [(i, *item) for i, draw in enumerate(draws) for item in draw.bias.items()]:
            rows, tokens, biases = zip(*biased, strict=True)
            flat = mx.array(
                [row * self._width + token for row, token in zip(rows, tokens, strict=True)]
            )
            steered = steered.reshape(-1).at[flat].add(mx.array(biases)).reshape(masked.shape)
        if steered is not masked:
            # If every legal token has been banned, the model's own preference decides.
            steered = mx.where(steered.max(axis=-1, keepdims=True) > -mx.inf, steered, masked)
        drawn = numerics.sample(steered, [d.options for d in draws], [d.key for d in draws])
        if any(draw.options.sampler for draw in draws):
            drawn = mx.stack(self._each(_picked, drawing, list(drawn), steered))
        return drawn

    def _each(
        self,
        call: Callable[[mx.array, Draw], mx.array | None],
        drawing: list[int],
        defaults: list[mx.array],
        logits: mx.array,
    ) -> list[mx.array]:
        """`call` on each row of `logits`. Where it fails or gives None, the default stands."""
        mx.eval(logits)  # Or the user's function would get the blame for a failed pass.
        for index, i in enumerate(drawing):
            try:
                if i not in self._failures and (draw := self._reads[i].draw):
                    result = call(logits[index], draw)
                    defaults[index] = defaults[index] if result is None else result
            except Exception as error:
                self._failures[i] = error
        return defaults

    def _score(self, logits: mx.array, drawing: list[int]) -> None:
        """The logit of each token drawn or named, and how many are above it."""
        reads, count = self._reads, len(self._reads)
        if self.tokens is None or len(drawing) < count:
            firsts = mx.array([read.tokens[0] if read.tokens else 0 for read in reads], mx.uint32)
            if self.tokens is not None:
                firsts[mx.array(drawing)] = self.tokens
            self.tokens = firsts
        parts = [_compared(logits, self.tokens)]
        # Any further token needs a copy of its read's logits, so these go a part at a time.
        pairs = [(i, t) for i, read in enumerate(reads) for t in read.tokens[not read.draw :]]
        size = max(1, _LOGITS_AT_ONCE // self._width)
        for start in range(0, len(pairs), size):
            if start:
                mx.eval(parts[-1])
            rows, tokens = zip(*pairs[start : start + size], strict=True)
            parts.append(_compared(logits[mx.array(rows)], mx.array(tokens, mx.uint32)))
        self._owners = [*range(count), *(i for i, _ in pairs)]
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


def _processed(masked: mx.array, draw: Draw) -> mx.array | None:
    if not draw.options.logits_processors:
        return None
    steered = masked[None] + 0  # mlx-lm's processors take [1, V], and some write into it.
    for processor in draw.options.logits_processors:
        steered = processor(mx.array(draw.history), steered)
    return mx.where(masked > -mx.inf, steered.reshape(masked.shape), -mx.inf)


def _picked(logits: mx.array, draw: Draw) -> mx.array | None:
    if not draw.options.sampler:
        return None
    picked = mx.array(draw.options.sampler((logits - mx.logsumexp(logits))[None]))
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


def _problem(reading: LogitsResult, read: LogitsQuery, mask: Mask | None) -> Exception | None:
    """MLX picks a token from NaN or fully banned logits without complaint."""
    if not math.isfinite(reading.total):
        return NumericalError(
            "the network's logits hold NaN or infinity; its weights may be damaged, "
            "or overflow in float16 (try dtype='bfloat16' or 'float32')"
        )
    if read.draw and not reading.allowed > -math.inf:
        return NumericalError("the network gives every legal token a probability of zero")
    if read.draw and mask and not allows(mask, reading.drawn):
        return ValueError(f"the sampler picked token {reading.drawn}, which is not legal here")
    return None
