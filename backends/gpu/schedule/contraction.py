"""Contractions: one matrix product, on tensor cores if it may be, and otherwise like this:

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

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context, Mma
from pullback.backends.gpu.schedule import grid, operands, products, tensor_cores, tiling
from pullback.backends.gpu.schedule.maps import schedule_map
from pullback.backends.gpu.schedule.tiling import BlockTile, Matrices, Side
from pullback.backends.gpu.threads import Body, Loop, Registers, ThreadProgram, assign, at, unrolled
from pullback.ir import Size, sizes
from pullback.ir.kernels import Contraction, Load, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent, temporary, volume
from pullback.ir.sizes import Name
from pullback.ir.types import BFLOAT16


def schedule_contraction(kernel: Contraction, context: Context) -> list[ThreadProgram]:
    matrices = tiling.as_matrices(kernel, context)
    if tensor_cores.is_thick(matrices, context) and (found := _for_tensor_cores(kernel, context)):
        kernel, mma = found
        copies, kernel = operands.packed(kernel, mma, context)
        matrices = tiling.as_matrices(kernel, context)
        warps = tensor_cores.choose_tile(matrices, mma, context)
        product = functools.partial(tensor_cores.product, matrices, warps)
        packing = [replace(schedule_map(x, context), summary="packing an operand") for x in copies]
        return packing + _in_parts(kernel, matrices, warps.parts, product, context)
    tile = tiling.choose_tile(matrices, [r for s in kernel.stores for r in s.roots], context)
    product = functools.partial(_product, matrices, tile)
    return _in_parts(kernel, matrices, tile.parts, product, context)


def _for_tensor_cores(kernel: Contraction, context: Context) -> tuple[Contraction, Mma] | None:
    has_window = bool(kernel.positions)
    if mma := products.choose_mma([kernel.left.value, kernel.right.value], context, has_window):
        return kernel, mma
    mma, pieces = context.mma(BFLOAT16), operands.in_pieces(kernel)
    return (pieces, mma) if mma and pieces and context.options.precision != "exact" else None


def _in_parts(
    kernel: Contraction,
    matrices: Matrices,
    parts: int,
    product: Callable[[Name, Sequence[Store], Context], ThreadProgram],
    context: Context,
) -> list[ThreadProgram]:
    part = Name("%part", parts)
    if parts == 1:
        return [product(part, kernel.stores, context)]

    dtype, axes = matrices.rows.value.dtype, matrices.axes
    partial, total = temporary("partial", dtype, [part, *axes]), Registers("total", dtype, 1)
    store = Store(partial.buffer, partial.index, scalars.Product(dtype))
    body = (
        assign(total, 0, scalars.literal(0, dtype)),
        Loop(part, (assign(total, 0, partial, "add"),)),
        _epilogue(kernel.stores, Load(total, 0, ())),
    )
    return [
        product(part, [store], context),
        grid.over_threads("epilogue", "the sum of the parts", axes, context, *body),
    ]


class _Operand:
    """One side's way from global memory to the multiplier.

    A thread's elements lie a square's side apart in the matrix, so that the epilogue's stores
    coalesce, but next to each other in the tile, so that one instruction reads several.
    """

    def __init__(
        self, name: str, side: Side, count: int, tile: BlockTile, context: Context
    ) -> None:
        self.side, self._width, dtype, thread = side, tile.side, side.value.dtype, context.thread
        self._run = min(threads.CHUNK // dtype.itemsize, count)
        self._at_once = self._run if context.gpu.mmas else 1
        # Threads that write down a column would otherwise share a few banks.
        padding = max(self._run, 8 // dtype.itemsize) if side.is_sum_contiguous else 0
        self._pitch = tile.side * count + padding
        self.element = Name(f"%{name}", count)
        self.tile = Name(f"%{name}_tile", sizes.ceil_divide(volume(side.axes), count * tile.side))
        self.shared = threads.Shared(f"{name}_tiles", dtype, 2 * tile.side * self._pitch)
        self.fetched = Registers(f"{name}_fetched", dtype, count)
        self.factors = Registers(f"{name}_factors", dtype, count)
        fast, slow = thread % tile.side, thread // tile.side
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
            *threads.clamped("%term", summed, term),
            unrolled(
                self.element,
                *threads.clamped("%point", self.side.axes, self.point(self._lane)),
                assign(self.fetched, self.element.size, value),
            ),
        )

    def stash(self, half: Size) -> Loop:
        move, own, shared = self._moves(self.fetched, half, self._term, self._lane)
        return unrolled(move, threads.copy(shared, own, self._at_once))

    def read(self, half: Size, term: Size, lane: Size) -> Loop:
        move, own, shared = self._moves(self.factors, half, term, lane)
        return unrolled(move, threads.copy(own, shared, self._at_once))

    def _moves(self, own: Registers, half: Size, term: Size, lane: Size) -> tuple[Name, Load, Load]:
        """An axis, and where each of its moves starts in the registers and in the tile."""
        move = Name(self.element.text, own.count // self._at_once)
        element, run = move.size * self._at_once, self._run
        column = (element // run * self._width + lane) * run + element % run
        slot = (half * self._width + term) * self._pitch + column
        return move, Load(own, element, ()), Load(self.shared, slot, ())


def _product(
    matrices: Matrices, tile: BlockTile, part: Name, stores: Sequence[Store], context: Context
) -> ThreadProgram:
    thread, summed = context.thread, matrices.summed
    rows = _Operand("row", matrices.rows, tile.rows, tile, context)
    columns = _Operand("column", matrices.columns, tile.columns, tile, context)
    y, x = thread // tile.side, thread % tile.side
    sums = Registers("sums", matrices.rows.value.dtype, tile.rows * tile.columns)
    own = Load(sums, rows.element.size * tile.columns + columns.element.size, ())
    step = Name("%step", sizes.ceil_divide(volume(summed), tile.side * tile.parts))
    first, half, term = part.size * extent(step), step.size % 2, Name("%inner", tile.side)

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
    stash = rows.stash(half), columns.stash(half), threads.Barrier()
    pipeline = Loop(step, (*stash, *fetch(first + step.size + 1), multiply))
    row = unrolled(columns.element, at(columns.side.axes, columns.point(x), _epilogue(stores, own)))
    body = (
        update_sums(scalars.literal(0, sums.dtype)),
        threads.when([volume(summed) - 1], *fetch(first), pipeline),
        unrolled(rows.element, at(rows.side.axes, rows.point(y), row)),
    )
    outer = (part, *matrices.batch, rows.tile, columns.tile)
    is_thin = context.gpu.mmas and not tensor_cores.is_thick(matrices, context)
    summary = f"{tile}, too thin for tensor cores" if is_thin else str(tile)
    return grid.over_blocks("contraction", summary, outer, *body)


def _epilogue(stores: Sequence[Store], product: Scalar) -> threads.Assign:
    return threads.Assign(tuple(x.rewritten(scalars.product_as(product)) for x in stores))
