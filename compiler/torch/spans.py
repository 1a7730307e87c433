"""The sizes at which a trace is what its model does. A saved step cannot trace again."""

from __future__ import annotations

import functools
import itertools

from pullback.backends.runtime.interface import Span
from pullback.compiler.torch.first_axes import BATCH, FirstAxes
from pullback.ir.errors import PullbackError

_PROBES = (*range(17), *(1 << power for power in range(5, 17)))


def spans_of(axes: FirstAxes) -> dict[str, Span]:
    return {name: _span(axes, name) for name in axes.example}


def _span(axes: FirstAxes, name: str) -> Span:
    """Outwards from the example, up to the first probe at which the model does something else."""
    example = axes.example[name]
    near = {n + shift for n in (example, *axes.landmarks) for shift in (-1, 0, 1)}
    probes = sorted(n for n in {*_PROBES, *near} if n >= (name == BATCH))
    fits = functools.partial(_fits, axes, name)
    larger = [n for n in probes if n > example]
    above = list(itertools.takewhile(fits, larger))
    below = list(itertools.takewhile(fits, (n for n in reversed(probes) if n <= example)))
    # Batch norm may reject an example of one, and accept real batches.
    admitted = [*below, *above] or [example]
    return Span(min(admitted), None if above == larger else max(admitted))


def _fits(axes: FirstAxes, name: str, size: int) -> bool:
    try:
        return axes.fit(size, name)
    except (PullbackError, RuntimeError):  # torch's way to say that it is out of memory
        return False
