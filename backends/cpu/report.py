"""The kernels, schedules and memory of a stage, for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from pullback.backends.cpu.launches import Launch, Launches, StripLoop, walk
from pullback.backends.cpu.loops import THREADS, Routine
from pullback.ir import sizes
from pullback.ir.kernels import Contraction, Kernel, Scatter, scalars
from pullback.ir.sizes import Name


def describe(launches: Launches) -> str:
    context = launches.context
    lines = [f"target: {context.machine}", "kernels:"]
    previous, count = None, 0
    for depth, step in walk(launches.steps):
        indent = "    " * depth
        if isinstance(step, StripLoop):
            cut = step.strips
            streams = f", as {step.stream_count} streams" * bool(cut.streams)
            lines.append(f"{indent}       in strips of {cut.length} of {cut.total}{streams}:")
            continue
        if not isinstance(step, Launch):
            lines.append("       stop here if a check failed")
            continue
        if step.kernel is not previous:
            previous, count = step.kernel, count + 1
            lines.append(f"{indent}{count:5}. {describe_kernel(step.kernel)}")
            lines += [f"{indent}         from: {step.kernel.origin}"] * bool(step.kernel.origin)
            fetched = ", ".join(str(errand.buffer) for errand in step.kernel.errands)
            lines += [f"{indent}         fetches ahead: {fetched}"] * bool(fetched)
        lines.append(f"{indent}         schedule: {describe_routine(step.routine)}")
    arena, (*named, _) = launches.arena, context.typical_sizes.items()
    typical = "".join(f" at {name} = {n}" for name, n in named)
    return "\n".join(
        [
            *lines,
            f"{count} kernels, {len(launches.kernels)} of them distinct",
            f"memory: {len(arena.offsets)} temporaries in an arena of "
            f"{context.size(arena.size):,} bytes{typical}, and {launches.scratch_bytes:,} bytes "
            "of scratch for each thread",
        ]
    )


def describe_routine(routine: Routine) -> str:
    follows_threads = THREADS.names <= sizes.names_in(routine.tasks)
    return routine.summary if follows_threads else f"{routine.tasks} tasks, {routine.summary}"


def describe_kernel(kernel: Kernel) -> str:
    if isinstance(kernel, Contraction):
        family = f"contraction {_extents(kernel.axes)} over {_extents(kernel.summed)}"
    elif isinstance(kernel, Scatter):
        family = f"{type(kernel).__name__.lower()} {_extents(kernel.axes)}"
    elif kernel.reduced:
        kept = [axis for axis in kernel.axes if axis not in kernel.reduced]
        family = f"reduce {_extents(kept)} over {_extents(kernel.reduced)}"
    else:
        family = f"map {_extents(kernel.axes)}"
    applied = (s for s in scalars.subexpressions(kernel.roots) if isinstance(s, scalars.Apply))
    counts = Counter(scalar.function for scalar in applied)
    work = ", ".join(name if n == 1 else f"{name}×{n}" for name, n in counts.items())
    reads, writes = (", ".join(map(str, side)) for side in (kernel.reads, kernel.writes))
    return f"{family}: {writes} <- {reads or 'nothing'}" + f" ({work})" * bool(work)


def _extents(axes: Iterable[Name]) -> str:
    return str([axis.extent for axis in axes])
