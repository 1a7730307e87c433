"""Thin products with a gathered matrix, as one matrix product for each run of equal indices.

    y[n] = x[n] · w[i[n]]ᵀ      ->      for each run r of equal i:  y[r] = x[r] · w[i[r₀]]ᵀ

A matrix that lies along the depth costs a thin product a sum across the lanes for each element. A
run pays for transposing it instead. An element's terms are added in the same order however the runs
are cut.
"""

from __future__ import annotations

import dataclasses

from pullback.backends.cpu.loops import THREADS, Routine, Runs
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.contraction import serial_contraction
from pullback.ir import sizes
from pullback.ir.kernels import Contraction, Estimator, Load, MapReduce, Operand, Store, scalars
from pullback.ir.kernels.axes import replaced
from pullback.ir.kernels.indexing import extent, volume
from pullback.ir.sizes import Name

_FIRST, _LENGTH = Name("%run_first"), Name("%run_length")
_TYPICAL_RUN = 64
_INDICES_PER_TASK = 128
# A narrower or shallower matrix gains nothing.
_SHORTEST_SIDE = 16


def packed_matrix(kernel: MapReduce, estimate: Estimator) -> Load | None:
    """The gathered matrix, if the kernel is such a product."""
    store, *others = kernel.stores
    if not kernel.has_runs or others or store.combine != "add":
        return None
    if not (factors := scalars.float_factors(store.value)):
        return None
    axes, depth = set(kernel.axes), kernel.reduced
    other, matrix = sorted(factors, key=lambda x: estimate.volume(x.names & axes))
    if not isinstance(matrix, Load) or len(keys := scalars.data_in(matrix.index)) != 1:
        return None
    picks, columns = keys[0].names & axes, (matrix.names & axes) - other.names - set(depth)
    is_plain = len(picks) == 1 and picks.isdisjoint([*depth, *columns])
    is_wide = all(sizes.at_most(_SHORTEST_SIDE, volume(side)) for side in (columns, depth))
    lies_along_depth = any(sizes.slope(matrix.index, axis) == 1 for axis in depth)
    return matrix if is_plain and is_wide and lies_along_depth else None


def schedule_ragged(kernel: MapReduce, matrix: Load, context: Context) -> list[Routine]:
    (store,), (key,) = kernel.stores, scalars.data_in(matrix.index)
    (axis,) = key.names & set(kernel.axes)
    (other,) = (factor for factor in store.value.operands if factor is not matrix)
    first_key = scalars.Substitution({axis: _FIRST.size}).scalar(key)
    shared = scalars.Rewriter(on_scalar=lambda x: first_key if x is key else x).scalar(matrix)
    product = Contraction(
        tuple(kept for kept in kernel.axes if kept not in kernel.reduced),
        (Store(store.buffer, store.index, scalars.Product(store.buffer.dtype)),),
        kernel.reduced,
        Operand(other),
        Operand(shared),
        errands=kernel.errands,
    )
    local = Name(axis.text, _LENGTH.size)
    run = serial_contraction(
        replaced(product, axis, [local], _FIRST.size + local.size),
        context.assuming({_FIRST.text: 0, _LENGTH.text: _TYPICAL_RUN}),
    )
    count = sizes.maximum(sizes.ceil_divide(extent(axis), _INDICES_PER_TASK), THREADS)
    task = Name("%runs", count)
    start, stop = (extent(axis) * n // count for n in (task.size, task.size + 1))
    runs = Runs(start, stop, first_key, _FIRST, _LENGTH, run.body)
    return [dataclasses.replace(run, grid=(task,), body=(runs,), summary=f"by runs, {run.summary}")]
