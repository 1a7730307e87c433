"""Repairs: a task tests one patch of a result, and seldom has more to do."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from pullback.backends.cpu.loops import Branch, Routine
from pullback.backends.cpu.schedule import tiles
from pullback.backends.cpu.schedule.context import Context
from pullback.ir.kernels import MapReduce
from pullback.ir.kernels.indexing import axes_in


@dataclass(frozen=True)
class Repair(MapReduce):
    """A reduction with one store, whose condition is data and seldom holds."""


def schedule_repair(kernel: Repair, context: Context) -> list[Routine]:
    (store,) = kernel.stores
    tested = {axis for condition in store.when for axis in axes_in(condition)}
    within = tuple(axis for axis in kernel.axes if axis not in tested)
    patch = tiles.nest(MapReduce(within, (dataclasses.replace(store, when=()),)), context)
    grid = tuple(axis for axis in kernel.axes if axis in tested)
    return [Routine(grid, (Branch(store.when, (patch,)),), f"where needed, tiles of {patch.tile}")]
