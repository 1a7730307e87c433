"""Repairs: a task tests one patch of a result, and seldom has more to do."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from pullback.backends.cpu.loops import Branch, Nest, ScheduledKernel, Tile
from pullback.backends.cpu.schedule import tiles
from pullback.backends.cpu.schedule.context import Context
from pullback.ir.kernels import MapReduce
from pullback.ir.kernels.indexing import axes_in


@dataclass(frozen=True)
class Repair(MapReduce):
    """A reduction with one store, whose condition is data and seldom holds."""


def schedule_repair(kernel: Repair, context: Context) -> list[ScheduledKernel]:
    (store,) = kernel.stores
    tested = {axis for condition in store.when for axis in axes_in(condition)}
    within = tuple(axis for axis in kernel.axes if axis not in tested)
    patch = tiles.nest(MapReduce(within, (dataclasses.replace(store, when=()),)), context)
    # It seldom runs, so it is not worth the time to compile an unrolled tile.
    if patch.tile.across is None:
        patch = Nest(patch.kernel, Tile(patch.tile.lanes))
    grid = tuple(axis for axis in kernel.axes if axis in tested)
    return [
        ScheduledKernel(
            grid, (Branch(store.when, (patch,)),), f"where needed, tiles of {patch.tile}"
        )
    ]
