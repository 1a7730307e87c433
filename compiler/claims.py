"""Offer a stage's nodes to its backend, and have libraries compile the subgraphs that it claims.

y = relu(contract(x + 1, w))   ->   y = relu(claimed(x + 1, w))
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from pullback.backends import Claim, Executable, GraphBackend, KernelBackend
from pullback.ir import Graph, Node, Stage, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import VerificationError
from pullback.ir.graph import attributed_to, postorder, replace
from pullback.ir.kernels.calls import Claimed
from pullback.ir.stage import row_major
from pullback.ir.types import as_dtype


def claim_subgraphs(
    stage: Stage, backend: KernelBackend
) -> tuple[Stage, list[tuple[Stage, Executable]]]:
    """With what its `Claimed` nodes stand for."""
    callees: list[tuple[Stage, Executable]] = []
    # A backend's own loop cannot be cut.
    enters_loops = backend.runs_calls or not backend.runs_loops

    def rewritten(graph: Graph) -> Graph:
        claims: dict[Node, tuple[Claim, Stage]] = {}

        def sources(node: Node) -> Sequence[Node]:
            if node.inputs and not isinstance(node.op, p.Scan) and (claim := backend.claim(node)):
                own, dtypes = _stage_of(node, claim, stage), {*map(as_dtype, claim.library.dtypes)}
                if all(x.dtype in dtypes for x in own.graph.numbers):
                    claims[node] = claim, own
                    return claim.operands
            return node.inputs

        done: dict[Node, Node] = {}
        for node in postorder(graph.outputs, sources):
            with attributed_to(node.origin):
                if node in claims:
                    claim, own = claims[node]
                    done[node] = called(own, claim.library, [done[x] for x in claim.operands])
                    continue
                op = node.op
                if isinstance(op, p.Scan) and enters_loops:
                    op = p.Scan(within(op.loop), op.output)
                done[node] = Node(op, *(done[x] for x in node.inputs))
        return Graph(graph.inputs, tuple(done[y] for y in graph.outputs))

    @functools.cache
    def within(loop: p.Loop) -> p.Loop:
        return loop.with_body(rewritten(loop.body))

    def called(own: Stage, library: GraphBackend, operands: Sequence[Node]) -> Node:
        """A tensor in any layout is its transpose, row-major."""
        callees.append((own, callee := library.compile(own)))
        pairs = zip(operands, own.input_layouts, strict=True)
        given = [Tensor(x).transpose(layout).node for x, layout in pairs]
        (layout,), summary = own.output_layouts, callee.explain().partition("\n")[0]
        op = Claimed(len(callees) - 1, summary, Tensor(*own.graph.outputs).transpose(layout).type)
        return Tensor(Node(op, *given)).transpose(np.argsort(layout).tolist()).node

    return dataclasses.replace(stage, graph=rewritten(stage.graph)), callees


def _stage_of(node: Node, claim: Claim, whole: Stage) -> Stage:
    inputs = [placeholder(x.op.name, x.shape, x.dtype).node for x in claim.operands]
    graph = Graph(tuple(inputs), replace([node], dict(zip(claim.operands, inputs, strict=True))))
    for stray in (x.op for x in graph.nodes if x not in graph.inputs):
        if isinstance(stray, p.Input):
            raise VerificationError(
                f"a claim of {node}: expected operands that it is computed from, "
                f"got some that leave out the input {stray.label}"
            )
    plain = [row_major(x.type.rank) for x in (*inputs, node)]
    *given, result = layouts = [tuple(x) for x in claim.layouts or plain]
    if [tuple(sorted(x)) for x in layouts] != plain:
        raise VerificationError(
            f"a claim of {node}: expected an order of the axes of each operand and of the result, "
            f"such as {plain}; got {layouts}"
        )
    typical, options = whole.typical_sizes, whole.options
    return Stage(graph, tuple(given), (result,), typical_sizes=typical, options=options)
