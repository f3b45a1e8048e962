"""From the logits of a pass to readings: mask, normalise, pick, and copy a few numbers back."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..errors import NumericalError
from ..text.vocabulary import Mask, allows, count_tokens
from . import numerics
from .moves import Draw, Read, Reading

# The most logits alive in one array: 64 MB in float32.
LOGITS_AT_ONCE = 1 << 24
_CACHED_BIASES = 16


class Readout:
    def __init__(self, width: int) -> None:
        self._width = width
        self._table = numerics.bias_table()
        self._biases: OrderedDict[Mask, mx.array] = OrderedDict()
        self.reads_at_once = max(1, LOGITS_AT_ONCE // width)

    def read(self, logits: mx.array, reads: Sequence[Read]) -> list[Reading | Exception]:
        """Answer `reads[i]` from `logits[i]`. One read's failure touches no other.

        `logits` [R, V] is still lazy. The network starts first, so that it runs while the host
        computes the masks; then one synchronisation fetches everything.
        """
        logits = logits.astype(mx.float32)
        totals = mx.logsumexp(logits, axis=-1)
        mx.async_eval(totals)

        failures: dict[int, Exception] = {}
        masks: dict[int, Mask] = {}
        for row, read in enumerate(reads):
            try:
                if read.mask and (mask := read.mask()):
                    masks[row] = mask
            except Exception as error:
                failures[row] = error
        biases = {mask: self._bias(mask) for mask in dict.fromkeys(masks.values())}

        # Forced and merely scored tokens need no pass over the vocabulary but their rank.
        dense = [row for row, read in enumerate(reads) if row in masks or read.top or read.draw]
        drawn: dict[int, mx.array] = {}
        arrays: dict[str, mx.array] = {"totals": totals}
        if dense:
            masked = logits if len(dense) == len(reads) else logits[mx.array(dense)]
            if masks:
                rows = [biases[masks[r]] if r in masks else mx.zeros(self._width) for r in dense]
                same = len(biases) == 1 and len(masks) == len(dense)
                masked = masked + (rows[0] if same else mx.stack(rows))
                arrays["allowed"] = mx.logsumexp(masked, axis=-1)
            if top := min(max(reads[row].top for row in dense), self._width):
                arrays["top"] = mx.minimum(numerics.top_tokens(masked, top), self._width - 1)
                arrays["top_logits"] = mx.take_along_axis(masked, arrays["top"], axis=-1)
            for index, row in enumerate(dense):
                if (draw := reads[row].draw) and row not in failures:
                    try:
                        drawn[row] = self._draw(masked[index], draw)
                    except Exception as error:
                        failures[row] = error

        pairs = [(row, token) for row, read in enumerate(reads) for token in read.tokens]
        owners = [row for row, _ in pairs] + list(drawn)
        if owners:
            named = mx.array([token for _, token in pairs], mx.uint32)
            arrays["tokens"] = mx.concatenate([named, *(t.reshape(1) for t in drawn.values())])
            arrays["logits"], arrays["ranks"] = self._score(logits, owners, arrays["tokens"])

        mx.eval(arrays, list(biases.values()))
        self._remember(biases)
        host: dict[str, Any] = {name: array.tolist() for name, array in arrays.items()}
        readings = [Reading({}, {}, total, total, self._width) for total in host["totals"]]
        for index, row in enumerate(owners):
            token = host["tokens"][index]
            readings[row].logits[token] = host["logits"][index]
            readings[row].ranks[token] = host["ranks"][index]
            if index >= len(pairs):
                readings[row].drawn = token
        for index, row in enumerate(dense):
            reading = readings[row]
            if row in masks:
                reading.allowed = host["allowed"][index]
                reading.legal_count = count_tokens(masks[row])
            if count := reads[row].top:
                best = zip(host["top"][index][:count], host["top_logits"][index], strict=False)
                listed = {token: logit for token, logit in best if logit > -math.inf}
                reading.logits |= listed
                reading.top = list(listed)
        return [
            failures.get(row) or _problem(reading, reads[row], masks.get(row)) or reading
            for row, reading in enumerate(readings)
        ]

    def _score(
        self, logits: mx.array, owners: list[int], tokens: mx.array
    ) -> tuple[mx.array, mx.array]:
        """The logit and rank of `tokens[i]` in row `owners[i]`."""
        rows = mx.array(owners)
        values = logits[rows, tokens]
        if owners == list(range(len(logits))):
            return values, numerics.ranks(logits, values)
        ranks: list[mx.array] = []
        for start in range(0, len(owners), self.reads_at_once):
            part = slice(start, start + self.reads_at_once)
            mx.eval(ranks[-1:])  # Thousands of choices would otherwise all be compared at once.
            ranks.append(numerics.ranks(logits[rows[part]], values[part]))
        return values, mx.concatenate(ranks)

    def _draw(self, masked: mx.array, draw: Draw) -> mx.array:
        options, steered = draw.options, masked
        if options.logits_processors:
            # mlx-lm's processors take [1, V], and some write into it.
            steered = masked[None] + 0
            for processor in options.logits_processors:
                steered = processor(mx.array(draw.history), steered)
            steered = mx.where(masked > -mx.inf, steered.reshape(self._width), -mx.inf)
        if draw.bias:
            biases = mx.array(list(draw.bias.values()), mx.float32)
            steered = steered.at[mx.array(list(draw.bias))].add(biases)
        if draw.bias or options.logits_processors:
            # If every legal token has been banned, the model's own preference decides.
            steered = mx.where(steered.max() > -mx.inf, steered, masked)
        if options.sampler:
            picked = mx.array(options.sampler((steered - mx.logsumexp(steered))[None]))
            return mx.clip(picked.reshape(()), 0, self._width - 1).astype(mx.uint32)
        return numerics.sample(steered, options, draw.key)

    def _bias(self, mask: Mask) -> mx.array:
        cached = self._biases.get(mask)
        return numerics.mask_to_bias(mask, self._table, self._width) if cached is None else cached

    def _remember(self, biases: dict[Mask, mx.array]) -> None:
        """Only once evaluated: a lazy array could not be used from another thread."""
        for mask, bias in biases.items():
            self._biases[mask] = bias
            self._biases.move_to_end(mask)
        while len(self._biases) > _CACHED_BIASES:
            self._biases.popitem(last=False)


def _problem(reading: Reading, read: Read, mask: Mask | None) -> Exception | None:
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
