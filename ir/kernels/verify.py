"""The rules that every plan obeys, before and after every pass. Backends rely on them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Set

from pullback.ir import sizes
from pullback.ir.errors import VerificationError
from pullback.ir.kernels import scalars
from pullback.ir.kernels.calls import LibraryCall
from pullback.ir.kernels.plan import (
    Contraction,
    Guard,
    Kernel,
    MapReduce,
    Plan,
    Scatter,
    Step,
    Walk,
)
from pullback.ir.kernels.printer import format_step
from pullback.ir.kernels.repeats import Repeat
from pullback.ir.kernels.scalars import Buffer, Scalar
from pullback.ir.kernels.strips import LEVELS, Strips
from pullback.ir.sizes import Name
from pullback.ir.types import INT64


def verify_plan(plan: Plan) -> None:
    named = {Name(text) for text in plan.typical_sizes}
    _verify_steps(plan.steps, named, set(plan.external), plan)


def _verify_steps(steps: Iterable[Step], named: Set[Name], filled: set[Buffer], plan: Plan) -> None:
    for number, step in enumerate(steps, start=1):
        if isinstance(step, Strips):
            own = {*LEVELS[step.level], *(lookup.name for lookup in step.lookups)}
            _verify_steps(step.steps, named | own, filled, plan)
            continue
        if isinstance(step, Repeat):
            given = {
                x
                for x, view in step.views.items()
                if view.whole in filled or not sizes.at_most(1, view.whole.count)
            }
            _verify_steps(step.steps, named, given, plan)
            filled.update(step.writes)
            continue
        faults = list(_order_faults(step, filled, plan))
        if isinstance(step, Kernel):
            faults += [*_axis_faults(step, named), *_value_faults(step), *_races(step)]
        elif isinstance(step, Walk):
            faults += _walk_faults(step, named)
        filled.update(step.writes)
        if faults:
            raise VerificationError(
                f"in step {number} of the plan: {faults[0]}\n{format_step(step)}"
            )


def _order_faults(
    step: Kernel | Walk | Guard | LibraryCall, filled: Set[Buffer], plan: Plan
) -> Iterator[str]:
    needed = list(step.reads)
    if isinstance(step, Guard):
        if any((buffer.dtype, buffer.count) != (INT64, 1) for buffer in needed):
            yield "a guard reads something other than int64 scalars"
    else:
        yield from (f"the constant {x} is written" for x in step.writes if x in plan.constants)
    if isinstance(step, Scatter):
        needed += [store.buffer for store in step.stores if store.combine]
    for buffer in needed:
        if buffer not in filled and buffer.count != 0:
            yield f"{buffer} is read before it is written"


def _axis_faults(kernel: Kernel, named: Set[Name]) -> Iterator[str]:
    summed = kernel.summed if isinstance(kernel, Contraction) else ()
    loops = (*kernel.axes, *summed)
    if len({axis.text for axis in loops}) != len(loops):
        yield "two axes have one name"
    for axis in loops:
        if axis.extent is None or sizes.names_in(axis.extent) - named:
            yield f"the axis {axis.text} has no extent in terms of the plan's sizes"
    used: set[Name] = set()
    for store in kernel.stores:
        used.update(store.value.names, *map(sizes.names_in, (store.index, *store.when)))
    free = used - {*kernel.axes, *named}
    if isinstance(kernel, Contraction):
        for operand in (kernel.left, kernel.right):
            positions = dict(operand.positions)
            inner = operand.value.names.union(*map(sizes.names_in, positions.values()))
            free |= inner - {*loops, *positions, *named}
    if isinstance(kernel, Scatter):
        free |= set(kernel.colliding) - set(kernel.axes)
    if free:
        yield f"{min(name.text for name in free)} is neither an axis here nor a size of the plan"
    if isinstance(kernel, MapReduce):
        kept = {sizes.names_in(store.index) - named for store in kernel.stores if store.combine}
        if len(kept) > 1:
            yield "two stores reduce over different axes"


def _walk_faults(walk: Walk, named: Set[Name]) -> Iterator[str]:
    *outer, own = walk.axes
    allowed = [(x.own, {own, x.depth}) for x in walk.scores]
    allowed += [(x.walked, {walk.walked, x.depth}) for x in walk.scores]
    allowed += [(x.term, {own, walk.walked}) for x in walk.totals]
    allowed += [(x.vector, {walk.walked, x.width}) for x in walk.totals if x.vector and x.width]
    for value, axes in allowed:
        if free := value.names - {*outer, *axes, *named}:
            yield f"{min(name.text for name in free)} is no axis of this part of the walk"
    yield from (f"{x} is both read and written" for x in walk.writes if x in walk.reads)


def _value_faults(kernel: Kernel) -> Iterator[str]:
    for store in kernel.stores:
        if store.value.dtype != store.buffer.dtype:
            yield f"{store.buffer} holds {store.buffer.dtype}, but gets {store.value.dtype}"
    if any(isinstance(x, scalars.Product) for x in scalars.subexpressions(_before_sum(kernel))):
        yield "the product is used outside a contraction's epilogue"


def _races(kernel: Kernel) -> Iterator[str]:
    """Points run in any order, so one may read only those written elements that are its own."""
    own = {(store.buffer, store.index) for store in kernel.stores}
    written = set(kernel.writes)
    loads = [load for load in kernel.loads if (load.buffer, load.index) not in own]
    if isinstance(kernel, Contraction):
        loads += scalars.loads_in(_before_sum(kernel))
    for load in loads:
        if load.buffer in written:
            yield f"{load.buffer} is written while other points may read it"


def _before_sum(kernel: Kernel) -> Iterable[Scalar]:
    return (
        [kernel.left.value, kernel.right.value] if isinstance(kernel, Contraction) else kernel.roots
    )
