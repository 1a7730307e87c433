"""Compute masks and biases block by block too.

    mask[i, j] = part[i] == part[j]
    sweep { … select(mask[i, j], …) }     ->   sweep { … select(part[i] == part[j], …) }

Such a leaf was stored because all heads read it. It goes if it is cheap, or too large to keep.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from pullback.compiler.lowering.blocks.sweeps import Sweep
from pullback.ir import sizes
from pullback.ir.graph import postorder
from pullback.ir.kernels import (
    Buffer,
    Estimator,
    Load,
    MapReduce,
    Plan,
    Scalar,
    Step,
    Store,
    Target,
    scalars,
)
from pullback.ir.kernels.indexing import dense_axes_at, extent

_CHEAP_OPERATIONS = 16
# In multiples of the cache.
_TOO_LARGE = 8


def with_leaves_inlined(
    steps: Sequence[Step | Sweep], plan: Plan, target: Target
) -> list[Step | Sweep]:
    writers = Counter(buffer for step in steps for buffer in step.writes)
    writers.update(plan.arguments)
    maps = {
        store.buffer: store
        for step in steps
        if isinstance(step, MapReduce)
        for store in step.stores
        if writers[store.buffer] == 1 and not store.combine and not store.when
    }
    inlined: dict[Buffer, Store] = {}
    for sweep in (step for step in steps if isinstance(step, Sweep)):
        inlined |= _leaves(sweep, maps, Estimator(plan.typical_sizes), target)
    inliner = _Inliner(inlined)

    def rewritten(step: Step | Sweep) -> Step | Sweep:
        if isinstance(step, Sweep):
            return step.rewritten(inliner)
        if not isinstance(step, MapReduce) or inlined.keys().isdisjoint(step.reads):
            return step
        # Such as a check of the same indices. But state may have been overwritten by then.
        new = step.rewritten(inliner)
        added = set(new.reads).difference(step.reads).intersection(plan.arguments)
        return step if any(writers[buffer] > 1 for buffer in added) else new

    return list(map(rewritten, steps))


def _leaves(
    sweep: Sweep, maps: Mapping[Buffer, Store], estimate: Estimator, target: Target
) -> dict[Buffer, Store]:
    at = sweep.region.coordinates
    is_unbounded = not any(isinstance(extent(x), int) for x in (at.row, at.column))
    found: dict[Buffer, Store] = {}

    def within(load: Load) -> list[Load]:
        if load.buffer not in maps or not sizes.names_in(load.index) >= {at.row, at.column}:
            return []
        store, length = maps[load.buffer], estimate.size(load.buffer.nbytes)
        is_large = is_unbounded or length > _TOO_LARGE * target.cache_bytes
        if not (is_large or is_cheap(store.value)):
            return []
        found[load.buffer] = store
        value = _value_at(store, load)
        return [] if value is load else scalars.loads_in([value])

    postorder((load for member in sweep.members for load in member.kernel.loads), within)
    return found


def is_cheap(value: Scalar) -> bool:
    parts = scalars.subexpressions([value])
    gathers = (x for x in parts if isinstance(x, Load) and scalars.data_in(x.index))
    return sum(isinstance(x, scalars.Apply) for x in parts) <= _CHEAP_OPERATIONS and not any(
        gathers
    )


class _Inliner(scalars.Rewriter):
    def __init__(self, maps: Mapping[Buffer, Store]) -> None:
        super().__init__()
        self._maps = maps

    def rebuilt(self, old: Scalar) -> Scalar:
        if isinstance(old, Load) and old.buffer in self._maps:
            value = _value_at(self._maps[old.buffer], old)
            if value is not old:
                return self.scalar(value)
        return super().rebuilt(old)


def _value_at(store: Store, load: Load) -> Scalar:
    """What the load reads, or the load itself if the store's axes cannot be told from its index."""
    values = dense_axes_at(store.index, store.buffer.count, load.index)
    if values is None:
        return load
    masks = dict.fromkeys(values, load.when)
    value = scalars.MaskedSubstitution(values, masks).scalar(store.value)
    return scalars.apply("select", scalars.holds(load.when), value, scalars.literal(0, load.dtype))
