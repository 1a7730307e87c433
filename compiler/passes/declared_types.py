"""Keep a graph to the types that its backend has, or refuse it.

    cast(1 − beta, float32)   ->   high(pair(1) − pair(bits of beta))

Python's numbers, such as an optimizer's settings, are float64 scalars. Without that type they come
and go as the int64 of the same bits, and are pairs of float32 in between. So are positions, as in
`arange` and `linspace`. Data in float64, or a result that was computed in it, is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from pullback.compiler.passes import float_pairs
from pullback.compiler.passes.float_pairs import Pair
from pullback.ir import DType, Graph, Node, Tensor, as_tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import attributed_to, dependents
from pullback.ir.loops import all_nodes
from pullback.ir.types import BOOL, FLOAT32, FLOAT64, INT64

_MOVEMENT = p.Reshape | p.Transpose | p.Broadcast | p.Flip | p.Slice | p.Gather


def keep_to_types(
    graph: Graph, results: Sequence[int], dtypes: Collection[DType], target: str
) -> Graph:
    """`results` are the outputs that the caller gets, as opposed to state and error reports."""
    try:
        if FLOAT64 not in dtypes:
            graph = _InPairs().graph(graph, results)
        for node in (*graph.inputs, *all_nodes(graph)):
            if node.dtype not in dtypes:
                raise _Missing(node.dtype, node)
    except _Missing as error:
        dtype, node = error.args
        what = f"the input {node.op.label}" if isinstance(node.op, p.Input) else node.op.name
        where = f" in {node.origin}" if node.origin else ""
        raise UnsupportedError(
            f"the target {target} has no {dtype}: expected a program that needs none, "
            f"got {what} ({node.type}){where}"
        ) from None
    return graph


class _Missing(Exception):
    """A type, and a node that needs it."""


class _InPairs:
    def __init__(self) -> None:
        self._plain: dict[Node, Tensor] = {}
        """What stands for a node of another type, and the bits of a float64 input."""
        self._pairs: dict[Node, Pair] = {}
        self._data: set[Node] = set()

    def graph(self, graph: Graph, results: Sequence[int]) -> Graph:
        for x in graph.inputs:
            assert isinstance(x.op, p.Input)
            is_number = x.dtype == FLOAT64 and x.type.count == 1
            self._plain[x] = placeholder(x.op.label, x.shape, INT64) if is_number else Tensor(x)
        self._data = dependents(graph.nodes, graph.inputs)
        for node in graph.nodes:
            with attributed_to(node.origin):
                if node.dtype == FLOAT64:
                    self._pairs[node] = self._pair(node)
                elif any(x.dtype == FLOAT64 for x in node.inputs):
                    self._plain[node] = self._from_pairs(node)
                else:
                    self._plain[node] = Tensor(
                        Node(node.op, *(self._plain[x].node for x in node.inputs))
                    )
        outputs = (self._output(y, i in results) for i, y in enumerate(graph.outputs))
        return Graph(
            tuple(self._plain[x].node for x in graph.inputs), tuple(y.node for y in outputs)
        )

    def _pair(self, node: Node) -> Pair:
        pairs = [self._pairs[x] for x in node.inputs if x.dtype == FLOAT64]
        others = [self._plain[x] for x in node.inputs if x.dtype != FLOAT64]
        match node.op:
            case p.Input() if node.type.count == 1:
                return Pair.from_bits(self._plain[node])
            case p.Const() as const:
                return Pair.constant(const.value)
            case p.Cast() if pairs or node.type.count == 1 or node not in self._data:
                return pairs[0] if pairs else Pair.of(*others)
            case p.Elementwise("select"):
                return float_pairs.chosen(others[0], *pairs)
            case p.Elementwise(function) if node.type.count == 1 or function in float_pairs.PRECISE:
                if result := float_pairs.applied(function, pairs):
                    return result
            case op if isinstance(op, _MOVEMENT):
                return Pair(pairs[0].high.apply(op, *others), pairs[0].low.apply(op, *others))
        raise _Missing(FLOAT64, node)

    def _from_pairs(self, node: Node) -> Tensor:
        pairs = [self._pairs[x] for x in node.inputs if x.dtype == FLOAT64]
        match node.op:
            case p.Cast(dtype) if dtype in (FLOAT32, BOOL):
                return pairs[0].high.astype(dtype)
            case p.Elementwise("isnan"):
                return pairs[0].high.map("isnan")
            case p.Elementwise(function):
                return float_pairs.compared(function, *pairs)
        raise _Missing(FLOAT64, node)

    def _output(self, node: Node, is_result: bool) -> Tensor:
        """A float64 that is only passed on keeps all of its bits."""
        match node.op:
            case op if node.dtype != FLOAT64 or isinstance(op, p.Input):
                return self._plain[node]
            case p.Const() as const:
                return as_tensor(const.value.view(INT64))
            case p.Elementwise("select"):
                a, b = (self._output(x, is_result) for x in node.inputs[1:])
                return self._plain[node.inputs[0]].select(a, b)
            case p.Reshape() as op:
                return self._output(node.inputs[0], is_result).apply(op)
            case p.Elementwise("stop_gradient"):
                return self._output(node.inputs[0], is_result)
            case op if not is_result or (
                isinstance(op, p.Cast) and node.inputs[0].dtype == FLOAT32
            ):
                return self._pairs[node].bits()
        raise _Missing(FLOAT64, node)
