"""Recurrences: a task takes whole chains, and walks each of them one element at a time."""

from __future__ import annotations

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import ScheduledKernel, Tile
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.maps import blocks_of, in_blocks
from pullback.ir.kernels import MapReduce, Recurrence


def schedule_recurrence(kernel: Recurrence, context: Context) -> list[ScheduledKernel]:
    chains = max(context.config.points_per_task // context.volume(kernel.colliding), 1)
    blocks = blocks_of(kernel.free, Tile(), chains, context)
    blocks |= {axis: ax.cut(axis, None) for axis in kernel.colliding}
    plain = MapReduce((*kernel.free, *kernel.colliding), kernel.stores)
    return [in_blocks(plain, Tile(), blocks, context)]
