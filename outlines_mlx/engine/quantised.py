"""Keys and values in 8 or 4 bits. Groups lie along a head, so each slot stands alone."""

from __future__ import annotations

from typing import NamedTuple

import mlx.core as mx

from ..options import is_integer

MIN_GROUP = 32


def check_kv_bits(bits: object) -> None:
    if bits is not None and not (is_integer(bits) and bits in (8, 4)):
        raise ValueError(f"kv_bits must be 8, 4 or None, not {bits!r}")


def can_quantise(array: mx.array) -> bool:
    return array.shape[-1] > 0 and array.shape[-1] % MIN_GROUP == 0


def quantise(array: mx.array, bits: int) -> list[mx.array]:
    """[..., D] -> the arrays of a `Quantised`."""
    return list(mx.quantize(_rotated(array), _group_size(array.shape[-1]), bits))


class Quantised(NamedTuple):
    """Stands for an array [..., S, D]."""

    packed: mx.array
    scales: mx.array
    biases: mx.array
    bits: int

    def dequantised(self) -> mx.array:
        return _rotated(mx.dequantize(*self._arguments))

    def scores(self, queries: mx.array) -> mx.array:
        """`queries @ self.T`"""
        return self._product(_rotated(queries), transpose=True)

    def weighted(self, weights: mx.array) -> mx.array:
        """`weights @ self`"""
        return _rotated(self._product(weights, transpose=False))

    def _product(self, array: mx.array, transpose: bool) -> mx.array:
        packed, scales, biases, group_size, bits = self._arguments
        return mx.quantized_matmul(array, packed, scales, biases, transpose, group_size, bits)

    @property
    def _arguments(self) -> tuple[mx.array, mx.array, mx.array, int, int]:
        size = self.packed.shape[-1] * 32 // self.bits
        return self.packed, self.scales, self.biases, _group_size(size), self.bits


def _group_size(size: int) -> int:
    return MIN_GROUP if size % 64 else 64


def _rotated(array: mx.array) -> mx.array:
    """A few channels are far larger than the rest, and would take up a group's whole range.

    A Hadamard transform spreads them over it. It keeps dot products, and is its own inverse.
    """
    groups = mx.unflatten(array, -1, (-1, _group_size(array.shape[-1])))
    return mx.hadamard_transform(groups).flatten(-2)
