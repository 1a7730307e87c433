"""Sums and maxima, with the IR's answers where a runtime's own would differ."""

from __future__ import annotations

from string import ascii_letters

from pullback.compiler.export.named_sizes import vector
from pullback.compiler.export.standard import standard
from pullback.ir import Node, Tensor, full, types
from pullback.ir import primitives as p
from pullback.ir.types import INT32, INT64


def lower_reduction(node: Node, opset: int) -> Node:
    if not isinstance(node.op, p.Reduction):
        return node
    x, axes = Tensor(node.inputs[0]), node.op.axes

    def reduce(op_type: str, x: Tensor) -> Tensor:
        if opset < 18 and op_type != "ReduceSum":
            return standard(op_type, x, shape=node.shape, axes=axes)
        return standard(op_type, x, vector(axes), shape=node.shape)

    if isinstance(node.op, p.Sum):
        total = reduce("ReduceSum", x) if x.type.is_float else _integer_sum(x, axes)
        return total.reshape(node.shape).node
    if x.type.is_float:
        # ReduceMax may skip a NaN. Σ|x| is NaN exactly when some element is.
        witness = reduce("ReduceL1", x)
        return witness.map("isnan").select(witness, reduce("ReduceMax", x)).node
    if x.dtype in (INT32, INT64):
        return reduce("ReduceMax", x).node
    # Move the dtype's lowest value onto int64's. That keeps the order, and the maximum of nothing.
    shift = types.lowest(INT64) - types.lowest(x.dtype)
    return (reduce("ReduceMax", x.astype(INT64) + shift) - shift).astype(x.dtype).node


def _integer_sum(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A product with ones. onnxruntime's ReduceSum rounds integers to 53 bits, and saturates."""
    labels = ascii_letters[: x.ndim]
    summed = "".join(labels[axis] for axis in axes)
    kept = "".join(label for label in labels if label not in summed)
    ones = full([x.shape[axis] for axis in axes], 1, x.dtype)
    return x.apply(p.Contract(labels, summed, kept), ones)
