"""Factors, solves and determinants. `info` is LAPACK's: the column at which each matrix failed."""

from __future__ import annotations

from collections.abc import Sequence

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import direct, rule
from pullback.compiler.transforms.data_sizes import after
from pullback.ir import Composite, Tensor, TensorType
from pullback.ops import linalg
from pullback.ops.linalg import transposed


@rule("_linalg_check_errors")
def _check_errors(out: None, info: Tensor, user: str, is_matrix: bool = False) -> Tensor:
    kind = "a positive definite" if "linalg.cholesky" in user else "an invertible"
    message = f"{user}: expected {kind} matrix, with no pivot that fails (counted from 1)"
    return ops.check(info, info == 0, message).sum()


def _with_info(y: Tensor, is_fine: Tensor, checks: bool, user: str) -> tuple[Tensor, Tensor]:
    info = linalg.first_failure(is_fine)
    return after(y, [_check_errors(None, info, user)] if checks else []), info


@rule("linalg_cholesky_ex")
def _cholesky(outs: object, a: Tensor, upper: bool, checks: bool) -> tuple[Tensor, Tensor]:
    factor = linalg.unchecked_cholesky(transposed(a) if upper else a)
    is_fine = linalg.diagonal(factor) > 0
    return _with_info(
        transposed(factor) if upper else factor, is_fine, checks, "linalg.cholesky_ex"
    )


# Older releases of torch have this form too.
direct("cholesky", lambda a, upper: _cholesky(None, a, upper, True)[0])


@rule("linalg_solve_triangular")
def _solve_triangular(
    out: TensorType, a: Tensor, b: Tensor, upper: bool, left: bool, is_unit: bool
) -> Tensor:
    if left:
        return ops.solve_triangular(a, b, not upper, is_unit)
    return transposed(ops.solve_triangular(transposed(a), transposed(b), upper, is_unit))


@rule("triangular_solve")
def _triangular_solve(
    outs: Sequence[TensorType], b: Tensor, a: Tensor, upper: bool, transposes: bool, is_unit: bool
) -> list[Tensor]:
    x = ops.solve_triangular(transposed(a) if transposes else a, b, upper == transposes, is_unit)
    return [x, a.broadcast_to(outs[1].shape)]


@Composite
def _through_factor(lower: Tensor, b: Tensor) -> Tensor:
    return ops.solve_triangular(transposed(lower), ops.solve_triangular(lower, b), lower=False)


@_through_factor.backward
def _to_both_triangles(grad: Tensor, lower: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """torch differentiates as if all of the factor were read."""
    by_b = _through_factor(lower, grad)
    outer = by_b @ transposed(_through_factor(lower, b))
    return -(outer + transposed(outer)) @ lower, by_b


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = transposed(factor) if upper else factor
    return _through_factor(*linalg.system("cholesky_solve", lower, b))


direct("cholesky_solve", _cholesky_solve)


@rule("cholesky_inverse")
def _cholesky_inverse(out: TensorType, factor: Tensor, upper: bool) -> Tensor:
    inverse = _cholesky_solve(linalg.identity_like(factor), factor, upper)
    return _with_info(inverse, linalg.diagonal(factor) != 0, True, "cholesky_inverse")[0]


@rule("linalg_inv_ex")
def _inverse(outs: object, a: Tensor, checks: bool) -> tuple[Tensor, Tensor]:
    x = linalg.unchecked_solve(a, linalg.identity_like(a))
    return _with_info(x, linalg.pivots_of(a) != 0, checks, "linalg.inv_ex")


@rule("_linalg_solve_ex")
def _solve(
    outs: Sequence[TensorType], a: Tensor, b: Tensor, left: bool, checks: bool
) -> list[Tensor | None]:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    columns = b[..., None] if is_vector else b if left else transposed(b)
    x = linalg.unchecked_solve(*linalg.system("solve", a, columns), not left)
    x = x[..., 0] if is_vector else x if left else transposed(x)
    x, info = _with_info(x, linalg.pivots_of(a) != 0, checks, "linalg.solve_ex")
    return [x, None, None, info]


direct("_linalg_det", lambda a: [ops.det(a), None, None])
direct("_linalg_slogdet", lambda a: [*ops.slogdet(a), None, None])
