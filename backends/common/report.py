"""A kernel in one line, for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from pullback.ir.kernels import Contraction, Kernel, Scatter, Walk, scalars
from pullback.ir.sizes import Name


def describe_kernel(kernel: Kernel | Walk) -> str:
    if isinstance(kernel, Walk):
        span = "a span of " if kernel.span else ""
        family = f"walk {_extents(kernel.axes)} over {span}{_extents([kernel.walked])}"
    elif isinstance(kernel, Contraction):
        family = f"contraction {_extents(kernel.axes)} over {_extents(kernel.summed)}"
    elif isinstance(kernel, Scatter):
        family = f"{type(kernel).__name__.lower()} {_extents(kernel.axes)}"
    elif kernel.reduced:
        family = f"reduce {_extents(kernel.kept)} over {_extents(kernel.reduced)}"
    else:
        family = f"map {_extents(kernel.axes)}"
    applied = (s for s in scalars.subexpressions(kernel.roots) if isinstance(s, scalars.Apply))
    counts = Counter(scalar.function for scalar in applied)
    work = ", ".join(name if n == 1 else f"{name}×{n}" for name, n in counts.items())
    reads, writes = (", ".join(map(str, side)) for side in (kernel.reads, kernel.writes))
    line = f"{family}: {writes} <- {reads or 'nothing'}"
    return f"{line} ({work})" if work else line


def _extents(axes: Iterable[Name]) -> str:
    return str([axis.extent for axis in axes])
