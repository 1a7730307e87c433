"""What a rule may ask about its node, beyond the inputs and attributes."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

from onnx import GraphProto, NodeProto

from pullback import ops
from pullback.compiler.frontends.onnx.folding import Folder
from pullback.compiler.frontends.onnx.reading import Source
from pullback.compiler.frontends.onnx.schemas import plain_domain
from pullback.compiler.frontends.onnx.scoping import free_names
from pullback.compiler.frontends.onnx.soundness import count_nodes
from pullback.ir import Tensor, as_tensor, limits, placeholder
from pullback.ir.errors import ArgumentError, TracingError

Values: TypeAlias = Mapping[str, Tensor | None]
"""By name. None stands for what a refused node would have computed."""


class AlreadyRefused(Exception):
    """The node needs one that was refused, and that has been noted with its own place."""


class Translation(ABC):
    """What the nodes of one model share."""

    def __init__(self, source: Source, folder: Folder) -> None:
        self.source, self.folder = source, folder
        self.random_key = placeholder("random_key", (), "int64")
        self.draws: dict[Hashable, str] = {}
        """The place of each node that draws random numbers."""
        self.translated = 0

    @abstractmethod
    def run(self, scope: Scope, given: Values, wanted: Sequence[str]) -> list[Tensor | None]:
        """Translate the nodes that lie between `given` and `wanted`."""

    @abstractmethod
    def tentatively(self) -> AbstractContextManager[None]:
        """A refusal within ends the block, and is forgotten."""


@dataclass(frozen=True)
class Scope:
    """The nodes of a graph or of a function's body, and what they are read with."""

    nodes: Sequence[NodeProto]
    opsets: Mapping[str, int]
    callers: tuple[Site, ...] = ()
    path: tuple[Hashable, ...] = ()
    """Tells this pass over the nodes from those for other calls and other iterations."""
    passes: int = 1
    """How many the enclosing loops are sure to make from here on, this one included."""


class Site:
    """A node where it stands. A rule with a parameter `site` gets this."""

    def __init__(self, shared: Translation, scope: Scope, node: NodeProto, values: Values) -> None:
        self.shared, self.scope, self.node, self.values = shared, scope, node, values
        self.operator = f"{plain_domain(node.domain)}.{node.op_type}".lstrip(".")
        self.opset = scope.opsets.get(plain_domain(node.domain), 1)
        self.title = f"node {node.name or ', '.join(node.output)!r} ({node.op_type})"
        self.path = (*scope.path, *node.output)

    @property
    def place(self) -> str:
        return ", within ".join(site.title for site in (self, *reversed(self.scope.callers)))

    def within(self, **changes: Any) -> Scope:
        """The scope of what this node calls."""
        if any(caller.node == self.node for caller in self.scope.callers):
            raise ArgumentError("expected a graph without a cycle, got a node that needs itself")
        limits.NESTING.require(len(self.scope.callers) + 1, self.title)
        return dataclasses.replace(self.scope, callers=(*self.scope.callers, self), **changes)

    def known(self, x: Tensor, role: str) -> Any:
        """x's value as a number or a list. Raises if only a run can tell."""
        if (value := self.shared.folder.consult(x)) is None:
            raise TracingError(f"its {role} is known only at run time")
        return value.tolist()

    def is_constant(self, x: Tensor) -> bool:
        return self.shared.folder.value(x) is not None

    def draw(self) -> Tensor:
        """The node's own random key, which is the same whenever it is recomputed."""
        draws = self.shared.draws
        draws[self.path] = self.place
        return ops.derive_key(self.shared.random_key, list(draws).index(self.path))

    def recompute(self, name: str, given: Mapping[str, Tensor]) -> Tensor:
        """Another value of this graph, with `given` in place of the values of those names."""
        computed = {name for node in self.scope.nodes for name in node.output}
        leaves = {name: x for name, x in self.values.items() if name not in computed}
        return complete(self.shared.run(self.within(), {**leaves, **given}, [name]))[0]


@dataclass
class Subgraph:
    """A graph attribute, as a function of tensors."""

    site: Site
    graph: GraphProto
    calls: int = 0
    expected_calls: int = 1

    def expect(self, calls: int) -> None:
        """Refuse now if so many calls would be too many nodes."""
        shared, self.expected_calls = self.site.shared, calls
        ahead = calls * self.site.scope.passes * count_nodes(self.graph, shared.source.functions)
        limits.ONNX_NODES.require(shared.translated + ahead, "the model")

    @property
    def captured(self) -> dict[str, Tensor]:
        """What it reads from the enclosing graphs."""
        names = free_names(self.graph)
        return dict(zip(names, complete(self.site.values[name] for name in names), strict=True))

    def at_step(self, number: Tensor, *inputs: Tensor) -> list[Tensor]:
        """As the body of a scan, whose steps draw different random numbers."""
        shared = self.site.shared
        outer = shared.random_key
        shared.random_key = ops.derive_key(ops.derive_key(outer, -1), number)
        try:
            return self(*inputs)
        finally:
            shared.random_key = outer

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        site, graph = self.site, self.graph
        if len(inputs) != len(graph.input):
            raise ArgumentError(f"expected a body of {len(inputs)} inputs, got {len(graph.input)}")
        given = {
            **self.captured,
            **{x.name: as_tensor(site.shared.source.array(x)) for x in graph.initializer},
            **{formal.name: x for formal, x in zip(graph.input, inputs, strict=True)},
        }
        passes = site.scope.passes * max(self.expected_calls - self.calls, 1)
        self.calls += 1
        scope = site.within(nodes=graph.node, path=(*site.path, self.calls), passes=passes)
        return complete(site.shared.run(scope, given, [y.name for y in graph.output]))


def complete(values: Iterable[Tensor | None]) -> list[Tensor]:
    listed = list(values)
    if any(x is None for x in listed):
        raise AlreadyRefused
    return [x for x in listed if x is not None]
