"""A graph with named inputs, outputs and state.

Every importer returns a `Model`, and `step.py` turns one into another: a training step is a model
whose state includes the optimizer's. Running, saving and exporting all start from that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from pullback.backends.runtime.interface import Role
from pullback.compiler.training.domain import ANY_SIZE, Domain
from pullback.compiler.training.privacy import Privacy
from pullback.compiler.transforms.autodiff import gradient_sources
from pullback.compiler.transforms.vmap import Vmap
from pullback.ir import Array, Graph, Node, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry, replace

RANDOM_KEY = "random/key"


class Variable(NamedTuple):
    """An input that the caller does not give: a weight, a moment, a learning rate."""

    tensor: Tensor
    value: Any
    """An array, or the live tensor of a torch model."""
    role: Role = Role.STATE

    @classmethod
    def of(cls, label: str, value: Array, role: Role = Role.STATE) -> Variable:
        return cls(placeholder(label, value.shape, value.dtype), value, role)

    @property
    def label(self) -> str:
        """Its name in messages and in ONNX, which has no prefix such as `optimizer/`."""
        assert isinstance(self.tensor.node.op, p.Input)
        return self.tensor.node.op.label


@dataclass(frozen=True, eq=False)
class Model:
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    state: Mapping[str, Variable]
    """A tied parameter appears once, under its first name."""
    weights: Sequence[str] = ()
    """Those of `state` that may be trained."""
    updates: Mapping[str, Tensor] = field(default_factory=dict)
    """The next values of some of `state`."""
    state_dict: Mapping[str, str] = field(default_factory=dict)
    """The variable behind each key of the original's `state_dict()`."""
    domain: Domain = ANY_SIZE
    examples: Vmap | None = None
    """If given, the outputs are those of one example, and this maps them over the batch."""
    hyperparameters: Sequence[Mapping[str, str]] = ()
    """Of a step: for each of the optimizer's groups, the variable of each setting."""
    privacy: Privacy | None = None

    # Of a model from a file:
    old_names: Mapping[str, str] = field(default_factory=dict)
    """What some variables were called before an exporter renamed them."""
    axis_names: Mapping[str, str] = field(default_factory=dict)
    """What the file calls each named size."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The dynamic axes that have been fixed, as the file calls them."""
    at: Callable[[Mapping[str, int]], Model] | None = None
    """Imports it again, with other such sizes."""

    @classmethod
    def of(cls, graph: Graph) -> Model:
        """One without state, whose inputs and outputs have numbers for names."""
        sides = graph.inputs, graph.outputs
        inputs, outputs = ({str(i): Tensor(x) for i, x in enumerate(side)} for side in sides)
        return Model(inputs, outputs, {})

    @property
    def graph(self) -> Graph:
        """From the inputs and then the state, to the outputs and then the updates."""
        inputs = [*self.inputs.values(), *(x.tensor for x in self.state.values())]
        outputs = [*self.outputs.values(), *self.updates.values()]
        return Graph(tuple(x.node for x in inputs), tuple(y.node for y in outputs))

    @property
    def aliases(self) -> dict[int, int]:
        """The input of `graph` that each update overwrites, as `compile_graph` takes them."""
        position = {name: i for i, name in enumerate(self.state, len(self.inputs))}
        return {i: position[name] for i, name in enumerate(self.updates, len(self.outputs))}

    @property
    def leaves(self) -> dict[str, Tensor]:
        """The inputs of `graph`, with the state under its labels."""
        return {**self.inputs, **{x.label: x.tensor for x in self.state.values()}}

    @property
    def values(self) -> dict[str, Any]:
        """Of the state, by label. A key has none: whoever runs the model must draw one."""
        drawn = Role.KEY, Role.SECRET
        return {x.label: x.value for x in self.state.values() if x.role not in drawn}

    @property
    def key(self) -> Tensor | None:
        """The int64 from which its random numbers follow, if it draws any."""
        return self.state[RANDOM_KEY].tensor if RANDOM_KEY in self.state else None

    @property
    def trained(self) -> dict[str, Tensor]:
        """The weights to which `loss.backward()` would give a gradient."""
        reached = gradient_sources(self.outputs["loss"])
        weights = {name: self.state[name].tensor for name in self.weights}
        return {name: x for name, x in weights.items() if x.node in reached}

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def holding(
        self, variables: Mapping[str, Variable], updates: Mapping[str, Tensor] | None = None
    ) -> Self:
        """With more state, and more updates."""
        if taken := variables.keys() & self.state.keys():
            raise UnsupportedError(f"expected a name for each tensor, got {min(taken)!r} for two")
        updates = {**self.updates, **(updates or {})}
        return self.replace(state={**self.state, **variables}, updates=updates)

    def without_updates(self, names: Collection[str]) -> Self:
        return self.replace(updates={n: y for n, y in self.updates.items() if n not in names})

    def with_values(self, values: Mapping[str, Any]) -> Self:
        changed = {name: self.state[name]._replace(value=x) for name, x in values.items()}
        return self.replace(state={**self.state, **changed})

    def pruned(self) -> Self:
        """Without the state that it neither reads nor writes."""
        read = set(ancestry(y.node for y in (*self.outputs.values(), *self.updates.values())))
        used = {n: x for n, x in self.state.items() if x.tensor.node in read or n in self.updates}
        return self.replace(state=used)

    def drawing_from(self, key: Tensor) -> Self:
        """With `key` as its last variable, if anything reads it."""
        if key.node not in self.graph.nodes:
            return self
        return self.holding({RANDOM_KEY: Variable(key, np.array(0), Role.KEY)})

    def substituting(self, given: Mapping[str, Tensor]) -> Self:
        """With those tensors in the place of some variables, which cease to be state."""
        if not given:
            return self
        swaps = {self.state[name].tensor.node: x.node for name, x in given.items()}
        updates = {name: y for name, y in self.updates.items() if name not in given}
        return self.replace(
            outputs=swapped(self.outputs, swaps),
            state={name: x for name, x in self.state.items() if name not in given},
            updates=swapped(updates, swaps),
        )


def swapped(tensors: Mapping[str, Tensor], swaps: Mapping[Node, Node]) -> dict[str, Tensor]:
    """Each rebuilt with some nodes in the place of others."""
    nodes = replace([y.node for y in tensors.values()], swaps)
    return dict(zip(tensors, map(Tensor, nodes), strict=True))
