"""The contraction kernel. Each task computes one block of the result:

    sums = 0
    for each block of the depth:
        pack a block of each operand, through its load hook
        sums += broadcast · vectors, one register tile at a time
    run the epilogue on sums

A weight gradient has a small result and a long depth. Its depth is cut into a fixed number of
parts, which a second kernel adds up before the epilogue.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import Loop, Nest, ScheduledKernel, Statement, Tile
from pullback.backends.cpu.schedule import operands, tiles
from pullback.backends.cpu.schedule.blocking import Blocking, Model, Roles
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.maps import schedule_map_reduce
from pullback.backends.cpu.schedule.prefetch import streaming
from pullback.ir import Size, sizes
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Load,
    MapReduce,
    Operand,
    Scalar,
    Store,
    scalars,
)
from pullback.ir.kernels.axes import sizes_in
from pullback.ir.kernels.indexing import extent, flat_index, unflatten, volume
from pullback.ir.sizes import Name

# An innermost depth loop this short, such as a row of taps, is unrolled.
_UNROLLED_DEPTH = 7


def schedule_contraction(kernel: Contraction, context: Context) -> list[ScheduledKernel]:
    kernel = _coalesced(kernel)
    sides = (kernel.left, kernel.right)
    choices = (r for pair in (sides, sides[::-1]) for r in _possible_roles(kernel, *pair, context))
    return _scheduled(kernel, [Model(roles, context) for roles in choices])


def serial_contraction(kernel: Contraction, context: Context) -> ScheduledKernel:
    """As a single task, whose vectors come from the right operand."""
    kernel = _coalesced(kernel)
    choices = _possible_roles(kernel, kernel.left, kernel.right, context)
    (scheduled,) = _scheduled(kernel, [Model(roles, context, is_shared=False) for roles in choices])
    body = scheduled.body
    for axis in reversed(scheduled.grid):
        body = (Loop(axis, body),)
    return dataclasses.replace(scheduled, grid=(), body=body)


def _scheduled(kernel: Contraction, models: Sequence[Model]) -> list[ScheduledKernel]:
    model = min(models, key=Model.rough_cycles)
    return _Schedule(kernel, model.roles, model.best(), model.context).kernels()


def _coalesced(kernel: Contraction) -> Contraction:
    """Merge axes that everything walks as one, such as the pixels of a 1×1 convolution."""
    positions = [index for side in (kernel.left, kernel.right) for _, index in side.positions]
    everything = sizes_in(kernel) + positions
    for group in (kernel.axes, kernel.summed):
        for outer, inner in itertools.permutations(group, 2):
            if all(ax.moves_as_one(size, outer, inner) for size in everything):
                both, values = ax.merge_values(outer, inner)
                axes, summed = (
                    tuple(both if axis == outer else axis for axis in old if axis != inner)
                    for old in (kernel.axes, kernel.summed)
                )
                return _coalesced(
                    dataclasses.replace(kernel.reindexed(axes, values), summed=summed)
                )
    return kernel


def _possible_roles(
    kernel: Contraction, scalar_operand: Operand, vector_operand: Operand, context: Context
) -> Iterator[Roles]:
    """Any axis of the result can run along the lanes, unless both operands depend on it."""
    strides = {axis: abs(context.stride(kernel.stores[0].index, axis)) for axis in kernel.axes}
    result = tuple(
        operands.Coordinate(axis, {axis: 1}, strides[axis])
        for axis in sorted(kernel.axes, key=lambda axis: -strides[axis])
    )
    broadcast = operands.side_of(scalar_operand, kernel.summed, context)
    for column in (axis for axis in kernel.axes if axis not in broadcast.axes):
        vectors = operands.side_of(vector_operand, kernel.summed, context, lanes=column)
        rows = [axis for axis in kernel.axes if axis not in vectors.axes]
        others = [c.name for c in result if c.name != column and c.name not in rows]
        yield Roles(
            broadcast,
            vectors,
            column,
            tuple(sorted(rows, key=broadcast.stride, reverse=True)),
            tuple(others),
            tuple(sorted(kernel.summed, key=vectors.stride, reverse=True)),
            result,
        )


class _Schedule:
    def __init__(
        self, kernel: Contraction, roles: Roles, blocking: Blocking, context: Context
    ) -> None:
        self.kernel, self.roles, self.blocking, self.context = kernel, roles, blocking, context
        self.dtype = kernel.left.value.dtype
        self.blocks = {axis: ax.cut(axis, length) for axis, length in blocking.lengths.items()}
        # Lanes go innermost. The rest keeps the result's order, so the epilogue walks whole rows.
        self.order = [*(c.name for c in roles.result if c.name != roles.column), roles.column]
        pitches, count = operands.dense_pitches(
            [blocking.lengths[a] for a in self.order], self.dtype
        )
        self.sums = Buffer("sums", self.dtype, count)
        self.sums_index = sizes.total(
            self.blocks[axis].offset * pitch
            for axis, pitch in zip(self.order, pitches, strict=True)
        )

    def kernels(self) -> list[ScheduledKernel]:
        roles, blocking = self.roles, self.blocking
        packed = self._packed()
        values = [
            packed[name].value if name in packed else side.in_place(self.blocks)
            for name, side in (("broadcast", roles.broadcast), ("vectors", roles.vectors))
        ]
        steps = ax.outer_axes(self.blocks, roles.depth)
        term, direct = scalars.apply("multiply", *values), self._direct_store(steps)
        multiply = self._multiply(term, direct, accumulates=bool(steps))
        body: tuple[Statement, ...] = (*(block.fill for block in packed.values()), multiply)
        grid = ax.outer_axes(self.blocks, [*roles.others, *roles.rows, roles.column])
        stores, after = tuple(map(_spelled_out, self.kernel.stores)), []
        part = Name("%part", blocking.parts)
        if steps:
            body = (_over_depth(steps, part, body),)
        if steps and direct is None:
            body = (self._clear(), *body)
        if steps and blocking.parts > 1:
            grid = (part, *grid)
            stores, total = self._in_parts(part)
            after = schedule_map_reduce(total, self.context)
        lengths = "×".join(
            str(sizes.product(blocking.lengths[axis] for axis in axes))
            for axes in ((*roles.others, *roles.rows), (roles.column,), roles.depth)
        )
        summary = (
            f"blocks of {lengths} (rows, columns, depth), tiles of {multiply.tile}, "
            f"packing {' and '.join(packed) or 'nothing'}"
        )
        scratch = tuple(block.buffer for block in packed.values())
        if direct is None:
            body, scratch = (*body, self._epilogue(stores)), (*scratch, self.sums)
        is_padded = extent(roles.column) % (blocking.tile_vectors * blocking.lanes) != 0
        return [ScheduledKernel(grid, body, summary, scratch, is_padded), *after]

    def _direct_store(self, steps: Sequence[Name]) -> Store | None:
        """The store, if the epilogue only copies, and register tiles can go straight to memory."""
        store, *others = self.kernel.stores
        width, column = self.blocking.tile_vectors * self.blocking.lanes, self.roles.column
        is_copy = isinstance(store.value, scalars.Product) and not others and not store.when
        is_whole = extent(column) % width == 0 and sizes.slope(store.index, column) == 1
        is_finished = not steps or (store.combine and self.blocking.parts == 1)
        return store if is_copy and is_whole and is_finished else None

    def _packed(self) -> dict[str, operands.Packed]:
        roles = self.roles
        wanted = {}
        if not roles.reads_in_place:
            wanted["broadcast"] = roles.broadcast, roles.broadcast.coordinates
        if not roles.is_one_panel(self.blocking.tile_vectors * self.blocking.lanes):
            order = sorted(roles.vectors.coordinates, key=lambda c: roles.column in c.steps)
            wanted["vectors"] = roles.vectors, tuple(order)
        return {
            name: operands.pack(name, side, order, self.blocks, self.blocking.lengths, self.context)
            for name, (side, order) in wanted.items()
        }

    def _multiply(self, term: Scalar, direct: Store | None, accumulates: bool) -> Nest:
        """The micro-kernel. It computes whole tiles, and needs no masks.

        Spare columns land in the scratch blocks' padding, and spare rows repeat the last row.
        """
        roles, blocking, blocks = self.roles, self.blocking, self.blocks
        width = blocking.tile_vectors * blocking.lanes
        rows = ax.inner_axes(blocks, roles.rows)
        row = Name("%row", sizes.ceil_divide(volume(rows), blocking.tile_rows) * blocking.tile_rows)
        column = Name("%column", sizes.ceil_divide(blocks[roles.column].length, width) * width)
        digits = unflatten(sizes.minimum(row.size, volume(rows) - 1), list(map(extent, rows)))
        values: dict[Name, Size] = dict(zip(rows, digits, strict=True))
        (columns,) = ax.inner_axes(blocks, [roles.column])
        values[columns] = column.size
        depth = ax.inner_axes(blocks, roles.depth)
        unroll = {row: blocking.tile_rows, column: blocking.tile_vectors}
        if depth and isinstance(taps := extent(depth[-1]), int) and taps <= _UNROLLED_DEPTH:
            unroll = {depth[-1]: taps, **unroll}
        axes = (*ax.inner_axes(blocks, roles.others), column, *((row,) if rows else ()), *depth)
        into = Store(self.sums, self.sums_index, term, "add")
        if direct is not None:
            into = Store(
                direct.buffer, sizes.substitute(direct.index, ax.within(blocks)), term, "add"
            )
            accumulates = direct.combine is not None
        unroll = {axis: count for axis, count in unroll.items() if axis in axes}
        tile = Tile({column: blocking.lanes}, unroll)
        nest = Nest(
            MapReduce((), (into,)).reindexed(axes, values), tile, "add" if accumulates else None
        )
        return streaming(nest, self.kernel.reads, self.context)

    def _clear(self) -> Nest:
        cell = Name("%cell", self.sums.count)
        zero = Store(self.sums, cell.size, scalars.literal(0, self.dtype))
        return tiles.nest(MapReduce((cell,), (zero,)), self.context)

    def _epilogue(self, stores: Sequence[Store]) -> Nest:
        local = MapReduce((), tuple(stores)).reindexed(
            ax.inner_axes(self.blocks, self.order), ax.within(self.blocks)
        )
        return tiles.nest(with_product(local, Load(self.sums, self.sums_index, ())), self.context)

    def _in_parts(self, part: Name) -> tuple[tuple[Store, ...], MapReduce]:
        """Stores that set each part's sums aside, and the kernel that finishes from there."""
        partial = Buffer("parts", self.dtype, volume([part, *self.order]))
        index = flat_index(
            [a.size for a in (part, *self.order)], [extent(a) for a in (part, *self.order)]
        )
        terms: list[Scalar] = [
            Load(partial, sizes.substitute(index, {part: i}), ())
            for i in range(self.blocking.parts)
        ]
        while len(terms) > 1:
            terms = [scalars.apply("add", *terms[i : i + 2]) for i in range(0, len(terms), 2)]
        total = with_product(
            MapReduce(self.kernel.axes, tuple(map(_spelled_out, self.kernel.stores))), terms[0]
        )
        return (Store(partial, index, scalars.Product(self.dtype)),), total


def _spelled_out(store: Store) -> Store:
    """A store that adds to its buffer, as one that reads it first."""
    if store.combine is None:
        return store
    total = scalars.apply(store.combine, Load(store.buffer, store.index, ()), store.value)
    return Store(store.buffer, store.index, total)


def with_product(kernel: MapReduce, product: Scalar) -> MapReduce:
    return kernel.rewritten(
        scalars.Rewriter(on_scalar=lambda s: product if isinstance(s, scalars.Product) else s)
    )


def _over_depth(steps: Sequence[Name], part: Name, body: tuple[Statement, ...]) -> Loop:
    """Run `body` for this part's share of the depth blocks."""
    parts = extent(part)
    number: Size = part.size if parts != 1 else 0
    first, stop = (volume(steps) * n // parts for n in (number, number + 1))
    step = Name("%step", stop - first)
    digits = unflatten(first + step.size, list(map(extent, steps)))
    return Loop(step, body, dict(zip(steps, digits, strict=True)))
