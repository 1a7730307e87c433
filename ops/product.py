"""Matrix products and einsum."""

from __future__ import annotations

import re

from pullback.ir import Operand, Tensor, as_tensor
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, ShapeError
from pullback.ir.tensor import matmul, promote
from pullback.ops.halves import in_float32

__all__ = ["einsum", "linear", "matmul"]


@in_float32
def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    y = matmul(x, as_tensor(weight).T)
    return y if bias is None else y + bias


@in_float32
def einsum(equation: str, *operands: Operand) -> Tensor:
    """An einsum with an explicit result, such as `"ij,jk->ik"`, contracted from left to right."""
    match = re.fullmatch(r"([a-zA-Z,]*)->([a-zA-Z]*)", equation.replace(" ", ""))
    if not match:
        raise ArgumentError(f"einsum: expected letters, commas and '->', got '{equation}'")
    groups, result = match[1].split(","), match[2]
    if any(len(set(g)) != len(g) for g in (*groups, result)) or not set(result) <= set(match[1]):
        raise ArgumentError(
            "einsum: expected no letter twice in one tensor and none only in the result, "
            f"got '{equation}'"
        )
    if (ranks := [as_tensor(x).ndim for x in operands]) != list(map(len, groups)):
        raise ShapeError(f"einsum: '{equation}' needs ranks {list(map(len, groups))}, got {ranks}")
    (y, labels), *rest = zip(promote(*operands), groups, strict=True)
    for position, (x, own) in enumerate(rest, start=2):
        later = "".join(groups[position:]) + result
        y, labels = _sum_unless(y, labels, own + later)
        x, own = _sum_unless(x, own, labels + later)
        kept = "".join(label for label in dict.fromkeys(labels + own) if label in later)
        y, labels = y.apply(p.Contract(labels, own, kept), x), kept
    y, labels = _sum_unless(y, labels, result)
    return y.transpose([labels.index(label) for label in result])


def _sum_unless(x: Tensor, labels: str, needed: str) -> tuple[Tensor, str]:
    unneeded = [axis for axis, label in enumerate(labels) if label not in needed]
    summed = x.sum(unneeded).astype(x.dtype)
    return summed, "".join(label for label in labels if label in needed)
