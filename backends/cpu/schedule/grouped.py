"""Grouped matrix products: one product for each run of equal indices.

    y[n] = x[n] · w[i[n]]ᵀ           ->      for each run r:  y[r] = x[r] · w[i[r₀]]ᵀ
    table[i[n]] += x[n]ᵀ · y[n]      ->      for each run r:  table[i[r₀]] += x[r]ᵀ · y[r]

In the first, a matrix that lies along the depth would cost a sum across the lanes for each element.
A run pays for transposing it instead. In the second, which is its gradient, a tile of the table
stays in registers for several indices, or for a large matrix the run is the depth of a product.
Neither order of summation depends on how threads share the runs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from pullback.backends.common import axes as ax
from pullback.backends.common.tiling import LARGE_MATRIX
from pullback.backends.cpu.loops import THREADS, Loop, Nest, Runs, ScheduledKernel
from pullback.backends.cpu.schedule import tiles
from pullback.backends.cpu.schedule.context import Context
from pullback.backends.cpu.schedule.contraction import serial_contraction
from pullback.backends.cpu.schedule.scatter import stripe_of
from pullback.ir import sizes
from pullback.ir.kernels import (
    Contraction,
    Estimator,
    Load,
    MapReduce,
    Operand,
    Scalar,
    Scatter,
    Store,
    scalars,
)
from pullback.ir.kernels.axes import replaced
from pullback.ir.kernels.indexing import axes_in, extent, volume
from pullback.ir.sizes import Name

_FIRST, _LENGTH = Name("%run_first"), Name("%run_length")
_TYPICAL_RUN = 64
_INDICES_PER_TASK = 128
# A narrower or shallower matrix gains nothing.
_SHORTEST_SIDE = 16
# Each tile reads the operands again, so a run goes in pieces that fit the first level of the cache.
_PIECE_BYTES = 20 * 1024


def packed_matrix(kernel: MapReduce, estimate: Estimator) -> Scalar | None:
    """The gathered matrix, if the kernel is such a product."""
    store, *others = kernel.stores
    if not kernel.has_runs or others or store.combine != "add":
        return None
    if not (factors := scalars.float_factors(store.value)):
        return None
    axes, depth = set(kernel.axes), kernel.reduced
    other, factor = sorted(factors, key=lambda x: estimate.volume(x.names & axes))
    matrix = scalars.uncast(factor)
    if not isinstance(matrix, Load) or len(keys := scalars.data_in(matrix.index)) != 1:
        return None
    picks, columns = keys[0].names & axes, (matrix.names & axes) - other.names - set(depth)
    is_plain = len(picks) == 1 and picks.isdisjoint([*depth, *columns])
    is_wide = all(sizes.at_most(_SHORTEST_SIDE, volume(side)) for side in (columns, depth))
    lies_along_depth = any(sizes.slope(matrix.index, axis) == 1 for axis in depth)
    # One that outgrows the first level of the cache would be fetched again for each index's rows.
    rows = estimate.volume(axes - matrix.names)
    is_large = estimate.volume([*columns, *depth]) * matrix.dtype.itemsize > rows * _PIECE_BYTES
    return factor if is_plain and is_wide and (lies_along_depth or is_large) else None


def schedule_grouped_product(
    kernel: MapReduce, matrix: Scalar, context: Context
) -> list[ScheduledKernel]:
    (store,), (key,) = kernel.stores, scalars.data_in(scalars.uncast(matrix).indices[0])
    (axis,) = key.names & set(kernel.axes)
    (other,) = (factor for factor in store.value.operands if factor is not matrix)
    first_key = scalars.Substitution({axis: _FIRST.size}).scalar(key)
    shared = scalars.Rewriter(on_scalar=lambda x: first_key if x is key else x).scalar(matrix)
    product = Contraction(
        kernel.kept,
        (Store(store.buffer, store.index, scalars.Product(store.buffer.dtype)),),
        kernel.reduced,
        Operand(other),
        Operand(shared),
    )
    run = _on_a_run(product, axis, context)
    count = sizes.maximum(sizes.ceil_divide(extent(axis), _INDICES_PER_TASK), THREADS)
    task = Name("%runs", count)
    start, stop = (extent(axis) * n // count for n in (task.size, task.size + 1))
    runs = Runs(start, stop, first_key, _FIRST, _LENGTH, run.body)
    return [dataclasses.replace(run, grid=(task,), body=(runs,), summary=f"by runs, {run.summary}")]


def schedule_grouped_sums(kernel: Scatter, context: Context) -> list[ScheduledKernel]:
    (store,), axis = kernel.stores, kernel.colliding[0]
    at_first = scalars.Substitution({axis: _FIRST.size})
    row = sorted(kernel.free, key=lambda other: -abs(context.stride(store.index, other)))
    into = dataclasses.replace(store, index=at_first.size(store.index), when=())
    each = sum(context.volume(axes_in(x.index) - {axis}) * x.dtype.itemsize for x in kernel.loads)
    longest, factors = max(_PIECE_BYTES // each, 2), scalars.float_factors(store.value)
    if factors and context.volume(row) >= LARGE_MATRIX and _are_two_sides(factors, row, context):
        # Short pieces would each pass over the whole matrix, so the operands are packed.
        # Strips leave these runs whole, or their length would show in the rounding.
        added = dataclasses.replace(into, value=scalars.Product(store.buffer.dtype))
        left, right = sorted(factors, key=lambda x: row[-1] in x.names)
        product = Contraction(tuple(row), (added,), kernel.colliding, Operand(left), Operand(right))
        run = _on_a_run(product, axis, context)
    else:
        piece = ax.cut(Name(axis.text, _LENGTH.size), longest)
        assert piece.outer and piece.inner
        # The loop over the scalars goes inside, where the same vectors are read again and again.
        sums = MapReduce((*row[1:], *row[:1], *kernel.colliding), (into,))
        sums = replaced(sums, axis, [piece.inner], _FIRST.size + piece.origin + piece.offset)
        typical = context.assuming({_FIRST.text: 0, _LENGTH.text: longest, piece.outer.text: 0})
        tile = tiles.choose_tile(sums, typical, serial=sums.reduced)
        body = Loop(piece.outer, (Nest(sums, tile, "add", resumes=True),))
        run = ScheduledKernel((), (body,), f"tiles of {tile}")

    # As in other scatters, each task walks all the indices and skips the rows of the others.
    owner = Name("%owner", THREADS)
    distance = stripe_of(into.index, context.volume(row)) % THREADS - owner.size
    is_own = scalars.conditions([*at_first.conditions(store.when), distance, -distance])
    (key,) = scalars.data_in(into.index)
    runs = Runs(0, extent(axis), key, _FIRST, _LENGTH, run.body, is_own)
    return [
        dataclasses.replace(run, grid=(owner,), body=(runs,), summary=f"by runs, {run.summary}")
    ]


def _are_two_sides(factors: Sequence[Scalar], row: Sequence[Name], estimate: Estimator) -> bool:
    first, second = (x.names.intersection(row) for x in factors)
    return min(estimate.volume(first - second), estimate.volume(second - first)) >= _SHORTEST_SIDE


def _on_a_run(product: Contraction, axis: Name, context: Context) -> ScheduledKernel:
    local = Name(axis.text, _LENGTH.size)
    return serial_contraction(
        replaced(product, axis, [local], _FIRST.size + local.size),
        context.assuming({_FIRST.text: 0, _LENGTH.text: _TYPICAL_RUN}),
    )
