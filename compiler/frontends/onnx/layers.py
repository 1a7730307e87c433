"""Which stored tensors belong to a layer, whether that is one node or is spelled in several.

    Conv(x, w, b)       MatMul(x, w) + b       x / Sqrt(…) · w + b

The others are *loose*: plain arithmetic joins them to the data, as it does a class token.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import onnx

from pullback.compiler.frontends.onnx import scoping
from pullback.compiler.frontends.onnx.schemas import plain_domain

# fmt: off
_LAYERS = {
    "Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gather", "Gemm", "If",
    "LSTM", "Loop", "MatMul", "PRelu", "RNN", "Scan",
}
# fmt: on
_MOVEMENT = {"Cast", "CastLike", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose"}
_SCALING = {"Div", "Mul", "Reciprocal"}


class Place(NamedTuple):
    is_between_layers: bool
    is_for_vector: bool
    """Learnt ones stand here: joined to the data as a token, or scaling a residual branch."""


def loose_tensors(graph: onnx.GraphProto, stored: Collection[str]) -> dict[str, Place]:
    """A model without layers has none."""
    leaves = {x.name for x in (*graph.input, *graph.initializer)}
    data = leaves - {x.name for x in graph.initializer}
    sources = {name: {name} for name in stored}  # of each value that depends on no data
    scalable, shiftable = set[str](), set[str]()  # values that may yet get a layer's w, or its b
    in_layers, after_layer = set[str](), set[str]()
    met: list[tuple[onnx.NodeProto, set[str], bool]] = []
    for node in scoping.needed(graph.node, leaves, [y.name for y in graph.output]):
        kind, reads = node.op_type, scoping.reads(node)
        is_norm = kind.endswith("Normalization")
        is_scalable, is_shiftable = (not x.isdisjoint(reads) for x in (scalable, shiftable))
        is_whole = kind in _LAYERS or is_norm or bool(plain_domain(node.domain))
        if kind == "Sqrt" or is_norm or (is_scalable and kind in {*_MOVEMENT, *_SCALING}):
            scalable.update(node.output)
        # A layer with a third input has its bias already.
        if (is_whole and len(reads) <= 2) or (is_shiftable and kind in _MOVEMENT):
            shiftable.update(node.output)
        own = set[str]().union(*(sources.get(name, ()) for name in reads))
        if kind in ("Shape", "Size"):
            continue  # A token that is expanded to the batch's size is still no data.
        if data.isdisjoint(reads):
            sources |= dict.fromkeys(node.output, own)
            continue
        is_part = {"Mul": is_scalable, "Add": is_scalable or is_shiftable}.get(kind, False)
        if is_layer := bool(own) and (is_whole or is_part):
            in_layers |= own
        data.update(node.output)
        if is_layer or not after_layer.isdisjoint(reads):
            after_layer.update(node.output)
        met.append((node, own, is_layer))

    before_layer, between = set[str](), set[str]()
    branches, for_vector = set[str](), set[str]()
    for node, own, is_layer in reversed(met):
        if is_layer or not before_layer.isdisjoint(node.output):
            before_layer.update(scoping.reads(node))
            if not after_layer.isdisjoint(node.output):
                between |= own
        if node.op_type == "Add" and data.issuperset(node.input):
            branches.update(node.input)
        # After the last layer, that is also how a predicted change gets its units back.
        is_layer_scale = node.op_type == "Mul" and node.output[0] in branches and own <= between
        if is_layer_scale or node.op_type == "Concat":
            for_vector |= own
    loose = {name for _, own, _ in met for name in own} - in_layers
    return {x: Place(x in between, x in for_vector) for x in loose} if in_layers else {}
