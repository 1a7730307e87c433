"""Moving a tile between global and shared memory, through a load hook or an epilogue.

Neighbouring threads take neighbouring *runs* of a row. A run is as long as one instruction can move
where that is provably contiguous and aligned, and otherwise one element. A plain load is copied
asynchronously. Any other hook's loads wait in registers while the block does other work:

    start:  x = w[8*i : 8*i + 8] if mask else 0
    finish: tile[row, 8*i : 8*i + 8] = hook(x)
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule import grid
from pullback.backends.gpu.schedule.products import stored_as
from pullback.backends.gpu.schedule.tiles import Tile
from pullback.backends.gpu.threads import (
    CHUNK,
    Body,
    Instruction,
    Loop,
    Registers,
    Statement,
    assign,
    at,
    unrolled,
)
from pullback.ir import DType, Size, sizes
from pullback.ir.graph import postorder
from pullback.ir.kernels import Load, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent, volume
from pullback.ir.sizes import Name

# What a thread can hold of one tile without spilling. Each load also keeps an address and a mask.
_MOST_REGISTERS, _ADDRESS_REGISTERS = 40, 2
_LARGEST_UNROLLED = 512


class Run:
    """The last of some axes, cut into runs of `length`. So are `values` and `stores`."""

    def __init__(
        self,
        axes: Sequence[Name],
        dtype: DType,
        values: Sequence[Scalar],
        stores: Sequence[Store],
        context: Context,
    ) -> None:
        self._context = context
        roots = [*values, *(store.value for store in stores)]
        moving = [x for x in _outermost_loads(roots) if axes and axes[-1] in x.names]
        accesses: list[Load | Store] = [*moving, *stores]
        longest = CHUNK // max([dtype.itemsize, *(x.buffer.dtype.itemsize for x in accesses)])
        largest = sorted(moving, key=lambda load: -context.size(load.buffer.count))[:1]
        self.length, self.element, self.axes = 1, Name("%element", 1), tuple(axes)
        self.values, self.stores = list(values), list(stores)
        if not (axes and context.gpu.mmas and extent(axes[-1]) % longest == 0):
            return
        element = Name("%element", longest)
        runs = Name(f"{axes[-1].text}r", extent(axes[-1]) // longest)
        split = _Split(axes[-1], runs, element)
        written = [store.rewritten(split) for store in stores]
        decisive: Sequence[Scalar | Store] = written or [split.scalar(x) for x in largest]
        if all(self._is_one_access(x, element) for x in decisive):
            self.length, self.element, self.axes = longest, element, (*axes[:-1], runs)
            self.values, self.stores = list(map(split.scalar, values)), written

    def is_wide(self, access: Load) -> bool:
        return self.length > 1 and self._is_one_access(access, self.element)

    @property
    def is_chunk(self) -> bool:
        """Whether its one value is 16 bytes of memory, as they are."""
        (value,) = self.values
        is_plain = isinstance(value, Load) and self.is_wide(value)
        return is_plain and self.length * value.dtype.itemsize == CHUNK

    def start_of(self, access: Load | Store) -> Load:
        return Load(access.buffer, access.index - self.element.size, ())

    def _is_one_access(self, access: Scalar | Store, element: Name) -> bool:
        return (
            isinstance(access, Load | Store)
            and not (isinstance(access, Store) and access.combine)
            and access.buffer not in self._context.unaligned
            and sizes.slope(access.index, element) == 1
            and (access.index - element.size) % extent(element) == 0
            and not any(element in sizes.names_in(condition) for condition in access.when)
        )


class _Split(scalars.Substitution):
    """A mask that changes only between runs loses the element: c ≥ 0 where c // length ≥ 0."""

    def __init__(self, axis: Name, runs: Name, element: Name) -> None:
        super().__init__({axis: runs.size * extent(element) + element.size})
        self._element = element

    def conditions(self, old: scalars.Conditions) -> scalars.Conditions:
        def coarse(condition: Size) -> Size:
            quotient = condition // extent(self._element)
            is_freed = self._element in sizes.names_in(condition) - sizes.names_in(quotient)
            return quotient if is_freed else condition

        return scalars.conditions(map(coarse, super().conditions(old)))


class _Sweep:
    """A block's walk over the runs of a tile. A thread takes a batch of turns at a time."""

    def __init__(self, tile: Tile, row_axes: Sequence[Name], run: Run, context: Context) -> None:
        self.tile, self.row_axes, self.run = tile, row_axes, run
        roots = [*run.values, *(store.value for store in run.stores)]
        loads, per_row = _outermost_loads(roots), tile.columns // run.length
        turns = -(-tile.rows * per_row // context.threads)
        most = min(
            _MOST_REGISTERS / max(sum(map(self._registers, loads)), 1),
            _LARGEST_UNROLLED / (run.length * grid.weight(roots)),
        )
        together = max(n for n in range(1, turns + 1) if turns % n == 0 and n <= max(most, 1))
        self.batch, self.turn = Name("%batch", turns // together), Name("%turn", together)
        turn = self.batch.size * together + self.turn.size
        # As names, the thread's digits have bounds, which spare masks and signed divisions.
        width = math.gcd(per_row, context.threads)
        y, x = Name("%y", context.threads // width), Name("%x", width)
        slot = turn * context.threads + y.size * width + x.size
        self.row, self.number = slot // per_row, slot % per_row
        self._thread = threads.digits([y, x], context.thread)
        self._held = {x: self._place(f"{tile.name}_{i}", x) for i, x in enumerate(loads)}
        self.fetched = scalars.Replacement(dict(self._held.items()))
        """Rewrites a value to read what `fetch` has loaded."""

    def each(self, *body: Statement) -> Loop:
        is_held = [self.tile.rows - 1 - self.row]
        return unrolled(self.turn, self._thread, threads.when(is_held, *body))

    def inside(self, row: Size, column: Size, *body: Statement) -> Statement:
        """`body` at this turn's run if it exists, given the corner of the tile."""
        return at(self.row_axes, row + self.row, at(self.run.axes, self.run_number(column), *body))

    def nearest(self, row: Size, column: Size, *body: Statement) -> Body:
        """`body` at this turn's run or, past an edge, at the last one. That takes no branch."""
        rows = threads.clamped("%last_row", self.row_axes, row + self.row)
        return *rows, *threads.clamped("%last_run", self.run.axes, self.run_number(column)), *body

    def run_number(self, column: Size) -> Size:
        assert column % self.run.length == 0
        return column // self.run.length + self.number

    def in_tile(self, stage: Size = 0) -> Load:
        return self.tile.stage(stage).at(self.row, self.number * self.run.length)

    def fetch(self) -> list[Statement]:
        run, body = self.run, list[Statement]()
        for load, held in self._held.items():
            if run.is_wide(load):
                zero = assign(held.buffer, held.index, scalars.literal(0, load.dtype))
                move = threads.copy(run.start_of(held), run.start_of(load), run.length)
                body += [unrolled(run.element, zero), threads.when(load.when, move)]
            else:
                read = assign(held.buffer, held.index, load)
                body.append(unrolled(run.element, read) if run.element in load.names else read)
        return body

    def _registers(self, load: Load) -> float:
        if self.run.is_wide(load):
            return self.run.length * load.dtype.itemsize / 4 + _ADDRESS_REGISTERS
        return (self.run.length if self.run.element in load.names else 1) * (1 + _ADDRESS_REGISTERS)

    def _place(self, name: str, load: Load) -> Load:
        run, turn = self.run, self.turn
        if run.element not in load.names:
            return Load(Registers(name, load.dtype, extent(turn)), turn.size, ())
        held = Registers(name, load.dtype, extent(turn) * run.length)
        return Load(held, turn.size * run.length + run.element.size, ())


class Feed:
    """Fills a tile with a value over some axes, and with zeros past their ends.

    After `start` and `finish`, the tile is ready once `commit`, `wait` and a barrier have followed.
    The corner's column must be a multiple of a chunk.
    """

    def __init__(
        self,
        tile: Tile,
        value: Scalar,
        row_axes: Sequence[Name],
        column_axes: Sequence[Name],
        context: Context,
    ) -> None:
        self.tile, self._run = tile, reading(value, tile.dtype, column_axes, context)
        self.is_async = self._run.is_chunk
        self._sweep = _Sweep(tile, row_axes, self._run, context)

    def start(self, row: Size, column: Size, stage: Size = 0, when: Sequence[Size] = ()) -> Body:
        """An asynchronous copy reads nothing but where `when` holds."""
        sweep, (load,) = self._sweep, self._run.values
        if not self.is_async:
            return (self._once(self._fetch(row, column)),) if extent(sweep.batch) == 1 else ()
        assert isinstance(load, Load)
        points = (sweep.row_axes, row + sweep.row), (self._run.axes, sweep.run_number(column))
        inside = (volume(axes) - 1 - point for axes, point in points)
        exists = scalars.holds(scalars.conditions([*when, *load.when, *inside]))
        places = sweep.in_tile(stage), self._run.start_of(load)
        copy = sweep.nearest(row, column, Instruction("copy_async", places, (exists,)))
        return (unrolled(sweep.batch, sweep.each(*copy)),)

    def finish(self, row: Size, column: Size, stage: Size = 0) -> Body:
        if self.is_async:
            return ()
        sweep, run, dtype = self._sweep, self._run, self.tile.dtype
        ready = Registers(f"{self.tile.name}_ready", dtype, run.length)

        def fill(value: Scalar) -> Loop:
            return unrolled(run.element, assign(ready, run.element.size, value))

        stash = sweep.each(
            fill(scalars.literal(0, dtype)),
            sweep.inside(row, column, fill(sweep.fetched.scalar(run.values[0]))),
            threads.copy(sweep.in_tile(stage), Load(ready, 0, ()), run.length),
        )
        if extent(sweep.batch) == 1:
            return (self._once(stash),)
        return (Loop(sweep.batch, (self._fetch(row, column), stash)),)

    def _fetch(self, row: Size, column: Size) -> Statement:
        sweep = self._sweep
        has_any = [volume(axes) - 1 for axes in (sweep.row_axes, self._run.axes)]
        return threads.when(has_any, sweep.each(*sweep.nearest(row, column, *sweep.fetch())))

    def _once(self, statement: Statement) -> Loop:
        return unrolled(self._sweep.batch, statement)


def reading(value: Scalar, dtype: DType, axes: Sequence[Name], context: Context) -> Run:
    """How a `Feed` with these columns would read the value."""
    value = scalars.Rewriter(on_scalar=_as_masked_load).scalar(stored_as(value, dtype))
    return Run(axes, dtype, [value], [], context)


def drain(
    tile: Tile,
    stores: Sequence[Store],
    row_axes: Sequence[Name],
    column_axes: Sequence[Name],
    corner: tuple[Size, Size],
    context: Context,
) -> Loop:
    """Run an epilogue on the products in a tile."""
    run = Run(column_axes, tile.dtype, [], stores, context)
    sweep, element = _Sweep(tile, row_axes, run, context), run.element.size
    products = Registers("products", tile.dtype, run.length)
    product = scalars.Replacement({scalars.Product(tile.dtype): Load(products, element, ())})
    finished = [
        dataclasses.replace(x, value=sweep.fetched.scalar(x.value)).rewritten(product)
        for x in run.stores
    ]
    moves = []
    if run.length > 1:
        for i, store in enumerate(finished):
            ready = Registers(f"results_{i}", store.buffer.dtype, run.length)
            move = threads.copy(run.start_of(store), Load(ready, 0, ()), run.length)
            moves.append(threads.when(store.when, move))
            finished[i] = Store(ready, element, store.value)
    read = threads.copy(Load(products, 0, ()), sweep.in_tile(), run.length)
    compute = unrolled(run.element, threads.Assign(tuple(finished)))
    write = sweep.each(read, sweep.inside(*corner, compute, *moves))
    return Loop(sweep.batch, (sweep.each(sweep.inside(*corner, *sweep.fetch())), write))


def commit(context: Context) -> Body:
    """Close the group of the copies that this thread has started, even an empty one."""
    return (Instruction("commit_copies"),) if context.gpu.mmas else ()


def wait(context: Context, pending: int = 0) -> Body:
    """For all of this thread's groups but the latest `pending`."""
    return (Instruction(f"wait_for_copies<{pending}>"),) if context.gpu.mmas else ()


def _outermost_loads(roots: Sequence[Scalar]) -> list[Load]:
    """Those that are not only part of an index."""
    return [x for x in postorder(roots, lambda x: x.operands) if isinstance(x, Load)]


def _as_masked_load(value: Scalar) -> Scalar:
    match value:
        case scalars.Apply("select", (scalars.Holds(when), Load() as load, other)):
            if other is scalars.literal(0, load.dtype):
                return scalars.load(load.buffer, load.index, scalars.conditions(when + load.when))
    return value
