"""Running products, maxima and sums of exponentials. Each is a scan along one axis."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from pullback.ir import Operand, Tensor, as_tensor, full, iota
from pullback.ir.tensor import promote
from pullback.ir.types import is_float
from pullback.ops.indexing import gather_along
from pullback.ops.movement import moveaxis
from pullback.ops.pointwise import as_float64, exp, isnan, log, maximum, stop_gradient, where
from pullback.ops.scan import scan

__all__ = ["cummax", "cumprod", "logcumsumexp"]


def cumprod(x: Operand, axis: int = -1) -> Tensor:
    """Each element times all before it. It never divides, so its gradient is right at zeros."""
    x = as_tensor(x)
    return _running(operator.mul, 1, x if is_float(x.dtype) else x * as_tensor(1), axis)


def logcumsumexp(x: Operand, axis: int = -1) -> Tensor:
    """`log(cumsum(exp(x)))`, without overflow."""
    (x,) = promote(x, to_float=True)
    return _running(lambda *terms: log_of_sum(terms), -math.inf, x, axis)


def cummax(x: Operand, axis: int = -1) -> Tensor:
    """The greatest so far. NaN wins, and of equal ones the last gets the gradient."""
    return gather_along(x, running_argmax(as_tensor(x), axis), axis)


def running_argmax(x: Tensor, axis: int) -> Tensor:
    def step(best: Sequence[Tensor], given: Sequence[Tensor]) -> tuple[list[Tensor], Tensor]:
        wins = given[0] >= best[0]
        wins = wins | isnan(given[0]) if x.type.is_float else wins
        best = list(map(wins.select, given, best))
        return best, best[1]

    rows = moveaxis(stop_gradient(x) if x.type.is_float else x, axis, 0)
    rows = rows.astype("uint8") if x.dtype == bool else rows
    lowest = -math.inf if x.type.is_float else np.iinfo(rows.dtype).min
    start = [full(rows.shape[1:], lowest, rows.dtype), full(rows.shape[1:], 0)]
    return moveaxis(scan(step, start, [rows, iota(rows.shape[0])])[1], 0, axis)


def log_of_sum(terms: Sequence[Tensor]) -> Tensor:
    """log Σ exp(term). Where all are −∞, so is the result, with a gradient of zero and not NaN."""
    peak = stop_gradient(functools.reduce(maximum, terms))
    shift, is_void = where(abs(peak) == math.inf, 0, peak), peak == -math.inf
    total = functools.reduce(operator.add, (exp(x - shift) for x in terms))
    return where(is_void, -math.inf, log(where(is_void, 1, total)) + shift)


def _running(combine: Callable[..., Tensor], identity: float, x: Tensor, axis: int) -> Tensor:
    """The total is kept in float64, so that a long row's roundings do not add up."""

    def step(total: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        total = combine(total, as_float64(row))
        return total, total.astype(x.dtype)

    rows = moveaxis(x, axis, 0)
    _, totals = scan(step, full(rows.shape[1:], identity, as_float64(x).dtype), rows)
    return moveaxis(totals, 0, axis)
