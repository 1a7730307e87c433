"""A loop in the plan: the same kernels again and again, on views that move along their buffers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pullback.ir.kernels.scalars import Buffer
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import Name, Size

if TYPE_CHECKING:
    from pullback.ir.kernels.plan import Step

COUNTER = Name("%pass")
"""How many passes are done, of the loop that a view belongs to."""


@dataclass(frozen=True)
class View:
    whole: Buffer
    start: Size
    """In elements, and in terms of `COUNTER`."""

    @property
    def moves(self) -> bool:
        return not isinstance(self.start, int) and COUNTER in self.start.names


@dataclass(frozen=True, eq=False)
class Repeat:
    """Its steps run `count` times, and know nothing of the counter.

    They reach what is outside only through `views`. One that is written overlaps no other in the
    same pass. Any other buffer of theirs is a temporary, which lasts for one pass.
    """

    count: Size
    steps: tuple[Step, ...]
    views: Mapping[Buffer, View]
    phase: int = field(default=0, kw_only=True)

    @cached_property
    def reads(self) -> list[Buffer]:
        return self._wholes([x for step in self.steps for x in step.reads])

    @cached_property
    def writes(self) -> list[Buffer]:
        return self._wholes([x for step in self.steps for x in step.writes])

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([*self.reads, *self.writes]))

    def _wholes(self, touched: list[Buffer]) -> list[Buffer]:
        return list(dict.fromkeys(self.views[x].whole for x in touched if x in self.views))
