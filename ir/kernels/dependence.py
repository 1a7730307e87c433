"""Which steps must keep their order, for the passes that merge, move or repeat them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

from pullback.ir.kernels.plan import Guard
from pullback.ir.kernels.scalars import Buffer
from pullback.ir.lazy import cached_property


class Accessing(Protocol):
    """A kernel, a guard, or a backend's group of them."""

    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]: ...


class Dependences:
    """Steps go by their positions. Two keep their order if one writes what the other touches.

    The caller sees the `external` buffers even if a guard ends the stage, so a write to them that
    is behind a guard stays there.
    """

    def __init__(self, steps: Sequence[Accessing], external: Collection[Buffer]) -> None:
        self.touched = [list(dict.fromkeys([*step.reads, *step.writes])) for step in steps]
        self.users: dict[Buffer, list[int]] = defaultdict(list)
        self.readers: dict[Buffer, list[int]] = defaultdict(list)
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        self.predecessors: list[set[int]] = []
        guards: list[int] = []
        for position, step in enumerate(steps):
            earlier = {i for buffer in step.reads for i in self.writers[buffer]}
            earlier.update(i for buffer in step.writes for i in self.users[buffer])
            if isinstance(step, Guard):
                earlier.update(i for buffer in step.reports for i in self.writers[buffer])
                guards.append(position)
            elif any(buffer in external for buffer in step.writes):
                earlier.update(guards)
            self.predecessors.append(earlier)
            for buffer in self.touched[position]:
                self.users[buffer].append(position)
            for buffer in step.reads:
                self.readers[buffer].append(position)
            for buffer in step.writes:
                self.writers[buffer].append(position)

    def ancestry(self, positions: Iterable[int]) -> int:
        """Those steps and all that must run before any of them, as a set of bits."""
        return _union(self._ancestors[position] for position in positions)

    def between(self, positions: Collection[int]) -> set[int]:
        """Those steps, and all that must run after one of them and before another."""
        chosen, needed = _union(1 << i for i in positions), self.ancestry(positions)
        span = range(min(positions), max(positions) + 1)
        return {i for i in span if needed >> i & 1 and self._ancestors[i] & chosen}

    @cached_property
    def _ancestors(self) -> list[int]:
        found: list[int] = []
        for position, earlier in enumerate(self.predecessors):
            found.append(_union(found[i] for i in earlier) | 1 << position)
        return found


def _union(sets: Iterable[int]) -> int:
    bits = 0
    for members in sets:
        bits |= members
    return bits
