"""Contractions: one matrix product, tiled in shared memory and again in registers.

    fetch step 0 into registers, through the load hooks
    for each step:
        stash the registers in one half of the shared tiles
        barrier
        fetch the next step, whose latency the multiplication hides
        sums += a column of the left tile × a row of the right one, for each term
    epilogue

The halves alternate, so a thread that runs ahead overwrites nothing that another still reads.
Where the tiles are too few to fill the GPU, as in a weight gradient, the sum is split into parts.
A second kernel adds those in order, and runs the epilogue.
"""

from __future__ import annotations

from collections.abc import Sequence

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule import grid
from pullback.backends.gpu.schedule.tiling import (
    VECTOR,
    Matrices,
    Side,
    Tiling,
    as_matrices,
    choose_tiling,
)
from pullback.backends.gpu.threads import (
    Assign,
    Barrier,
    Body,
    Define,
    Loop,
    Routine,
    assign,
    at,
    unrolled,
    when,
)
from pullback.ir import Size, sizes
from pullback.ir.kernels import Buffer, Contraction, Load, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent, flat_index, volume
from pullback.ir.sizes import Name


def schedule_contraction(kernel: Contraction, context: Context) -> list[Routine]:
    matrices = as_matrices(kernel, context)
    tiling = choose_tiling(matrices, [r for store in kernel.stores for r in store.roots], context)
    part = Name("%part", tiling.parts)
    if tiling.parts == 1:
        return [_product(matrices, tiling, part, kernel.stores, context)]

    dtype = matrices.rows.value.dtype
    axes = (*matrices.batch, *matrices.rows.axes, *matrices.columns.axes)
    partial = Buffer("partial", dtype, volume([part, *axes]))
    index = flat_index([a.size for a in (part, *axes)], list(map(extent, (part, *axes))))
    total = Buffer("total", dtype, 1)
    blocks, point = grid.one_thread_each(volume(axes), context)
    body = at(
        axes,
        point,
        assign(total, 0, scalars.literal(0, dtype)),
        Loop(part, (assign(total, 0, Load(partial, index, ()), "add"),)),
        _epilogue(kernel.stores, Load(total, 0, ())),
    )
    return [
        _product(matrices, tiling, part, [Store(partial, index, scalars.Product(dtype))], context),
        Routine("epilogue", blocks, (body,), "the sum of the parts", registers=(total,)),
    ]


class _Operand:
    """One side's way from global memory to the multiplier.

    A thread's elements lie a square's side apart in the matrix, so that the epilogue's stores
    coalesce, but next to each other in the tile, so that one instruction reads several.
    """

    def __init__(self, name: str, side: Side, count: int, tiling: Tiling, thread: Size) -> None:
        self.side, self._width, self._pitch = side, tiling.side, tiling.pitch(count)
        self.element = Name(f"%{name}", count)
        self.tile = Name(f"%{name}_tile", sizes.ceil_divide(volume(side.axes), count * tiling.side))
        self.shared = Buffer(f"{name}_tiles", side.value.dtype, 2 * tiling.side * self._pitch)
        self.fetched = Buffer(f"{name}_fetched", side.value.dtype, count)
        self.factors = Buffer(f"{name}_factors", side.value.dtype, count)
        fast, slow = thread % tiling.side, thread // tiling.side
        self._term, self._lane = (fast, slow) if side.is_sum_contiguous else (slow, fast)

    def point(self, lane: Size) -> Size:
        return (self.tile.size * extent(self.element) + self.element.size) * self._width + lane

    def fetch(self, summed: Sequence[Name], step: Size) -> Body:
        """Past an edge it reads the last element, which takes no branch. Terms there are zero."""
        term = step * self._width + self._term
        exists = scalars.holds(scalars.conditions([volume(summed) - 1 - term]))
        zero = scalars.literal(0, self.side.value.dtype)
        value = scalars.apply("select", exists, self.side.value, zero)
        return (
            *_clamped("%term", summed, term),
            unrolled(
                self.element,
                *_clamped("%point", self.side.axes, self.point(self._lane)),
                assign(self.fetched, self.element.size, value),
            ),
        )

    def stash(self, half: Size) -> Loop:
        slot = self._slot(half, self._term, self._lane)
        value = Load(self.fetched, self.element.size, ())
        return unrolled(self.element, assign(self.shared, slot, value))

    def read(self, half: Size, term: Size, lane: Size) -> Loop:
        value = Load(self.shared, self._slot(half, term, lane), ())
        return unrolled(self.element, assign(self.factors, self.element.size, value))

    def _slot(self, half: Size, term: Size, lane: Size) -> Size:
        run = min(VECTOR, int(extent(self.element)))
        column = (self.element.size // run * self._width + lane) * run + self.element.size % run
        return (half * self._width + term) * self._pitch + column


def _product(
    matrices: Matrices, tiling: Tiling, part: Name, stores: Sequence[Store], context: Context
) -> Routine:
    thread, summed = grid.thread_number(context), matrices.summed
    rows = _Operand("row", matrices.rows, tiling.rows, tiling, thread)
    columns = _Operand("column", matrices.columns, tiling.columns, tiling, thread)
    y, x = thread // tiling.side, thread % tiling.side
    sums = Buffer("sums", matrices.rows.value.dtype, tiling.rows * tiling.columns)
    own = Load(sums, rows.element.size * tiling.columns + columns.element.size, ())
    step = Name("%step", sizes.ceil_divide(volume(summed), tiling.side * tiling.parts))
    first, half, term = part.size * extent(step), step.size % 2, Name("%inner", tiling.side)

    def fetch(step: Size) -> Body:
        return (*rows.fetch(summed, step), *columns.fetch(summed, step))

    def update_sums(value: Scalar) -> Loop:
        return unrolled(rows.element, unrolled(columns.element, assign(sums, own.index, value)))

    factors = [Load(side.factors, side.element.size, ()) for side in (rows, columns)]
    multiply = unrolled(
        term,
        rows.read(half, term.size, y),
        columns.read(half, term.size, x),
        update_sums(scalars.apply("fma", *factors, own)),
    )
    pipeline = Loop(
        step,
        (rows.stash(half), columns.stash(half), Barrier(), *fetch(first + step.size + 1), multiply),
    )
    row = unrolled(columns.element, at(columns.side.axes, columns.point(x), _epilogue(stores, own)))
    outer = (part, *matrices.batch, rows.tile, columns.tile)
    body = (
        grid.block_digits(outer),
        update_sums(scalars.literal(0, sums.dtype)),
        when([volume(summed) - 1], *fetch(first), pipeline),
        unrolled(rows.element, at(rows.side.axes, rows.point(y), row)),
    )
    registers = (sums, rows.fetched, rows.factors, columns.fetched, columns.factors)
    shared = (rows.shared, columns.shared)
    return Routine("contraction", volume(outer), body, str(tiling), shared, registers)


def _clamped(name: str, axes: Sequence[Name], point: Size) -> Body:
    """The axes at their `point`-th point, or at their last one."""
    if sizes.at_most(point, volume(axes) - 1):
        return (threads.digits(axes, point),)
    inside = Name(name, volume(axes))
    last = Define({inside: sizes.minimum(point, volume(axes) - 1)})
    return last, threads.digits(axes, inside.size)


def _epilogue(stores: Sequence[Store], product: Scalar) -> Assign:
    rewriter = scalars.Rewriter(
        on_scalar=lambda s: product if isinstance(s, scalars.Product) else s
    )
    return Assign(tuple(store.rewritten(rewriter) for store in stores))
