"""torch draws other random numbers than pullback. To compare the two, both draw only zero bits.

Then dropout keeps every element and still scales it, `rand` is 0, and a permutation moves nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pullback import ops
from pullback.compiler.driver import compile_graph
from pullback.compiler.passes.inline import inline_calls
from pullback.ir import DType, Graph, Node
from pullback.ir import primitives as p
from pullback.ir.loops import everywhere


def stubbed(graph: Graph) -> Graph:
    def rule(node: Node) -> Node:
        return ops.zeros(node.shape, node.dtype).node if isinstance(node.op, p.Random) else node

    return inline_calls(graph).rewrite(everywhere(rule))


class StubbedDraws(TorchDispatchMode):
    """Overwrites what torch draws with what `stubbed` does, in a graph of that precision."""

    def __init__(self, precision: DType) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        draw = Graph((), (ops.random_normal(0, (), precision).node,))
        normal = float(compile_graph(stubbed(draw), "reference")()[0])
        self._values: dict[str, Callable[[Mapping[str, Any]], Any]] = {
            "bernoulli": lambda given: given.get("p", given["self"]) > 0,
            "normal": lambda given: given["mean"] + given["std"] * normal,
            "rand": lambda given: 0,
            "randint": lambda given: given.get("low", 0),
            "randn": lambda given: normal,
            "randperm": lambda given: torch.arange(given["n"]),
            "uniform": lambda given: given["from"],
        }

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        value = self._values.get(func.overloadpacket.__name__.rstrip("_").removesuffix("_like"))
        if value is None:
            return func(*args, **kwargs or {})
        formals = func._schema.arguments
        given = {x.name: x.default_value for x in formals}
        given |= {x.name: arg for x, arg in zip(formals, args, strict=False)} | dict(kwargs or {})
        drawn = value(given)
        with torch.random.fork_rng(devices=[]):
            result = func(*args, **kwargs or {})
        return result.copy_(drawn) if torch.is_tensor(drawn) else result.fill_(drawn)
