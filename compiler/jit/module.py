"""A program to be saved, before it is compiled for any target."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pullback.backends import Executable
from pullback.backends.runtime.interface import Interface, Port, Role, Span
from pullback.compiler import driver
from pullback.compiler.jit.arguments import Template, is_tensor
from pullback.ir import Array, Graph, Layout, Node, trees
from pullback.ir.errors import UnsupportedError
from pullback.ir.stage import DEFAULTS, Options, row_major


@dataclass(frozen=True)
class Blueprint:
    graph: Graph
    interface: Interface
    """Without alarms yet, and with only those sizes that are limited."""
    state: Mapping[str, Array] = field(default_factory=dict)
    updates: Mapping[int, int] = field(default_factory=dict)
    typical_sizes: Mapping[str, int] = field(default_factory=dict)
    options: Options = DEFAULTS

    def compile(self, target: str) -> tuple[Interface, Executable]:
        interface = self.interface
        program = driver.compile_graph(
            self.graph,
            target,
            updates=self.updates,
            input_layouts=[port.layout for port in interface.ports[: len(self.graph.inputs)]],
            typical_sizes=self.typical_sizes,
            options=self.options,
        )
        spans = {name: interface.sizes.get(name, Span()) for name in program.stage.typical_sizes}
        interface = dataclasses.replace(
            interface, sizes=spans, alarms=program.alarms, counts=program.counts
        )
        return interface, program.executable

    @property
    def in_row_major(self) -> Blueprint:
        ports = [
            dataclasses.replace(x, layout=row_major(x.type.rank)) for x in self.interface.ports
        ]
        return dataclasses.replace(self, interface=dataclasses.replace(self.interface, ports=ports))


def port(name: str, role: Role, node: Node, layout: Layout | None = None) -> Port:
    return Port(name, role, node.type, row_major(node.type.rank) if layout is None else layout)


def named_leaves(arguments: Mapping[str, Any]) -> tuple[list[str], dict[str, str]]:
    """The path of each tensor among the arguments, and the text of each other leaf by its path."""
    leaves, structure = trees.flatten(dict(arguments))
    pairs = list(zip(structure.paths(""), leaves, strict=True))
    constants = {path: repr(leaf) for path, leaf in pairs if not is_tensor(leaf)}
    return [path for path, leaf in pairs if is_tensor(leaf)], constants


def function_blueprint(
    graph: Graph,
    positional: Sequence[str],
    arguments: Mapping[str, Any],
    results: Template,
    typical_sizes: Mapping[str, int],
    options: Options,
) -> Blueprint:
    """`arguments` has a tensor wherever the graph has an input."""
    names, constants = named_leaves(arguments)
    for key in _keys(results.structure):
        if type(key) not in (int, str):
            raise UnsupportedError(
                f"expected results whose keys are strings or integers, got {key!r}"
            )
    fixed = {i: leaf for i, leaf in enumerate(results.leaves) if isinstance(leaf, str | None)}
    ports = [
        *(port(name, Role.INPUT, x) for name, x in zip(names, graph.inputs, strict=True)),
        *(
            port(name, Role.OUTPUT, y)
            for name, y in zip(results.paths("output"), graph.outputs, strict=True)
        ),
    ]
    interface = Interface(
        "function", ports, {}, (), positional, results.structure, fixed, constants
    )
    return Blueprint(graph, interface, typical_sizes=typical_sizes, options=options)


def _keys(structure: trees.Structure) -> list[Hashable]:
    return [*structure.keys, *(key for child in structure.children for key in _keys(child))]
