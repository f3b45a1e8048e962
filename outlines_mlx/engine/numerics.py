"""The arithmetic of sampling, as pure functions on float32 logits [R, V].

Each takes the same number of operations for any number of rows R.
"""

import math
from collections.abc import Mapping, Sequence

import mlx.core as mx
import numpy as np

from ..options import Options
from ..tokens.vocabulary import Mask

_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
# [256, 8]: for each byte of a mask, the bias of its eight tokens.
_BIAS_OF_BYTE = np.where(_BITS, 0.0, -np.inf).astype(np.float32)
# Up to this many logits in all, sorting them is quicker than launching anything cleverer.
_FEW_LOGITS = 4096


def masks_to_bias(masks: Sequence[Mask], width: int) -> mx.array:
    """[len(masks), V] of 0 and -inf. Only the packed bits cross to the device."""
    packed = mx.array(np.frombuffer(b"".join(masks), np.uint8))
    return mx.take(mx.array(_BIAS_OF_BYTE), packed, axis=0).reshape(len(masks), -1)[:, :width]


def top_tokens(logits: mx.array, count: int) -> mx.array:
    """[R, count]: the largest, best first, without sorting the vocabulary.

    The best `count` tokens lie in the `count` blocks with the largest maxima.
    """
    if count == 1:
        return mx.argmax(logits, axis=-1, keepdims=True)
    rows, width = logits.shape
    block = 1 << int(math.log2(max(width / count, 1)) / 2)
    if block < 4 or logits.size <= _FEW_LOGITS:
        return mx.argsort(-logits, axis=-1)[:, :count]
    if width % block:
        logits = mx.pad(logits, [(0, 0), (0, -width % block)], constant_values=-mx.inf)
    peaks = logits.reshape(rows, -1, block).max(axis=-1)
    blocks = mx.sort(mx.argsort(-peaks, axis=-1)[:, :count], axis=-1)  # Ties go to the lower id.
    ids = (blocks[:, :, None] * block + mx.arange(block, dtype=mx.uint32)).reshape(rows, -1)
    order = mx.argsort(-mx.take_along_axis(logits, ids, axis=-1), axis=-1)[:, :count]
    return mx.minimum(mx.take_along_axis(ids, order, axis=-1), width - 1)


def penalise(
    logits: mx.array, options: Sequence[Options], counts: Sequence[Mapping[int, int]]
) -> mx.array:
    """[R, V]: `logits` with each row's penalties on the tokens that its `counts` name."""
    rows = np.repeat(np.arange(len(counts)), [len(each) for each in counts])
    tokens = np.concatenate([np.fromiter(each, np.int64) for each in counts])
    uses = np.concatenate([np.fromiter(each.values(), np.float32) for each in counts])
    settings = [(o.repetition_penalty, o.frequency_penalty, o.presence_penalty) for o in options]
    repetition, frequency, presence = np.array(settings, np.float32)[rows].T

    places = mx.array(rows * logits.shape[1] + tokens)
    used, factor = logits.reshape(-1)[places], mx.array(repetition)
    used = mx.where(used > 0, used / factor, used * factor) - mx.array(frequency * uses + presence)
    return mx.put_along_axis(logits.reshape(-1), places, used, 0).reshape(logits.shape)


def sample(logits: mx.array, options: Sequence[Options], keys: Sequence[int]) -> mx.array:
    """[R]: temperature, then top-k, top-p and min-p, then Gumbel-max, each row by its own.

    Unlike inverse-CDF sampling, this is not upset by rounding elsewhere in
    the vocabulary, so a seed gives the same text in any batch.
    """
    if not any(each.temperature for each in options):
        return mx.argmax(logits, axis=-1)
    width = logits.shape[-1]
    temperatures = _column([max(each.temperature or 1.0, 1e-30) for each in options])
    logits = (logits - logits.max(axis=-1, keepdims=True)) / temperatures

    top_ks = [each.top_k if each.top_k < width else 0 for each in options]
    if most := max(top_ks):
        counts, best = _column(top_ks), top_tokens(logits, most)
        is_kept = mx.put_along_axis(
            mx.zeros(logits.shape, mx.bool_), best, mx.arange(most) < counts, -1
        )
        logits = mx.where(is_kept | (counts == 0), logits, -mx.inf)
    if any(each.top_p < 1 for each in options):
        top_ps = _column([max(each.top_p, 1e-30) for each in options])
        if all(count or each.top_p >= 1 for count, each in zip(top_ks, options, strict=True)):
            ordered = mx.take_along_axis(logits, best, axis=-1)  # All that top-k left, best first.
        else:
            ordered = mx.sort(logits, axis=-1)[:, ::-1]
        before = mx.cumsum(mx.softmax(ordered, axis=-1), axis=-1, inclusive=False)
        weakest = mx.where(before < top_ps, ordered, mx.inf).min(axis=-1, keepdims=True)
        # Rounding can take the sum past 1, so a top-p of 1 is no bound at all.
        is_bounded = _column([each.top_p < 1 for each in options])
        logits = mx.where(logits >= mx.where(is_bounded, weakest, -mx.inf), logits, -mx.inf)
    if any(each.min_p for each in options):
        least = _column([math.log(each.min_p) if each.min_p else -math.inf for each in options])
        logits = mx.where(logits >= least, logits, -mx.inf)

    # Rows with one seed are often at the same step, and then share their noise.
    distinct = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    words = mx.array([divmod(key, 1 << 32) for key in distinct], mx.uint32)
    noise = mx.vmap(lambda key: mx.random.gumbel((width,), key=key))(words)
    if 1 < len(distinct) < len(keys):
        noise = noise[mx.array([distinct[key] for key in keys])]
    if not all(each.temperature for each in options):
        noise = mx.where(_column([each.temperature > 0 for each in options]), noise, 0)
    return mx.argmax(logits + noise, axis=-1)


def _column(values: Sequence[float]) -> mx.array:
    return mx.array([[value] for value in values])
