"""Stable sorting by counting: a fixed number of passes, each linear in the length.

An element's place is the number of elements that go before it. A short row counts them directly.
A long one is sorted a byte at a time, lowest first, where `Tally`, an exclusive scan for each key,
counts the equal bytes before it.
"""

from __future__ import annotations

import math

import numpy as np

from pullback.ir import Composite, Operand, Tensor, full, iota, limits, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError
from pullback.ir.tensor import promote
from pullback.ir.types import INT32, UINT64, finfo, kind
from pullback.ops.halves import in_float32
from pullback.ops.indexing import gather, gather_along, scatter_add
from pullback.ops.movement import flip, moveaxis
from pullback.ops.pointwise import abs, clip, isnan, log, round, stop_gradient, where
from pullback.ops.scan import running_sum

__all__ = ["argsort", "searchsorted", "sort"]

_SHORT_ROW = 1024
_DIGIT_BITS = 8
# Enough to search a row of a named length: a longer one would not fit the largest workspace.
_MOST_HALVINGS = limits.WORKSPACE_BYTES.most.bit_length()


def sort(x: Operand, axis: int = -1, descending: bool = False) -> Tensor:
    """The elements along one axis in order. NaN is the greatest."""
    return gather_along(x, argsort(x, axis, descending), axis)


@in_float32
def argsort(
    x: Operand, axis: int = -1, descending: bool = False, *, bound: int | None = None
) -> Tensor:
    """The positions in sorted order. Equal elements keep theirs, and NaN is the greatest.

    `bound` promises integers in [0, bound), which saves the passes over their high bytes.
    """
    rows = stop_gradient(moveaxis(x, axis, -1))
    if descending:
        order = rows.shape[-1] - 1 - flip(ascending_order(flip(rows, -1), bound), -1)
    else:
        order = ascending_order(rows, bound)
    return moveaxis(order, -1, axis)


def searchsorted(rows: Operand, values: Operand, right: bool = False) -> Tensor:
    """Where in an ascending row each value belongs: before its equals, or if `right` after them.

    There is one row for all values, or `rows[*B, n]` for `values[*B, ...]`. NaN goes last.
    """
    rows, values = map(stop_gradient, promote(rows, values))
    if not rows.ndim or rows.shape[:-1] != values.shape[: rows.ndim - 1]:
        raise ShapeError(
            f"searchsorted: expected [*B, n] and [*B, ...], got {rows.type} and {values.type}"
        )
    length = rows.shape[-1]
    low, high = full(values.shape, 0), full(values.shape, length)
    for _ in range(length.bit_length() if isinstance(length, int) else _MOST_HALVINGS):
        middle = (low + high) >> 1
        found = gather(rows, middle, rows.ndim - 1)
        is_above = (found > values if right else found >= values) | (low == high)
        low, high = where(is_above, low, middle + 1), where(is_above, middle, high)
    return low


@Composite
def ascending_order(x: Tensor, bound: int | None) -> Tensor:
    """Along the last axis."""
    length, batch = x.shape[-1], x.ndim - 1
    order = iota(length).broadcast_to(x.shape)
    if sizes.at_most(length, _SHORT_ROW):
        return scatter_add(order, _places_in_short_rows(x), length, batch)
    keys = _ordinals(x) if bound is None else x.astype(UINT64)
    bits = 8 * x.dtype.itemsize if bound is None else (bound - 1).bit_length()
    for shift in range(0, bits, _DIGIT_BITS):
        digits = (gather(keys, order, batch) >> shift).astype(INT32) & (1 << _DIGIT_BITS) - 1
        order = scatter_add(order, _places_by_digit(digits), length, batch)
    return order


def _places_in_short_rows(x: Tensor) -> Tensor:
    other, own = x[..., None], x[..., None, :]
    is_less, is_greater = (
        (a < b) | (isnan(b) & ~isnan(a)) for a, b in ((other, own), (own, other))
    )
    is_earlier = iota(x.shape[-1])[:, None] < iota(x.shape[-1])
    return where(is_earlier, ~is_greater, is_less).sum(-2)


def _places_by_digit(digits: Tensor) -> Tensor:
    ones, batch = full(digits.shape, 1), digits.ndim - 1
    counts = scatter_add(ones, digits, 1 << _DIGIT_BITS, batch)
    smaller = gather(running_sum(counts) - counts, digits, batch)
    return smaller + ones.apply(p.Tally(1 << _DIGIT_BITS), digits)


def _ordinals(x: Tensor) -> Tensor:
    """Unsigned integers of x's width that are ordered as x is."""
    signed = where(x < 0, -_magnitude_bits(x), _magnitude_bits(x)) if x.type.is_float else x
    return signed.astype(UINT64) + (1 << 8 * x.dtype.itemsize - 1) * (kind(x.dtype) in "fi")


def _magnitude_bits(x: Tensor) -> Tensor:
    """The bits of |x| as an integer, found by arithmetic, since ONNX cannot reinterpret them."""
    info, size = finfo(x.dtype), abs(x)
    powers = np.ldexp(x.dtype.type(1), np.arange(info.minexp, info.maxexp))
    nearest = round(log(size) / math.log(2)) - info.minexp
    exponent = clip(nearest, 0, len(powers) - 1).astype("int64")
    exponent = where((size < gather(powers, exponent)) & (exponent > 0), exponent - 1, exponent)
    significand = (size / gather(powers, exponent) * 2.0**info.nmant).astype("int64")
    infinity = len(powers) + 1 << info.nmant
    finite = (exponent << info.nmant) + significand
    return where(size < math.inf, finite, infinity + isnan(x).astype("int64"))
