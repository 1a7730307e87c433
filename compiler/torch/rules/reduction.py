"""Reductions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from pullback import ops
from pullback.compiler.torch.rules.table import require_one_dtype, rule
from pullback.ir import Tensor, TensorType, sizes, types
from pullback.ir.errors import UnsupportedError
from pullback.ir.tensor import Axes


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


@rule("argmax")
def _argmax(out: TensorType, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    rows = x.reshape(x.size) if dim is None or not x.ndim else x
    return ops.argmax(rows, dim or 0).reshape(out.shape)


@rule("max.dim")
def _max_along(outs: Sequence[TensorType], x: Tensor, dim: int, _: bool) -> list[Tensor]:
    return _value_and_position(outs, x, x, dim)


@rule("min.dim")
def _min_along(outs: Sequence[TensorType], x: Tensor, dim: int, _: bool) -> list[Tensor]:
    return _value_and_position(outs, x, -x if x.type.is_float else -x.astype("int64"), dim)


def _value_and_position(
    outs: Sequence[TensorType], x: Tensor, merit: Tensor, dim: int
) -> list[Tensor]:
    """Unlike `amax`, these give the whole gradient to the one position that they return."""
    rows, position = ops.moveaxis(x, dim, -1), ops.argmax(merit, dim)
    value = ops.where(position[..., None] == ops.arange(rows.shape[-1]), rows, 0).sum(-1)
    return [value.astype(x.dtype).reshape(outs[0].shape), position.reshape(outs[1].shape)]


@rule("var.correction")
def _var(out: TensorType, x: Tensor, dim: Axes, correction: float | None, _: bool) -> Tensor:
    axes = _axes(x, dim)
    count = ops.as_tensor(sizes.product(x.shape[axis] for axis in axes), x.dtype)
    squares = ((x - x.mean(axes, keepdims=True)) ** 2).sum(axes)
    freedom = ops.maximum(count - (1 if correction is None else correction), 0)
    return (squares / freedom).reshape(out.shape)


@rule("std.correction")
def _std(out: TensorType, *arguments: Any) -> Tensor:
    return _root(_var(out, *arguments), 2)


@rule("linalg_vector_norm")
def _norm(out: TensorType, x: Tensor, order: float, dim: Axes, *_: object) -> Tensor:
    x, axes = x.astype(out.dtype), _axes(x, dim)
    if order == math.inf:
        return abs(x).max(axes).reshape(out.shape)
    if order < 1:
        raise UnsupportedError(f"of order {order}")
    powers = abs(x) if order == 1 else x * x if order == 2 else abs(x) ** order
    return _root(powers.sum(axes), order).reshape(out.shape)


def _root(x: Tensor, degree: float) -> Tensor:
    """With a gradient of zero at zero, as torch's norms have."""
    if degree == 1:
        return x
    safe = ops.where(x == 0, 1, x)
    return ops.where(x == 0, 0, ops.sqrt(safe) if degree == 2 else safe ** (1 / degree))


@rule("_softmax softmax.int")
def _softmax(out: TensorType, x: Tensor, dim: int, _: object) -> Tensor:
    return ops.softmax(x.astype(out.dtype), dim)


@rule("_log_softmax log_softmax.int")
def _log_softmax(out: TensorType, x: Tensor, dim: int, _: object) -> Tensor:
    return ops.log_softmax(x.astype(out.dtype), dim)


@rule("matmul mm bmm mv dot")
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
