"""Evaluate scalar expressions for all lanes of a vector at once.

What does not depend on the lane stays scalar. Each memory access takes the cheapest form that its
pattern allows: a broadcast, one vector, a few vectors and a shuffle, or one element at a time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from pullback.backends.cpu.lanes import Lanes, Pattern, ShortRow, Spread
from pullback.backends.tir import chacha20, functions
from pullback.backends.tir.builder import Pointer, Value, constant, integer
from pullback.backends.tir.llvm import LlvmBuilder
from pullback.ir import DType, Size, sizes
from pullback.ir.kernels import Buffer, Load, Scalar, scalars
from pullback.ir.kernels.scalars import Conditions
from pullback.ir.primitives import Const
from pullback.ir.types import BOOL, INT32, INT64, UINT64, is_half

_INT32_ROOM = 1 << 30


@dataclass(frozen=True)
class Scope:
    builder: LlvmBuilder
    pointers: Mapping[Buffer, Pointer]
    names: Mapping[str, Value]

    def naming(self, values: Mapping[sizes.Name, Value]) -> Scope:
        names = {**self.names, **{name.text: value for name, value in values.items()}}
        return Scope(self.builder, self.pointers, names)

    def hiding(self, values: Mapping[sizes.Name, Size]) -> Scope:
        """With names that LLVM cannot reason about, which also saves it much time."""
        v = Vectorizer(self)
        return self.naming({name: v.b.opaque(v.size(size)) for name, size in values.items()})


class Write(NamedTuple):
    buffer: Buffer
    at: Size
    when: Conditions
    value: Value


class Vectorizer:
    """It remembers what it has computed, so it must not outlive the block that it was made in."""

    def __init__(self, scope: Scope, lanes: Lanes | None = None) -> None:
        self.scope, self.lanes, self.b = scope, lanes or Lanes(), scope.builder
        self.known: dict[Scalar, Value] = {}
        self._starts: dict[ShortRow, Callable[[int], Value]] = {}
        self._columns: dict[ShortRow, list[Value]] = {}
        self._sizes: dict[Size, Value] = {}
        self._conditions: dict[Size, Value] = {}

    def value(self, scalar: Scalar) -> Value:
        if scalar not in self.known:
            self.known[scalar] = self._computed(scalar)
        return self.known[scalar]

    def _computed(self, scalar: Scalar) -> Value:
        match scalar:
            case scalars.Literal():
                return constant(scalar.value, scalar.dtype)
            case scalars.IndexValue(index):
                return self.size(index)
            case scalars.Holds(when):
                return self.mask(when) or integer(1, BOOL)
            case scalars.Apply("cast", (scalars.Apply("cast", (x,), half),)) if _fits(x, half):
                return self.value(x)
            case scalars.Apply("cast", (x,), dtype):
                return functions.cast(self.b, self.value(x), dtype)
            case scalars.Apply("word", (block, _)):
                words = chacha20.words(self.b, block, self.value)
                self.known.update(words)
                return words[scalar]
            case scalars.Apply(function, arguments):
                return functions.apply(self.b, function, *map(self.value, arguments))
        assert isinstance(scalar, Load)
        if (row := self.lanes.short_row(scalar)) is None:
            return functions.cast(self.b, self.load(scalar), scalar.dtype)
        if row not in self._columns:
            self._columns[row] = self._gathered_columns(row)
        element = self._columns[row][int(scalar.index - row.first.index)]
        return functions.cast(self.b, element, scalar.dtype)

    def locate(self, row: ShortRow) -> Callable[[int], Value]:
        """Where each lane's row starts.

        A masked lane has the table's first. Even an empty table has a cache line that can be read.
        """
        if row not in self._starts:
            b, mask = self.b, self.mask(row.first.when)
            dtype = INT32 if sizes.at_most(row.first.buffer.count, _INT32_ROOM) else INT64
            index = b.cast(self.size(row.first.index), dtype)
            if mask is not None:
                index = b.operation("Select", mask, index, integer(0, dtype))
            self._starts[row] = b.spilled(index)
        return self._starts[row]

    def _gathered_columns(self, row: ShortRow) -> list[Value]:
        """One load for each lane's whole row, where gathers would take one for each element."""
        b, pointer, n = self.b, self.scope.pointers[row.first.buffer], row.length
        start, mask, width = self.locate(row), self.mask(row.first.when), self.lanes.width
        vectors = []
        for first in range(n):
            rows = [b.load(pointer, b.cast(start(i), INT64), n) for i in range(first, width, n)]
            vectors.append(b.shuffle(rows, range(width)))
        columns, zero = self.transposed(vectors, n), constant(0, pointer.dtype)
        return [x if mask is None else b.operation("Select", mask, x, zero) for x in columns]

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return integer(size)
        if size not in self._sizes:
            self._sizes[size] = self._computed_size(size)
        return self._sizes[size]

    def _computed_size(self, size: sizes.Symbolic) -> Value:
        b = self.b
        if offset := size.terms.get((), 0):
            # Added last, so that unrolled accesses share the rest and differ by a displacement.
            return b.operation("Add", self.size(size - offset), integer(offset))
        if (atom := sizes.as_atom(size)) is not None:
            return self._atom(atom)
        terms = []
        for monomial, coefficient in size.terms.items():
            factors = [self.size(atom.size) for atom in monomial]
            if coefficient != 1:
                factors.append(integer(coefficient))
            terms.append(reduce(lambda x, y: b.operation("Mul", x, y), factors))
        return reduce(lambda x, y: b.operation("Add", x, y), sorted(terms, key=lambda t: t.width))

    def _atom(self, atom: sizes.Atom) -> Value:
        b = self.b
        match atom:
            case sizes.Name() if atom in self.lanes.names:
                return b.integers(self.lanes.values(atom.size), INT64)
            case sizes.Name(text):
                return self.scope.names[text]
            case sizes.Extremum(kind, left, right):
                return b.operation(kind.title(), self.size(left), self.size(right))
            case sizes.Quotient(dividend, divisor):
                x, y = self.size(dividend), self.size(sizes.maximum(divisor, 1))
                if sizes.at_most(0, dividend):
                    return b.operation("Div", x, y)
                return functions.floor_divide(b, x, y)
        assert isinstance(atom, scalars.Data)
        return b.cast(b.evaluated(self.value(atom.value)), INT64)

    def mask(self, when: Conditions) -> Value | None:
        """Where the conditions hold. None if that is everywhere."""
        b, tests, rest = self.b, [], list(when)
        for row in (c for c in when if isinstance(sizes.as_atom(c), scalars.Data)):
            # 0 ≤ row ≤ last is a single comparison without signs.
            other = next((c for c in rest if isinstance(c + row, int) and c + row >= 0), None)
            if other is not None:
                sides = (b.cast(self.size(side), UINT64) for side in (row, other + row))
                tests.append(b.operation("LE", *sides))
                rest = [c for c in rest if c not in (row, other)]
        tests = sorted([*tests, *map(self._condition, rest)], key=lambda test: test.width)
        return reduce(lambda x, y: b.operation("And", x, y), tests) if tests else None

    def _condition(self, condition: Size) -> Value:
        if condition not in self._conditions:
            b, spread = self.b, self.lanes.spread(condition)
            if spread.varying != 0 or spread.span > _INT32_ROOM:
                test = b.operation("GE", self.size(condition), integer(0))
            elif spread.span == 1:
                test = b.operation("GE", self.size(spread.base), integer(0))
            elif isinstance(base := spread.base, int):
                test = b.integers([base + offset >= 0 for offset in spread.offsets], BOOL)
            else:
                # In 32 bits, the comparison takes one vector and not two.
                near = sizes.maximum(sizes.minimum(base, _INT32_ROOM), -_INT32_ROOM)
                limits = b.integers([-offset for offset in spread.offsets], INT32)
                test = b.operation("GE", b.cast(self.size(near), INT32), limits)
            self._conditions[condition] = test
        return self._conditions[condition]

    def load(self, load: Load) -> Value:
        """What memory holds now. Unlike `value`, this reads it again each time."""
        b, pointer = self.b, self.scope.pointers[load.buffer]
        spread, mask = self.lanes.spread(load.index), self.mask(load.when)
        by_lane = mask is not None and mask.width > 1
        # Whether each condition is known already. So are the gaps between nearby elements.
        known = {
            sizes.names_in(c) <= self.lanes.names and not scalars.data_in(c) for c in load.when
        }
        is_mixed = False in known and (True in known or spread.pattern == Pattern.NEARBY)

        def vector(start: Value, allowed: Value | None) -> Value:
            if allowed is not None and by_lane and is_mixed:
                allowed = b.partly_constant(allowed)
            return b.load(pointer, start, self.lanes.width, allowed)

        match spread.pattern:
            case Pattern.UNIFORM if not by_lane:
                return b.load(pointer, self.size(spread.base), 1, mask)
            case Pattern.CONTIGUOUS:
                return vector(self.size(spread.base), mask)
            case Pattern.NEARBY if not by_lane or len(set(spread.offsets)) == self.lanes.width:
                pieces = [
                    vector(start, self._piece_mask(owners, mask, not by_lane))
                    for start, owners in self._pieces(spread)
                ]
                return b.shuffle(
                    pieces, [offset - min(spread.offsets) for offset in spread.offsets]
                )
        if mask is not None and b.has_gathers and scalars.data_in(spread.varying):
            return b.gather(
                pointer, self.size(spread.base), self.size(load.index - spread.base), mask
            )
        # Masked lanes read element 0, which is why even an empty buffer has a valid address.
        index = self.size(load.index)
        if mask is None:
            return b.load(pointer, index)
        gathered = b.load(pointer, b.operation("Select", mask, index, integer(0)))
        return b.operation("Select", mask, gathered, constant(0, pointer.dtype))

    def store_all(self, writes: Sequence[Write]) -> None:
        """Strided stores that fill each other's gaps are woven into whole vectors."""
        groups: dict[object, list[Write]] = defaultdict(list)
        for write in writes:
            moving = write.at - sizes.terms_of(write.at).get((), 0)
            groups[write.buffer, moving, write.when].append(write)
        for group in groups.values():
            if not self._woven(group):
                for write in group:
                    self.store(*write)

    def _woven(self, group: Sequence[Write]) -> bool:
        b, width, first = self.b, self.lanes.width, group[0]
        spread = self.lanes.spread(first.at)
        if spread.pattern != Pattern.NEARBY or first.when == scalars.NEVER:
            return False
        slots = [int(write.at - first.at) + offset for write in group for offset in spread.offsets]
        if sorted(slots) != list(range(min(slots), min(slots) + len(slots))):
            return False
        pointer, mask = self.scope.pointers[first.buffer], self.mask(first.when)
        values = [b.widened(b.cast(write.value, pointer.dtype), width) for write in group]
        picks = sorted(range(len(slots)), key=slots.__getitem__)
        for start in range(0, len(picks), width):
            piece = picks[start : start + width]
            allowed = self._piece_mask([pick % width for pick in piece], mask, with_gaps=False)
            at = self.size(spread.base + min(slots) + start)
            b.store(pointer, at, b.shuffle(values, piece), allowed)
        return True

    def store(self, buffer: Buffer, index: Size, when: Conditions, value: Value) -> None:
        if when == scalars.NEVER:
            return
        b, pointer = self.b, self.scope.pointers[buffer]
        spread, mask = self.lanes.spread(index), self.mask(when)
        value = b.widened(b.cast(value, pointer.dtype), self.lanes.width)
        if spread.pattern == Pattern.CONTIGUOUS and (end := self._ragged_end(when)):
            self._store_ragged(buffer, spread.base, when, end, value)
        elif self.lanes.width == 1 or spread.pattern == Pattern.CONTIGUOUS:
            b.store(pointer, self.size(spread.base), value, mask)
        elif spread.pattern == Pattern.NEARBY and len(set(spread.offsets)) == self.lanes.width:
            for start, owners in self._pieces(spread):
                piece = b.shuffle([value], [lane or 0 for lane in owners])
                b.store(pointer, start, piece, self._piece_mask(owners, mask, with_gaps=False))
        else:
            indices = self.size(index)
            for lane in range(self.lanes.width):
                b.store(
                    pointer, b.lane(indices, lane), b.lane(value, lane), mask and b.lane(mask, lane)
                )

    def _ragged_end(self, when: Conditions) -> tuple[Size, int] | None:
        """The one condition on the lane, if it ends a row; and the lanes of the row's last vector.

        Short of AVX-512, a masked store takes up to twenty times as long as a plain one.
        """
        width = self.lanes.width
        by_lane = [c for c in when if not self.lanes.names.isdisjoint(sizes.names_in(c))]
        if self.b.has_gathers or len(by_lane) != 1:
            return None
        spread = self.lanes.spread(by_lane[0])
        count = (spread.base + 1) % width
        is_end = spread.varying == 0 and spread.offsets == tuple(range(0, -width, -1))
        return (by_lane[0], count) if is_end and isinstance(count, int) else None

    def _store_ragged(
        self, buffer: Buffer, at: Size, when: Conditions, end: tuple[Size, int], value: Value
    ) -> None:
        """A whole vector, or else the last few lanes in runs of four, two and one."""
        b, width, (condition, count) = self.b, self.lanes.width, end
        last = self.lanes.spread(condition).base
        others = [c for c in when if c != condition]
        for length, tests in ((width, [last + 1 - width]), (count, [last, width - 2 - last])):
            if (here := scalars.conditions([*others, *tests])) == scalars.NEVER:
                continue
            start, mask = 0, self.mask(here)
            while start < length:
                run = 1 << (length - start).bit_length() - 1
                piece = b.shuffle([value], range(start, start + run))
                b.store(self.scope.pointers[buffer], self.size(at + start), piece, mask)
                start += run

    def _pieces(self, spread: Spread) -> Iterator[tuple[Value, list[int | None]]]:
        """Vectors that cover the elements: where each starts, and the lane that owns each slot."""
        owner = {offset: lane for lane, offset in enumerate(spread.offsets)}
        for start in range(min(owner), max(owner) + 1, self.lanes.width):
            owners = [owner.get(start + i) for i in range(self.lanes.width)]
            yield self.size(spread.base + start), owners

    def _piece_mask(
        self, owners: Sequence[int | None], mask: Value | None, with_gaps: bool
    ) -> Value | None:
        """The elements of a piece that may be touched. A load may also read those in between."""
        b = self.b
        if mask is not None and mask.width > 1:
            mask = b.shuffle([mask], [lane or 0 for lane in owners])
        owned = [lane is not None for lane in owners]
        if all(owned) or (with_gaps and owned[-1]):
            return mask
        static = b.integers(owned, BOOL)
        return static if mask is None else b.operation("And", mask, static)

    def transposed(self, rows: Sequence[Value], side: int | None = None) -> list[Value]:
        """The columns of a square block, or of each smaller one. Missing rows are arbitrary."""
        b, width = self.b, self.lanes.width
        side = side or width
        rows = [b.widened(row, width) for row in (*rows, *[rows[-1]] * (side - len(rows)))]
        # Swap ever smaller blocks across the diagonal, down to four elements …
        group = min(side, 4)
        half = side // 2
        while half >= group:
            low = [i + width - half if i & half else i for i in range(width)]
            high = [pick + half for pick in low]
            rows = [
                b.shuffle([rows[i & ~half], rows[i | half]], high if i & half else low)
                for i in range(side)
            ]
            half //= 2
        # … and finish by zipping within groups of four, which every instruction set does well.
        for _ in range(group.bit_length() - 1):
            zipped = []
            for i in range(side):
                first = i - i % group + i % group // 2
                shift = i % 2 * group // 2
                picks = [
                    j - j % group + shift + j % group // 2 + j % 2 * width for j in range(width)
                ]
                zipped.append(b.shuffle([rows[first], rows[first + group // 2]], picks))
            rows = zipped
        return rows

    def folded(self, function: str, vectors: Sequence[Value]) -> list[Value]:
        """The lanes of each vector, combined as a tree. Two halved vectors share a register."""
        b, count, run = self.b, len(vectors), vectors[0].width
        while run > 1:
            run //= 2
            if len(vectors) % 2 and len(vectors) > 1:
                vectors = [*vectors, vectors[-1]]
            halved = []
            for pair in (vectors[i : i + 2] for i in range(0, len(vectors), 2)):
                low = [i for i in range(len(pair) * pair[0].width) if not i & run]
                sides = b.shuffle(pair, low), b.shuffle(pair, [i + run for i in low])
                halved.append(functions.apply(b, function, *sides))
            vectors = halved
        return [b.lane(vector, i) for vector in vectors for i in range(vector.width)][:count]


def _fits(x: Scalar, dtype: DType) -> bool:
    """Whether it is sure to be a value of that 16-bit float, so that rounding would be idle."""
    match x:
        case _ if not is_half(dtype):
            return False
        case scalars.Literal():
            return bool(Const.of(x.value, dtype).value.item() == x.value)
        case scalars.Apply("select", (_, *sides)):
            return all(_fits(side, dtype) for side in sides)
        case scalars.Apply("relu" | "negative" | "abs", (operand,)):
            return _fits(operand, dtype)
    return scalars.narrow(x).dtype == dtype
