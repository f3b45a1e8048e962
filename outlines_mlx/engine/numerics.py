"""The arithmetic of one step, as pure functions on float32 arrays."""

import mlx.core as mx
import numpy as np

from ..options import Options

_BLOCK = 128


def bias_table() -> mx.array:
    """[256, 8]: for each byte of a mask, the bias of its eight tokens."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return mx.array(np.where(bits, 0.0, -np.inf).astype(np.float32))


def mask_to_bias(mask: bytes, table: mx.array, width: int) -> mx.array:
    """[V] of 0 and -inf. Only the packed bits cross to the device."""
    return mx.take(table, mx.array(np.frombuffer(mask, np.uint8)), axis=0).reshape(-1)[:width]


def top_tokens(logits: mx.array, count: int) -> mx.array:
    """[R, V] -> [R, count]: the largest, best first, without sorting the vocabulary.

    The best `count` tokens lie in the `count` blocks with the largest maxima.
    """
    rows, width = logits.shape
    if count * _BLOCK * 4 > width:
        return mx.argsort(-logits, axis=-1)[:, :count]
    if width % _BLOCK:
        logits = mx.pad(logits, [(0, 0), (0, -width % _BLOCK)], constant_values=-mx.inf)
    peaks = logits.reshape(rows, -1, _BLOCK).max(axis=-1)
    blocks = mx.sort(mx.argsort(-peaks, axis=-1)[:, :count], axis=-1)  # Ties go to the lower id.
    ids = (blocks[:, :, None] * _BLOCK + mx.arange(_BLOCK, dtype=mx.uint32)).reshape(rows, -1)
    order = mx.argsort(-mx.take_along_axis(logits, ids, axis=-1), axis=-1)[:, :count]
    return mx.take_along_axis(ids, order, axis=-1)


def ranks(logits: mx.array, values: mx.array) -> mx.array:
    """[R, V] and [R] -> [R]. Tied tokens share the better rank."""
    return (logits > values[:, None]).sum(axis=-1) + 1


def sample(logits: mx.array, options: Options, key: int) -> mx.array:
    """[V] -> []: temperature, then top-k, top-p and min-p, then a Gumbel draw.

    Unlike a draw from the cumulative distribution, this one is not upset by rounding elsewhere in
    the vocabulary, so a seed gives the same text in any batch.
    """
    if options.temperature == 0:
        return mx.argmax(logits)
    logits = (logits - logits.max()) / max(options.temperature, 1e-30)
    if 0 < options.top_k < logits.size:
        kept = top_tokens(logits[None], options.top_k)[0]
        is_kept = mx.zeros(logits.shape, mx.bool_)
        is_kept[kept] = True
        logits = mx.where(is_kept, logits, -mx.inf)
    if options.top_p < 1:
        ordered = -mx.sort(-logits)
        before = mx.cumsum(mx.softmax(ordered), inclusive=False)
        weakest = mx.where(before < max(options.top_p, 1e-30), ordered, mx.inf).min()
        logits = mx.where(logits >= weakest, logits, -mx.inf)
    if options.min_p > 0:
        logits = mx.where(logits >= float(np.log(options.min_p)), logits, -mx.inf)
    return mx.random.categorical(logits, key=mx.random.key(key))
