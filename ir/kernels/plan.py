"""The kernel plan: a stage as a list of kernels from a few families, over flat buffers.

A kernel's axes are `Name`s with extents. No two points of a kernel depend on each other, except
through the sums or the order that its family states, so a backend may arrange and split the loops
as it likes. At each point, all loads come before all stores.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias

from pullback.ir import sizes
from pullback.ir.kernels.calls import LibraryCall
from pullback.ir.kernels.indexing import axes_in
from pullback.ir.kernels.repeats import Repeat
from pullback.ir.kernels.scalars import (
    Buffer,
    Conditions,
    Literal,
    Load,
    Rewriter,
    Scalar,
    Substitution,
    data_in,
    identity,
    loads_in,
)
from pullback.ir.kernels.strips import Strips
from pullback.ir.kernels.walks import Score, Total
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name, Size
from pullback.ir.stage import DEFAULTS, Options
from pullback.ir.types import Array


@dataclass(frozen=True)
class Store:
    buffer: Buffer
    index: Size
    value: Scalar
    combine: str | None = None
    """The function, `add` or `maximum`, that joins the values of all points with this index."""
    when: Conditions = ()

    @property
    def roots(self) -> list[Scalar]:
        return [self.value, *(v for index in (self.index, *self.when) for v in data_in(index))]

    @property
    def identity(self) -> Literal:
        return identity(self.combine, self.buffer.dtype)

    def rewritten(self, rewriter: Rewriter) -> Store:
        index, value = rewriter.size(self.index), rewriter.scalar(self.value)
        return Store(self.buffer, index, value, self.combine, rewriter.conditions(self.when))


@dataclass(frozen=True)
class Loops:
    """What the families share: stores at every point of some axes."""

    axes: tuple[Name, ...]
    stores: tuple[Store, ...]
    origin: str = dataclasses.field(default="", kw_only=True, repr=False, compare=False)
    """That of the first node that it computes."""
    phase: int = dataclasses.field(default=0, kw_only=True, repr=False, compare=False)
    """It is of no use before the kernels of earlier phases have run, and would only take memory."""

    @property
    def roots(self) -> list[Scalar]:
        return [root for store in self.stores for root in store.roots]

    @cached_property
    def loads(self) -> list[Load]:
        return loads_in(self.roots)

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.buffer for load in self.loads))

    @cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.reads, *self.writes]))

    @property
    def is_indexed_by_data(self) -> bool:
        return any(data_in(x.index) for x in self.stores) or any(
            data_in(x.index) for x in self.loads
        )

    def rewritten(self, rewriter: Rewriter) -> Self:
        stores = tuple(store.rewritten(rewriter) for store in self.stores)
        return dataclasses.replace(self, stores=stores)

    def reindexed(self, axes: Sequence[Name], values: Mapping[Name, Size]) -> Self:
        """The same work over other axes, given each old axis in terms of them."""
        return dataclasses.replace(self.rewritten(Substitution(values)), axes=tuple(axes))


@dataclass(frozen=True)
class MapReduce(Loops):
    """Pointwise work, and reductions over the axes that the combining stores' indices lack.

    All combining stores reduce the same axes, and start from their function's identity.
    """

    has_runs: bool = dataclasses.field(default=False, kw_only=True)
    """A hint that neighbouring points tend to gather the same row of the largest table."""

    @cached_property
    def reduced(self) -> tuple[Name, ...]:
        indices = [store.index for store in self.stores if store.combine]
        return tuple(a for a in self.axes if indices and a not in sizes.names_in(indices[0]))

    @property
    def kept(self) -> tuple[Name, ...]:
        return tuple(axis for axis in self.axes if axis not in self.reduced)


@dataclass(frozen=True)
class Operand:
    """One side of a contraction. Its value is the load hook: padding, scaling, layout and all."""

    value: Scalar
    positions: tuple[tuple[Name, Size], ...] = ()
    """Under a window, `value` does not use a position axis and its tap axis, but one name for
    `position * stride + tap * dilation`. A backend can then fetch each element once."""

    def is_laid_out(self, summed: Sequence[Name]) -> bool:
        """Whether it is memory that a matrix kernel can read as it lies, step by step in depth.

        That holds for a short stride, and for an odd number of cache lines, whose steps spread over
        all of the cache.
        """
        if not isinstance(self.value, Load) or self.value.when or self.positions or not summed:
            return False
        steps = [sizes.slope(self.value.index, axis) for axis in summed]
        if not all(isinstance(step, int) and step > 0 for step in steps):
            return False
        stride = min(map(int, filter(None, steps))) * self.value.dtype.itemsize
        return stride <= 256 or stride % 128 == 64

    @property
    def expanded(self) -> Scalar:
        """The value in terms of the contraction's own axes."""
        return Substitution(dict(self.positions)).scalar(self.value)

    def rewritten(self, rewriter: Rewriter) -> Operand:
        positions = tuple((name, rewriter.size(index)) for name, index in self.positions)
        return Operand(rewriter.scalar(self.value), positions)


@dataclass(frozen=True)
class Contraction(Loops):
    """Σ left · right over `summed`. The stores are the epilogue, and read the sum as `Product`.

    A backend may also write contractions of its own whose one store adds to what its buffer holds.
    """

    summed: tuple[Name, ...]
    left: Operand
    right: Operand

    @property
    def positions(self) -> tuple[tuple[Name, Size], ...]:
        """Of both operands. There are none without a window."""
        return self.left.positions + self.right.positions

    @property
    def roots(self) -> list[Scalar]:
        return [self.left.value, self.right.value, *super().roots]

    def rewritten(self, rewriter: Rewriter) -> Self:
        left, right = self.left.rewritten(rewriter), self.right.rewritten(rewriter)
        return dataclasses.replace(super().rewritten(rewriter), left=left, right=right)


@dataclass(frozen=True)
class Scatter(Loops):
    """Combines with what its buffer already holds, at indices that are data and may collide.

    A store that does not combine overwrites. Points that collide then store equal values.
    """

    colliding: tuple[Name, ...]
    """Points that differ in any other axis never share an index."""
    has_runs: bool = dataclasses.field(default=False, kw_only=True)
    """A hint that neighbours along the first colliding axis tend to add to the same row."""

    @property
    def free(self) -> tuple[Name, ...]:
        """The axes that do not collide."""
        return tuple(axis for axis in self.axes if axis not in self.colliding)

    @cached_property
    def run_key(self) -> Scalar | None:
        """With that hint, the row's number, if it alone says where and whether a point adds."""
        store, *others = self.stores
        if not self.has_runs or others or len(keys := data_in(store.index)) != 1:
            return None
        (key,) = keys
        # Any value without axes can stand for the key.
        in_one_row = Rewriter(on_scalar=lambda x: Load(store.buffer, 0, ()) if x is key else x)
        index, *when = (axes_in(in_one_row.size(x)) for x in (store.index, *store.when))
        is_plain = index.isdisjoint(self.colliding) and not any(when)
        picks = [axis for axis in self.axes if axis in key.names]
        return key if is_plain and picks and picks == [*self.colliding[:1]] else None


@dataclass(frozen=True)
class Recurrence(Scatter):
    """Its colliding points run in order, and each reads what those before it stored.

    Only a backend that `runs_tallies` meets one.
    """


@dataclass(frozen=True)
class Walk(Loops):
    """Totals along `walked`, of terms that come from products over that and the last axis.

    The stores read the totals. One that reads a vector's total also has its width for an axis.
    Only a backend whose target has `time` meets a walk.
    """

    walked: Name
    scores: tuple[Score, ...]
    totals: tuple[Total, ...]
    span: tuple[Scalar, ...] = ()
    """If given, the first walked point whose terms may count, and the one behind the last."""

    @property
    def roots(self) -> list[Scalar]:
        operands = (x for score in self.scores for x in (score.own, score.walked))
        terms = (x for total in self.totals for x in (total.term, total.vector) if x)
        return [*operands, *terms, *self.span, *super().roots]

    def rewritten(self, rewriter: Rewriter) -> Self:
        scores = tuple(score.rewritten(rewriter) for score in self.scores)
        totals = tuple(total.rewritten(rewriter) for total in self.totals)
        walk, span = super().rewritten(rewriter), tuple(map(rewriter.scalar, self.span))
        return dataclasses.replace(walk, scores=scores, totals=totals, span=span)


@dataclass(frozen=True)
class Guard:
    """Ends the stage early if any of these int64 scalars is not negative."""

    reads: list[Buffer]
    reports: Sequence[Buffer] = ()
    """What the caller then needs for its error message. These too are written before the guard."""

    @property
    def writes(self) -> list[Buffer]:
        return []

    @property
    def buffers(self) -> list[Buffer]:
        return self.reads


Kernel: TypeAlias = MapReduce | Contraction | Scatter
Step: TypeAlias = Kernel | Walk | Guard | Strips | Repeat | LibraryCall
"""The last three come only given `takes_strips`, `runs_loops` and `runs_calls`."""


@dataclass(frozen=True)
class Plan:
    arguments: tuple[Buffer, ...]
    """The caller's memory, in the order of a call's addresses."""
    constants: Mapping[Buffer, Array]
    steps: tuple[Step, ...]
    """Any other buffer that they mention is a temporary, which the backend places."""
    typical_sizes: Mapping[str, int]
    options: Options = DEFAULTS
    frozen: tuple[Buffer, ...] = ()
    """The arguments that stand for `Stage.frozen`."""

    @cached_property
    def external(self) -> frozenset[Buffer]:
        return frozenset([*self.arguments, *self.constants])

    @property
    def temporaries(self) -> list[Buffer]:
        touched = dict.fromkeys(x for step in self.steps for x in step.buffers)
        return [buffer for buffer in touched if buffer not in self.external]

    def with_steps(self, steps: Iterable[Step]) -> Plan:
        return dataclasses.replace(self, steps=tuple(steps))
