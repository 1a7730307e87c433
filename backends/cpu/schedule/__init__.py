"""Schedules: from a kernel's structure and the machine's numbers to loop nests."""

from __future__ import annotations

from pullback.backends.cpu.loops import ScheduledKernel
from pullback.backends.cpu.schedule.context import Context, ScheduleConfig
from pullback.backends.cpu.schedule.contraction import schedule_contraction
from pullback.backends.cpu.schedule.grouped import (
    packed_matrix,
    schedule_grouped_product,
    schedule_grouped_sums,
)
from pullback.backends.cpu.schedule.maps import schedule_map_reduce
from pullback.backends.cpu.schedule.recurrence import schedule_recurrence
from pullback.backends.cpu.schedule.repairs import Repair, schedule_repair
from pullback.backends.cpu.schedule.scatter import schedule_scatter
from pullback.ir.kernels import Contraction, Kernel, Recurrence, Scatter

__all__ = ["Context", "ScheduleConfig", "schedule"]


def schedule(kernel: Kernel, context: Context) -> list[ScheduledKernel]:
    """Those that do the kernel's work when they run one after the other."""
    if isinstance(kernel, Contraction):
        return schedule_contraction(kernel, context)
    if isinstance(kernel, Recurrence):
        return schedule_recurrence(kernel, context)
    if isinstance(kernel, Scatter):
        return (schedule_grouped_sums if kernel.run_key else schedule_scatter)(kernel, context)
    if isinstance(kernel, Repair):
        return schedule_repair(kernel, context)
    if (matrix := packed_matrix(kernel, context)) is not None:
        return schedule_grouped_product(kernel, matrix, context)
    return schedule_map_reduce(kernel, context)
