"""A plan's loops as runs of launches, which keep their count in the device's memory.

    repeat t < n:                count = 0
        ys[t] = f(xs[t])    ->   n times: start, count = count · len(xs[0]), count + 1
                                          ys[start:] = f(xs[start:])

Every pass thus has the same arguments, and no driver needs to point into a buffer. Strips are
loops too. Their kernels read which strip it is, and are launched with blocks for the longest.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pullback.backends.common.tiling import in_strips
from pullback.backends.gpu.hardware import Gpu
from pullback.backends.gpu.threads import CHUNK
from pullback.ir import Size, sizes
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Estimator,
    Guard,
    Kernel,
    Load,
    MapReduce,
    Plan,
    Repeat,
    Step,
    Store,
    Strips,
    Walk,
    scalars,
)
from pullback.ir.kernels.repeats import COUNTER
from pullback.ir.kernels.strips import LEVELS
from pullback.ir.sizes import Name
from pullback.ir.types import INT64

# A product's results for each resident thread: a few waves of its largest tiles.
_RESULTS_PER_THREAD = 64


@dataclass(frozen=True)
class Place:
    """Where a view lies: in a buffer, from the element that another buffer names."""

    whole: Buffer
    start: Buffer | None = None
    is_aligned: bool = True
    """Whether that is always a whole number of chunks into the buffer."""


@dataclass(frozen=True)
class Varying:
    """A named size that changes from strip to strip."""

    holder: Buffer
    most: Size


@dataclass(frozen=True, eq=False)
class Passes:
    count: Size


@dataclass(frozen=True)
class Scope:
    places: Mapping[Buffer, Place] = field(default_factory=dict)
    loops: tuple[Passes, ...] = ()
    """Outermost first."""
    varying: Mapping[Name, Varying] = field(default_factory=dict)
    known: Mapping[Name, Size] = field(default_factory=dict)
    """Each strip's start, as a multiple of its number. Schedules can then tell what is aligned."""

    @property
    def bounds(self) -> dict[Name, Size]:
        return {name: x.most for name, x in self.varying.items()}

    @property
    def unaligned(self) -> set[Buffer]:
        return {view for view, place in self.places.items() if not place.is_aligned}


def with_strips(plan: Plan, gpu: Gpu) -> Plan:
    """Temporaries that are many times the cache, and only pass between neighbours, are cut."""
    estimate, busy = Estimator(plan.typical_sizes), gpu.capacity * _RESULTS_PER_THREAD
    steps = in_strips(plan.steps, plan.external, estimate, gpu.cache_bytes, busy=busy)
    return plan.with_steps(steps)


def flattened(steps: Sequence[Step], scope: Scope) -> Iterator[tuple[Kernel | Walk | Guard, Scope]]:
    for step in steps:
        if isinstance(step, Guard | Walk):
            yield step, scope
        elif isinstance(step, Repeat | Strips):
            count = Buffer("count", INT64, 1)
            done = scalars.as_index(Load(count, 0, ()))
            if isinstance(step, Repeat):
                inner, values = _repeating(step, done, scope)
            else:
                inner, values = _stripping(step, done, scope)
            yield _setting({count: 0}), Scope(loops=scope.loops)
            yield _setting({count: done + 1, **values}), replace(scope, loops=inner.loops)
            yield from flattened(step.steps, inner)
        else:
            assert isinstance(step, Kernel)
            yield _in_strip(step, scope) if scope.known else step, scope


def _setting(values: Mapping[Buffer, Size]) -> MapReduce:
    return MapReduce((), tuple(Store(x, 0, scalars.index_value(at)) for x, at in values.items()))


def _repeating(step: Repeat, done: Size, around: Scope) -> tuple[Scope, dict[Buffer, Size]]:
    """The scope of the body, and the scalars that each pass sets first."""
    places, values = {}, {}
    for buffer, view in step.views.items():
        place = around.places.get(view.whole, Place(view.whole))
        if view.start != 0:
            at = sizes.substitute(view.start, {COUNTER: done})
            at += scalars.as_index(Load(place.start, 0, ())) if place.start else 0
            is_aligned = place.is_aligned and view.start * buffer.dtype.itemsize % CHUNK == 0
            place = Place(place.whole, start := Buffer(f"{buffer}.start", INT64, 1), is_aligned)
            values[start] = at
        places[buffer] = place
    return Scope(places, (*around.loops, Passes(step.count))), values


def _stripping(step: Strips, done: Size, around: Scope) -> tuple[Scope, dict[Buffer, Size]]:
    (start, length), number = LEVELS[step.level], Name(f"%number{step.level}")
    count = sizes.ceil_divide(step.total, step.length)
    rest = sizes.minimum(step.total - done * step.length, step.length)
    named = {number: (done, count), length: (rest, sizes.minimum(step.total, step.length))}
    for x in step.lookups:
        index = sizes.substitute(x.index, {**around.known, start: done * step.length})
        named[x.name] = scalars.as_index(Load(x.buffer, index, ())), x.most
    own = {x: Varying(Buffer(x.text[1:], INT64, 1), most) for x, (_, most) in named.items()}
    scope = Scope(
        around.places,
        (*around.loops, Passes(count)),
        {**around.varying, **own},
        {**around.known, start: number.size * step.length},
    )
    return scope, {own[name].holder: value for name, (value, _) in named.items()}


def _in_strip(kernel: Kernel, scope: Scope) -> Kernel:
    """A product that adds to what its buffer holds does so in its epilogue."""

    def added(store: Store) -> Store:
        total = scalars.apply("add", Load(store.buffer, store.index, store.when), store.value)
        return replace(store, value=total, combine=None) if store.combine else store

    if isinstance(kernel, Contraction):
        kernel = replace(kernel, stores=tuple(map(added, kernel.stores)))
    return kernel.rewritten(scalars.Substitution(scope.known))
