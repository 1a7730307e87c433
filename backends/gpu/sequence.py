"""From a plan to its launch list: schedule each distinct kernel, and fetch or write its source.

The host never waits for an assertion. Every kernel behind one reads the error flag itself and, if
that is set, does nothing. So a stage is a fixed list of launches, which a driver can replay.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from pullback.backends import cache
from pullback.backends.common.arena import plan_arena
from pullback.backends.common.report import describe_kernel
from pullback.backends.gpu.hardware import Context, Gpu
from pullback.backends.gpu.launches import Code, Launch, LaunchList
from pullback.backends.gpu.printer import format_program
from pullback.backends.gpu.repeats import Passes, Scope, flattened
from pullback.backends.gpu.schedule import schedule
from pullback.backends.gpu.threads import BLOCK, CHUNK, Define, ThreadProgram, when
from pullback.backends.gpu.widths import Widths
from pullback.ir import Size, dump, sizes
from pullback.ir.kernels import (
    Buffer,
    Guard,
    Kernel,
    Load,
    MapReduce,
    Plan,
    Step,
    Store,
    Walk,
    scalars,
)
from pullback.ir.kernels.canonical import Canonical, canonicalize
from pullback.ir.sizes import Name
from pullback.ir.types import INT64

_ERROR_FLAG = Buffer("error_flag", INT64, 1)
# All that stands between a program and its source.
_GENERATOR = ("tir", "gpu/codegen.py", "gpu/threads.py", "gpu/widths.py")

_Bounds: TypeAlias = tuple[tuple[Name, Size], ...]
"""The named sizes that change from strip to strip, each with its greatest value."""


@dataclass(frozen=True)
class _Scheduled:
    """One use of a kernel. Equal kernels share their programs."""

    description: str
    programs: Sequence[ThreadProgram]
    buffers: Mapping[Buffer, Buffer]
    """What the programs' parameters stand for."""
    scope: Scope


def sequence(plan: Plan, gpu: Gpu, has_ceilings: bool = True) -> LaunchList:
    context = Context(gpu, plan.typical_sizes, plan.options)
    kernels = dump.run_pass("schedule", _scheduled, plan, context, show=_listing)
    launches = dump.run_pass(
        "generate_code", _launch_list, plan, kernels, context, has_ceilings, show=None
    )
    if dump.is_on():
        for number, launch in enumerate(launches.launches, start=1):
            text = f"// {launch.description}\n{launch.code.source}"
            dump.write(f"code/{number:03}-{launch.code.symbol}.txt", text)
    return launches


def _scheduled(plan: Plan, context: Context) -> list[_Scheduled]:
    distinct: dict[tuple[object, ...], tuple[Canonical[Kernel | Walk], list[ThreadProgram]]] = {}
    guarded = functools.cache(_guarded)
    viewing = functools.cache(_viewing)
    in_strip = functools.cache(_in_strip)
    longest = functools.cache(_longest)
    kernels = []
    for kernel, scope, flag in _with_error_flags(plan.steps):
        canonical, bounds = canonicalize(kernel), tuple(scope.bounds.items())
        unaligned = frozenset(x for x, y in canonical.originals.items() if y in scope.unaligned)
        if (key := (canonical.signature, bounds, unaligned)) not in distinct:
            own = context.with_unaligned(unaligned)
            own.typical_sizes = {**plan.typical_sizes, **{x.text: own.size(n) for x, n in bounds}}
            programs = [x for x in schedule(canonical.kernel, own) if x.blocks != 0]
            distinct[key] = canonical, programs
        first, programs = distinct[key]
        buffers = canonical.places(first, (x for program in programs for x in program.parameters))
        description = describe_kernel(kernel)
        if bounds:
            programs = [in_strip(program, bounds) for program in programs]
            buffers = {x: longest(y, _within(y.count, bounds)) for x, y in buffers.items()}
            buffers |= {_holder(name): x.holder for name, x in scope.varying.items()}
        if places := {x: scope.places[y] for x, y in buffers.items() if y in scope.places}:
            starts = {x: place.start for x, place in places.items() if place.start}
            programs = [viewing(program, frozenset(starts)) for program in programs]
            buffers |= {x: place.whole for x, place in places.items()}
            buffers |= {own: starts[x] for program in programs for x, own in program.starts}
        if flag is not None:
            description += " unless a check failed"
            programs, buffers[_ERROR_FLAG] = list(map(guarded, programs)), flag
        kernels.append(_Scheduled(description, programs, buffers, scope))
    return kernels


def _with_error_flags(
    steps: Sequence[Step],
) -> Iterator[tuple[Kernel | Walk, Scope, Buffer | None]]:
    """Each kernel, and the scalar that must be negative for it to run."""
    flags: list[Buffer] = []
    for step, scope in flattened(steps, Scope()):
        if not isinstance(step, Guard):
            yield step, scope, next(iter(flags), None)
        elif len(flags := flags + step.reads) > 1:
            loads: list[scalars.Scalar] = [Load(flag, 0, ()) for flag in flags]
            worst = functools.reduce(functools.partial(scalars.apply, "maximum"), loads)
            flags = [replace(_ERROR_FLAG)]
            yield MapReduce((), (Store(flags[0], 0, worst),)), scope, None


def _viewing(program: ThreadProgram, views: frozenset[Buffer]) -> ThreadProgram:
    starts = ((x, Buffer(f"{x}_start", INT64, 1)) for x in program.parameters if x in views)
    return replace(program, starts=tuple(starts))


def _in_strip(program: ThreadProgram, bounds: _Bounds) -> ThreadProgram:
    """It reads its strip's sizes, and has blocks to spare unless they are the greatest."""
    held = Define({name: scalars.as_index(Load(_holder(name), 0, ())) for name, _ in bounds})
    blocks = _within(program.blocks, bounds)
    is_needed = program.blocks - 1 - Name(BLOCK, blocks).size
    return replace(program, blocks=blocks, body=(held, when([is_needed], *program.body)))


@functools.cache
def _holder(name: Name) -> Buffer:
    return Buffer(name.text[1:], INT64, 1)


def _within(size: Size, bounds: _Bounds) -> Size:
    """The most that it is in any strip."""
    return sizes.substitute(size, dict(bounds))


def _longest(buffer: Buffer, count: Size) -> Buffer:
    return buffer if count == buffer.count else replace(buffer, count=count)


def _guarded(program: ThreadProgram) -> ThreadProgram:
    is_clear = -1 - scalars.as_index(Load(_ERROR_FLAG, 0, ()))
    return replace(program, body=(when([is_clear], *program.body),))


def _launch_list(
    plan: Plan, kernels: Sequence[_Scheduled], context: Context, has_ceilings: bool
) -> LaunchList:
    ceilings: dict[str, int] = {}

    @functools.cache
    def code(program: ThreadProgram, bounds: _Bounds) -> Code:
        counts = [program.blocks, *(_within(x.count, bounds) for x in program.parameters)]
        widths = Widths.fitting(counts, plan.typical_sizes) if has_ceilings else Widths({})
        ceilings.update({x: min(n, ceilings.get(x, n)) for x, n in widths.ceilings.items()})
        reaches = {x.text: int(n) for x, most in bounds if (n := widths.reach(most)) < math.inf}
        return _code(program, Widths({**widths.ceilings, **reaches}), context)

    launches: list[Launch] = []
    aligned: set[Buffer] = set()
    spans: dict[Passes, range] = {}
    lines = ["kernels:"]
    for number, kernel in enumerate(kernels, start=1):
        times = "".join(f", {loop.count} times" for loop in kernel.scope.loops)
        lines.append(f"{number:5}. {kernel.description}{times}")
        for loop in kernel.scope.loops:
            first = spans[loop].start if loop in spans else len(launches)
            spans[loop] = range(first, len(launches) + len(kernel.programs))
        for x in kernel.programs:
            used = tuple(kernel.buffers[buffer] for buffer in x.parameters)
            written = tuple(kernel.buffers[buffer] for buffer in x.writes)
            aligned.update(kernel.buffers[buffer] for buffer in x.aligned)
            about = f"{kernel.description}; {x.summary}"
            source = code(x, tuple(kernel.scope.bounds.items()))
            launches.append(Launch(source, x.blocks, used, written, x.is_deterministic, about))
            choice = ", for determinism" if x.is_deterministic else ""
            lines.append(f"         schedule: {x.blocks} blocks, {x.summary}{choice}")

    uses = [[b for b in launch.buffers if b not in plan.external] for launch in launches]
    for span in spans.values():
        # What a loop shares with the launches around it lasts through all of its passes.
        around = {b for i, used in enumerate(uses) if i not in span for b in used}
        lasting = [b for i in span for b in uses[i] if b in around]
        uses[span[0]] += lasting
        uses[span[-1]] += lasting
    arena = plan_arena(uses, word=CHUNK)
    loops = tuple((span, loop.count) for loop, span in reversed(spans.items()))
    typical = "".join(f" at {name} = {n}" for name, n in plan.typical_sizes.items())
    lines += [
        f"{len(launches)} launches of {context.threads} threads a block",
        f"memory: {len(arena.offsets)} temporaries in an arena of "
        f"{context.size(arena.size):,} bytes{typical}",
    ]
    names, text = tuple(plan.typical_sizes), "\n".join(lines)
    numbers = tuple(i for i, buffer in enumerate(plan.arguments) if buffer in aligned)
    return LaunchList(
        tuple(launches),
        names,
        plan.arguments,
        plan.constants,
        arena,
        ceilings,
        text,
        loops,
        numbers,
    )


def _code(program: ThreadProgram, widths: Widths, context: Context) -> Code:
    symbol, names, gpu = f"pullback_{program.family}", list(context.typical_sizes), context.gpu

    def generate() -> bytes:
        # Importing TVM takes a second, which a warm cache need not spend.
        from pullback.backends.gpu.codegen import kernel_source

        return kernel_source(symbol, program, names, widths, gpu).encode()

    types = [(type(x).__name__, x.name, x.dtype.name, x.count) for x in program.buffers]
    spans = list(program.shared.values())
    key = cache.code_key(_GENERATOR, program, types, spans, names, widths.ceilings, gpu)
    source = cache.cached(key, generate).decode()
    return Code(symbol, source, program.threads or gpu.threads, program.shared_bytes)


def _listing(kernels: Sequence[_Scheduled]) -> str:
    parts = []
    for kernel in kernels:
        programs = (format_program(program, kernel.buffers) for program in kernel.programs)
        parts.append("\n".join([f"// {kernel.description}", *programs]))
    return "\n\n".join(parts)
