"""Remove movement that achieves nothing. In a runtime every transpose is a copy.

reshape(transpose(reshape(x)))   ->   transpose(x)    if the reshapes only touch axes of size 1
transpose(x)                     ->   reshape(x)      if it only moves axes of size 1
reshape(broadcast(scalar))       ->   broadcast(scalar)
"""

from __future__ import annotations

from pullback.ir import Node, Shape, Tensor, full
from pullback.ir import primitives as p
from pullback.ir.graph import beneath


def drop_empty(node: Node) -> Node:
    """What can never have an element need not be computed, and some kernels would refuse to."""
    return full(node.shape, 0, node.dtype).node if node.inputs and node.type.count == 0 else node


def shorten_chain(node: Node) -> Node:
    if not isinstance(node.op, p.Reshape | p.Transpose):
        return node
    # Whatever a reshape starts from, only the order of the elements matters to it.
    source, order = _permutation(beneath(node, p.Reshape))
    if isinstance(source.op, p.Broadcast) and source.inputs[0].type.count == 1:
        scalar = shorten_chain(Node(p.Reshape((1,) * node.type.rank), *source.inputs))
        return Tensor(scalar).broadcast_to(node.shape).node
    if order == sorted(order):
        return Tensor(beneath(source, p.Reshape)).reshape(node.shape).node
    # Put the axes of size 1 where the result has them, if it has as many.
    fits = node.type.rank == source.type.rank and len(_wide_axes(node.shape)) == len(order)
    wide, units = iter(order), (a for a, size in enumerate(source.shape) if size == 1)
    axes = [next(units if size == 1 else wide) for size in (node if fits else source).shape]
    return Tensor(source).transpose(axes).reshape(node.shape).node


def _permutation(node: Node) -> tuple[Node, list[int]]:
    """The earliest tensor that `node` merely reorders, and the order of its wide axes in `node`."""
    order = _wide_axes(node.shape)
    while True:
        if isinstance(node.op, p.Transpose):
            order = [node.op.order[axis] for axis in order]
        elif isinstance(node.op, p.Reshape) and _squeezed(node) == _squeezed(node.inputs[0]):
            new, old = _wide_axes(node.shape), _wide_axes(node.inputs[0].shape)
            order = [old[new.index(axis)] for axis in order]
        else:
            return node, order
        (node,) = node.inputs


def _wide_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _squeezed(node: Node) -> Shape:
    return tuple(size for size in node.shape if size != 1)
