"""How many nodes a model would have with its loops unrolled and its functions inlined."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnx import GraphProto, NodeProto, TensorProto

from pullback.ir import limits
from pullback.ir.errors import ArgumentError

if TYPE_CHECKING:
    from pullback.compiler.frontends.onnx.reading import Source

Constants = ChainMap[str, TensorProto]


class Counter:
    """A loop counts once, unless constants alone say how often it runs."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._functions = {(f.domain, f.name, f.overload): f for f in source.model.functions}
        self._counts: dict[tuple[str, str, str], int | None] = {}
        """Of each function's body. None while it is being counted."""

    def graph(self, graph: GraphProto) -> int:
        return self._graph(graph, ChainMap(), 0)

    def _graph(self, graph: GraphProto, outer: Constants, depth: int) -> int:
        fed = {x.name for x in graph.input}
        constants = outer.new_child({x.name: x for x in graph.initializer if x.name not in fed})
        return self._nodes(graph.node, constants, depth)

    def _nodes(self, nodes: Sequence[NodeProto], constants: Constants, depth: int) -> int:
        limits.NESTING.require(depth, "the model's functions and subgraphs")
        limits.ONNX_NODES.require(count := len(nodes), "the model")
        for node in nodes:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    inner = self._graph(attribute.g, constants, depth + 1)
                    count += self._turns(node, attribute.g, constants) * inner
                elif node.op_type == "Constant" and attribute.HasField("t"):
                    constants |= dict.fromkeys(node.output, attribute.t)
            if (key := (node.domain, node.op_type, node.overload)) in self._functions:
                count += self._function(key, depth + 1)
        limits.ONNX_NODES.require(count, "the model")
        return count

    def _function(self, key: tuple[str, str, str], depth: int) -> int:
        if key not in self._counts:
            self._counts[key] = None
            self._counts[key] = self._nodes(self._functions[key].node, ChainMap(), depth)
        if (count := self._counts[key]) is None:
            raise ArgumentError(f"expected no cycle, got the function {key[1]}, which needs itself")
        return count

    def _turns(self, node: NodeProto, body: GraphProto, constants: Constants) -> int:
        limit, condition = [*node.input, "", ""][:2]
        if node.op_type != "Loop" or limit not in constants:
            return 1
        if condition and not (keeps_its_condition(body) and self._number(constants.get(condition))):
            return 1
        return max(self._number(constants[limit]), 1)

    def _number(self, tensor: TensorProto | None) -> int:
        """0 for anything but one int64 or bool."""
        if tensor is None or tensor.data_type not in (TensorProto.INT64, TensorProto.BOOL):
            return 0
        value = self._source.array(tensor)
        return int(value.item()) if value.size == 1 else 0


def keeps_its_condition(body: GraphProto) -> bool:
    """Whether a Loop's body returns the condition that it was given, as that of a `for` does."""
    if len(body.input) < 2 or not body.output:
        return False
    same = {body.input[1].name}
    for node in body.node:
        if node.op_type in ("Identity", "Cast") and not same.isdisjoint(node.input):
            same.update(node.output)
    return body.output[0].name in same
