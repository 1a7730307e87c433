"""Strips: a loop over a few kernels, each of whose passes does one stretch of a shared axis."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pullback.ir.kernels.scalars import Buffer
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name, Size

if TYPE_CHECKING:
    from pullback.ir.kernels.plan import Step

# For each level of nesting, the named sizes that tell a kernel which strip it is on.
LEVELS = [(Name(f"%start{level}"), Name(f"%length{level}")) for level in range(5)]


@dataclass(frozen=True)
class Lookup:
    """A named size that each strip reads from an int64 buffer as it starts."""

    name: Name
    buffer: Buffer
    index: Size
    most: Size


@dataclass(frozen=True, eq=False)
class Strips:
    steps: tuple[Step, ...]
    level: int
    total: Size
    length: int
    """What fits one core's cache."""
    is_elastic: bool
    """Whether strips of any other length give the same bits."""
    accumulated: frozenset[Buffer]
    """Strips add to the same cells of these, and so must do that in order."""
    overlap: int
    """How many strips can be under way at once, if they wait only at those buffers."""
    private: frozenset[Buffer]
    lookups: tuple[Lookup, ...] = ()
    phase: int = field(default=0, kw_only=True)

    @cached_property
    def reads(self) -> list[Buffer]:
        inner = (b for step in self.steps for b in step.reads if b not in self.private)
        return [*(lookup.buffer for lookup in self.lookups), *inner]

    @cached_property
    def writes(self) -> list[Buffer]:
        return [b for step in self.steps for b in step.writes if b not in self.private]

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.reads, *self.writes]))
