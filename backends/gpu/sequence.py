"""From a plan to its launch list: schedule each distinct kernel, and fetch or write its source.

The host never waits for a guard. Every kernel behind one reads the verdict itself and, if a check
has failed, does nothing. So a stage is a fixed list of launches, which a driver can replay.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pullback.backends import cache
from pullback.backends.cache import cache_key
from pullback.backends.common.arena import plan_arena
from pullback.backends.cpu.report import describe_kernel
from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Context, Gpu
from pullback.backends.gpu.launches import Code, Launch, LaunchList
from pullback.backends.gpu.schedule import schedule
from pullback.backends.gpu.widths import Widths
from pullback.ir.kernels import Buffer, Guard, Kernel, Load, MapReduce, Plan, Store, scalars
from pullback.ir.kernels.canonical import Canonical, canonicalize
from pullback.ir.types import INT64

_VERDICT = Buffer("verdict", INT64, 1)


@dataclass(frozen=True)
class _Scheduled:
    canonical: Canonical
    routines: list[tuple[threads.Routine, Code]]
    widths: Widths


def sequence(plan: Plan, gpu: Gpu, has_ceilings: bool = True) -> LaunchList:
    context = Context(gpu, plan.typical_sizes)
    distinct: dict[tuple[str, bool], _Scheduled] = {}
    launches, lines = [], []
    for number, (kernel, verdict) in enumerate(_with_verdicts(plan.steps), start=1):
        canonical = canonicalize(kernel)
        key = canonical.signature, verdict is not None
        if key not in distinct:
            distinct[key] = _schedule(canonical, verdict is not None, has_ceilings, context)
        found = distinct[key]
        actual = dict(zip(found.canonical.originals, canonical.originals.values(), strict=True))
        actual |= {_VERDICT: verdict} if verdict else {}
        what = describe_kernel(kernel)
        lines.append(f"{number:5}. {what}" + " unless a check failed" * key[1])
        for routine, code in found.routines:
            for own in (buffer for buffer in routine.buffers if buffer not in actual):
                actual[own] = dataclasses.replace(own)
            used, written = (tuple(actual[b] for b in x) for x in (routine.buffers, routine.writes))
            about = f"{what}; {routine.summary}"
            launches.append(
                Launch(code, routine.blocks, used, written, routine.is_deterministic, about)
            )
            choice = ", for determinism" * bool(routine.is_deterministic)
            lines.append(f"         schedule: {routine.blocks} blocks, {routine.summary}{choice}")

    external = {*plan.arguments, *plan.constants}
    arena = plan_arena([[b for b in launch.buffers if b not in external] for launch in launches])
    # In descending order, so that the lowest ceiling of each name is the one that stays.
    ceilings = sorted(
        (x for s in distinct.values() for x in s.widths.ceilings.items()), reverse=True
    )
    typical = "".join(f" at {name} = {n}" for name, n in plan.typical_sizes.items())
    memory = f"{len(arena.offsets)} temporaries in an arena of {context.size(arena.size):,} bytes"
    description = "\n".join(
        [
            "kernels:",
            *lines,
            f"{len(launches)} launches of {gpu.threads} threads a block",
            f"memory: {memory}{typical}",
        ]
    )
    names = tuple(plan.typical_sizes)
    return LaunchList(
        tuple(launches), names, plan.arguments, plan.constants, arena, dict(ceilings), description
    )


def _with_verdicts(steps: Sequence[Kernel | Guard]) -> Iterator[tuple[Kernel, Buffer | None]]:
    """Each kernel, and the scalar that must be negative for it to run."""
    verdicts: list[Buffer] = []
    for step in steps:
        if not isinstance(step, Guard):
            yield step, next(iter(verdicts), None)
        elif len(verdicts := verdicts + step.reads) > 1:
            loads: list[scalars.Scalar] = [Load(verdict, 0, ()) for verdict in verdicts]
            worst = functools.reduce(functools.partial(scalars.apply, "maximum"), loads)
            verdicts = [dataclasses.replace(_VERDICT)]
            yield MapReduce((), (Store(verdicts[0], 0, worst),)), None


def _schedule(
    canonical: Canonical, is_guarded: bool, has_ceilings: bool, context: Context
) -> _Scheduled:
    routines = [r for r in schedule(canonical.kernel, context) if r.blocks != 0]
    if is_guarded:
        passed = [-1 - scalars.as_index(Load(_VERDICT, 0, ()))]
        routines = [dataclasses.replace(r, body=(threads.when(passed, *r.body),)) for r in routines]
    counts = [count for r in routines for count in (r.blocks, *(b.count for b in r.buffers))]
    widths = Widths.fitting(counts, context.typical_sizes) if has_ceilings else Widths({})
    setting = canonical.signature, is_guarded, widths.ceilings, context.gpu, context.typical_sizes

    def code(number: int, routine: threads.Routine) -> Code:
        symbol = f"pullback_{routine.family}"

        def write() -> bytes:
            # Importing TVM takes a second, which a warm cache need not spend.
            codegen = importlib.import_module("pullback.backends.gpu.codegen.source")
            names = list(context.typical_sizes)
            return str(codegen.kernel_source(symbol, routine, names, widths, context.gpu)).encode()

        source = cache.cached(cache_key(setting, number), write)
        return Code(symbol, source.decode(), context.threads)

    return _Scheduled(canonical, [(r, code(i, r)) for i, r in enumerate(routines)], widths)
