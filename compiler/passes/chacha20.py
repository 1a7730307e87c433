"""Spell out ChaCha20 for targets that have no code for it.

chacha20(k₀, k₁, k₂, k₃, counter, nonce)   ->   additions, shifts and xors on four rows of words
"""

from __future__ import annotations

from pullback import ops
from pullback.ir import Graph, Node, Tensor, full
from pullback.ir import primitives as p
from pullback.ir.loops import everywhere
from pullback.ir.types import UINT32


def spell_out_chacha20(graph: Graph) -> Graph:
    return graph.rewrite(everywhere(_spelled_out))


def _spelled_out(node: Node) -> Node:
    if not isinstance(op := node.op, p.ChaCha20):
        return node
    words = [full(node.shape[:-1], x, UINT32) for x in op.CONSTANTS]
    words += [half.astype(UINT32) for x in map(Tensor, node.inputs) for half in (x, x >> 32)]
    start = rows = [ops.stack(words[i : i + 4]) for i in range(0, op.WORDS, 4)]
    for turn in (1, -1) * op.DOUBLE_ROUNDS:
        # Moving row i by i places makes columns of the diagonals, and the other way undoes that.
        rows = [_rolled(row, turn * i % 4) for i, row in enumerate(op.quarter_round(*rows))]
    return ops.moveaxis(ops.concat(list(map(ops.add, start, rows))), 0, -1).node


def _rolled(row: Tensor, places: int) -> Tensor:
    return ops.concat([row[places:], row[:places]]) if places else row
