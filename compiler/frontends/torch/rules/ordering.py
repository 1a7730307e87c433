"""Sorting, ranks, and running sums and products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import rule, with_an_axis
from pullback.ir import Size, Tensor, TensorType
from pullback.ops.scan import running_product, whole_product


def _ranked(
    outs: Sequence[TensorType], x: Tensor, axis: int, descending: bool, ranks: slice
) -> list[Tensor]:
    """The values of those ranks along `axis`, and their positions."""
    rows = ops.moveaxis(with_an_axis(x), axis, -1)
    order = ops.argsort(rows, -1, descending)[..., ranks]
    found = ops.gather(rows, order, rows.ndim - 1), order
    return [ops.moveaxis(y, -1, axis).reshape(outs[0].shape) for y in found]


@rule("sort sort.stable")
def _sort(outs: Sequence[TensorType], x: Tensor, *options: Any) -> list[Tensor]:
    *_, axis, descending = options
    return _ranked(outs, x, axis, descending, slice(None))


@rule("topk")
def _topk(outs: Sequence[TensorType], x: Tensor, k: Size, *options: Any) -> list[Tensor]:
    axis, largest, _ = options
    return _ranked(outs, x, axis, largest, slice(k))


@rule("kthvalue")
def _kthvalue(outs: Sequence[TensorType], x: Tensor, k: Size, axis: int, _: bool) -> list[Tensor]:
    return _ranked(outs, x, axis, False, slice(k - 1, k))


@rule("cumsum")
def _cumsum(out: TensorType, x: Tensor, axis: int, _: object) -> Tensor:
    return ops.cumsum(with_an_axis(x).astype(out.dtype), axis).astype(out.dtype).reshape(out.shape)


@rule("cumprod")
def _cumprod(out: TensorType, x: Tensor, axis: int, _: object) -> Tensor:
    rows = ops.moveaxis(with_an_axis(x).astype(out.dtype), axis, -1)
    return ops.moveaxis(running_product(rows), -1, axis).reshape(out.shape)


@rule("prod prod.dim_int")
def _prod(out: TensorType, x: Tensor, *options: Any) -> Tensor:
    rows = ops.moveaxis(with_an_axis(x), options[0], -1) if options[1:] else x.reshape(x.size)
    return whole_product(rows.astype(out.dtype)).reshape(out.shape)
