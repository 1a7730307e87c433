"""A sweep as nested strips.

    for each outer point that has results of its own, in parallel:
        clear the sums, such as the keys' gradient
        for each other outer point:
            copy the operands that every block reads, such as the keys
            for each block of rows:
                the members, over the block's range of columns

A shallow product's block is stored in *panels*: [panel, column, lane], with the rows in the lanes.
The large operands then only give scalars, so no product packs them, and a row's reduction needs no
shuffles. The last panel is padded, with zeros wherever its rows would be summed.

Where strips are serial, as on a GPU, only the innermost loop is left. A block then spans all outer
points, so that each of its kernels has work for the whole device.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

from pullback.compiler.lowering.blocks import passes
from pullback.compiler.lowering.blocks.ranges import Ranges
from pullback.compiler.lowering.blocks.regions import Member
from pullback.compiler.lowering.blocks.sweeps import Sweep
from pullback.compiler.lowering.fusion import fuse
from pullback.compiler.lowering.narrowing import narrowed
from pullback.compiler.lowering.squares import generous
from pullback.ir import Size, sizes
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Estimator,
    Kernel,
    Load,
    MapReduce,
    Operand,
    Plan,
    Scalar,
    Scatter,
    Step,
    Store,
    Target,
    scalars,
)
from pullback.ir.kernels.axes import accesses, replaced
from pullback.ir.kernels.indexing import axes_in, dense_index, extent, flat_index, unflatten, volume
from pullback.ir.kernels.strips import LEVELS, Lookup, Strips
from pullback.ir.sizes import Name

_PARALLEL, _SERIAL, _ROWS = 2, 3, 4
_FIRST, _COUNT = Name("%first"), Name("%columns")
# A block of panels has about this many rows. Fewer fit the cache better and follow a mask closer,
# but each block loads and stores all that is summed over the rows.
_HEIGHT = 64
# Past this depth, an operand that all rows share comes from memory, and blocks are tall.
_DEEP = 128
_TALL = 512
# A serial strip has whole tiles of a GPU's products, and rows that start on 16 bytes.
_TILE = 128
_ALIGNED = 8
# Its traffic with the operands that all rows share is at most this part of that with its block.
_OVERHEAD = 1 / 4


def loops_of(
    sweep: Sweep, ranges: Ranges | None, target: Target, estimate: Estimator
) -> list[Kernel | Strips]:
    return _Loops(sweep, ranges, target, estimate).steps()


class _Loops:
    def __init__(
        self, sweep: Sweep, ranges: Ranges | None, target: Target, estimate: Estimator
    ) -> None:
        self.sweep, self.region = sweep, sweep.region
        self.at = at = sweep.region.coordinates
        self.sinks = [member for member in sweep.members if member.store.buffer in sweep.writes]
        self.spans_outer = target.has_serial_strips
        split = {
            x for sink in self.sinks for x in sink.split if not isinstance(sink.kernel, Scatter)
        }
        looped = [x for x in at.outer if x in split or not self.spans_outer]
        self.serial = [x for x in looped if any(x in sink.summed for sink in self.sinks)]
        self.parallel = [x for x in looped if x not in self.serial]
        self.outer = _points(self.parallel, _PARALLEL) | _points(self.serial, _SERIAL)
        self.has_panels = not self.spans_outer and (bool(at.outer) or at.depth <= _DEEP)
        itemsize = sweep.members[0].store.buffer.dtype.itemsize
        self.lanes = target.panel_bytes // itemsize if self.has_panels else 1
        if self.spans_outer:
            self.height = _serial_height(sweep, target, estimate)
        else:
            self.height = _height(extent(at.row), self.lanes, _HEIGHT if self.has_panels else _TALL)
        self._choose_rows()
        self._choose_columns(ranges)
        self.blocks: dict[Buffer, Load] = {}
        """Where each square and statistic lies."""
        self.copies: dict[tuple[Scalar, Size], Load] = {}
        self.turned: set[Buffer] = set()
        self.clears: list[Kernel] = []
        self.invariant: list[Kernel] = []
        self.body: list[Kernel] = []

    def _choose_rows(self) -> None:
        total, (start, length) = extent(self.at.row), LEVELS[_ROWS]
        span = self.height if total % self.height == 0 else length.size
        self.panel = Name("%panel", sizes.ceil_divide(span, self.lanes))
        self.lane = Name("%lane", self.lanes)
        self.rows = [self.panel, self.lane] if self.has_panels else [self.panel]
        self.offset = dense_index(self.rows)
        self.row = start.size + self.offset
        self.is_real = () if total % self.lanes == 0 else (span - 1 - self.offset,)

    def _choose_columns(self, ranges: Ranges | None) -> None:
        width = extent(self.at.column)
        search = ranges and ranges.of(self.sweep, self.height, is_shared=self.spans_outer)
        self.before, found = search or ([], None)
        self.lookups: list[Lookup] = []
        self.column = Name("%c", _COUNT.size if found else width)
        self.position = self.column.size + (_FIRST.size if found else 0)
        if found:
            number = LEVELS[_ROWS][0].size // self.height
            for name, load in ((_FIRST, found.first), (_COUNT, found.count)):
                index = sizes.substitute(load.index, {**self.outer, found.block: number})
                self.lookups.append(Lookup(name, load.buffer, index, width))
        self.square, self.square_count = self._place(self.column.size, width)

    def _place(self, column: Size, width: Size) -> tuple[Size, Size]:
        """The index and the size of a block of a square, or with a width of 1 of a statistic."""
        if not self.spans_outer:
            return self._in_panels([self.column] if width != 1 else [], width)
        pitch = 1 if width == 1 else sizes.ceil_divide(width, _ALIGNED) * _ALIGNED
        inside = [x for x in self.at.outer if x not in self.outer]
        shape = [*map(extent, inside), sizes.minimum(self.height, extent(self.at.row)), pitch]
        index = [*(x.size for x in inside), self.offset, column]
        return flat_index(index, shape), sizes.product(shape)

    def _in_panels(self, axes: Sequence[Name], count: Size) -> tuple[Size, Size]:
        """The index and the size of a block that has `count` values for each row."""
        inner = dense_index(axes)
        lane = self.lane.size if self.has_panels else 0
        return (self.panel.size * count + inner) * self.lanes + lane, self.height * count

    def steps(self) -> list[Kernel | Strips]:
        for member in self.sweep.members:
            self._add(member)
        steps: list[Kernel | Strips] = [
            self._strips(self._trimmed(), _ROWS, [self.at.row], self.height)
        ]
        steps = [*self.invariant, *steps]
        if self.serial:
            steps = [self._strips(steps, _SERIAL, self.serial)]
        steps = [*self.clears, *steps]
        if self.parallel:
            steps = [self._strips(steps, _PARALLEL, self.parallel)]
        return [*self.before, *steps]

    def _trimmed(self) -> list[Kernel]:
        # Nothing joins a kernel of an earlier phase. A reduction that joined a copy could not
        # transpose in registers.
        body = [
            dataclasses.replace(x, phase=int(x.writes[0] not in self.turned)) for x in self.body
        ]
        body = narrowed(body, {*self.sweep.buffers, *(x.writes[0] for x in self.invariant)})
        if self.has_panels:
            body = passes.computed_once(body, self.square, self.square_count)
        fused = fuse(Plan(self.sweep.writes, {}, tuple(body), {})).steps
        body = passes.in_place([x for x in fused if isinstance(x, Kernel)], self.square)
        if self.spans_outer:
            return passes.with_whole_chunks(body, self.square, self.column, _ALIGNED)
        return body

    def _strips(
        self, steps: Sequence[Step], level: int, axes: Sequence[Name], length: int = 1
    ) -> Strips:
        sums = (x.store.buffer for x in self.sinks if not x.summed.isdisjoint(axes))
        written = frozenset(buffer for step in steps for buffer in step.writes)
        return Strips(
            tuple(steps),
            level,
            volume(axes),
            length,
            is_elastic=False,
            accumulated=frozenset(sums),
            overlap=1,
            private=written.difference(self.sweep.writes),
            lookups=tuple(self.lookups) if level == _ROWS else (),
        )

    def _add(self, member: Member) -> None:
        kernel, at = member.kernel, self.at
        if isinstance(kernel, Contraction) and self.has_panels:
            left, right = (self._kept_near(side) for side in (kernel.left, kernel.right))
            kernel = dataclasses.replace(kernel, left=left, right=right)
        kernel = self._in_block(kernel)
        if isinstance(kernel, Contraction) and self.has_panels:
            left, right = (self._staged(side, kernel) for side in (kernel.left, kernel.right))
            kernel = dataclasses.replace(kernel, left=left, right=right)
        (store,) = kernel.stores
        is_sum = bool(member.summed - {at.column})
        if is_sum and not isinstance(kernel, Scatter):
            self._clear(member)
        if store.buffer in self.region.addresses:
            place = self._block(store.buffer)
        elif isinstance(kernel, Scatter):
            self._emit(kernel, dataclasses.replace(store, when=(*store.when, *self.is_real)))
            return
        elif isinstance(kernel, Contraction) and not (self.has_panels and self.lane in kernel.axes):
            self._emit(kernel, dataclasses.replace(store, combine="add" if is_sum else None))
            return
        else:
            place = self._partial(store)
        value = store.value
        is_square = isinstance(kernel, MapReduce) and place.index == self.square
        if is_square or at.row in member.summed:
            value = self._real(value, store.identity)
        combine = store.combine if axes_in(place.index) != set(kernel.axes) else None
        self._emit(kernel, Store(place.buffer, place.index, value, combine))
        if store.buffer in self.sweep.writes:
            self._deliver(place, store, is_sum, kernel)

    def _emit(self, kernel: Kernel, store: Store) -> None:
        self.body.append(dataclasses.replace(kernel, stores=(store,)))

    def _in_block(self, kernel: Kernel) -> Kernel:
        at = self.at

        def from_block(x: Scalar) -> Scalar:
            return self._block(x.buffer) if isinstance(x, Load) and self.region.is_inner(x) else x

        values = {**self.outer, at.row: self.row, at.column: self.position}
        kernel = kernel.rewritten(scalars.Rewriter(on_scalar=from_block))
        kernel = kernel.rewritten(scalars.MaskedSubstitution(values, {at.row: self.is_real}))
        axes = {at.row: self.rows, at.column: [self.column]}
        for name in (*self.outer, *axes):
            kernel = replaced(kernel, name, axes.get(name, []), 0)
        return kernel.rewritten(scalars.Rewriter(on_scalar=self._turned))

    def _block(self, buffer: Buffer) -> Load:
        if buffer not in self.blocks:
            is_square = self.at.column in axes_in(self.region.addresses[buffer])
            index, count = (self.square, self.square_count) if is_square else self._place(0, 1)
            self.blocks[buffer] = Load(Buffer(f"{buffer}.block", buffer.dtype, count), index, ())
        return self.blocks[buffer]

    def _partial(self, store: Store) -> Load:
        """A place for one block's part of a result."""
        kept = sorted(axes_in(store.index) - {*self.rows}, key=str)
        count = sizes.substitute(volume(kept), {_COUNT: extent(self.at.column)})
        index = dense_index(kept)
        if self.panel in axes_in(store.index):
            index, count = self._in_panels(kept, count)
        return Load(Buffer(f"{store.buffer}.part", store.buffer.dtype, count), index, ())

    def _deliver(self, part: Load, store: Store, is_sum: bool, source: Kernel) -> None:
        when = self.is_real if self.panel in part.names else ()
        value: Scalar = part
        if is_sum:
            held = Load(store.buffer, store.index, when)
            value = scalars.apply(store.combine or "add", held, part)
        axes = tuple(axis for axis in source.axes if axis in part.names)
        stores = (Store(store.buffer, store.index, value, None, when),)
        self.body.append(MapReduce(axes, stores, origin=source.origin))

    def _clear(self, member: Member) -> None:
        store = member.store
        index = sizes.substitute(store.index, {x: self.outer[x] for x in self.parallel})
        axes = tuple(sorted(axes_in(index), key=str))
        stores = (Store(store.buffer, index, store.identity),)
        clear: Kernel = MapReduce(axes, stores, origin=member.kernel.origin)
        if self.spans_outer and member.split:
            clear = Scatter(axes, stores, tuple(x for x in axes if x in member.split))
        self.clears.append(clear)

    def _real(self, value: Scalar, otherwise: Scalar) -> Scalar:
        return scalars.apply("select", scalars.holds(self.is_real), value, otherwise)

    def _kept_near(self, operand: Operand) -> Operand:
        """A dense copy of what all blocks read, unless it lies that way."""
        value, at = operand.value, self.at
        if at.row in value.names:
            return operand
        own = _own_axes(value, at.all)
        index, count = _matrix(at.column.size, extent(at.column), own, value)
        is_plain = isinstance(value, Load) and not value.when
        if is_plain and axes_in(value.indices[0] - index) <= set(at.outer):
            return operand
        value = scalars.Substitution(self.outer).scalar(value)
        return Operand(self._copy(value, [at.column], own, index, count, self.invariant))

    def _staged(self, operand: Operand, kernel: Contraction) -> Operand:
        """An operand that has the block's rows, as a matrix kernel wants it, padded with zeros."""
        value = operand.value
        if self.panel not in value.names:
            return operand
        own, axes = _own_axes(value, {*self.rows, self.column}), list(self.rows)
        if self.column in value.names:
            if isinstance(value, Load) and value.index == self.square and self._is_clean(value):
                return operand
            index, count = self._in_panels(
                [self.column, *own], extent(self.at.column) * volume(own)
            )
            axes.append(self.column)
        elif self.panel in kernel.axes:
            index, count = self._in_panels(own, volume(own))
        else:
            index, count = _matrix(self.offset, self.height, own, value)
        value = self._real(value, scalars.literal(0, value.dtype))
        return Operand(self._copy(value, axes, own, index, count, self.body))

    def _is_clean(self, block: Load) -> bool:
        """Whether its padding is zero."""
        stores = (kernel.stores[0] for kernel in self.body if isinstance(kernel, MapReduce))
        return not self.is_real or any(x.buffer is block.buffer and not x.combine for x in stores)

    def _turned(self, x: Scalar) -> Scalar:
        """A mask or a bias that lies row by row is transposed once, in a pass of its own."""
        if not (self.has_panels and isinstance(x, Load)) or x.children:
            return x
        if axes_in(x.index) != axes_in(self.square) or sizes.slope(x.index, self.lane) == 1:
            return x
        axes = [*self.rows, self.column]
        copy = self._copy(x, axes, [], self.square, self.square_count, self.body)
        self.turned.add(copy.buffer)
        return copy

    def _copy(
        self,
        value: Scalar,
        axes: Sequence[Name],
        own: Sequence[Name],
        index: Size,
        count: Size,
        kernels: list[Kernel],
    ) -> Load:
        """Equal copies are made once, whatever their readers call their own axes."""
        common = [Name(f"%own{i}", axis.extent) for i, axis in enumerate(own)]
        renaming = scalars.Substitution({a: b.size for a, b in zip(own, common, strict=True)})
        key = renaming.scalar(value), renaming.size(index)
        if key not in self.copies:
            buffer = Buffer(f"copy{len(self.copies)}", value.dtype, count)
            self.copies[key] = Load(buffer, key[1], ())
            kernels.append(MapReduce((*axes, *common), (Store(buffer, key[1], key[0]),)))
        return Load(self.copies[key].buffer, index, ())


def _points(axes: Sequence[Name], level: int) -> dict[Name, Size]:
    """Each axis in terms of the counter of one loop over them all."""
    digits = unflatten(LEVELS[level][0].size, list(map(extent, axes)))
    return dict(zip(axes, digits, strict=True))


def _height(total: Size, lanes: int, ideal: int) -> int:
    """The rows of a block: whole panels, and evenly many."""
    if not isinstance(total, int):
        return max(ideal, lanes)
    panels = -(-total // lanes)
    return -(-panels // max(round(total / ideal), 1)) * lanes


def _serial_height(sweep: Sweep, target: Target, estimate: Estimator) -> int:
    """Enough rows to fill the cache, and to pay for passing over all that the rows share."""
    at, passes, shared = sweep.region.coordinates, 0, 0
    for kernel in (member.kernel for member in sweep.members):
        for access in accesses(kernel):
            axes = axes_in(access.index)
            if at.column in axes and at.row in axes:
                passes += 1
            elif at.column in axes:
                shared += estimate.volume(axes - at.all) * (1 + isinstance(access, Store))
    row = estimate.volume(at.outer) * generous(estimate).extent(at.column)
    fitting = target.cache_bytes // (row * sweep.members[0].store.buffer.dtype.itemsize)
    tiles = max(max(fitting, round(shared / (passes * _OVERHEAD))) // _TILE, 1)
    if not isinstance(rows := extent(at.row), int):
        return tiles * _TILE
    strips = -(-rows // (tiles * _TILE))
    return min(-(-rows // (strips * _TILE)) * _TILE, rows)


def _own_axes(value: Scalar, others: Iterable[Name]) -> list[Name]:
    return sorted({x for x in value.names if x.extent is not None}.difference(others), key=str)


def _matrix(row: Size, rows: Size, own: Sequence[Name], like: Scalar) -> tuple[Size, Size]:
    """An index and a size. Long rows get a gap, or they would crowd into a few cache sets."""
    pitch = volume(own)
    if pitch * like.dtype.itemsize % 512 == 0:
        pitch += 64 // like.dtype.itemsize
    return row * pitch + dense_index(own), rows * pitch
