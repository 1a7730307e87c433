"""Cholesky's factor, triangular and general solves, and determinants. Leading axes are a batch.

Each is a loop over the columns, so its code does not grow with the matrix. No loop is
differentiated: every gradient is a few more solves with the same factors.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TypeVar

from pullback.ir import Composite, Operand, Size, Tensor, as_tensor, full, iota, sizes, types
from pullback.ir.errors import ShapeError
from pullback.ir.tensor import promote
from pullback.ops.halves import in_float32
from pullback.ops.indexing import check, gather, gather_across, scatter_add
from pullback.ops.movement import diagonal_numbers, flip, ones, pad, zeros_like
from pullback.ops.pointwise import log, sign, sqrt, stop_gradient, where
from pullback.ops.reduction import argmax
from pullback.ops.scan import scan

__all__ = ["cholesky", "det", "inv", "slogdet", "solve", "solve_triangular"]

State = TypeVar("State")

# So many columns at a time take what the earlier ones contribute from one matrix product.
_BLOCK = 32
# So few steps are written out, and fuse with their neighbours.
_UNROLLED = 4


@in_float32
def cholesky(a: Operand) -> Tensor:
    """The lower triangular L with `L @ L.T == a`. It raises unless a is positive definite.

    Only a's lower triangle is read, and its gradient is symmetric.
    """
    factor = unchecked_cholesky(_square("cholesky", a))
    ok = (diagonal_numbers(factor.shape) != 0) | (factor > 0)
    return check(factor, ok, "cholesky: expected a positive definite matrix")


@in_float32
def solve_triangular(
    a: Operand, b: Operand, lower: bool = True, unit_diagonal: bool = False
) -> Tensor:
    """The x with `a @ x == b`, for matrices b. Only that triangle of a is read."""
    a, b = system("solve_triangular", a, b)
    a = where(diagonal_numbers(a.shape) == 0, 1, a) if unit_diagonal else a
    return _substituted(a, b) if lower else flip(_substituted(flip(a, (-2, -1)), flip(b, -2)), -2)


@in_float32
def solve(a: Operand, b: Operand) -> Tensor:
    """The x with `a @ x == b`, for matrices b. It raises if elimination meets a pivot of zero."""
    a, b = system("solve", a, b)
    is_regular = (first_failure(pivots_of(a) != 0) == 0)[..., None, None]
    return check(unchecked_solve(a, b), is_regular, "solve: expected an invertible matrix")


@in_float32
def inv(a: Operand) -> Tensor:
    """The inverse. It raises as `solve` does."""
    a = _square("inv", a)
    return solve(a, identity_like(a))


@in_float32
def det(a: Operand) -> Tensor:
    """The determinant."""
    a = _square("det", a)
    return a[..., 0, 0] if a.shape[-1] == 1 else _det(a)


@in_float32
def slogdet(a: Operand) -> tuple[Tensor, Tensor]:
    """The determinant's sign, and the logarithm of its size."""
    return _slogdet(_square("slogdet", a))


def transposed(a: Tensor) -> Tensor:
    return a.transpose(range(a.ndim - 2), -1, -2)


def identity_like(a: Tensor) -> Tensor:
    return (diagonal_numbers(a.shape) == 0).astype(a.dtype).broadcast_to(a.shape)


def diagonal(a: Tensor) -> Tensor:
    return where(diagonal_numbers(a.shape) == 0, a, 0).sum(-1)


def pivots_of(a: Tensor) -> Tensor:
    return diagonal(_eliminated(stop_gradient(a))[0])


def first_failure(is_fine: Tensor) -> Tensor:
    """Along the last axis, counted from 1 as LAPACK does. 0 if there is none."""
    length = is_fine.shape[-1]
    to_end = pad(where(is_fine, 0, length - iota(length)), [(0, 1)]).max(-1)
    return where(to_end == 0, 0, length + 1 - to_end)


# Cholesky's factor and substitution


@Composite
def unchecked_cholesky(a: Tensor) -> Tensor:
    """From the first pivot that is not positive, the diagonal is NaN."""
    whole, width = _in_whole_blocks(a)
    place, within = iota(whole.shape[-1]), iota(width)

    def block(factor: Tensor, number: Tensor) -> Tensor:
        own = number * width + within

        def column(panel: Tensor, j: Tensor) -> Tensor:
            at, values = number * width + j, gather_across(panel, j, -1)
            values = values / sqrt(gather_across(values, at, -1))[..., None]
            values = where(place >= at, values, 0)[..., None]
            later = panel - values * transposed(gather_across(values, own, -2))
            return where(within < j, panel, where(within == j, values, later))

        panel = gather_across(whole, own, -1)
        if width == whole.shape[-1]:
            return _repeat(width, column, panel)
        panel = panel - factor @ transposed(gather_across(factor, own, -2))
        done = gather_across(_repeat(width, column, panel), place % width, -1)
        return where(place // width == number, done, factor)

    factor = _repeat(whole.shape[-1] // width, block, zeros_like(whole), unrolled=1)
    return pad(factor, [(0, a.shape[-1] - whole.shape[-1])] * 2)


@unchecked_cholesky.backward
def _by_two_solves(grad: Tensor, a: Tensor) -> Tensor:
    """L⁻ᵀ · S · L⁻¹ / 2, where S mirrors the lower triangle of Lᵀ · grad."""
    upper, is_lower = transposed(unchecked_cholesky(a)), diagonal_numbers(a.shape) <= 0
    inner = upper @ where(is_lower, grad, 0)
    half = solve_triangular(upper, where(is_lower, inner, transposed(inner)) / 2, lower=False)
    return solve_triangular(upper, transposed(half), lower=False)


@Composite
def _substituted(a: Tensor, b: Tensor) -> Tensor:
    """With a's lower triangle."""
    whole, width = _in_whole_blocks(where(diagonal_numbers(a.shape) <= 0, a, 0))
    spare = whole.shape[-1] - a.shape[-1]
    given, place, within = pad(b, [(0, spare), (0, 0)]), iota(whole.shape[-1]), iota(width)

    def block(x: Tensor, number: Tensor) -> Tensor:
        own = number * width + within
        rows = gather_across(whole, own, -2)
        corner = gather_across(rows, own, -1)

        def row(rest: Tensor, j: Tensor) -> Tensor:
            column = gather_across(corner, j, -1)[..., None]
            solved = (gather_across(rest, j, -2) / gather_across(column, j, -2))[..., None, :]
            later = where(within[:, None] > j, rest - column * solved, rest)
            return where(within[:, None] == j, solved, later)

        if width == whole.shape[-1]:
            return _repeat(width, row, given)
        # An infinite coefficient must not meet the zero of an unknown that is still open.
        known = where(place < number * width, rows, 0) @ x
        done = _repeat(width, row, gather_across(given, own, -2) - known)
        return where((place // width == number)[:, None], gather_across(done, place % width, -2), x)

    x = _repeat(whole.shape[-1] // width, block, zeros_like(given), unrolled=1)
    return pad(x, [(0, -spare), (0, 0)])


@_substituted.backward
def _by_the_transpose(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    by_b = solve_triangular(transposed(a), grad, lower=False)
    return where(diagonal_numbers(a.shape) <= 0, -by_b @ transposed(_substituted(a, b)), 0), by_b


def _in_whole_blocks(a: Tensor) -> tuple[Tensor, int]:
    """a with its diagonal continued by ones, and the width of a block."""
    length, width = a.shape[-1], _BLOCK
    if isinstance(length, int):
        count = max(-(-length // _BLOCK), 1)
        width = max(-(-length // count), 1)
    whole = pad(a, [(0, sizes.ceil_divide(length, width) * width - length)] * 2)
    is_added = (diagonal_numbers(whole.shape) == 0) & (iota(whole.shape[-1]) >= length)
    return where(is_added, 1, whole), width


# Gaussian elimination


def _eliminated(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """L and U in one matrix, with L·U = a[order]; that order; and its sign."""
    batch, place = a.ndim - 2, iota(a.shape[-1])

    def column(state: tuple[Tensor, ...], j: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rest, order, parity = state
        largest = argmax(where(place >= j, abs(gather_across(rest, j, -1)), -1), -1, keepdims=True)
        swap = where(place == j, largest, where(place == largest, j, place))
        rest = gather(rest, swap, batch)
        top, left = gather_across(rest, j, -2), gather_across(rest, j, -1)
        pivot = gather_across(top, j, -1)[..., None]
        factors = (left / where(pivot == 0, 1, pivot))[..., None]
        below = where(
            place > j, rest - factors * top[..., None, :], where(place == j, factors, rest)
        )
        parity = where(largest[..., 0] == j, parity, -parity)
        return where(place[:, None] > j, below, rest), gather(order, swap, batch), parity

    start = a, place.broadcast_to(a.shape[:-1]), ones(a.shape[:-2], a.dtype)
    return _repeat(a.shape[-1], column, start)


@Composite
def unchecked_solve(a: Tensor, b: Tensor, transposes: bool = False) -> Tensor:
    factors, order, _ = _eliminated(stop_gradient(a))
    if not transposes:
        y = solve_triangular(factors, gather(b, order, a.ndim - 2), unit_diagonal=True)
        return solve_triangular(factors, y, lower=False)
    y = solve_triangular(transposed(factors), b)
    y = solve_triangular(transposed(factors), y, lower=False, unit_diagonal=True)
    return scatter_add(y, order, a.shape[-1], a.ndim - 2)


@unchecked_solve.backward
def _by_the_other_side(grad: Tensor, a: Tensor, b: Tensor, transposes: bool) -> list[Tensor]:
    x, by_b = unchecked_solve(a, b, transposes), unchecked_solve(a, grad, not transposes)
    return [-x @ transposed(by_b) if transposes else -by_b @ transposed(x), by_b]


@Composite
def _slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    factors, _, parity = _eliminated(stop_gradient(a))
    return parity * _product(sign(diagonal(factors))), log(abs(diagonal(factors))).sum(-1)


@Composite
def _det(a: Tensor) -> Tensor:
    factors, _, parity = _eliminated(stop_gradient(a))
    return parity * _product(diagonal(factors))


def _by_the_inverse(grad: Tensor, a: Tensor) -> Tensor:
    return grad[..., None, None] * unchecked_solve(a, identity_like(a), transposes=True)


_slogdet.backward(lambda grads, a: _by_the_inverse(grads[1], a))


@_det.backward
def _unless_singular(grad: Tensor, a: Tensor) -> Tensor:
    """Where it is, torch gives zero."""
    regular = where((_det(a) == 0)[..., None, None], identity_like(a), a)
    return _by_the_inverse(grad * _det(a), regular)


def _product(x: Tensor) -> Tensor:
    """Of the last axis, which may have a named size."""
    return _repeat(
        x.shape[-1], lambda y, j: y * gather_across(x, j, -1), full(x.shape[:-1], 1, x.dtype)
    )


def _repeat(
    count: Size, step: Callable[[State, Tensor], State], state: State, unrolled: int = _UNROLLED
) -> State:
    if isinstance(count, int) and count <= unrolled:
        return functools.reduce(step, map(as_tensor, range(count)), state)
    last: State = scan(lambda now, j: (step(now, j), None), state, iota(count))[0]
    return last


def _square(user: str, a: Operand) -> Tensor:
    (a,) = promote(a, to_float=True)
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise ShapeError(f"{user}: expected square matrices, got {a.type}")
    return a


def system(user: str, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    """With one dtype and one batch."""
    a, b = promote(_square(user, a), b)
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ShapeError(f"{user}: expected [..., n, n] and [..., n, k], got {a.type} and {b.type}")
    batch = types.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.broadcast_to(batch + a.shape[-2:]), b.broadcast_to(batch + b.shape[-2:])
