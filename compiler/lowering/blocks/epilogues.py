"""A map that alone reads a walk's result, and reads nothing else, becomes that walk's epilogue.

walk { y = total }; z = bfloat16(transpose(y))   ->   walk { transpose(z) = bfloat16(total) }
"""

from __future__ import annotations

from dataclasses import replace

from pullback.ir.kernels import MapReduce, Plan, Step, Store, Walk, scalars
from pullback.ir.kernels.dependence import Dependences
from pullback.ir.kernels.indexing import dense_axes_at


def with_epilogues(plan: Plan) -> Plan:
    walks = {i: step for i, step in enumerate(plan.steps) if isinstance(step, Walk)}
    if not walks:
        return plan
    steps: dict[int, Step] = dict(enumerate(plan.steps))
    dependences = Dependences(plan.steps, plan.arguments)
    for position, walk in walks.items():
        stores = []
        for store in walk.stores:
            first, *others = dependences.users[store.buffer]
            if first == position and len(others) == 1 and store.buffer not in plan.arguments:
                reader = plan.steps[others[0]]
                is_due = dependences.predecessors(others[0]) == {position}
                if (
                    is_due
                    and isinstance(reader, MapReduce)
                    and (joined := _joined(store, reader, walk))
                ):
                    store = joined
                    del steps[others[0]]
            stores.append(store)
        steps[position] = replace(walk, stores=tuple(stores))
    return plan.with_steps(steps.values())


def _joined(store: Store, reader: MapReduce, walk: Walk) -> Store | None:
    if len(reader.loads) != 1 or len(reader.stores) != 1 or reader.phase > walk.phase:
        return None
    (load,), (result,) = reader.loads, reader.stores
    values = dense_axes_at(load.index, store.buffer.count, store.index)
    if values is None or set(values) != set(reader.axes) or load.when or result.combine:
        return None
    if result.buffer in walk.reads or result.when:
        return None
    at = scalars.Substitution(values)
    return result.rewritten(at).rewritten(scalars.Replacement({at.scalar(load): store.value}))
