"""All that a schedule may depend on besides its kernel. The thread count is not among it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from pullback.backends.cpu.machine import Machine
from pullback.ir.kernels import Estimator


@dataclass(frozen=True)
class ScheduleConfig:
    """The choices that no model settles for every kernel, and that tuning therefore varies."""

    cache_share: float = 0.6
    """How much of the level-2 cache a contraction's blocks may fill."""
    narrowing: int = 0
    """By how many vectors its register tile stays below the widest."""
    points_per_task: int = 16384
    """Enough work to dwarf the cost of claiming a task."""
    prefetches: bool = True


class Context(Estimator):
    def __init__(
        self,
        machine: Machine,
        typical_sizes: Mapping[str, int],
        config: ScheduleConfig | None = None,
    ) -> None:
        super().__init__(typical_sizes)
        self.machine, self.config = machine, config or ScheduleConfig()

    def assuming(self, typical_sizes: Mapping[str, int]) -> Context:
        """With further named sizes."""
        return Context(self.machine, {**self.typical_sizes, **typical_sizes}, self.config)
