"""The primitives that are one ONNX operator each. Shapes stay constants wherever they can."""

from __future__ import annotations

import numpy as np

from pullback.compiler.export.named_sizes import vector
from pullback.compiler.export.standard import standard
from pullback.ir import Node, Shape, Size, Tensor, TensorType, as_tensor, types
from pullback.ir import primitives as p
from pullback.ir.types import INT64


def lower_movement(node: Node) -> Node:
    shape = node.shape
    match node.op, [Tensor(source) for source in node.inputs]:
        case p.SizeValue(size), _:
            return _scalar(size).node
        case p.Iota(count), _:
            return standard("Range", *map(_scalar, (0, count, 1)), shape=shape).node
        case p.Cast(dtype), [x]:
            if (
                isinstance(const := x.node.op, p.Const)
                and x.size == 1
                and np.can_cast(x.dtype, dtype)
            ):
                return as_tensor(const.value, dtype).node
            return standard("Cast", x, dtype=dtype).node
        case p.Reshape(), [x]:
            return _reshape(x, shape).node
        case p.Transpose(order), [x]:
            return standard("Transpose", x, shape=shape, perm=order).node
        case p.Broadcast(), _ if 0 in shape:
            # onnxruntime's optimiser takes an Expand from 1 to 0 for one that does nothing.
            fixed = [size if isinstance(size, int) else 1 for size in shape]
            empty = Tensor(Node(p.Const(b"", TensorType(tuple(fixed), node.dtype))))
            return (empty if empty.shape == shape else _expand(empty, shape)).node
        case p.Broadcast(), [x]:
            return _expand(x, shape).node
        case p.Concat(axis), pieces:
            return standard("Concat", *pieces, shape=shape, axis=axis).node
        case p.Flip(()), [x]:
            return x.node
        case p.Flip(axes), [x]:
            cuts = [(-1, int(types.lowest(INT64)), axis, -1) for axis in axes]
            return standard("Slice", x, *map(vector, zip(*cuts, strict=True))).node
    return node


def _expand(x: Tensor, shape: Shape) -> Tensor:
    if x.dtype == types.BFLOAT16:
        # An output may be one, and onnxruntime's Expand has no such kernel.
        wide = _expand(standard("Cast", x, dtype=types.FLOAT32), shape)
        return standard("Cast", wide, dtype=x.dtype)
    # Expand broadcasts both ways, so an axis that stays as it is can be asked for as 1.
    factors = (1 if old == new else new for old, new in zip(x.shape, shape, strict=True))
    return standard("Expand", x, vector(factors), shape=shape)


def _scalar(size: Size) -> Tensor:
    return (
        as_tensor(size) if isinstance(size, int) else standard("Squeeze", vector([size]), shape=())
    )


def _reshape(x: Tensor, shape: Shape) -> Tensor:
    fixed = [size for size in shape if isinstance(size, int)]
    if isinstance(const := x.node.op, p.Const) and len(fixed) == len(shape) and x.size == 1:
        return as_tensor(const.value.reshape(fixed))
    if len(fixed) >= len(shape) - 1 and 0 not in fixed:
        inferred = (size if isinstance(size, int) else -1 for size in shape)
        return standard("Reshape", x, vector(inferred), shape=shape)
    # Without `allowzero`, a size that turns out 0 would mean "as in the input".
    return standard("Reshape", x, vector(shape), shape=shape, allowzero=1)
