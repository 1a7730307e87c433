"""Sums and maxima, with the IR's answers where a runtime's own would differ."""

from __future__ import annotations

from string import ascii_letters

from pullback.compiler.export.standard import standard, vector
from pullback.ir import Node, Tensor, full, types
from pullback.ir import primitives as p
from pullback.ir.types import INT32, INT64


def lower_reduction(node: Node) -> Node:
    if not isinstance(node.op, p.Reduction):
        return node
    x, axes = Tensor(node.inputs[0]), node.op.axes
    if isinstance(node.op, p.Max):
        return _max(x, axes).node
    total = _reduce("ReduceSum", x, axes) if x.type.is_float else _integer_sum(x, axes)
    return total.reshape(node.shape).node


def _reduce(op_type: str, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    shape = (1 if axis in axes else size for axis, size in enumerate(x.shape))
    return standard(op_type, x, vector(axes), shape=shape)


def _integer_sum(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A product with ones. onnxruntime's ReduceSum rounds integers to 53 bits, and saturates."""
    labels = ascii_letters[: x.ndim]
    summed = "".join(labels[axis] for axis in axes)
    kept = "".join(label for label in labels if label not in summed)
    ones = full([x.shape[axis] for axis in axes], 1, x.dtype)
    return x.apply(p.Contract(labels, summed, kept), ones)


def _max(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    if x.type.is_float:
        # ReduceMax may skip a NaN. Σ|x| is NaN exactly when some element is.
        witness = _reduce("ReduceL1", x, axes)
        return witness.map("isnan").select(witness, _reduce("ReduceMax", x, axes))
    if x.dtype in (INT32, INT64):
        return _reduce("ReduceMax", x, axes)
    # Move the dtype's lowest value onto int64's. That keeps the order, and the maximum of nothing.
    shift = types.lowest(INT64) - types.lowest(x.dtype)
    return (_reduce("ReduceMax", x.astype(INT64) + shift, axes) - shift).astype(x.dtype)
