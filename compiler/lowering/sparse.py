"""Update only the rows of a table that a step has touched.

    g = scatter_add(v, i)              lead = the last look-up of the same row, for each look-up
    s' = s + g²                   ->   g = scatter_add(v, lead)
    w' = w − lr · g / √s'              for each lead: s[i] += g²;  w[i] −= lr · g / √s[i]

This holds for any pointwise update that leaves its state alone where the gradient is zero. The
proof takes `0 · x` and `0 / x` for zero, so an untouched row also stays as it is under a NaN
learning rate. The work then grows with the look-ups, and not with the table.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from pullback.compiler.passes.halves import is_widening
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Graph, Node, Size, Tensor, iota
from pullback.ir import primitives as p
from pullback.ir.graph import postorder
from pullback.ir.kernels import Estimator

# A named count of look-ups may later be far above its typical value, so it counts as this many.
_NAMED_LOOK_UPS = 4096


@dataclass(frozen=True)
class RowUpdate:
    """`state[index] = rows`. The indices that are in range are distinct."""

    index: Node
    rows: Node


def is_mostly_untouched(scatter: Node, estimate: Estimator) -> bool:
    if not isinstance(scatter.op, p.Scatter) or scatter.op.batch:
        return False
    picks = scatter.inputs[1].type.count
    expected = picks if isinstance(picks, int) else max(estimate.size(picks), _NAMED_LOOK_UPS)
    return estimate.size(scatter.op.rows) >= 2 * expected


def row_updates(
    graph: Graph, updates: Mapping[int, int], estimate: Estimator
) -> dict[int, RowUpdate]:
    """For the outputs that can be updated by rows."""
    found = {}
    for output, state in updates.items():
        new = graph.outputs[output]
        chain = postorder([new], lambda node: node.inputs if _is_pointwise(node) else ())
        scatters = [node for node in chain if isinstance(node.op, p.Scatter)]
        is_sparse = scatters and all(is_mostly_untouched(node, estimate) for node in scatters)
        if is_sparse and _where_untouched(chain) is graph.inputs[state]:
            found[output] = _by_rows(chain, scatters)
    return found


def _is_pointwise(node: Node) -> bool:
    return isinstance(node.op, p.Elementwise | p.Cast)


def _where_untouched(chain: list[Node]) -> Node | str:
    """What the last node is in a row that no index names: a node, "zero" or "lowest"."""
    values: dict[Node, Node | str] = {}
    for node in chain:
        values[node] = "zero" if splat_value(node) == 0 else node
        if isinstance(node.op, p.Scatter):
            values[node] = "zero" if isinstance(node.op, p.ScatterAdd) else "lowest"
        elif isinstance(node.op, p.Cast):
            kept = values[node.inputs[0]]
            if isinstance(kept, Node) and is_widening(kept) and kept.inputs[0].dtype == node.dtype:
                values[node] = kept.inputs[0]
            elif kept == "zero":
                values[node] = kept
        elif isinstance(node.op, p.Elementwise):
            match node.op.function, *(values[source] for source in node.inputs):
                case ("multiply" | "divide" | "negative", "zero", *_) | ("multiply", _, "zero"):
                    values[node] = "zero"
                case ("select", _, "zero", "zero"):
                    values[node] = "zero"
                case ("add" | "subtract", kept, "zero") | ("add", "zero", kept):
                    values[node] = kept
                case ("maximum", kept, "lowest") | ("maximum", "lowest", kept):
                    values[node] = kept
    return values[chain[-1]]


def _by_rows(chain: list[Node], scatters: list[Node]) -> RowUpdate:
    table_rows, *rest = chain[-1].shape
    lists = [Tensor(s.inputs[1]).reshape(s.inputs[1].type.count).astype("int64") for s in scatters]
    index = lists[0].apply(p.Concat(0), *lists[1:]) if lists[1:] else lists[0]
    count: Size = index.shape[0]
    lasts = (iota(count) + 1).astype("int32").apply(p.ScatterMax(0, table_rows), index)
    # An index out of range reads 0, and so gets −1.
    leader = lasts.apply(p.Gather(0), index) - 1
    rows: dict[Node, Tensor] = {}
    start: Size = 0
    for scatter, own in zip(scatters, lists, strict=True):
        values = Tensor(scatter.inputs[0]).reshape(own.shape, rest)
        leaders = leader.apply(p.Slice((start,), (1,), own.shape))
        assert isinstance(scatter.op, p.Scatter)
        rows[scatter] = values.apply(dataclasses.replace(scatter.op, rows=count), leaders)
        start += own.shape[0]
    for node in (node for node in chain if node not in rows):
        if _is_pointwise(node):
            rows[node] = Tensor(Node(node.op, *(rows[source].node for source in node.inputs)))
        elif isinstance(node.op, p.Broadcast) and node.inputs[0].shape[0] == 1:
            rows[node] = Tensor(node.inputs[0]).broadcast_to((count, *rest))
        else:
            rows[node] = Tensor(node).apply(p.Gather(0), index)
    return RowUpdate((leader == iota(count)).select(index, -1).node, rows[chain[-1]].node)
