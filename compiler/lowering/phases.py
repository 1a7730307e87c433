"""When the second copy of a checkpointed region is due.

    forward pass | region 3 again, and its backward pass | region 2 … | region 1 …

Each barrier begins a phase, and a node belongs to the latest one that it needs. Kernels run phase
by phase, and none moves into an earlier one, so only one region's activations exist at a time.
"""

from __future__ import annotations

from pullback.ir import Graph, Node
from pullback.ir import primitives as p
from pullback.ir.kernels import Guard, Step


def barrier_of(node: Node) -> int:
    return node.op.barrier if isinstance(node.op, p.Elementwise) else 0


def phase_of(step: Step) -> int:
    return 0 if isinstance(step, Guard) else step.phase


def phases_of(graph: Graph) -> dict[Node, int]:
    """The nodes in the order of their phases, which count from 0."""
    # The barriers on the way to a node, so that regions within a region take turns in its phase.
    paths: dict[Node, tuple[int, ...]] = {}
    for node in graph.nodes:
        path = max((paths[x] for x in node.inputs), default=())
        paths[node] = (*path, -barrier_of(node)) if barrier_of(node) else path
    numbers = {path: i for i, path in enumerate(sorted({(), *paths.values()}))}
    return {node: numbers[paths[node]] for node in sorted(graph.nodes, key=paths.__getitem__)}
