"""Grouped matrix products, as in a mixture of experts: each run of rows has its own matrix.

    y[n] = x[n] · w[group[n]]

The gathered matrices are never stored, so the work is one product a row, whatever the number of
groups.
"""

from __future__ import annotations

from pullback.ir import Operand, Size, Tensor, as_tensor
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError
from pullback.ir.tensor import promote
from pullback.ops.halves import in_float32
from pullback.ops.indexing import check, gather, scatter_add
from pullback.ops.movement import ones_like, pad
from pullback.ops.pointwise import where
from pullback.ops.scan import cumsum

__all__ = ["grouped_matmul"]


@in_float32
def grouped_matmul(x: Operand, weights: Operand, ends: Operand) -> Tensor:
    """The rows of `x[n, k]` from `ends[g - 1]` to `ends[g]`, times `weights[g]` of shape `[k, m]`.

    Rows after the last group give zeros.
    """
    (x, weights), ends = promote(x, weights), as_tensor(ends)
    if (x.ndim, weights.ndim) != (2, 3) or weights.shape[:2] != (*ends.shape, x.shape[1]):
        raise ShapeError(
            "grouped_matmul: expected [n, k], [groups, k, m] and [groups], "
            f"got {x.type}, {weights.type} and {ends.type}"
        )
    groups = _group_of_each(ends, x.shape[0])
    y = x.apply(p.Contract("nk", "nkm", "nm"), gather(weights, groups, has_runs=True))
    return where((groups < weights.shape[0])[:, None], y, 0)


def grouped_outer(x: Tensor, y: Tensor, ends: Tensor) -> Tensor:
    """`x[rows].T @ y[rows]` for the rows of each group."""
    products = x.apply(p.Contract("nk", "nm", "nkm"), y)
    summed = p.ScatterAdd(0, ends.shape[0], has_runs=True)
    return products.apply(summed, _group_of_each(ends, x.shape[0]))


def _group_of_each(ends: Tensor, rows: Size) -> Tensor:
    """That is how many groups have ended before it."""
    message = f"grouped product: expected offsets that ascend within [0, {rows}]"
    ends = check(ends, (pad(ends, [(1, -1)]) <= ends) & (ends <= rows), message)
    return cumsum(scatter_add(ones_like(ends), ends, rows))
