"""A block's product of two tiles, summed in its threads' registers: on tensor cores, or by `fma`.

Each thread holds the sums at some rows times some columns, so that code can walk them, and keep a
value for each row, without knowing who multiplies.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TypeAlias

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context, Fragment, Mma
from pullback.backends.gpu.schedule.tiles import Tile
from pullback.backends.gpu.threads import Body, Instruction, Loop, Registers, assign, unrolled
from pullback.ir import DType, Size
from pullback.ir.kernels import Load, Scalar, scalars
from pullback.ir.kernels.indexing import extent
from pullback.ir.sizes import Name
from pullback.ir.types import BFLOAT16, FLOAT16, FLOAT32, is_half, widened

Left: TypeAlias = Tile | Registers
"""A left operand lies in shared memory, or in registers as `Sums.as_left` has put it."""

# `ldmatrix` fills four registers, each from a matrix whose eight rows eight lanes point at.
_MATRICES, _LINES, _REGISTER = 4, 8, 4


def choose_mma(
    operands: Sequence[Scalar], context: Context, has_window: bool = False
) -> Mma | None:
    """The instruction that loses nothing of these float32 factors, or else TF32 if allowed."""
    if operands[0].dtype != FLOAT32:
        return None
    for dtype in BFLOAT16, FLOAT16:
        if all(_narrowed(x, dtype) for x in operands):
            return context.mma(dtype)
    options = context.options
    is_allowed = options.tf32_convolution if has_window else options.tf32_matmul
    return context.mma(FLOAT32) if is_allowed and options.precision != "exact" else None


def exact_in(value: Scalar) -> Scalar | None:
    """The 16-bit value that `value` widens, if there is one."""
    return _narrowed(value, BFLOAT16) or _narrowed(value, FLOAT16)


def stored_as(value: Scalar, dtype: DType) -> Scalar:
    if value.dtype == dtype:
        return value
    return _narrowed(value, dtype) or scalars.apply("cast", value, dtype=dtype)


def _narrowed(value: Scalar, dtype: DType) -> Scalar | None:
    match value:
        case scalars.Apply("cast", (x,)) if x.dtype == dtype:
            return x
        case scalars.Apply("select", (condition, a, b)):
            first, second = _narrowed(a, dtype), _narrowed(b, dtype)
            return first and second and scalars.apply("select", condition, first, second)
        case scalars.Literal() if value.value in (0, 1, -1):
            return scalars.literal(value.value, dtype)
    return None


def accumulators(
    name: str,
    mma: Mma | None,
    dtype: DType,
    rows: int,
    columns: int,
    context: Context,
    across: int = 1,
) -> Sums:
    """On tensor cores, `across` warps stand side by side, and each takes squares of 16×16."""
    if mma is None:
        return PlainSums(name, widened(dtype), rows, columns, context)
    return TensorSums(name, mma, rows, columns, context, across)


class Sums(ABC):
    row: Name
    """Counts this thread's own rows, as `column` does its columns."""
    column: Name
    own: Load
    """The sum at `row` and `column`."""
    position: tuple[Size, Size]
    """Where that lies in the tile."""
    _sharers: int
    """How many threads have a share of each row."""
    _share: Size
    """Which of those this one is."""
    _are_neighbours: bool

    def __init__(self, name: str, dtype: DType, rows: int, columns: int, context: Context) -> None:
        self.name, self.rows, self.columns, self._context = name, rows, columns, context
        self._operand_dtype = dtype
        self.registers = Registers(name, widened(dtype), rows * columns // context.threads)

    @abstractmethod
    def add_product(self, left: Left, right: Tile) -> Body:
        """Of a matrix of rows × terms, and one of terms × columns."""

    def each(self, *body: threads.Statement) -> Loop:
        return unrolled(self.row, unrolled(self.column, *body))

    def update(self, value: Scalar) -> Loop:
        return self.each(assign(self.registers, self.own.index, value))

    def store(self, tile: Tile, value: Scalar) -> Loop:
        place = tile.at(*self.position)
        return self.each(assign(place.buffer, place.index, stored_as(value, tile.dtype)))

    def as_left(self, name: str, value: Scalar) -> tuple[Body, Left]:
        """A value for each sum, as the left operand of a product with the same rows."""
        tile = Tile(name, self._operand_dtype, self.rows, self.columns)
        return (threads.Barrier(), self.store(tile, value), threads.Barrier()), tile

    def across_rows(self, values: Registers, combine: str) -> Body:
        """Give each thread the combination of the values that all have for the same row."""
        own = Load(values, self.row.size, ())
        if self._are_neighbours and self._context.gpu.mmas:
            distances = (1 << i for i in range(self._sharers.bit_length() - 1))
            others = (threads.shuffle_xor(own, distance) for distance in distances)
            return (unrolled(self.row, *(assign(values, own.index, x, combine) for x in others)),)
        shares = threads.Shared(f"{values}_shares", values.dtype, self._sharers * self.rows)
        first = self.position[0] * self._sharers
        parts: list[Scalar] = [Load(shares, first + i, ()) for i in range(self._sharers)]
        total = functools.reduce(functools.partial(scalars.apply, combine), parts)
        return (
            threads.Barrier(),
            unrolled(self.row, assign(shares, first + self._share, own)),
            threads.Barrier(),
            unrolled(self.row, assign(values, own.index, total)),
        )


class PlainSums(Sums):
    """The threads form a rectangle, which is repeated over the tile."""

    def __init__(self, name: str, dtype: DType, rows: int, columns: int, context: Context) -> None:
        super().__init__(name, dtype, rows, columns, context)
        width = 16 if context.threads > 64 else 8
        height = context.threads // width
        self.row, self.column = Name("%row", rows // height), Name("%column", columns // width)
        self.own = Load(self.registers, self.row.size * extent(self.column) + self.column.size, ())
        self._sharers, self._share, self._are_neighbours = width, context.thread % width, True
        y = context.thread // width
        self.position = self.row.size * height + y, self.column.size * width + self._share

    def add_product(self, left: Left, right: Tile) -> Body:
        assert isinstance(left, Tile)
        # Terms come a chunk at a time, which one instruction can read where they are neighbours.
        inner = Name("%inner", threads.CHUNK // right.dtype.itemsize)
        outer = Name("%outer", right.rows // extent(inner))
        term, (row, column) = outer.size * extent(inner) + inner.size, self.position
        reads, factors = [], []
        for axis, tile, point in (self.row, left, row), (self.column, right.T, column):
            count, first = extent(axis) * extent(inner), axis.size * extent(inner)
            held = Registers(f"{self.name}_{axis.text[1:]}s", tile.dtype, count)
            factors.append(scalars.widened(Load(held, first + inner.size, ())))
            if self._context.gpu.mmas and not tile.is_transposed:
                chunk = tile.at(point, term - inner.size)
                read = threads.copy(Load(held, first, ()), chunk, int(extent(inner)))
            else:
                read = unrolled(inner, assign(held, first + inner.size, tile.at(point, term)))
            reads.append(unrolled(axis, read))
        multiply = unrolled(inner, self.update(scalars.apply("fma", *factors, self.own)))
        return (Loop(outer, (*reads, multiply)),)


class TensorSums(Sums):
    """A warp's fragments lie side by side, and alternate with those of the warps above and below.

    So the first fragments of all warps make up the tile's first `band` rows.
    """

    def __init__(
        self, name: str, mma: Mma, rows: int, columns: int, context: Context, across: int
    ) -> None:
        super().__init__(name, mma.dtype, rows, columns, context)
        self._mma, lanes = mma, context.gpu.warp
        warp, self._lane = context.thread // lanes, context.thread % lanes
        self.band = context.threads // lanes // across * mma.rows
        self._corner = warp // across * mma.rows, warp % across * (columns // across)
        self._down = Name("%down", rows // self.band)
        self._along = Name("%along", columns // across // mma.columns)

        # A lane's elements of one fragment are a small row-major matrix.
        places = [mma.sums.at(0, i) for i in range(mma.sums.count)]
        self._width = sum(row == 0 for row, _ in places)
        self._height = mma.sums.count // self._width
        self.row = Name("%row", extent(self._down) * self._height)
        self.column = Name("%column", extent(self._along) * self._width)
        down, along = self.row.size // self._height, self.column.size // self._width
        first, next_ = self.row.size % self._height * self._width, self.column.size % self._width
        self.own = Load(self.registers, self._slot(down, along) + first + next_, ())
        self.position = (
            self._corner[0] + down * self.band + mma.sums.at(self._lane, first)[0],
            self._corner[1] + along * mma.columns + mma.sums.at(self._lane, next_)[1],
        )
        group = mma.columns // self._width
        self._sharers, self._are_neighbours = across * group, across == 1
        self._share = warp % across * group + self._lane % group

    def add_product(self, left: Left, right: Tile) -> Body:
        mma, down, along = self._mma, self._down, self._along
        term = Name("%terms", right.rows // mma.terms)
        if isinstance(left, Tile):
            first = self._corner[0] + down.size * self.band
            reads, a = self._fragments("rows", left, mma.left, down, first, term)
        else:
            reads, a = (), Load(left, (down.size * extent(term) + term.size) * mma.left.count, ())
        first = self._corner[1] + along.size * mma.columns
        more, b = self._fragments("columns", right.T, mma.right, along, first, term)
        sums = Load(self.registers, self._slot(down.size, along.size), ())
        multiply = unrolled(down, unrolled(along, Instruction(mma.function, (sums, a, b))))
        return (unrolled(term, *reads, *more, multiply),)

    def store(self, tile: Tile, value: Scalar, first_row: Size = 0) -> Loop:
        """The tile may hold only some bands, from `first_row` on."""
        if tile.is_transposed:
            return super().store(tile, value)
        element = Name("%next", self._width)
        pair = Registers(f"{tile.name}_pair", tile.dtype, self._width)
        within = scalars.Substitution({self.column: self._along.size * self._width + element.size})
        column = scalars.Substitution({element: 0}).size(within.size(self.position[1]))
        fill = assign(pair, element.size, within.scalar(stored_as(value, tile.dtype)))
        place = tile.at(self.position[0] - first_row, column)
        move = threads.copy(place, Load(pair, 0, ()), self._width)
        is_held = scalars.in_range(self.row.size // self._height * self.band - first_row, tile.rows)
        stores = unrolled(self._along, unrolled(element, fill), move)
        return unrolled(self.row, threads.when(is_held, stores))

    def as_left(self, name: str, value: Scalar) -> tuple[Body, Left]:
        if not (self._are_neighbours and self._mma.has_sums_like_left):
            return super().as_left(name, value)
        left = Registers(name, self._mma.dtype, self.registers.count)
        return (self.each(assign(left, self.own.index, stored_as(value, left.dtype))),), left

    def _slot(self, down: Size, along: Size) -> Size:
        return (down * extent(self._along) + along) * self._mma.sums.count

    def _fragments(
        self, side: str, tile: Tile, layout: Fragment, number: Name, first: Size, step: Name
    ) -> tuple[Body, Load]:
        """Read a step's fragments from a tile of points × terms. Each has its `first` point."""
        held = Registers(f"{self.name}_{side}", tile.dtype, extent(number) * layout.count)
        slot = Name("%slot", held.count)

        def place(slot: Size, lane: Size) -> tuple[Size, Size]:
            point, term = layout.at(lane, slot % layout.count)
            start = scalars.Substitution({number: slot // layout.count}).size(first)
            return start + point, step.size * self._mma.terms + term

        # `ldmatrix` can transpose only elements of 16 bits.
        if tile.is_transposed and not is_half(tile.dtype):
            digits = Name("%group", _LINES), Name("%member", _MATRICES)
            element = tile.at(*place(slot.size, digits[0].size * _MATRICES + digits[1].size))
            own = threads.digits(digits, self._lane)
            body = [unrolled(slot, own, assign(held, slot.size, element))]
        else:
            packed = _REGISTER // tile.dtype.itemsize
            turn = Name("%matrices", held.count // (packed * _MATRICES))
            point, term = place((turn.size * _MATRICES + self._lane // _LINES) * packed, 0)
            line, target = self._lane % _LINES, Load(held, turn.size * _MATRICES * packed, ())
            if tile.is_transposed:
                read = Instruction("load_transposed", (target, tile.at(point, term + line)))
            else:
                read = Instruction("load_matrices", (target, tile.at(point + line, term)))
            body = [unrolled(turn, read)]
        if tile.dtype == FLOAT32:
            rounded = scalars.apply("round_to_tf32", Load(held, slot.size, ()))
            body.append(unrolled(slot, assign(held, slot.size, rounded)))
        return tuple(body), Load(held, number.size * layout.count, ())
