"""Reductions. `axis` is one axis, several, or None for all."""

from __future__ import annotations

from pullback.ir import Composite, Operand, Tensor, as_tensor, iota, sizes, types
from pullback.ir.errors import ShapeError
from pullback.ir.tensor import Axes
from pullback.ops.halves import in_float32
from pullback.ops.movement import expand_dims, moveaxis, on_last_axis
from pullback.ops.pointwise import abs, exp, isnan, log, stop_gradient, where

__all__ = [
    "all",
    "any",
    "argmax",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "softmax",
    "sum",
    "var",
]


def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The sum. Bools and small integers are summed as int64."""
    return as_tensor(x).sum(axis, keepdims)


def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean."""
    return as_tensor(x).mean(axis, keepdims)


def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The greatest element. NaN wins, and ties share the gradient evenly."""
    return as_tensor(x).max(axis, keepdims)


def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """The least element. NaN wins, and ties share the gradient evenly."""
    return reverse_order(reverse_order(as_tensor(x)).max(axis, keepdims))


def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return as_tensor(x, bool).max(axis, keepdims)


def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Whether no element is zero."""
    return min(as_tensor(x, bool), axis, keepdims)


def argmax(x: Operand, axis: int, keepdims: bool = False) -> Tensor:
    """The position of the first maximum, or of the first NaN."""
    rows = moveaxis(x, axis, -1)
    if (length := rows.shape[-1]) == 0:
        raise ShapeError(f"argmax: expected at least one element on axis {axis}, got none")
    wins = (rows == rows.max(-1, keepdims=True)) | isnan(rows)
    first = length - where(wins, length - iota(length), 0).max(-1)
    return expand_dims(first, axis) if keepdims else first


@in_float32
def var(x: Operand, axis: Axes = None, keepdims: bool = False, correction: int = 0) -> Tensor:
    """The sum of squared deviations from the mean, over their count less `correction`."""
    x = as_tensor(x)
    count = sizes.product(x.shape[a] for a in types.normalize_axes(axis, x.ndim))
    return ((x - x.mean(axis, True)) ** 2).sum(axis, keepdims) / (count - correction)


@in_float32
def logsumexp(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """`log(sum(exp(x)))`, without overflow."""
    peak = stop_gradient(max(x, axis, keepdims=True))
    shift = where(abs(peak) == float("inf"), 0, peak)
    total = log(exp(x - shift).sum(axis, keepdims))
    return total + shift.reshape(total.shape)


def softmax(x: Operand, axis: int = -1) -> Tensor:
    """`exp(x) / sum(exp(x))` along one axis, without overflow."""
    return on_last_axis(softmax_rows, x, axis)


@Composite
@in_float32
def softmax_rows(x: Tensor) -> Tensor:
    weights = exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@softmax_rows.backward
def _from_the_result(grad: Tensor, x: Tensor) -> Tensor:
    return softmax_cotangent(grad, softmax_rows(x))


@in_float32
def softmax_cotangent(grad: Tensor, y: Tensor) -> Tensor:
    """From `y` as it was rounded. Where that is 1, a loss may divide by a tiny 1 − y."""
    return y * (grad - (grad * y).sum(-1, keepdims=True))


@in_float32
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """`x - logsumexp(x)` along one axis."""
    shifted = x - stop_gradient(max(x, axis, keepdims=True))
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def reverse_order(x: Tensor) -> Tensor:
    """Its own inverse, and free of overflow: integers get their bits flipped."""
    if types.kind(x.dtype) in "fb":
        return -x if x.type.is_float else ~x
    return as_tensor(-1).astype(x.dtype) - x
