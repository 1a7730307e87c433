"""Move whatever depends on frozen weights alone into a preparation, which seldom runs.

    scale = gamma / sqrt(variance)           once:       scale = gamma / sqrt(variance)
    y = conv(x, w) * scale             ->    each call:  y = conv(x, w) * scale

Earlier passes leave such kernels too: Winograd's transform of the filters, and packing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Kernel, Loops, Plan, Step
from pullback.ir.kernels.axes import all_axes, sizes_in
from pullback.ir.kernels.dependence import Dependences
from pullback.ir.kernels.indexing import extent
from pullback.ir.kernels.scalars import Scalar, loads_in
from pullback.ir.types import is_half

# What is kept may be this many times the size of what it comes from. A table of all pairs is not.
_MOST_GROWTH = 8
# Of a 16-bit weight with more elements, nothing as large is kept in a wider type.
_MOST_WIDENED = 1 << 14


def hoist(steps: Sequence[Step], plan: Plan) -> tuple[list[Kernel], list[Step]]:
    """The preparation, and the steps that remain."""
    frozen = frozen_buffers(steps, plan)
    once = {i: x for i, x in enumerate(steps) if isinstance(x, Kernel) and frozen & {*x.writes}}
    return list(once.values()), [x for i, x in enumerate(steps) if i not in once]


def frozen_buffers(steps: Sequence[Step], plan: Plan) -> set[Buffer]:
    """The frozen arguments, the constants, and the temporaries that only these lead to."""
    order = Dependences(steps, plan.arguments)
    given = {x for x in (*plan.frozen, *plan.constants) if not order.writers[x]}
    frozen = given | {x for x in plan.with_steps(steps).temporaries if _is_final(x, order)}
    kernels = [step for step in steps if step.writes]
    for step in kernels:
        if not _can_be_kept(step):
            frozen -= {*step.writes}
    # A late writer of a buffer can thaw what an earlier one writes besides.
    while True:
        count = len(frozen)
        for step in kernels:
            if not frozen.issuperset(step.buffers):
                frozen -= {*step.writes}
        if len(frozen) == count:
            return frozen


def is_frozen(value: Scalar, frozen: Collection[Buffer]) -> bool:
    """Whether it comes from memory, and is the same in every call."""
    loads = loads_in([value])
    is_fixed = all(isinstance(name.extent, int) for name in value.names)
    return is_fixed and bool(loads) and all(load.buffer in frozen for load in loads)


def stays_narrow(weight: Buffer) -> bool:
    return is_half(weight.dtype) and not sizes.at_most(weight.count, _MOST_WIDENED)


def _is_final(buffer: Buffer, order: Dependences) -> bool:
    """Whether all that only read it see what its last writer left."""
    writers = order.writers[buffer]
    return bool(writers) and all(i in writers or i > writers[-1] for i in order.users[buffer])


def _can_be_kept(step: Step) -> bool:
    if not isinstance(step, Loops):
        return False
    counts = [buffer.count for buffer in step.buffers]
    if not _are_fixed([*sizes_in(step), *map(extent, all_axes(step)), *counts]):
        return False
    if any(map(stays_narrow, step.reads)):
        large = (x for x in step.writes if int(x.count) > _MOST_WIDENED)
        if not all(is_half(x.dtype) for x in large):
            return False
    read, written = (sum(int(x.count) for x in side) for side in (step.reads, step.writes))
    return written <= _MOST_GROWTH * read


def _are_fixed(lengths: Iterable[Size]) -> bool:
    """Whether they mention no named size. Loop axes have an extent."""
    return all(name.extent is not None for x in lengths for name in sizes.names_in(x))
