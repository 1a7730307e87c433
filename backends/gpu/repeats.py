"""A plan's loops as runs of launches, which keep their count in the device's memory.

    repeat t < n:                count = 0
        ys[t] = f(xs[t])    ->   n times: start, count = count · len(xs[0]), count + 1
                                          ys[start:] = f(xs[start:])

Every pass thus has the same arguments, and no driver needs to point into a buffer.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from pullback.ir import sizes
from pullback.ir.kernels import Buffer, Guard, Kernel, Load, MapReduce, Repeat, Step, Store, scalars
from pullback.ir.kernels.repeats import COUNTER
from pullback.ir.types import INT64


@dataclass(frozen=True)
class Place:
    """Where a view lies: in a buffer, from the element that another buffer names."""

    whole: Buffer
    start: Buffer | None = None


@dataclass(frozen=True)
class Flat:
    step: Kernel | Guard
    places: Mapping[Buffer, Place]
    loops: tuple[Repeat, ...] = ()
    """Those around it, outermost first."""


def flattened(steps: Sequence[Step], around: Flat | None = None) -> Iterator[Flat]:
    outer, loops = (around.places, around.loops) if around else ({}, ())
    for step in steps:
        if not isinstance(step, Repeat):
            assert isinstance(step, Kernel | Guard)
            yield Flat(step, outer, loops)
            continue
        count = Buffer("count", INT64, 1)
        yield Flat(MapReduce((), (Store(count, 0, scalars.index_value(0)),)), {}, loops)
        done = scalars.as_index(Load(count, 0, ()))
        places, stores = {}, [Store(count, 0, scalars.index_value(done + 1))]
        for buffer, view in step.views.items():
            place = outer.get(view.whole, Place(view.whole))
            if view.start != 0:
                at = sizes.substitute(view.start, {COUNTER: done})
                at += scalars.as_index(Load(place.start, 0, ())) if place.start else 0
                place = Place(place.whole, start := Buffer(f"{buffer}.start", INT64, 1))
                stores.append(Store(start, 0, scalars.index_value(at)))
            places[buffer] = place
        yield (first := Flat(MapReduce((), tuple(stores)), places, (*loops, step)))
        yield from flattened(step.steps, first)
