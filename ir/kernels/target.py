"""All that lowering may know of the hardware. It steers speed and memory, and never validity."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from pullback.ir.kernels.plan import Kernel, Plan, Walk


@dataclass(frozen=True)
class Target:
    """The defaults describe a CPU."""

    cache_bytes: int = 4_000_000
    """A value this large leaves the caches on its way from one kernel to another."""
    short_row: int = 8
    """Rows up to this length leave vector lanes idle, and are padded or turned. 1 for never."""
    matrix_side: int = 8
    """The rows and the columns that a contraction needs to fill a register tile."""
    panel_bytes: int = 0
    """The width of a matrix kernel's register tile, where each core takes strips of its own."""
    has_serial_strips: bool = False
    """Whether strips run one after the other, each on the whole device, as on a GPU."""
    time: Callable[[Kernel | Walk, Plan], float] | None = field(default=None, repr=False)
    """For a backend that takes walks: how long a step of the plan would take, in any unit."""

    @property
    def takes_strips(self) -> bool:
        return bool(self.panel_bytes) or self.has_serial_strips
