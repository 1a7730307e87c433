"""Sums and maxima, with the IR's answers where a runtime's own would differ."""

from __future__ import annotations

from pullback import ops
from pullback.compiler.export.named_sizes import vector
from pullback.compiler.export.standard import computable, standard
from pullback.ir import Node, Tensor, as_tensor, sizes, types
from pullback.ir import primitives as p
from pullback.ir.graph import beneath
from pullback.ir.types import BOOL, INT32, INT64, UINT32, UINT64


def lower_reduction(node: Node, opset: int) -> Node:
    if not isinstance(node.op, p.Reduction):
        return node
    x, axes = Tensor(node.inputs[0]), node.op.axes

    def reduce(op_type: str, x: Tensor) -> Tensor:
        if opset < 18 and op_type != "ReduceSum":
            return standard(op_type, x, shape=node.shape, axes=axes)
        return standard(op_type, x, vector(axes), shape=node.shape)

    if isinstance(node.op, p.Sum):
        if x.type.is_float or _is_count(x.node):
            return reduce("ReduceSum", computable(x)).astype(x.dtype).node
        return _integer_sum(x, axes).reshape(node.shape).node
    if x.type.is_float:
        # ReduceMax may skip a NaN. Σ|x| is NaN exactly when some element is.
        witness = reduce("ReduceL1", x)
        return witness.map("isnan").select(witness, reduce("ReduceMax", x)).node
    if x.dtype in (INT32, INT64):
        return reduce("ReduceMax", x).node
    if x.dtype != UINT64:
        wide = x.astype(INT64 if x.dtype == UINT32 else INT32)
        # The maximum of nothing is the dtype's own lowest value.
        return ops.maximum(reduce("ReduceMax", wide), types.lowest(x.dtype)).astype(x.dtype).node
    # Move the dtype's lowest value onto int64's. That keeps the order, and the maximum of nothing.
    shift = types.lowest(INT64) - types.lowest(x.dtype)
    return (reduce("ReduceMax", x.astype(INT64) + shift) - shift).astype(x.dtype).node


def _is_count(node: Node) -> bool:
    return beneath(node, p.Cast, p.Reshape, p.Transpose, p.Broadcast).dtype == BOOL


def _integer_sum(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The last of the running sums.

    onnxruntime's ReduceSum rounds integers to 53 bits, and saturates. tract has no integer MatMul.
    """
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = sizes.product(x.shape[axis] for axis in axes)
    rows = x.transpose([*axes, *kept]).reshape(length, sizes.product(x.shape[a] for a in kept))
    if not sizes.at_most(1, length):
        rows = ops.pad(rows, [(1, 0), (0, 0)])
    sums = standard("CumSum", computable(rows), as_tensor(0))
    return standard("Gather", sums, as_tensor(-1), shape=sums.shape[1:]).astype(x.dtype)
