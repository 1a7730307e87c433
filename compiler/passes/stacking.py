"""Compute a node for many values of its inputs at once, stacked along a new first axis.

y[o] = contract(x[i], w[o, i])   ->   y[n, o] = contract(x[n, i], w[o, i])
"""

from __future__ import annotations

import dataclasses
import string
from collections.abc import Iterator, Mapping

from pullback import ops
from pullback.ir import Node, Primitive, Size, Tensor
from pullback.ir import primitives as p
from pullback.ir.graph import attributed_to, fold


class Stacking:
    """`count` examples. `stacks` maps each input that differs among them to `[count, *shape]`.

    It has no rules for calls and loops, which `Vmap` adds.
    """

    def __init__(self, count: Size, stacks: Mapping[Node, Tensor]) -> None:
        self.count = count
        self._stacks: dict[Node, Tensor | None] = dict(stacks)
        """None for a node that is the same for all examples."""

    def varies(self, x: Node) -> bool:
        def stacked(node: Node) -> Tensor | None:
            with attributed_to(node.origin):
                return self._vmapped(node) if self._differs(node) else None

        return fold(x, self._stacks, stacked) is not None

    def stack(self, x: Node) -> Tensor:
        """Every example's x."""
        self.varies(x)
        if (stack := self._stacks[x]) is not None:
            return stack
        source = x.inputs[0] if isinstance(x.op, p.Broadcast) else x
        return Tensor(source).broadcast_to((self.count, *x.shape))

    def _differs(self, node: Node) -> bool:
        return any(self._stacks[source] is not None for source in node.inputs)

    def _stack_if_varying(self, x: Node) -> Tensor:
        return self.stack(x) if self.varies(x) else Tensor(x)

    def _vmapped(self, node: Node) -> Tensor:
        varying = tuple(map(self.varies, node.inputs))
        op, read = node.op, self._stack_if_varying
        match op:
            case p.Contract(left, right, result):
                n = next(unused_labels(op))
                left, right = n + left if varying[0] else left, n + right if varying[1] else right
                op = p.Contract(left, right, n + result)
            case p.Gather(batch) if not varying[0]:
                # To a table that all share, the examples are more picks.
                table, index = map(read, node.inputs)
                return ops.moveaxis(table.apply(op, ops.moveaxis(index, 0, batch)), batch, 0)
            case _:
                op, read = _behind_an_axis(op, self.count), self.stack
        first, *rest = map(read, node.inputs)
        return first.apply(op, *rest)


def unused_labels(op: p.Contract) -> Iterator[str]:
    return (label for label in reversed(string.ascii_letters) if label not in str(op))


def _behind_an_axis(op: Primitive, count: Size) -> Primitive:
    """The same operation on inputs that all have one more axis in front."""
    match op:
        case p.Elementwise() | p.Cast() | p.Check() | p.Random() | p.ChaCha20():
            return op
        case p.Window() | p.Unwindow() | p.Tally():
            return op
        case p.Reshape(shape) | p.Broadcast(shape):
            return dataclasses.replace(op, shape=(count, *shape))
        case p.Transpose(order):
            return p.Transpose((0, *(axis + 1 for axis in order)))
        case p.Flip(axes) | p.Reduction(axes):
            return dataclasses.replace(op, axes=tuple(axis + 1 for axis in axes))
        case p.Slice(starts, steps, shape) | p.Pad(starts, steps, shape):
            starts, steps, shape = (0, *starts), (1, *steps), (count, *shape)
            return dataclasses.replace(op, starts=starts, steps=steps, shape=shape)
        case p.Concat(axis):
            return p.Concat(axis + 1)
        case p.Interleave(steps, shape):
            return p.Interleave((1, *steps), (count, *shape))
        case p.Gather(batch) | p.Scatter(batch):
            return dataclasses.replace(op, batch=batch + 1)
    raise NotImplementedError(f"vmap has no rule for {op.name}")
