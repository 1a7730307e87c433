"""Pack a contraction's frozen operand into the panels that the micro-kernel reads.

    y[m, n] = Σ x[m, k] · w[n, k]   ->   packed[panel, k, lane] = w[16·panel + lane, k]
                                         y[m, 16·panel + lane] = Σ x[m, k] · packed[panel, k, lane]

The copy evaluates the operand's whole expression. It is then hoisted, and no call packs it again.
16-bit weights stay 16-bit.
A map's small operands are laid out for its lanes in the same way.
Where there are many panels, the other operand is evaluated ahead too, once in each call.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from pullback.backends.cpu.passes.hoisting import is_frozen
from pullback.backends.cpu.schedule import Context, small_operands, tiles
from pullback.backends.runtime.workspace import round_up
from pullback.ir import DType, sizes
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Kernel,
    Load,
    MapReduce,
    Operand,
    Scalar,
    Step,
    Store,
    scalars,
)
from pullback.ir.kernels.indexing import axes_in, dense_index, temporary
from pullback.ir.sizes import Name

# So many are spread over several tasks, each of which would evaluate the other operand again.
_MANY_PANELS = 16


def in_panels(steps: Sequence[Step], frozen: Collection[Buffer], context: Context) -> list[Step]:
    rewritten: list[Step] = []
    copies: dict[Scalar, Scalar] = {}
    for step in steps:
        if isinstance(step, Contraction):
            rewritten += _packed(step, frozen, copies, context)
        elif type(step) is MapReduce:
            rewritten += _in_lanes(step, frozen, context)
        else:
            rewritten.append(step)
        for value in list(copies):
            if any(load.buffer in step.writes for load in scalars.loads_in([value])):
                del copies[value]
    return rewritten


def panel_width(columns: int, dtype: DType, context: Context) -> int:
    """The columns that one register tile spans. A narrow one has more loads for each product."""
    lanes, widest = context.machine.lanes(dtype), context.machine.widest_tile
    return lanes * min(
        range(1, widest + 1), key=lambda n: round_up(columns, n * lanes) * (1 + 1 / n**2)
    )


def _in_lanes(kernel: MapReduce, frozen: Collection[Buffer], context: Context) -> list[Kernel]:
    """A map's schedule would copy its small operands, such as a depthwise filter, at each call."""
    small = small_operands.small_loads(kernel, context)
    if not small or not all(is_frozen(load, frozen) for load in small):
        return [kernel]
    tile = tiles.choose_tile(kernel, context, movable=small)
    copies, kernel = small_operands.laid_out(kernel, tile, context)
    return [*copies, kernel]


def _packed(
    kernel: Contraction, frozen: Collection[Buffer], copies: dict[Scalar, Scalar], context: Context
) -> list[Kernel]:
    """`copies` holds the other operands that are in memory already."""
    other, weights = sorted((kernel.left, kernel.right), key=lambda x: is_frozen(x.value, frozen))
    if is_frozen(other.value, frozen) or not is_frozen(weights.value, frozen) or weights.positions:
        return [kernel]
    value, walked = weights.value, other.expanded
    own = [axis for axis in kernel.axes if axis in value.names]
    columns = [axis for axis in own if axis not in walked.names]
    if not columns:
        return [kernel]
    column = min(columns, key=lambda axis: abs(context.stride(kernel.stores[0].index, axis)))
    count = context.extent(column)
    if count < context.machine.lanes(value.dtype):
        return [kernel]

    lane = Name("%lane", width := panel_width(count, value.dtype, context))
    panel = Name("%panel", -(-count // width))
    split = (panel, lane) if count > width else (lane,)
    position = dense_index(split)
    inside = scalars.in_range(position, count)
    masked = scalars.MaskedSubstitution({column: position}, {column: inside})

    # The depth runs as the other operand's memory does.
    source = max(
        scalars.loads_in([walked]), key=lambda x: context.size(x.buffer.count), default=None
    )
    depth = [axis for axis in kernel.summed if axis in value.names]
    depth.sort(key=lambda axis: -abs(context.stride(source.index, axis)) if source else 0)
    axes = (*(axis for axis in own if axis != column), *split[:-1], *depth, lane)
    packing, packed = _copy("panels", axes, masked.scalar(value), kernel)
    before = [packing]
    if (
        count >= _MANY_PANELS * width
        and not other.positions
        and not _is_strided(scalars.narrow(walked))
    ):
        if walked not in copies:
            rows = [axis for axis in kernel.axes if axis in walked.names]
            inner = [
                axis for axis in dict.fromkeys([*depth, *kernel.summed]) if axis in walked.names
            ]
            copy, copies[walked] = _copy("rows", [*rows, *inner], walked, kernel)
            before.append(copy)
        other = Operand(copies[walked])

    stores = (store.rewritten(masked) for store in kernel.stores)
    product = dataclasses.replace(
        kernel,
        axes=(*(axis for axis in kernel.axes if axis != column), *split),
        stores=tuple(
            dataclasses.replace(x, when=scalars.conditions([*x.when, *inside])) for x in stores
        ),
        left=other,
        right=Operand(packed),
    )
    return [*before, product]


def _copy(name: str, axes: Sequence[Name], value: Scalar, user: Kernel) -> tuple[Kernel, Scalar]:
    value = scalars.narrow(value)
    place = temporary(name, value.dtype, axes)
    kernel = MapReduce(tuple(axes), (Store(place.buffer, place.index, value),), origin=user.origin)
    return kernel, scalars.widened(place)


def _is_strided(value: Scalar) -> bool:
    if not isinstance(value, Load) or value.when:
        return False
    return all(sizes.slope(value.index, axis) is not None for axis in axes_in(value.index))
