"""pullback's intermediate representation. It depends on nothing else in pullback."""

from pullback.ir.graph import Graph, Node, Primitive
from pullback.ir.sizes import Size, named
from pullback.ir.stage import Layout, Stage
from pullback.ir.tensor import Operand, Tensor, as_tensor, full, iota, placeholder
from pullback.ir.tracing import Composite, trace
from pullback.ir.types import Array, DType, Shape, TensorType
from pullback.ir.verify import verify

__all__ = [
    "Array",
    "Composite",
    "DType",
    "Graph",
    "Layout",
    "Node",
    "Operand",
    "Primitive",
    "Shape",
    "Size",
    "Stage",
    "Tensor",
    "TensorType",
    "as_tensor",
    "full",
    "iota",
    "named",
    "placeholder",
    "trace",
    "verify",
]
