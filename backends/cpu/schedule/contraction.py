"""The contraction kernel. Each task computes some blocks of rows, for one block of columns:

    for each block of the depth:
        pack a block of the vectors, through their load hook
        for each of the task's blocks of rows:
            pack its scalars, unless they can be read in place
            sums += broadcast · vectors
            if that was the last of the depth: run the epilogue on sums

An epilogue of a few operations runs on the micro-kernel's registers, and needs no `sums`.

A weight gradient has a small result and a long depth. Its depth is cut into a fixed number of
parts, which a second kernel adds up before the epilogue.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import (
    THREADS,
    Branch,
    Loop,
    ScheduledKernel,
    Statement,
)
from pullback.backends.cpu.schedule import operands, shares, tiles
from pullback.backends.cpu.schedule.blocking import Blocking, Model
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.maps import schedule_map_reduce
from pullback.backends.cpu.schedule.micro_kernel import micro_kernel
from pullback.backends.cpu.schedule.prefetch import streaming
from pullback.backends.cpu.schedule.regions import Region, region_of
from pullback.backends.cpu.schedule.roles import Roles, possible_roles
from pullback.ir import Size, sizes
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Load,
    MapReduce,
    Scalar,
    Store,
    scalars,
)
from pullback.ir.kernels.axes import accesses, sizes_in
from pullback.ir.kernels.indexing import extent, temporary, volume
from pullback.ir.kernels.scalars import Conditions
from pullback.ir.sizes import Name

_TASKS_PER_THREAD = 4
_ROWS_FOR_PACKING = 192
# Each takes the micro-kernel a few instructions a turn.
_MOST_REGIONS = 8
# An epilogue that runs on the registers is spelled out for each of them, and has few to spare.
_LIGHT_OPERATIONS = 7
_LIGHT_FUNCTIONS = frozenset(
    {"add", "subtract", "multiply", "fma", "relu", "maximum", "minimum", "select"}
    | {"less", "less_equal"}
)


def schedule_contraction(kernel: Contraction, context: Context) -> list[ScheduledKernel]:
    kernel = _coalesced(kernel)
    sides = (kernel.left, kernel.right)
    choices = (r for pair in (sides, sides[::-1]) for r in possible_roles(kernel, *pair, context))
    return _scheduled(kernel, [Model(roles, context) for roles in choices])


def serial_contraction(kernel: Contraction, context: Context) -> ScheduledKernel:
    """As a single task, whose vectors come from the right operand."""
    kernel = _coalesced(kernel)
    choices = possible_roles(kernel, kernel.left, kernel.right, context)
    (scheduled,) = _scheduled(kernel, [Model(roles, context, is_shared=False) for roles in choices])
    body = scheduled.body
    for axis in reversed(scheduled.grid):
        body = (Loop(axis, body),)
    return dataclasses.replace(scheduled, grid=(), body=body)


def _scheduled(kernel: Contraction, models: Sequence[Model]) -> list[ScheduledKernel]:
    model, *rest = sorted(models, key=Model.rough_cycles)
    blocking = model.best()
    for other in rest:
        if (
            other.rough_cycles() < blocking.cycles
            and (found := other.best()).cycles < blocking.cycles
        ):
            model, blocking = other, found
    return _Schedule(kernel, model.roles, blocking, model.context).kernels()


def _coalesced(kernel: Contraction) -> Contraction:
    """Merge axes that everything walks as one, such as the pixels of a 1×1 convolution."""
    everything = sizes_in(kernel) + [index for _, index in kernel.positions]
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


class _Schedule:
    def __init__(
        self, kernel: Contraction, roles: Roles, blocking: Blocking, context: Context
    ) -> None:
        self.kernel, self.roles, self.blocking, self.context = kernel, roles, blocking, context
        self.dtype = kernel.left.value.dtype
        self.blocks = {axis: shares.cut(axis, n) for axis, n in blocking.lengths.items()}
        # Lanes go innermost. The rest keeps the result's order, so the epilogue walks whole rows.
        self.order = [*(c.name for c in roles.result if c.name != roles.column), roles.column]
        self.is_ragged = extent(roles.column) % blocking.width != 0
        self.packed = dict(self._packed())
        depth_blocks = ax.outer_axes(self.blocks, roles.depth)
        self.part = Name("%part", blocking.parts if depth_blocks else 1)
        self.steps = shares.Share("%step", depth_blocks, self.part)
        row_blocks = ax.outer_axes(self.blocks, roles.rows)
        self.longest_share = self._longest_share(volume(row_blocks))
        dealt = row_blocks if self.longest_share > 1 else ()
        share = Name("%share", self._share_count(volume(dealt)))
        self.slots = shares.Share("%slot", dealt, share)
        self.row_tasks = (share,) if dealt else row_blocks

    def _longest_share(self, blocks: Size) -> int:
        """Where one task typically takes all the rows, it has room for a larger batch."""
        share = self.blocking.share
        if (
            isinstance(blocks, int)
            or self.context.size(blocks) > share
            or "vectors" not in self.packed
        ):
            return share
        return max(
            share, _ROWS_FOR_PACKING // math.prod(self.blocking.lengths[a] for a in self.roles.rows)
        )

    def _share_count(self, blocks: Size) -> Size:
        """More threads get shorter shares of the rows, which changes no sum."""
        blocking = self.blocking
        fewest = sizes.ceil_divide(blocks, self.longest_share)
        if blocking.tasks is None:
            return fewest
        wanted = sizes.ceil_divide(_TASKS_PER_THREAD * (THREADS - 1), blocking.tasks)
        return sizes.minimum(fewest * sizes.maximum(wanted, 1), blocks)

    def kernels(self) -> list[ScheduledKernel]:
        roles, blocking, blocks = self.roles, self.blocking, self.blocks
        stores, after = self.kernel.stores, []
        if extent(self.part) != 1:
            stores, total = self._in_parts(self.part)
            after = schedule_map_reduce(total, self.context)
        sums = None if self._is_light(stores) else self._sums()
        first = roles.others
        own = [axis for axis in self.order if axis not in roles.broadcast.axes]
        rows, columns, depth = map(self.context.volume, (roles.rows, own, roles.depth))
        if columns * depth < rows * (columns + depth):
            # Each thread starts on a range of the grid. Unless the vectors outweigh all else,
            # that should be some rows of all panels, as in the neighbouring kernels.
            first = tuple(axis for axis in first if axis in roles.broadcast.axes)
        last = [*(axis for axis in roles.others if axis not in first), roles.column]
        grid = (
            self.part,
            *ax.outer_axes(blocks, first),
            *self.row_tasks,
            *ax.outer_axes(blocks, last),
        )
        lengths = "×".join(
            str(sizes.product(blocking.lengths[axis] for axis in axes))
            for axes in ((*roles.others, *roles.rows), (roles.column,), roles.depth)
        )
        summary = (
            f"blocks of {lengths} (rows, columns, depth), {blocking.share} to a task, "
            f"tiles of {blocking.tile_rows}×{blocking.tile_vectors} vectors of {blocking.lanes} "
            f"lanes, packing {' and '.join(self.packed) or 'nothing'}"
        )
        scheduled = ScheduledKernel(
            tuple(axis for axis in grid if extent(axis) != 1),
            self._task(stores, sums),
            summary,
            tuple(x.buffer for x in (*self.packed.values(), sums) if x is not None),
            reads_padding=self.is_ragged and not roles.has_panels,
        )
        return [scheduled, *after]

    def _task(self, stores: Sequence[Store], sums: Load | None) -> tuple[Statement, ...]:
        roles, blocks, steps, context = self.roles, self.blocks, self.steps, self.context
        whole = MapReduce((), tuple(map(_spelled_out, stores)))
        epilogue = whole.reindexed(ax.inner_axes(blocks, self.order), ax.within(blocks))
        into, is_adding = epilogue.stores[0], stores[0].combine is not None
        if sums is not None:
            into, is_adding = Store(sums.buffer, sums.index, scalars.Product(self.dtype)), False
        factors = (
            self.packed[name].value if name in self.packed else side.in_place(blocks)
            for name, side in (("broadcast", roles.broadcast), ("vectors", roles.vectors))
        )
        multiply = micro_kernel(
            scalars.apply("multiply", *factors),
            into if is_adding else self._continuing(into),
            roles,
            self.blocking,
            blocks,
            steps.is_real,
            self._needed_soon(whole, is_direct=sums is None) if context.config.prefetches else [],
            self.context.machine,
        )
        scalars_first, vectors_first = (
            [self.packed[name].fill] if name in self.packed else []
            for name in ("broadcast", "vectors")
        )
        if not vectors_first:
            multiply = streaming(multiply, roles.vectors.value, context)
        has_terms = scalars.conditions([steps.is_real - 1])
        block = (*_if(has_terms, *scalars_first), multiply)
        if sums is not None:
            block += _if(
                steps.is_last, tiles.nest(epilogue.rewritten(scalars.product_as(sums)), context)
            )
        return steps.loop(*_if(has_terms, *vectors_first), *self.slots.loop(*block))

    def _packed(self) -> Iterator[tuple[str, operands.Packed]]:
        roles, width = self.roles, self.blocking.width
        where = self.blocks, self.blocking.lengths, self.context
        if not roles.reads_in_place:
            order = list(roles.broadcast.coordinates)
            if roles.packed_along:
                order.sort(key=lambda c: c.name in roles.depth)
            yield "broadcast", operands.pack("broadcast", roles.broadcast, order, *where)
        if not roles.lies_in_panels(width):
            order = sorted(roles.vectors.coordinates, key=lambda c: roles.column in c.steps)
            panel = width if roles.has_panels else None
            yield "vectors", operands.pack("vectors", roles.vectors, order, *where, panel)

    def _is_light(self, stores: Sequence[Store]) -> bool:
        """Whether register tiles can go straight to memory, through the epilogue."""
        store, *others = stores
        column, epilogue = self.roles.column, MapReduce((), (store,))
        if others or store.when or self.is_ragged or store.buffer.dtype != self.dtype:
            return False
        if sizes.slope(store.index, column) != 1 or any(map(scalars.data_in, sizes_in(epilogue))):
            return False
        parts = scalars.subexpressions([store.value])
        functions = [x.function for x in parts if isinstance(x, scalars.Apply)]
        if self.steps.axes:
            # Between steps, the buffer has to hold the sums so far.
            return isinstance(store.value, scalars.Product)
        return (
            len(functions) <= _LIGHT_OPERATIONS
            and _LIGHT_FUNCTIONS.issuperset(functions)
            and all(sizes.slope(x.index, column) in (0, 1) and not x.when for x in epilogue.loads)
        )

    def _sums(self) -> Load:
        """In scratch memory. Between steps in depth, each of a task's blocks keeps its own."""
        lengths = [self.blocking.lengths[axis] for axis in self.order]
        pitches, count = operands.dense_pitches(lengths, self.dtype)
        offsets = (self.blocks[a].offset * x for a, x in zip(self.order, pitches, strict=True))
        slot, slots = (self.slots.number, self.longest_share) if self.steps.axes else (0, 1)
        index = slot * count + sizes.total(offsets)
        return Load(Buffer("sums", self.dtype, slots * count), index, ())

    def _continuing(self, into: Store) -> Store:
        """Each step in depth but the first adds to what is there."""
        if self.steps.number == 0:
            return into
        is_later = scalars.holds(scalars.conditions([self.steps.number - 1]))
        held, zero = Load(into.buffer, into.index, ()), scalars.literal(0, self.dtype)
        total = scalars.apply("add", scalars.apply("select", is_later, held, zero), into.value)
        return Store(into.buffer, into.index, total)

    def _needed_soon(self, epilogue: MapReduce, is_direct: bool) -> list[Region]:
        """The next block of each operand, and what the next epilogue touches."""
        roles, lengths, context = self.roles, self.blocking.lengths, self.context
        here = {axis: block.origin for axis, block in self.blocks.items()}
        loops = [*roles.others, *roles.rows, roles.column, *roles.depth]
        if self.slots.number != 0:
            loops += roles.rows

        def following(axes: Collection[Name]) -> dict[Name, Size]:
            moving = [axis for axis in loops if axis in axes and self.blocks[axis].outer]
            return here | {axis: here[axis] + lengths[axis] for axis in moving[-1:]}

        def next_block(side: operands.Side) -> Iterator[Region]:
            if (origins := following(side.axes)) != here:
                starts = {c.name: c.at(origins) for c in side.coordinates}
                reaches = {c.name: c.reach(lengths) for c in side.coordinates}
                loads = scalars.loads_in([side.value])
                yield from filter(None, (region_of(x, starts, reaches, context) for x in loads))

        origins, when = (following(self.order), ()) if is_direct else (here, self.steps.is_last)
        results = filter(
            None, (region_of(x, origins, lengths, context) for x in accesses(epilogue))
        )
        call = self.slots.number, self.blocking.share
        regions = [
            *next_block(roles.broadcast),
            *(dataclasses.replace(x, call=call) for x in next_block(roles.vectors)),
            *(dataclasses.replace(x, when=when) for x in results),
        ]
        return list(dict.fromkeys(regions))[:_MOST_REGIONS]

    def _in_parts(self, part: Name) -> tuple[tuple[Store, ...], MapReduce]:
        """Stores that set each part's sums aside, and the kernel that finishes from there."""
        partial = temporary("parts", self.dtype, [part, *self.order])
        terms: list[Scalar] = [
            Load(partial.buffer, sizes.substitute(partial.index, {part: i}), ())
            for i in range(self.blocking.parts)
        ]
        while len(terms) > 1:
            terms = [scalars.apply("add", *terms[i : i + 2]) for i in range(0, len(terms), 2)]
        whole = MapReduce(self.kernel.axes, tuple(map(_spelled_out, self.kernel.stores)))
        total = whole.rewritten(scalars.product_as(terms[0]))
        return (Store(partial.buffer, partial.index, scalars.Product(self.dtype)),), total


def _spelled_out(store: Store) -> Store:
    """A store that adds to its buffer, as one that reads it first."""
    if store.combine is None:
        return store
    total = scalars.apply(store.combine, Load(store.buffer, store.index, ()), store.value)
    return Store(store.buffer, store.index, total)


def _if(when: Conditions, *body: Statement) -> tuple[Statement, ...]:
    return (Branch(when, body),) if when and body else body
