"""Nodes and graphs. Both are immutable, and no walk over them recurses on their depth."""

from __future__ import annotations

import operator
import re
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, NoReturn, TypeAlias, TypeVar

from pullback.ir import limits
from pullback.ir.errors import PullbackError, ShapeError
from pullback.ir.lazy import cached_property
from pullback.ir.text import Titles, format_graph
from pullback.ir.types import DType, Shape, TensorType

if TYPE_CHECKING:
    from pullback.ir.tensor import Tensor

Cotangents: TypeAlias = "Sequence[Tensor | None]"
T = TypeVar("T", bound=Hashable)
V = TypeVar("V")


class Primitive:
    """An operation together with its attributes. Subclasses are frozen dataclasses.

    It is no `ABC`, whose `isinstance` would slow every pass that matches on primitives.
    """

    @property
    def name(self) -> str:
        return re.sub(r"(?<!^)([A-Z])", r"_\1", type(self).__name__).lower()

    @property
    def depth(self) -> int:
        """How many nodes in a row it stands for, once calls are inlined."""
        return 1

    @abstractmethod
    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        """The type of the result. Raises if the inputs do not fit."""

    def pullback(self, grad: Tensor, result: Tensor, inputs: Sequence[Tensor]) -> Cotangents:
        """Each input's cotangent, given the result's. None is a zero that costs nothing.

        Only a primitive that has inputs and can give floats needs it.
        """
        raise NotImplementedError(f"{self.name} has no derivative")

    def printed(self, title: Titles) -> list[str]:
        """The attributes for the text form, less what the name and the result type show."""
        return [
            f"{field.name}={getattr(self, field.name)}"
            for field in fields(self)  # type: ignore[arg-type]
            if field.name not in ("function", "shape", "dtype", "type")
            and getattr(self, field.name) != field.default
        ]

    def refuse(
        self, expected: str, got: object, error: type[PullbackError] = ShapeError
    ) -> NoReturn:
        raise error(f"{self.name}: expected {expected}, got {got}")


class Node:
    """A primitive applied to other nodes.

    Nodes are interned: building the same computation twice gives the same object. Identity is
    therefore structural equality, and common subexpressions never arise.
    """

    __slots__ = ("__weakref__", "depth", "inputs", "op", "origin", "type")
    op: Primitive
    inputs: tuple[Node, ...]
    type: TensorType
    depth: int
    """The longest chain of nodes that ends here. It stops a trace that would never end."""
    origin: str
    """For reports only: the part of the user's model that first asked for this node."""

    def __new__(cls, op: Primitive, *inputs: Node) -> Node:
        # Keyed by id, so that the table keeps nothing alive: a live node holds its own inputs.
        key = (op, *map(id, inputs))
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = super().__new__(cls)
                node.op, node.inputs, node.origin = op, inputs, _origin.get()
                node.type = op.infer([source.type for source in inputs])
                node.depth = op.depth + max([0, *map(_depth_of, inputs)])
                limits.NODES.require(node.depth, "the graph")
                _interned[key] = node
        return node

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    def __repr__(self) -> str:
        return f"<{self.op.name}: {self.type}>"


_interned: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_interning = threading.RLock()
_depth_of, _inputs_of = operator.attrgetter("depth"), operator.attrgetter("inputs")
_origin = ContextVar("origin", default="")


@contextmanager
def attributed_to(origin: str) -> Iterator[None]:
    """New nodes get this origin meanwhile, unless it is empty."""
    token = _origin.set(origin or _origin.get())
    try:
        yield
    finally:
        _origin.reset(token)


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function from input nodes to output nodes. What no output needs is not part of it."""

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that an output needs, each after its inputs."""
        return ancestry(self.outputs)

    @cached_property
    def numbers(self) -> Mapping[Node, int]:
        """The inputs and then the other nodes, counted. Graphs of one structure count alike."""
        return {node: i for i, node in enumerate(dict.fromkeys([*self.inputs, *self.nodes]))}

    @cached_property
    def users(self) -> Mapping[Node, list[Node]]:
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.inputs):
                users[source].append(node)
        return users

    def apply(self, arguments: Sequence[Node]) -> tuple[Node, ...]:
        """The outputs, computed from `arguments` in place of the inputs."""
        types = [[node.type for node in side] for side in (self.inputs, arguments)]
        if types[0] != types[1]:
            expected, got = (", ".join(map(str, side)) for side in types)
            raise ShapeError(f"expected the inputs ({expected}), got ({got})")
        return replace(self.outputs, dict(zip(self.inputs, arguments, strict=True)))

    def rewrite(self, rule: Callable[[Node], Node]) -> Graph:
        return Graph(self.inputs, rewrite(self.outputs, rule))

    def __str__(self) -> str:
        return format_graph(self)


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """All that is reachable from `roots` in an acyclic graph, children first."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[T] = []
    pending = [iter(roots)]
    while pending:
        for item in pending[-1]:
            if item not in seen:
                seen.add(item)
                path.append(item)
                pending.append(iter(children(item)))
                break
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def ancestry(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they are computed from, each node after its inputs."""
    nodes = postorder(roots, _inputs_of)
    # Every pass starts here, so none does its work on a graph that is too large.
    limits.NODES.require(len(nodes), "the graph")
    return nodes


def fold(
    root: Node,
    known: dict[Node, V],
    compute: Callable[[Node], V],
    children: Callable[[Node], Iterable[Node]] = _inputs_of,
) -> V:
    """`known[root]`, after computing those that it lacks. `compute` finds its children there."""
    for node in postorder([root], lambda x: () if x in known else children(x)):
        if node not in known:
            known[node] = compute(node)
    return known[root]


def beneath(node: Node, *kinds: type[Primitive]) -> Node:
    """Where a chain of such primitives starts, each of which has one input."""
    while isinstance(node.op, kinds):
        (node,) = node.inputs
    return node


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Rebuild from the leaves up. `rule` sees each node once its inputs are rewritten."""
    return _rebuild(roots, ancestry(roots), {}, rule)


def replace(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    """Rebuild `roots` with some nodes swapped for others, all at once."""
    nodes = postorder(roots, lambda node: () if node in replacements else node.inputs)
    return _rebuild(roots, nodes, dict(replacements), lambda node: node)


def _rebuild(
    roots: Sequence[Node], nodes: list[Node], done: dict[Node, Node], rule: Callable[[Node], Node]
) -> tuple[Node, ...]:
    outer = _origin.get()
    with attributed_to(outer):
        for node in nodes:
            if node not in done:
                _origin.set(node.origin or outer)
                inputs = tuple(map(done.__getitem__, node.inputs))
                done[node] = rule(node if inputs == node.inputs else Node(node.op, *inputs))
    return tuple(done[root] for root in roots)


def dependents(nodes: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """`sources`, and those of `nodes` (given inputs first) that are computed from them."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found
