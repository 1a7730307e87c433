"""The linear end of one example's gradient, into which the sum over the examples moves.

That sum then adds the same terms as the norm did, but in another order. Where they nearly cancel,
the two differ by the rounding of the terms, and not of the result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from pullback import ops
from pullback.compiler.transforms.per_example.examples import Examples
from pullback.ir import Node, Operand, Tensor
from pullback.ir import primitives as p
from pullback.ir.graph import postorder
from pullback.ir.types import finfo, is_half

_MOVEMENT = p.Reshape | p.Transpose | p.Flip | p.Slice | p.Broadcast | p.Assembly


def moved(examples: Examples, root: Node) -> dict[Node, Sequence[Node]]:
    """The nodes that are wide, or linear in one that is, each with the inputs that get the sum.

    Those with none are the contractions and scatters that take it in. Inputs come first.
    """
    found: dict[Node, Sequence[Node]] = {}
    for node in postorder([root], functools.partial(_linear_inputs, examples)):
        sources = _linear_inputs(examples, node)
        is_sum = isinstance(node.op, p.Contract | p.ScatterAdd)
        if ((sources or is_sum) and examples.is_wide(node)) or not found.keys().isdisjoint(sources):
            found[node] = sources
    return found


def rounding_of(examples: Examples, root: Node) -> Tensor | None:
    """Epsilon times the norm that it would have if nothing cancelled. None if nothing is moved."""
    sizes: dict[Node, Tensor] = {}
    for node, sources in moved(examples, root).items():
        if sources:
            parts = (sizes[x] if x in sizes else epsilon(x) * _norm(x) for x in sources)
            size = functools.reduce(ops.add, (x.astype(node.dtype) for x in parts))
            sizes[node] = size * _gain(examples, node, sources)
        elif isinstance(node.op, p.Contract):
            # A window's image is read once, not once for each tap.
            left, right = (x.inputs[0] if isinstance(x.op, p.Window) else x for x in node.inputs)
            sizes[node] = epsilon(node) * _norm(left) * _norm(right)
        else:
            sizes[node] = epsilon(node) * _norm(node.inputs[0])
    return sizes.get(root)


def epsilon(node: Node) -> float:
    return float(finfo(node.dtype).eps)


def _gain(examples: Examples, node: Node, sources: Sequence[Node]) -> Operand:
    """By how much it scales the norm of an error that points nowhere in particular."""
    spread = examples.volume(node.shape) / max(examples.volume(sources[0].shape), 1)
    match node.op:
        case p.Elementwise("multiply" | "divide") | p.Contract():
            (factor,) = (Tensor(x) for x in node.inputs if x not in sources)
            factor = 1 / factor if node.op == p.Elementwise("divide") else factor
            # A later choice may leave out what is not finite.
            factor = ops.where(abs(factor) < math.inf, factor, 0)
            gain = _norm(factor.node) / math.sqrt(max(examples.volume(factor.shape), 1))
            if isinstance(op := node.op, p.Contract):
                extents = op.extents(node.inputs)
                spread *= examples.volume(extents[a] for a in op.summed)
            return gain * math.sqrt(spread)
        case p.Broadcast():
            return math.sqrt(spread)
    return 1


def _norm(node: Node) -> Tensor:
    x = Tensor(node)
    return ops.sqrt((x * x).sum())


def _linear_inputs(examples: Examples, node: Node) -> Sequence[Node]:
    """The inputs that the sum may move to. It never moves to larger ones."""
    varying = [x for x in node.inputs if examples.varies(x)]
    if any(map(examples.is_list, varying)):
        return ()
    if not varying or any(examples.volume(x.shape) > examples.volume(node.shape) for x in varying):
        return ()
    match node.op:
        case p.Elementwise("add" | "subtract" | "negative") | p.Pad(fill=0):
            return node.inputs
        case op if isinstance(op, _MOVEMENT):
            return node.inputs
        case p.Elementwise("multiply") | p.Contract() if len(varying) == 1:
            return varying
        case p.Elementwise("divide") | p.ScatterAdd() if node.inputs[1] not in varying:
            return varying
        case p.Elementwise("select") if node.inputs[0] not in varying:
            return node.inputs[1:]
        case p.Cast() if varying[0].type.is_float and not is_half(varying[0].dtype):
            # The sum stays out of 16 bits, where it would round the clipped terms.
            return varying
    return ()
