"""Reductions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import require_one_dtype, rule, with_an_axis
from pullback.ir import Tensor, TensorType, sizes, types
from pullback.ir.tensor import Axes
from pullback.ops.attention import masked_softmax
from pullback.ops.pointwise import widened
from pullback.ops.reduction import reverse_order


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
_reduction("any", "any.dim any.dims", ops.any)
_reduction("all", "all.dim all.dims", ops.all)
_reduction("", "logsumexp", ops.logsumexp)
_reduction("", "nansum", lambda x, axes: ops.where(ops.isnan(x), 0, x).sum(axes))


@rule("count_nonzero count_nonzero.dim_IntList")
def _count_nonzero(out: TensorType, x: Tensor, dim: Axes) -> Tensor:
    return (x != 0).sum(_axes(x, dim))


@rule("argmax")
def _argmax(out: TensorType, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    rows = x.reshape(x.size) if dim is None or not x.ndim else x
    return ops.argmax(rows, dim or 0).reshape(out.shape)


@rule("argmin")
def _argmin(out: TensorType, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _argmax(out, reverse_order(x), dim, keepdim)


@rule("aminmax")
def _aminmax(outs: Sequence[TensorType], x: Tensor, dim: Axes, _: bool) -> list[Tensor]:
    return [extreme(x, _axes(x, dim)).reshape(outs[0].shape) for extreme in (ops.min, ops.max)]


@rule("max.dim")
def _max_along(outs: Sequence[TensorType], x: Tensor, dim: int, _: bool) -> list[Tensor]:
    return _value_and_position(outs, x, x, dim)


@rule("min.dim")
def _min_along(outs: Sequence[TensorType], x: Tensor, dim: int, _: bool) -> list[Tensor]:
    return _value_and_position(outs, x, reverse_order(x), dim)


def _value_and_position(
    outs: Sequence[TensorType], x: Tensor, merit: Tensor, dim: int
) -> list[Tensor]:
    """Unlike `amax`, these give the whole gradient to the one position that they return."""
    rows, position = ops.moveaxis(with_an_axis(x), dim, -1), ops.argmax(with_an_axis(merit), dim)
    value = ops.where(position[..., None] == ops.arange(rows.shape[-1]), rows, 0).sum(-1)
    return [value.astype(x.dtype).reshape(outs[0].shape), position.reshape(outs[1].shape)]


def _spread(name: str, degree: int) -> None:
    """That root of the variance, alone and with the mean."""

    @rule(f"{name}.correction")
    def alone(out: TensorType, x: Tensor, dim: Axes, correction: float | None, _: bool) -> Tensor:
        x, axes = widened(x), _axes(x, dim)
        count = ops.as_tensor(sizes.product(x.shape[axis] for axis in axes), x.dtype)
        squares = ((x - x.mean(axes, keepdims=True)) ** 2).sum(axes)
        freedom = ops.maximum(count - (1 if correction is None else correction), 0)
        return _root(squares / freedom, degree).astype(out.dtype).reshape(out.shape)

    @rule(f"{name}_mean.correction")
    def _(outs: Sequence[TensorType], x: Tensor, dim: Axes, *options: Any) -> list[Tensor]:
        mean = widened(x).mean(_axes(x, dim)).astype(outs[1].dtype)
        return [alone(outs[0], x, dim, *options), mean.reshape(outs[1].shape)]


_spread("var", 1)
_spread("std", 2)


@rule("linalg_vector_norm")
def _norm(out: TensorType, x: Tensor, order: float, dim: Axes, *_: object) -> Tensor:
    x, axes = x.astype(out.dtype), _axes(x, dim)
    if abs(order) == math.inf:
        return (ops.max if order > 0 else ops.min)(abs(x), axes).reshape(out.shape)
    if order == 0:
        return ops.where(ops.isnan(x), 1, abs(ops.sign(x))).sum(axes).reshape(out.shape)
    powers = abs(x) if order == 1 else x * x if order == 2 else _power(abs(x), order)
    return _root(powers.sum(axes), order).reshape(out.shape)


@rule("norm.Scalar norm.ScalarOpt_dim")
def _older_norm(
    out: TensorType, x: Tensor, order: float | None, dim: Axes = None, *_: bool
) -> Tensor:
    return _norm(out, x, 2 if order is None else order, dim)


@rule("dist")
def _dist(out: TensorType, a: Tensor, b: Tensor, order: float) -> Tensor:
    return _norm(out, a - b, order, None)


@rule("cdist _cdist_forward")
def _cdist(out: TensorType, a: Tensor, b: Tensor, order: float, _: object) -> Tensor:
    return _norm(out, a[..., None, :] - b[..., None, :, :], order, -1)


def _root(x: Tensor, degree: float) -> Tensor:
    return x if degree == 1 else _power(x, 1 / degree)


def _power(x: Tensor, exponent: float) -> Tensor:
    """With a gradient of zero at zero, as torch's norms have."""
    safe = ops.where(x == 0, 1, x)
    at_zero = 0 if exponent > 0 else math.inf
    return ops.where(x == 0, at_zero, ops.sqrt(safe) if exponent == 0.5 else safe**exponent)


@rule("_softmax softmax.int")
def _softmax(out: TensorType, x: Tensor, dim: int, _: object) -> Tensor:
    return ops.softmax(with_an_axis(x).astype(out.dtype), dim).reshape(out.shape)


@rule("_log_softmax log_softmax.int")
def _log_softmax(out: TensorType, x: Tensor, dim: int, _: object) -> Tensor:
    return ops.log_softmax(with_an_axis(x).astype(out.dtype), dim).reshape(out.shape)


@rule("_safe_softmax")
def _safe_softmax(out: TensorType, x: Tensor, dim: int, _: object) -> Tensor:
    rows = ops.moveaxis(with_an_axis(x).astype(out.dtype), dim, -1)
    return ops.moveaxis(masked_softmax(rows), -1, dim).reshape(out.shape)


@rule("matmul mm bmm mv dot vdot")
def _matmul(out: TensorType, a: Tensor, b: Tensor) -> Tensor:
    require_one_dtype("matmul", a, b)
    return a @ b


@rule("addmm baddbmm addmv")
def _add_product(
    out: TensorType, x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
) -> Tensor:
    require_one_dtype("addmm", x, a, b)
    # A beta of zero ignores x, NaN included.
    return ops.where(beta == 0, 0, x) * beta + (a @ b) * alpha


@rule("addr")
def _add_outer(out: TensorType, x: Tensor, a: Tensor, b: Tensor, *scales: float) -> Tensor:
    return _add_product(out, x, a[:, None], b[None], *scales)


@rule("addbmm")
def _add_products(out: TensorType, x: Tensor, a: Tensor, b: Tensor, *scales: float) -> Tensor:
    depth = b.shape[0] * b.shape[1]
    rows = a.transpose(1, 0, 2).reshape(a.shape[1], depth)
    return _add_product(out, x, rows, b.reshape(depth, b.shape[2]), *scales)


@rule("linalg_cross")
def _cross(out: TensorType, a: Tensor, b: Tensor, axis: int) -> Tensor:
    u, v = (list(ops.moveaxis(x, axis, 0)) for x in (a, b))
    return ops.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axis)
