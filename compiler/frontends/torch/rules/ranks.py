"""Searching, histograms, medians and modes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import rule, with_an_axis
from pullback.ir import Operand, Tensor, TensorType
from pullback.ir.errors import ArgumentError
from pullback.ir.tensor import promote
from pullback.ir.types import kind
from pullback.ops.indexing import gather_along
from pullback.ops.pointwise import with_gradient_of


@rule("searchsorted.Tensor searchsorted.Scalar")
def _searchsorted(
    out: TensorType,
    rows: Tensor,
    x: Operand,
    _: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    if isinstance(x, Tensor) and not x.ndim and kind(x.dtype) == kind(rows.dtype):
        x = x.astype(rows.dtype)  # In torch, a tensor without axes does not widen one with axes.
    rows = rows if sorter is None else ops.take_along_axis(rows, sorter, -1)
    return ops.searchsorted(rows, x, right or side == "right").astype(out.dtype)


rule("bucketize.Tensor bucketize.Scalar")(
    lambda out, x, edges, *options: _searchsorted(out, edges, x, *options)
)


@rule("histc")
def _histc(out: TensorType, x: Tensor, bins: int, least: float, most: float) -> Tensor:
    if not -math.inf < least <= most < math.inf:
        raise ArgumentError(f"histc: expected finite min ≤ max, got {least} and {most}")
    x = ops.stop_gradient(x if x.type.is_float else x.astype("float64"))
    _, low, high = promote(x, least, most)
    if least == most:
        low, high = ops.min(x), ops.max(x)
        is_finite = (abs(low) < math.inf) & (abs(high) < math.inf)
        low = ops.check(low, is_finite | (low > high), "histc: expected finite values, or a range")
    low, high = ops.where(low == high, low - 1, low), ops.where(low == high, high + 1, high)
    places = ops.minimum(((x - low) * bins / (high - low)).astype("int64"), bins - 1)
    places = ops.where((x >= low) & (x <= high), places, -1)
    return ops.scatter_add(ops.ones_like(places), places, bins).astype(out.dtype)


def _middle(rows: Tensor, skips_nan: bool) -> Tensor:
    """The position of the lower median along the last axis, or else of the first NaN."""
    length = rows.shape[-1]
    numbers = (~ops.isnan(rows)).sum(-1, keepdims=True)
    rank = ops.where((numbers == length) | skips_nan, ops.maximum(numbers - 1, 0) // 2, numbers)
    return gather_along(ops.argsort(rows), rank, -1)


def _commonest(rows: Tensor) -> Tensor:
    """The last position of the least among the most frequent values."""
    order = ops.argsort(rows)
    ascending, place = gather_along(rows, order, -1), ops.arange(rows.shape[-1])
    runs = ops.cumsum(ascending != gather_along(ascending, place.broadcast_to(rows.shape) - 1, -1))
    counts = ops.scatter_add(ops.ones_like(runs), runs, rows.shape[-1] + 1, rows.ndim - 1)
    is_chosen = runs == ops.argmax(counts, -1, keepdims=True)
    return gather_along(order, ops.where(is_chosen, place, 0).max(-1, keepdims=True), -1)


def _picking(overloads: str, position_in: Callable[[Tensor], Tensor]) -> None:
    @rule(overloads)
    def _(outs: Sequence[TensorType], x: Tensor, axis: int, _: bool) -> list[Tensor]:
        rows = ops.moveaxis(with_an_axis(x), axis, -1)
        position = position_in(rows)
        return [y.reshape(outs[0].shape) for y in (gather_along(rows, position, -1), position)]


_picking("median.dim", partial(_middle, skips_nan=False))
_picking("nanmedian.dim", partial(_middle, skips_nan=True))
_picking("mode", _commonest)


def _median_of_all(skips_nan: bool, out: TensorType, x: Tensor) -> Tensor:
    """The equal elements share the gradient."""
    flat = x.reshape(x.size)
    value = ops.gather(flat, _middle(flat, skips_nan)).reshape()
    if not x.type.is_float:
        return value
    is_equal = (x == value) | (ops.isnan(x) & ops.isnan(value))
    share = ops.where(is_equal, x, 0).sum() / is_equal.sum().astype(x.dtype)
    return with_gradient_of(ops.where(ops.as_tensor(x.size) == 0, math.nan, value), share)


rule("median")(partial(_median_of_all, False))
rule("nanmedian")(partial(_median_of_all, True))
