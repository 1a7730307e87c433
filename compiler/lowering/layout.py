"""Choose the axis order of each stored tensor.

A product over windows puts its channels innermost, where the vector lanes want them. Everything
else follows the largest tensor that it reads. So a network is converted once, inside its first
convolution, and stays channels-last without a single transposing pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback.ir import Layout, Node, Size, sizes
from pullback.ir import primitives as p
from pullback.ir.kernels import Estimator, Scalar
from pullback.ir.kernels.indexing import axes_in
from pullback.ir.kernels.scalars import loads_in
from pullback.ir.stage import row_major


def strides_in(
    value: Scalar, index: Sequence[Size], estimate: Estimator, along: Sequence[sizes.Name] = ()
) -> list[float]:
    """For each entry of `index` that is an axis, its stride in the largest load. Otherwise 0.

    Only loads that have the axes `along` count.
    """
    axes = [sizes.as_atom(entry) for entry in index]

    def reach(load_names: frozenset[sizes.Name]) -> int:
        return estimate.volume(name for name in load_names if name in axes)

    largest = max(
        (load for load in loads_in([value]) if load.names.issuperset(along)),
        key=lambda load: (reach(sizes.names_in(load.index)), estimate.size(load.buffer.count)),
        default=None,
    )
    return [
        abs(estimate.stride(largest.index, axis)) if largest and isinstance(axis, sizes.Name) else 0
        for axis in axes
    ]


def following(value: Scalar, index: Sequence[Size], estimate: Estimator) -> Layout:
    """The order of the largest load in `value`. Axes that it lacks keep their logical places."""
    strides = strides_in(value, index, estimate)
    moving = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -strides[a]))
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


def in_vectors(value: Scalar, index: Sequence[Size], estimate: Estimator, narrow: int) -> Layout:
    """As `following`, but narrow axes go outside the one that the largest load has in its lanes."""
    layout, strides = following(value, index, estimate), strides_in(value, index, estimate)
    lane = next((axis for axis in layout if strides[axis] == 1), None)
    if lane is None:
        return layout
    own, *inner = (estimate.volume(axes_in(index[axis])) for axis in layout[layout.index(lane) :])
    if any(length > narrow or length >= own for length in inner):
        return layout
    return (*(axis for axis in layout if axis != lane), lane)


def before_view(view: Node, layout: Layout) -> Layout | None:
    """The layout of a reshape's or transpose's input that is the same memory, if there is one."""
    if isinstance(view.op, p.Transpose):
        return tuple(view.op.order[axis] for axis in layout)
    old = view.inputs[0].shape
    if view.type.count == 0:
        return None
    # Runs of axes with equal products, which must each lie together in memory.
    wide = [axis for axis in layout if view.shape[axis] != 1]
    runs: dict[int, list[int]] = {}
    pending, taken = [axis for axis, size in enumerate(old) if size != 1], []
    start = 0
    for axis in sorted(wide):
        taken.append(axis)
        count = sizes.product(view.shape[a] for a in taken)
        for end in range(start + 1, len(pending) + 1):
            if sizes.product(old[a] for a in pending[start:end]) == count:
                at = wide.index(taken[0])
                if wide[at : at + len(taken)] != taken:
                    return None
                runs[at], start, taken = pending[start:end], end, []
                break
    units = [axis for axis, size in enumerate(old) if size == 1]
    return (*units, *(axis for at in sorted(runs) for axis in runs[at]))


def of_product(node: Node, users: Sequence[Node], reads_square: bool) -> Layout:
    """One that only a transpose reads may lie as it will be read.

    A linear layer's weight gradient then lies as the weight does. What blocks add up has no
    epilogue that could turn it.
    """
    match [user.op for user in users]:
        case [p.Transpose(order)] if len(order) == 2 or reads_square:
            return order
    return channels_last(node)


def channels_last(contraction: Node) -> Layout:
    """The window's own axes, then the shared ones, then the other operand's."""
    op = contraction.op
    assert isinstance(op, p.Contract)
    for labels, other, operand in (
        (op.left, op.right, contraction.inputs[0]),
        (op.right, op.left, contraction.inputs[1]),
    ):
        if isinstance(operand.op, p.Window):
            ranks = {label: (label in other) + (label not in labels) for label in op.result}
            return _sorted_by(op.result, ranks.__getitem__)
    return row_major(len(op.result))


def _sorted_by(labels: str, key: Callable[[str], int]) -> Layout:
    return tuple(sorted(range(len(labels)), key=lambda axis: key(labels[axis])))
