"""Spell out tallies for targets that have no quick way to take one element after another.

tally(values, index)   ->   sums within blocks + gather(running sums of the blocks' totals)
"""

from __future__ import annotations

from pullback.ir import Graph, Node, Tensor
from pullback.ir import primitives as p
from pullback.ir.loops import everywhere
from pullback.ops.scan import tally_in_blocks


def spell_out_tallies(graph: Graph) -> Graph:
    return graph.rewrite(everywhere(spell_out_tally))


def spell_out_tally(node: Node) -> Node:
    if not isinstance(node.op, p.Tally):
        return node
    values, index = map(Tensor, node.inputs)
    return tally_in_blocks(values, index, node.op.rows).node
