"""Moving whole rows between arrays whose first axis is the batch."""

import itertools
from collections.abc import Sequence

import mlx.core as mx

# A scatter goes element by element, so a row of this many is worth a plain copy of its own.
_LARGE_ROW = 1 << 14


def stack(parts: Sequence[tuple[mx.array | None, mx.array]], like: mx.array) -> mx.array:
    """Each part has its batch indices beside it. One that is None is zeros, with rows as `like`."""
    arrays = [
        mx.zeros((len(indices), *like.shape[1:]), like.dtype) if part is None else part
        for part, indices in parts
    ]
    return arrays[0] if len(arrays) == 1 else mx.concatenate(arrays)


def put_rows(buffer: mx.array, indices: list[int], new: mx.array | None) -> None:
    """`buffer[indices] = new`, in place. None is zeros."""
    if buffer.size < _LARGE_ROW * len(buffer):
        buffer[mx.array(indices)] = 0 if new is None else new
        return
    for _, neighbours in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]):
        (place, index), *rest = neighbours
        count = 1 + len(rest)
        buffer[index : index + count] = 0 if new is None else new[place : place + count]
