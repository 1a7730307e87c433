"""Random numbers from int32 alone. OpenVINO has no other integers, and pretends that it does.

    cast(random(key, counter), int32)   ->   Threefry's rounds, on the low and the high words

It would give other numbers without a word. So a run stops there if its key does not fit, or if
something else does need 64 bits: a long sort, random integers, a private step's cipher.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from pullback import ops
from pullback.compiler.export.standard import standard
from pullback.compiler.passes.simplify import splat_value
from pullback.ir import Graph, Node, Tensor, as_tensor, full, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import fold
from pullback.ir.loops import everywhere
from pullback.ir.types import FLOAT32, INT32, INT64, UINT32, UINT64

Words: TypeAlias = list[Tensor]
"""int32, the low one first. A uint32 has only one."""

_WIDE = INT64, UINT64
_SHIFTS = "left_shift", "right_shift"


def draw_in_words(graph: Graph) -> Graph:
    known: dict[Node, Words] = {}
    drawn: set[Node] = set()

    def words_of(root: Node) -> Words:
        return fold(root, known, lambda x: _words(x, [known[y] for y in _operands(x)]), _operands)

    def narrowed(node: Node) -> Node:
        if isinstance(node.op, p.Random):
            drawn.add(node)
        elif not drawn.isdisjoint(node.inputs):
            if _operands(node):
                drawn.add(node)
            elif node.op == p.Cast(INT32):
                return words_of(*node.inputs)[0].node
            elif node.op == p.Cast(FLOAT32) and _is_below_48_bits(*node.inputs):
                # Either term is exact, so the sum rounds once, as the cast would.
                words = words_of(*node.inputs)
                upper, lower = _shifted_right(words, 24)[0], words[0] & 2**24 - 1
                return (upper.astype(FLOAT32) * 2.0**24 + lower.astype(FLOAT32)).node
        return node

    return graph.rewrite(everywhere(narrowed))


def require_64_bits(node: Node) -> Node:
    if node.op != p.Cast(UINT64) or node.inputs[0].type.is_float:
        return node
    # It depends on the data, so that the runtime's kernels compute it and not its optimiser.
    x = Tensor(node.inputs[0])
    root = ops.clip(x.astype(INT64), 2**16, 2**16 + 1)
    checked = ops.check(x, root * root > 2**30, "expected a runtime with 64-bit integers")
    return checked.astype(UINT64).node


def _operands(node: Node) -> Sequence[Node]:
    """Those from whose words the node's follow. There are none if it must be split as a whole."""
    if node.dtype not in (*_WIDE, UINT32):
        return ()
    match node.op:
        case p.Random():
            return [p.Random.spelled_out(*map(Tensor, node.inputs)).node]
        case p.Reshape() | p.Broadcast() | p.Transpose():
            return node.inputs
        case p.Cast() if node.inputs[0].dtype in (*_WIDE, UINT32):
            return node.inputs
        case p.Elementwise("bitwise_or" | "bitwise_xor"):
            return node.inputs
        case p.Elementwise("add") if node.dtype == UINT32:
            return node.inputs
        case p.Elementwise(function) if function in _SHIFTS and node.dtype != INT64:
            count = splat_value(node.inputs[1])
            return node.inputs[:1] if count is not None and 0 < count <= 32 else ()
    return ()


def _words(node: Node, operands: Sequence[Words]) -> Words:
    if not operands:
        return _split(Tensor(node))
    first, zero = operands[0], full(node.shape, 0, INT32)
    match node.op:
        case p.Random():
            return first
        case p.Cast():
            return [*first, zero][: node.dtype.itemsize // 4]
        case p.Elementwise("right_shift"):
            return _shifted_right(first, int(splat_value(node.inputs[1]) or 0))
        case p.Elementwise("left_shift"):
            count = int(splat_value(node.inputs[1]) or 0)
            pairs = zip([zero, *first], first, strict=False)
            return [_funnel(low, high, 32 - count) for low, high in pairs]
        case p.Elementwise("bitwise_or"):
            # Where no bits meet, a sum does too, and takes a third of the time in onnxruntime.
            join = _sum if _is_rotation(node) else _either
            return list(map(join, *operands))
    return [a.apply(node.op, *rest) for a, *rest in zip(*operands, strict=True)]


def _split(x: Tensor) -> Words:
    if isinstance(x.node.op, p.Const):
        value = x.node.op.value.astype(UINT64)
        return [
            as_tensor(np.asarray(value >> n).astype(INT32))
            for n in (0, 32)[: x.dtype.itemsize // 4]
        ]
    low = x.astype(INT32)
    if x.dtype == UINT32:
        return [low]
    if isinstance(x.node.op, p.Iota) and sizes.at_most(x.size, 2**31):
        return [low, ops.zeros_like(low)]
    # The division is exact, so it needs none of a shift's care.
    carry = standard("Div", x.astype(INT64) - low.astype(INT64), as_tensor(2**32)).astype(INT32)
    if isinstance(x.node.op, p.Input):
        # Only a cast straight from the input still sees all of it.
        is_whole = (carry != 0) | (x.astype(FLOAT32) == low.astype(FLOAT32))
        message = "expected a random key that fits this runtime's integers, such as one below 2**31"
        low = ops.check(low, is_whole, message)
    return [low, carry - (low < 0).astype(INT32)]


def _shifted_right(words: Words, count: int) -> Words:
    zero = ops.zeros_like(words[0])
    return [_funnel(low, high, count) for low, high in zip(words, [*words[1:], zero], strict=True)]


def _funnel(low: Tensor, high: Tensor, start: int) -> Tensor:
    """32 bits of the two words, from that one on."""
    if start in (0, 32):
        return high if start else low
    below = low if _is_zero(low) else low >> start & (1 << 32 - start) - 1
    return _sum(below, high if _is_zero(high) else high << 32 - start)


def _is_rotation(node: Node) -> bool:
    left, right = node.inputs
    if (left.op, right.op) != tuple(map(p.Elementwise, _SHIFTS)):
        return False
    counts = [splat_value(x.inputs[1]) or 0 for x in (left, right)]
    return sum(counts) == 8 * node.dtype.itemsize


def _is_below_48_bits(node: Node) -> bool:
    while isinstance(node.op, p.Cast) and node.dtype in _WIDE:
        (node,) = node.inputs
    is_shifted = node.op == p.Elementwise("right_shift") and node.dtype == UINT64
    return is_shifted and (splat_value(node.inputs[1]) or 0) >= 16


def _sum(a: Tensor, b: Tensor) -> Tensor:
    return a if _is_zero(b) else b if _is_zero(a) else a + b


def _either(a: Tensor, b: Tensor) -> Tensor:
    return _sum(a, b) if _is_zero(a) or _is_zero(b) else a | b


def _is_zero(x: Tensor) -> bool:
    return splat_value(x.node) == 0
