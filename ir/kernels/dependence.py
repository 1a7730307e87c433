"""Which steps must keep their order, for the passes that merge, move or repeat them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from pullback.ir.graph import postorder
from pullback.ir.kernels.plan import Guard
from pullback.ir.kernels.scalars import Buffer
from pullback.ir.lazy import cached_property


class Accessing(Protocol):
    """A kernel, a guard, or a backend's group of them."""

    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]: ...

    @property
    def buffers(self) -> Sequence[Buffer]: ...


class Dependences:
    """Steps go by their positions. Two keep their order if one writes what the other touches.

    The caller sees the `external` buffers even if a guard ends the stage, so a write to them that
    is behind a guard stays there.
    """

    def __init__(self, steps: Sequence[Accessing], external: Collection[Buffer]) -> None:
        self._steps, self._external = steps, external
        self._guards = [i for i, step in enumerate(steps) if isinstance(step, Guard)]
        self._predecessors: dict[int, set[int]] = {}
        self.touched = [step.buffers for step in steps]
        self.users = _positions(self.touched)
        self.writers = _positions(step.writes for step in steps)

    @cached_property
    def readers(self) -> dict[Buffer, list[int]]:
        return _positions(step.reads for step in self._steps)

    def predecessors(self, position: int) -> set[int]:
        """The steps that this one directly waits for."""
        if position not in self._predecessors:
            step = self._steps[position]
            awaited = [*step.reads, *step.reports] if isinstance(step, Guard) else step.reads
            others = [i for buffer in awaited for i in self.writers[buffer]]
            others += [i for buffer in step.writes for i in self.users[buffer]]
            if any(buffer in self._external for buffer in step.writes):
                others += self._guards
            self._predecessors[position] = {i for i in others if i < position}
        return self._predecessors[position]

    def ancestry(self, positions: Collection[int]) -> set[int]:
        """Those steps, and all behind the first of them that must run before another."""
        first = min(positions)
        return set(postorder(positions, lambda i: [j for j in self.predecessors(i) if j > first]))

    def between(self, positions: Collection[int], closed: Collection[int] = ()) -> set[int]:
        """Those steps, and all that must run after one of them and before another.

        `closed` are further ones, between which alone none must run. Those are not searched again.
        """
        found = {*positions, *closed}
        first, earliest = min(found), min(positions)

        def others(position: int) -> list[int]:
            return [i for i in self.predecessors(position) if i > first and i not in found]

        for position in sorted(postorder([i for i in found if i >= earliest], others)):
            if not found.isdisjoint(self.predecessors(position)):
                found.add(position)
        return found


def _positions(steps: Iterable[Sequence[Buffer]]) -> dict[Buffer, list[int]]:
    found = defaultdict(list)
    for position, buffers in enumerate(steps):
        for buffer in buffers:
            found[buffer].append(position)
    return found
