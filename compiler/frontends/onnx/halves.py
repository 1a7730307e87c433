"""A node on 16-bit floats computes in float32, and rounds its results once.

    float16: MatMul(Relu(x), w)   ->   round(widen(round(relu(widen(x)))) @ widen(w))

Plain arithmetic reads what another node gave before that rounding, as in onnxruntime. Exporters
spell a normalisation or a softmax in such nodes, and 16 bits between them overflow or cancel.
So does a product with probabilities, since float16 loses digits below 6e-5.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from pullback.compiler.frontends.onnx.rules.reduction import rounded_softmax
from pullback.compiler.frontends.onnx.rules.site import Site, complete
from pullback.ir import DType, Node, Tensor
from pullback.ir.types import FLOAT16, FLOAT32, is_half

# fmt: off
_MOVEMENT = {
    "Concat", "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND",
    "Identity", "OneHot", "Pad", "Reshape", "ReverseSequence", "Slice", "SpaceToDepth", "Split",
    "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze",
}
_BY_TYPE = {"Cast", "CastLike", "EyeLike", "Gradient", "If", "Loop", "QuantizeLinear", "Scan"}
_ARITHMETIC = {
    "Add", "Div", "Erf", "Exp", "Log", "Mul", "Neg", "Pow", "Reciprocal", "ReduceMean",
    "ReduceSum", "Sigmoid", "Softmax", "Sqrt", "Sub", "Tanh", "Where",
}
# fmt: on


class Halves:
    def __init__(self) -> None:
        self._unrounded: dict[tuple[Hashable, Node], Tensor] = {}
        """By scope, since a branch or a loop must know all that it reads from outside."""
        self._probabilities: set[Node] = set()

    def widened(self, site: Site, x: Tensor) -> Tensor:
        operator = site.node.op_type
        if operator in _ARITHMETIC or (operator == "MatMul" and x.node in self._probabilities):
            x = self._unrounded.get((site.scope.path, x.node), x)
        return site.shared.folder.fold(x.widened())

    def rounded(
        self, site: Site, results: Sequence[Tensor | None], types: Mapping[str, DType], half: DType
    ) -> list[Tensor | None]:
        """To the `types` that ONNX has inferred, and where it has none to `half`."""
        node, narrow = site.node, list(results)
        gives_probabilities = node.op_type == "Softmax" or (
            node.op_type == "Where"
            and any(
                x.node in self._probabilities for x in complete(map(site.values.get, node.input))
            )
        )
        rounding = rounded_softmax if site.operator == "Softmax" else Tensor.astype
        for i, (name, y) in enumerate(zip(node.output, results, strict=False)):
            if y is not None and y.dtype == FLOAT32:
                narrow[i] = result = rounding(y, types.get(name, half))
                self._unrounded[site.scope.path, result.node] = y
                if gives_probabilities and half == FLOAT16:
                    self._probabilities.add(result.node)
        return narrow


def half_to_widen(site: Site, inputs: Sequence[Tensor | None]) -> DType | None:
    """None if the node has no 16-bit input, or takes it as it is."""
    if site.node.op_type in _MOVEMENT or site.node.op_type in _BY_TYPE:
        return None
    return next((x.dtype for x in inputs if x is not None and is_half(x.dtype)), None)
