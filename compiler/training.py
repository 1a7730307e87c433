"""A training step as phases: the gradients, then the update.

Each phase is a function of its own. They are chained into one native call when nothing has to
come between them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pullback.compiler.autodiff import gradients
from pullback.ir import Graph, Node, Tensor, full
from pullback.ir.graph import replace


@dataclass(frozen=True)
class Phase:
    inputs: Sequence[Node]
    results: Sequence[Node]
    writes: Mapping[Node, Node]
    """The new value of each input that is state."""

    @property
    def graph(self) -> Graph:
        return Graph(tuple(self.inputs), (*self.results, *self.writes.values()))

    @property
    def updates(self) -> dict[int, int]:
        """`writes` by position in `graph`, as `compile_graph` takes them."""
        position = {node: i for i, node in enumerate(self.inputs)}
        return {len(self.results) + i: position[state] for i, state in enumerate(self.writes)}


def with_gradients(forward: Phase, parameters: Sequence[Tensor]) -> Phase:
    """From a phase whose result is a loss, to one whose results are the loss and its gradients."""
    (loss,) = map(Tensor, forward.results)
    grads = gradients([loss], [full((), 1, loss.dtype)], parameters)
    return Phase(forward.inputs, [loss.node, *(grad.node for grad in grads)], forward.writes)


def chain(first: Phase, second: Phase, count: int) -> Phase:
    """Feed the last `count` results of `first` to the first inputs of `second`.

    An input that both have is shared. `second` must not read what `first` writes.
    """
    kept = len(first.results) - count
    fed = dict(zip(second.inputs[:count], first.results[kept:], strict=True))
    return Phase(
        list(dict.fromkeys([*first.inputs, *second.inputs[count:]])),
        [*first.results[:kept], *replace(second.results, fed)],
        {
            **first.writes,
            **dict(zip(second.writes, replace([*second.writes.values()], fed), strict=True)),
        },
    )
