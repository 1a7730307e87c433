"""Reductions, scans, softmax and ranks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import direct, rule, with_an_axis
from pullback.ir import Operand, Size, Tensor, TensorType, sizes, types
from pullback.ir import primitives as p
from pullback.ir.tensor import Axes, promote
from pullback.ops.attention import masked_softmax
from pullback.ops.movement import on_last_axis
from pullback.ops.pointwise import as_float64, flat_power, root
from pullback.ops.reduction import reverse_order
from pullback.ops.scan import whole_product


def _axes(x: Tensor, dim: Axes) -> tuple[int, ...]:
    """For torch an empty list means every axis, and a scalar has an axis 0."""
    return types.normalize_axes(None if dim == [] or not x.ndim else dim, x.ndim)


def _reduction(whole: str, along: str, function: Callable[[Tensor, Axes], Tensor]) -> None:
    """The result's type tells what `keepdim` and `dtype` were."""

    @rule(along)
    def reduce(out: TensorType, x: Tensor, dim: Axes, *_: object) -> Tensor:
        return function(x.astype(out.dtype), _axes(x, dim)).astype(out.dtype).reshape(out.shape)

    rule(whole)(lambda out, x, *_: reduce(out, x, None))


_reduction("sum", "sum.dim_IntList", ops.sum)
_reduction("mean", "mean.dim", ops.mean)
_reduction("max", "amax", ops.max)
_reduction("min", "amin", ops.min)
_reduction("any _is_any_true", "any.dim any.dims", ops.any)
_reduction("all _is_all_true", "all.dim all.dims", ops.all)
_reduction("", "logsumexp", ops.logsumexp)
_reduction("", "nansum", lambda x, axes: ops.where(ops.isnan(x), 0, x).sum(axes))

direct("count_nonzero count_nonzero.dim_IntList", lambda x, dim: (x != 0).sum(_axes(x, dim)))


@rule("prod prod.dim_int")
def _prod(out: TensorType, x: Tensor, *options: Any) -> Tensor:
    rows = ops.moveaxis(with_an_axis(x), options[0], -1) if options[1:] else x.reshape(x.size)
    return whole_product(rows.astype(out.dtype)).reshape(out.shape)


@rule("argmax")
def _argmax(out: TensorType, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    rows = x.reshape(x.size) if dim is None or not x.ndim else x
    return ops.argmax(rows, dim or 0).reshape(out.shape)


@rule("aminmax")
def _aminmax(outs: Sequence[TensorType], x: Tensor, dim: Axes, _: bool) -> list[Tensor]:
    return [extreme(x, _axes(x, dim)).reshape(outs[0].shape) for extreme in (ops.min, ops.max)]


def _value_and_position(
    outs: Sequence[TensorType], x: Tensor, merit: Tensor, dim: int
) -> list[Tensor]:
    """Unlike `amax`, these give the whole gradient to the one position that they return."""
    rows, position = ops.moveaxis(with_an_axis(x), dim, -1), ops.argmax(with_an_axis(merit), dim)
    value = ops.where(position[..., None] == ops.arange(rows.shape[-1]), rows, 0).sum(-1)
    return [value.astype(x.dtype).reshape(outs[0].shape), position.reshape(outs[1].shape)]


rule("argmin")(lambda out, x, dim, keepdim: _argmax(out, reverse_order(x), dim, keepdim))
rule("max.dim")(lambda outs, x, dim, _: _value_and_position(outs, x, x, dim))
rule("min.dim")(lambda outs, x, dim, _: _value_and_position(outs, x, reverse_order(x), dim))


def _spread(name: str, degree: int) -> None:
    """That root of the variance, alone and with the mean."""

    @rule(f"{name}.correction")
    def alone(out: TensorType, x: Tensor, dim: Axes, correction: float | None, _: bool) -> Tensor:
        x, axes = as_float64(x), _axes(x, dim)
        count = ops.as_tensor(sizes.product(x.shape[axis] for axis in axes), x.dtype)
        squares = ((x - x.mean(axes, keepdims=True)) ** 2).sum(axes)
        freedom = ops.maximum(count - (1 if correction is None else correction), 0)
        return root(squares / freedom, degree).astype(out.dtype).reshape(out.shape)

    @rule(f"{name}_mean.correction")
    def _(outs: Sequence[TensorType], x: Tensor, dim: Axes, *options: Any) -> list[Tensor]:
        mean = as_float64(x).mean(_axes(x, dim)).astype(outs[1].dtype)
        return [alone(outs[0], x, dim, *options), mean.reshape(outs[1].shape)]


_spread("var", 1)
_spread("std", 2)


@rule("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype")
def _norm(out: TensorType, x: Tensor, order: float | None, dim: Axes = None, *_: object) -> Tensor:
    x, axes, order = x.astype(out.dtype), _axes(x, dim), 2 if order is None else order
    if abs(order) == math.inf:
        return (ops.max if order > 0 else ops.min)(abs(x), axes).reshape(out.shape)
    if order == 0:
        return ops.where(ops.isnan(x), 1, abs(ops.sign(x))).sum(axes).reshape(out.shape)
    powers = abs(x) if order == 1 else x * x if order == 2 else flat_power(abs(x), order)
    return root(powers.sum(axes), order).reshape(out.shape)


rule("dist")(lambda out, a, b, order: _norm(out, a - b, order))


@rule("cdist _cdist_forward")
def _cdist(out: TensorType, a: Tensor, b: Tensor, order: float, _: object) -> Tensor:
    return _norm(out, a[..., None, :] - b[..., None, :, :], order, -1)


@rule("renorm")
def _renorm(out: TensorType, x: Tensor, order: float, dim: int, limit: float) -> Tensor:
    others = [a for a in range(x.ndim) if a != dim % x.ndim]
    shape = [1 if a in others else n for a, n in enumerate(x.shape)]
    norm = _norm(out.with_shape(shape), x, order, others)
    return x * ops.where(norm > limit, limit / (norm + 1e-7), 1)


@rule("isin.Tensor_Tensor isin.Tensor_Scalar isin.Scalar_Tensor")
def _isin(out: TensorType, x: Operand, members: Operand, _: bool, inverts: bool) -> Tensor:
    x, members = promote(x, members)
    return ops.any(x[..., None] == members.reshape(members.size), -1) != inverts


def _along(overloads: str, function: Callable[[Tensor, int], Tensor]) -> None:
    """An operator along one axis that keeps the shape."""

    @rule(overloads)
    def _(out: TensorType, x: Tensor, dim: int, dtype: object) -> Tensor:
        return function(with_an_axis(x).astype(out.dtype), dim).astype(out.dtype).reshape(out.shape)


_along("_softmax softmax.int", ops.softmax)
_along("_log_softmax log_softmax.int", ops.log_softmax)
_along("_safe_softmax", functools.partial(on_last_axis, masked_softmax))
_along("cumsum", ops.cumsum)
_along("cumprod", ops.cumprod)


def _ranked(
    outs: Sequence[TensorType],
    x: Tensor,
    axis: int,
    descending: bool,
    first: Size = 0,
    count: Size | None = None,
) -> list[Tensor]:
    """The values of those ranks along `axis`, which torch has checked, and their positions."""
    rows = ops.moveaxis(with_an_axis(x), axis, -1)
    order = ops.argsort(rows, -1, descending)
    if count is not None:
        starts = (0,) * (rows.ndim - 1)
        order = order.apply(p.Slice((*starts, first), (1,) * rows.ndim, (*rows.shape[:-1], count)))
    found = ops.gather(rows, order, rows.ndim - 1), order
    return [ops.moveaxis(y, -1, axis).reshape(outs[0].shape) for y in found]


rule("sort")(_ranked)
rule("sort.stable")(lambda outs, x, stable, dim, descending: _ranked(outs, x, dim, descending))
rule("topk")(lambda outs, x, k, dim, largest, _: _ranked(outs, x, dim, largest, 0, k))
rule("kthvalue")(lambda outs, x, k, dim, _: _ranked(outs, x, dim, False, k - 1, 1))
