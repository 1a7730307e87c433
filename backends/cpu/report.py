"""The kernels, schedules and memory of a stage, for people to read."""

from __future__ import annotations

from pullback.backends.common.report import describe_kernel
from pullback.backends.cpu.launches import Launch, Launches, RepeatLoop, StripLoop, walk
from pullback.backends.cpu.loops import THREADS, ScheduledKernel
from pullback.ir import sizes
from pullback.ir.kernels import LibraryCall


def describe(launches: Launches) -> str:
    context, preparation = launches.context, launches.preparation
    lines = [f"target: {context.machine}", "kernels:"]
    previous, count = None, 0
    for depth, step in walk(launches.all_steps):
        indent = "    " * depth
        if preparation and step is next(iter(launches.steps), None):
            lines.append(
                f"       the kernels above run once for each set of weights, and keep "
                f"{preparation.memory.count:,} bytes"
            )
        if isinstance(step, StripLoop):
            cut = step.strips
            lines.append(f"{indent}       in strips of {cut.length} of {cut.total}:")
            continue
        if isinstance(step, RepeatLoop):
            lines.append(f"{indent}       {step.repeat.count} times:")
            continue
        if isinstance(step, LibraryCall):
            lines.append(f"{indent}{(count := count + 1):5}. {step}")
            lines += [f"{indent}         from: {step.origin}"] * bool(step.origin)
            continue
        if not isinstance(step, Launch):
            lines += ["       stop here if a check failed"] * bool(step.reads)
            continue
        if step.kernel is not previous:
            previous, count = step.kernel, count + 1
            lines.append(f"{indent}{count:5}. {describe_kernel(step.kernel)}")
            if step.kernel.origin:
                lines.append(f"{indent}         from: {step.kernel.origin}")
        lines.append(f"{indent}         schedule: {describe_schedule(step.code.scheduled)}")
    arena, (*named, _) = launches.arena, context.typical_sizes.items()
    typical = "".join(f" at {name} = {n}" for name, n in named)
    distinct = len({x.code.subject for x in launches.flat}) + len(launches.calls)
    return "\n".join(
        [
            *lines,
            f"{count} kernels, {distinct} of them distinct",
            f"memory: {len(arena.offsets)} temporaries in an arena of "
            f"{context.size(arena.size):,} bytes{typical}, and {launches.scratch_bytes:,} bytes "
            "of scratch for each thread",
        ]
    )


def describe_schedule(scheduled: ScheduledKernel) -> str:
    follows_threads = THREADS.names <= sizes.names_in(scheduled.tasks)
    return scheduled.summary if follows_threads else f"{scheduled.tasks} tasks, {scheduled.summary}"
