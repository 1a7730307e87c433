"""Schedules: from a kernel's structure and the GPU's numbers to the programs of its threads."""

from __future__ import annotations

from pullback.backends.gpu.hardware import Context
from pullback.backends.gpu.schedule.contraction import schedule_contraction
from pullback.backends.gpu.schedule.maps import schedule_map
from pullback.backends.gpu.schedule.reductions import schedule_reduction
from pullback.backends.gpu.schedule.scatters import schedule_scatter
from pullback.backends.gpu.schedule.walks import schedule_walk
from pullback.backends.gpu.threads import ThreadProgram
from pullback.ir.kernels import Contraction, Kernel, Scatter, Walk


def schedule(kernel: Kernel | Walk, context: Context) -> list[ThreadProgram]:
    """Programs that do the kernel's work when they run one after the other."""
    if isinstance(kernel, Walk):
        return [schedule_walk(kernel, context)]
    if isinstance(kernel, Contraction):
        return schedule_contraction(kernel, context)
    if isinstance(kernel, Scatter):
        return schedule_scatter(kernel, context)
    if kernel.reduced:
        return schedule_reduction(kernel, context)
    return [schedule_map(kernel, context)]
