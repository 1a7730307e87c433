"""Products that are scattered in runs of equal indices, as one sum for each run.

    table[i[n]] += x[n]ᵀ · y[n]      ->      for each run r:  table[i[r₀]] += x[r]ᵀ · y[r]

A tile of the table then stays in registers for several indices. The sums go on from what the table
holds, so a cell gets its terms one by one, in the same order, however the runs are cut.
"""

from __future__ import annotations

import dataclasses

from pullback.backends.common import axes as ax
from pullback.backends.cpu.loops import THREADS, Loop, Nest, Routine, Runs
from pullback.backends.cpu.schedule import tiles
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.scatter import stripe_of
from pullback.ir.kernels import MapReduce, Scatter, scalars
from pullback.ir.kernels.axes import replaced
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.sizes import Name

_FIRST, _LENGTH = Name("%run_first"), Name("%run_length")
# Each tile reads the operands again, so a run goes in pieces that fit the first level of the cache.
_PIECE_BYTES = 20 * 1024


def schedule_run_sums(kernel: Scatter, context: Context) -> list[Routine]:
    (store,), axis = kernel.stores, kernel.colliding[0]
    at_first = scalars.Substitution({axis: _FIRST.size})
    row = [other for other in kernel.axes if other not in kernel.colliding]
    row.sort(key=lambda other: -abs(context.stride(store.index, other)))
    into = dataclasses.replace(store, index=at_first.size(store.index), when=())
    each = sum(context.volume(axes_in(x.index) - {axis}) * x.dtype.itemsize for x in kernel.loads)
    longest = max(_PIECE_BYTES // each, 2)
    piece = ax.cut(Name(axis.text, _LENGTH.size), longest)
    assert piece.outer and piece.inner
    # The loop over the scalars goes inside, where the same vectors are read again and again.
    sums = MapReduce((*row[1:], *row[:1], *kernel.colliding), (into,), errands=kernel.errands)
    sums = replaced(sums, axis, [piece.inner], _FIRST.size + piece.origin + piece.offset)
    typical = context.assuming({_FIRST.text: 0, _LENGTH.text: longest, piece.outer.text: 0})
    tile = tiles.choose_tile(sums, typical, serial=sums.reduced)
    body = Loop(piece.outer, (Nest(sums, tile, "add", resumes=True),))

    # As in other scatters, each task walks all the indices and skips the rows of the others.
    owner = Name("%owner", THREADS)
    turn = stripe_of(into.index, context.volume(row)) % THREADS - owner.size
    is_own = scalars.conditions([*at_first.conditions(store.when), turn, -turn])
    (key,) = scalars.data_in(into.index)
    runs = Runs(0, extent(axis), key, _FIRST, _LENGTH, (body,), is_own)
    return [Routine((owner,), (runs,), f"by runs, tiles of {tile}")]
