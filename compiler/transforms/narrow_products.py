"""Rounding the operands of a function's inner products to 16 bits, in both passes.

    softmax(s) @ v   ->   round(softmax(s)) @ v
    ds @ k           ->   round(ds) @ k

Tensor cores take nothing wider. No product's result is rounded, and so neither is the cotangent of
an operand: attention's would lose its digits where the softmax's derivative cancels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pullback.compiler.passes.inline import inline_calls
from pullback.ir import Composite, DType, Graph, Node, Tensor, placeholder, trees
from pullback.ir import primitives as p
from pullback.ir.graph import beneath, replace
from pullback.ir.loops import everywhere


def with_narrow_products(
    function: Callable[..., Any], arguments: Sequence[Any], dtype: DType
) -> Any:
    """`function(*arguments)`, which computes in float32 and returns a nest of tensors and None."""
    # It runs on stand-ins, so that the products which made the arguments are left alone.
    sources: dict[Node, Node] = {}

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        source = x.node.inputs[0] if _widens(x.node, dtype) else x.node
        own = placeholder("operand", source.shape, source.dtype)
        sources[own.node] = source
        return own.astype(x.dtype)

    def narrowed(node: Node) -> Node:
        if not (isinstance(node.op, p.Contract) and _is_product(node)):
            return node
        left, right = node.inputs
        fits = _fits(left, dtype), _fits(right, dtype)
        return _narrow_product(Tensor(left), Tensor(right), node.op, dtype, fits).node

    results, structure = trees.flatten(function(*trees.map_leaves(stand_in, list(arguments))))
    graph = Graph(tuple(sources), tuple(y.node for y in results if y is not None))
    graph = inline_calls(graph, keep=lambda call: not _is_open(call)).rewrite(everywhere(narrowed))
    nodes = iter(replace(graph.outputs, sources))
    return structure.build(None if y is None else Tensor(next(nodes)) for y in results)


def _is_product(node: Node) -> bool:
    """A sampler's weighted sum of a few gathered pixels is none."""
    is_sum = isinstance(node.op, p.Contract) and node.type.is_float
    return is_sum and not any(isinstance(x.op, p.Gather) for x in node.inputs)


def _is_open(call: Node) -> bool:
    """Whether it holds a product, and would lose no backward rule by being inlined."""
    assert isinstance(call.op, p.Call)
    function = call.op.function
    return function.backward is None and any(map(_is_product, function.body.nodes))


def _widens(node: Node, dtype: DType) -> bool:
    return isinstance(node.op, p.Cast) and node.inputs[0].dtype == dtype


def _fits(node: Node, dtype: DType) -> bool:
    """Whether rounding would change nothing."""
    return _widens(beneath(node, p.Reshape, p.Transpose, p.Broadcast, p.Slice), dtype)


def _rounded(x: Tensor, dtype: DType, fits: bool = False) -> Tensor:
    return x if fits else x.astype(dtype).astype(x.dtype)


@Composite
def _narrow_product(
    left: Tensor, right: Tensor, op: p.Contract, dtype: DType, fits: tuple[bool, bool]
) -> Tensor:
    return _rounded(left, dtype, fits[0]).apply(op, _rounded(right, dtype, fits[1]))


@_narrow_product.backward
def _(
    grad: Tensor, left: Tensor, right: Tensor, op: p.Contract, dtype: DType, fits: tuple[bool, bool]
) -> Any:
    operands = _rounded(left, dtype, fits[0]), _rounded(right, dtype, fits[1])
    return op.pullback(_rounded(grad, dtype), grad, operands)
