"""Scheduled code: the program that every thread of a launch runs.

Registers and shared memory are buffers like any other, so the plan's own loads and stores serve
for a tile, an accumulator and an epilogue alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.ir import DType, Size, sizes
from pullback.ir.kernels import Buffer, Load, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent, unflatten, volume
from pullback.ir.kernels.scalars import NEVER, Conditions
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name

BLOCK, THREAD = "%block", "%thread"
CHUNK = 16
"""The most bytes that a thread moves in one instruction."""


@dataclass(frozen=True, eq=False, repr=False)
class Shared(Buffer):
    """An array of a constant length that all threads of a block see."""

    phase: int = 0
    """In CUDA, arrays of different phases share their bytes. Those of phase 0 last throughout."""


class Registers(Buffer):
    """An array of a constant length, of which each thread has its own."""


@dataclass(frozen=True)
class Define:
    """Names for the statements that follow. Each value lies within its name's extent."""

    values: Mapping[Name, Size]


@dataclass(frozen=True)
class Assign:
    """All loads, then all stores. A store that combines joins what its buffer holds."""

    stores: tuple[Store, ...]
    is_atomic: bool = False


@dataclass(frozen=True)
class Loop:
    axis: Name
    body: Body
    is_unrolled: bool = False


@dataclass(frozen=True)
class When:
    conditions: Conditions
    body: Body


@dataclass(frozen=True)
class Barrier:
    """Waits for the whole block, and makes its writes to shared memory visible."""


@dataclass(frozen=True)
class Instruction:
    """A function of the GPU's prelude, given some addresses and then some values."""

    function: str
    places: tuple[Load, ...] = ()
    """It writes at the first. Each is aligned to all the bytes that it stands for."""
    values: tuple[Scalar, ...] = ()


Statement: TypeAlias = Define | Assign | Loop | When | Barrier | Instruction
Body: TypeAlias = tuple[Statement, ...]


@dataclass(frozen=True, eq=False)
class ThreadProgram:
    """What one launch runs. Its body tells threads apart by the names `BLOCK` and `THREAD`."""

    family: str
    blocks: Size
    body: Body
    summary: str
    is_deterministic: bool | None = None
    """Unless None, it runs only in calls that ask for determinism, or only in the others."""
    starts: tuple[tuple[Buffer, Buffer], ...] = ()
    """Parameters that are views, each with the int64 scalar that is added to all its indices."""
    threads: int | None = None
    """In a block, unless they are as many as the GPU's description says."""

    @cached_property
    def stores(self) -> list[Store]:
        return [store for s in _walk(self.body) if isinstance(s, Assign) for store in s.stores]

    @cached_property
    def instructions(self) -> list[Instruction]:
        return [s for s in _walk(self.body) if isinstance(s, Instruction)]

    @cached_property
    def buffers(self) -> list[Buffer]:
        indices = (index for s in _walk(self.body) for index in _indices(s))
        roots = [value for index in indices for value in scalars.data_in(index)]
        roots += [root for store in self.stores for root in store.roots]
        roots += [root for x in self.instructions for root in (*x.places, *x.values)]
        accesses: list[Load | Store] = [*scalars.loads_in(roots), *self.stores]
        return [*dict.fromkeys(x.buffer for x in accesses), *(start for _, start in self.starts)]

    @cached_property
    def parameters(self) -> list[Buffer]:
        """The buffers that lie in global memory."""
        return [x for x in self.buffers if not isinstance(x, Shared | Registers)]

    @cached_property
    def writes(self) -> list[Buffer]:
        written = {store.buffer for store in self.stores}
        written |= {x.places[0].buffer for x in self.instructions if x.places}
        return [x for x in self.parameters if x in written]

    @cached_property
    def aligned(self) -> list[Buffer]:
        """The parameters that must start at a whole chunk."""
        addressed = {place.buffer for x in self.instructions for place in x.places}
        return [x for x in self.parameters if x in addressed]

    @cached_property
    def shared(self) -> dict[Shared, range]:
        """The bytes of shared memory that each array takes."""
        arrays = sorted((x for x in self.buffers if isinstance(x, Shared)), key=lambda x: x.phase)
        spans, ends = {}, {0: 0}
        for x in arrays:
            start, length = ends.get(x.phase, ends[0]), int(x.nbytes)
            spans[x], ends[x.phase] = range(start, start + length), start + length + -length % CHUNK
        return spans

    @property
    def shared_bytes(self) -> int:
        return max((span.stop for span in self.shared.values()), default=0)


def _indices(statement: Statement) -> Iterable[Size]:
    match statement:
        case When(conditions):
            return conditions
        case Define(values):
            return values.values()
        case Loop(axis):
            return [extent(axis)]
    return ()


def _walk(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, Loop | When):
            yield from _walk(statement.body)


def assign(buffer: Buffer, index: Size, value: Scalar, combine: str | None = None) -> Assign:
    return Assign((Store(buffer, index, value, combine),))


def when(conditions: Iterable[Size], *body: Statement) -> When:
    kept = scalars.conditions(conditions)
    return When(kept, () if kept == NEVER else body)


def unrolled(axis: Name, *body: Statement) -> Loop:
    return Loop(axis, body, is_unrolled=True)


def digits(axes: Sequence[Name], point: Size) -> Define:
    """The axes at their `point`-th point, which must exist. The last axis counts fastest."""
    return Define(dict(zip(axes, unflatten(point, list(map(extent, axes))), strict=True)))


def at(axes: Sequence[Name], point: Size, *body: Statement) -> When:
    """`body` at the `point`-th point of the axes, if they have that many."""
    return when([volume(axes) - 1 - point], digits(axes, point), *body)


def clamped(name: str, axes: Sequence[Name], point: Size) -> Body:
    """The axes at their `point`-th point, or at their last one."""
    if sizes.at_most(point, volume(axes) - 1):
        return (digits(axes, point),)
    inside = Name(name, volume(axes))
    return Define({inside: sizes.minimum(point, volume(axes) - 1)}), digits(axes, inside.size)


def copy(target: Load, source: Load, count: int) -> Statement:
    """`count` neighbours in one instruction, which only a GPU with tensor cores has for several."""
    if count == 1:
        return assign(target.buffer, target.index, source)
    return Instruction(f"copy_{count * source.dtype.itemsize}", (target, source))


def shuffle_xor(value: Scalar, mask: int) -> Scalar:
    """The value of the thread whose number differs in those bits. It comes with tensor cores."""
    return scalars.apply("shuffle_xor", value, scalars.index_value(mask), dtype=value.dtype)


def shuffle_down(value: Scalar, distance: int) -> Scalar:
    """The value of the thread that is `distance` further on. A whole warp must ask together."""
    return scalars.apply("shuffle_down", value, scalars.index_value(distance), dtype=value.dtype)


def atomic_function(combine: str | None, dtype: DType) -> str:
    return f"atomic_{combine}_{dtype}" if combine else "atomic_store"
