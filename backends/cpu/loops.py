"""Scheduled code: what `schedule` decides and `codegen` spells out.

Everything that runs is a `Nest`. Packing an operand, the matrix micro-kernel and an epilogue
differ only in their stores and in their tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from pullback.ir import Size
from pullback.ir.kernels import Buffer, MapReduce, Scalar
from pullback.ir.kernels.indexing import volume
from pullback.ir.kernels.scalars import Conditions, holds, loads_in
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name

THREADS = Name("%threads").size
"""How many threads share a kernel's tasks. No result may depend on it."""


@dataclass(frozen=True)
class Tile:
    """The points that one pass through the innermost loop keeps in registers."""

    lanes: Mapping[Name, int] = field(default_factory=dict)
    """The axes that share a vector, outermost first. Each count is a power of two."""
    unroll: Mapping[Name, int] = field(default_factory=dict)
    across: Name | None = None
    """An unrolled axis along which some accesses are contiguous. They are transposed."""

    @property
    def width(self) -> int:
        return math.prod(self.lanes.values())

    def count(self, axis: Name) -> int:
        return self.lanes.get(axis, 1) * self.unroll.get(axis, 1)

    def __str__(self) -> str:
        unroll = "×".join(map(str, self.unroll.values())) or "1"
        text = f"{unroll} vectors of {self.width} lanes"
        return f"{text}, transposing" if self.across else text


@dataclass(frozen=True)
class Prefetch:
    """Each tile asks for what it would touch in these buffers, `distance` further along `axis`."""

    buffers: tuple[Buffer, ...]
    axis: Name
    distance: int


@dataclass(frozen=True)
class Fetch:
    """Before each run of its innermost loop, a nest asks for a few lines that others will need."""

    buffer: Buffer
    index: Size
    """Of an element in each, in terms of `line` and of the tile's first point."""
    line: Name
    when: Conditions


@dataclass(frozen=True)
class Nest:
    """Loops over the kernel's axes in their order, the reduced ones innermost, a tile at a time."""

    kernel: MapReduce
    tile: Tile
    joins: str | None = None
    """The function that joins each store with what its buffer holds. None replaces that.

    Unrolled points store in order, so their indices may collide.
    """
    prefetch: Prefetch | None = None
    resumes: bool = False
    """Whether each sum starts from what its buffer holds, and takes its terms strictly in turn."""
    finish: Scalar | None = None
    """What is stored in place of the one sum, which it reads as `Product`."""
    fetches: tuple[Fetch, ...] = ()
    hidden: Mapping[Name, Size] = field(default_factory=dict)
    """Further names, whose values the code generator must not reason about."""
    sweeps: bool = False
    """Whether the reduced axes go outermost instead, and the sums wait in their buffers."""

    @property
    def order(self) -> list[Name]:
        return sorted(self.kernel.axes, key=lambda x: (x in self.kernel.reduced) != self.sweeps)


@dataclass(frozen=True)
class Loop:
    axis: Name
    body: tuple[Statement, ...]
    derived: Mapping[Name, Size] = field(default_factory=dict)
    """Further names for the body, computed from the axis."""


@dataclass(frozen=True)
class Runs:
    """The body, for each run of positions from `start` to `stop` at which `key` stays the same."""

    start: Size
    stop: Size
    key: Scalar
    """An integer, at the position `first`."""
    first: Name
    length: Name
    body: tuple[Statement, ...]
    when: Conditions = ()
    """Other runs are skipped."""


@dataclass(frozen=True)
class Branch:
    when: Conditions
    body: tuple[Statement, ...]


Statement: TypeAlias = Nest | Loop | Runs | Branch


@dataclass(frozen=True)
class ScheduledKernel:
    """One task for each point of the grid. Tasks are independent, and any thread may take any."""

    grid: tuple[Name, ...]
    body: tuple[Statement, ...]
    summary: str
    scratch: tuple[Buffer, ...] = ()
    """Private to the thread, and of constant size."""
    reads_padding: bool = False
    """Whether it computes with scratch memory that it has not written, and drops the results."""

    @property
    def tasks(self) -> Size:
        return volume(self.grid)

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The shared buffers that it touches."""
        touched = dict.fromkeys(_buffers_in(self.body))
        return [buffer for buffer in touched if buffer not in self.scratch]


def _buffers_in(body: tuple[Statement, ...]) -> Iterator[Buffer]:
    for statement in body:
        if isinstance(statement, Branch):
            yield from (load.buffer for load in loads_in([holds(statement.when)]))
        if isinstance(statement, Nest):
            yield from statement.kernel.buffers
            yield from (x.buffer for x in loads_in([statement.finish] if statement.finish else []))
        else:
            yield from _buffers_in(statement.body)
