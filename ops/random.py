"""Random numbers. Each is a pure function of a key, an integer scalar, and of its own position.

One key gives the same numbers every time and on every backend, so derive a key for each use.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from numpy.typing import DTypeLike

from pullback.ir import Operand, Size, Tensor, as_tensor, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError
from pullback.ir.types import FLOAT32, UINT64, DType
from pullback.ops.halves import in_float32
from pullback.ops.pointwise import cos, log, sqrt, where

__all__ = ["derive_key", "dropout", "random_bits", "random_normal", "random_uniform"]

# Set in the counters that derive keys and in no position, so that no key is also drawn as bits.
_DERIVING = 1 << 63


def derive_key(key: Operand, number: Operand) -> Tensor:
    """A key that is independent of `key`, and of those for other numbers, such as other steps."""
    return _bits_at(key, as_tensor(number).astype(UINT64) | _DERIVING)


def random_bits(key: Operand, shape: Size | Iterable[Size]) -> Tensor:
    """64 random bits an element, as uint64."""
    shape = types.as_shape(shape)
    return _bits_at(key, iota(sizes.product(shape)).reshape(shape).astype(UINT64))


def random_uniform(
    key: Operand, shape: Size | Iterable[Size], dtype: DTypeLike = "float32"
) -> Tensor:
    """Numbers drawn evenly from [0, 1)."""
    return _fraction(random_bits(key, shape), _float_dtype(dtype))


def random_normal(
    key: Operand, shape: Size | Iterable[Size], dtype: DTypeLike = "float32"
) -> Tensor:
    """Standard normal numbers, by Box and Muller's method. In float32 they reach to 7.4."""
    kind, bits = types.widened(_float_dtype(dtype)), random_bits(key, shape)
    spare = 24 if kind == FLOAT32 else 1  # The radius gets all other bits.
    tail = ((bits >> spare).astype("int64").astype(kind) + 1) * 2.0 ** (spare - 64)
    turn = _fraction(bits if kind == FLOAT32 else random_bits(derive_key(key, 0), shape), kind)
    return (sqrt(-2 * log(tail)) * cos(2 * math.pi * turn)).astype(dtype)


@in_float32
def dropout(x: Operand, key: Operand, rate: float, shape: Iterable[Size] | None = None) -> Tensor:
    """Zero each element at that rate, and scale the rest up. A mask of `shape` is broadcast."""
    x = as_tensor(x)
    if not 0 <= rate <= 1:
        raise ArgumentError(f"dropout: expected a rate in [0, 1], got {rate}")
    # In float32 whatever x is, so that a model drops the same elements in both precisions.
    kept = random_uniform(key, x.shape if shape is None else shape) < 1 - rate
    return x * where(kept, as_tensor(1 / (1 - rate) if rate < 1 else 0, x.dtype), 0)


def _bits_at(key: Operand, counter: Tensor) -> Tensor:
    key = as_tensor(key)
    if key.ndim or key.dtype.kind not in "iu":
        raise DTypeError(f"expected an integer scalar as the random key, got {key.type}")
    return key.astype(UINT64).broadcast_to(counter.shape).apply(p.Random(), counter)


def _fraction(bits: Tensor, dtype: DType) -> Tensor:
    """From as many of the low bits as the dtype can hold exactly."""
    digits = types.finfo(dtype).nmant + 1
    whole = bits.astype(f"int{8 * dtype.itemsize}") & (1 << digits) - 1
    return whole.astype(dtype) * 2.0**-digits


def _float_dtype(dtype: DTypeLike) -> DType:
    if not types.is_float(found := types.as_dtype(dtype)):
        raise DTypeError(f"expected a float dtype for random numbers, got {found}")
    return found
