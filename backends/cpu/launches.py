"""A plan as the list of scheduled kernels to launch, with a place for every buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.backends import cache
from pullback.backends.common.arena import Arena, plan_arena
from pullback.backends.common.tiling import in_strips
from pullback.backends.cpu.loops import THREADS, ScheduledKernel
from pullback.backends.cpu.machine import Machine
from pullback.backends.cpu.passes.pipeline import rewritten
from pullback.backends.cpu.passes.repeats import LoneStrips, arrange_repeats
from pullback.backends.cpu.printer import format_scheduled, format_steps
from pullback.backends.cpu.schedule import Context, ScheduleConfig, schedule
from pullback.backends.cpu.sharing import generalized
from pullback.backends.runtime.workspace import CACHE_LINE, round_up
from pullback.ir import Size, dump, sizes
from pullback.ir.kernels import Buffer, Guard, Kernel, LibraryCall, Plan, Repeat, Strips
from pullback.ir.kernels import Step as PlanStep
from pullback.ir.kernels.canonical import Canonical, canonicalize
from pullback.ir.kernels.strips import LEVELS
from pullback.ir.lazy import cached_property
from pullback.ir.types import as_dtype

GENERATOR = (
    "cpu/codegen",
    "cpu/loops.py",
    "cpu/lanes.py",
    "cpu/machine.py",
    "runtime/workspace.py",
    "tir",
)
"""The backends' sources between a scheduled kernel and its object code."""

LINKS = Buffer("links", as_dtype("int64"), 1)
"""Follows the arguments of a stage that calls libraries; see runtime/linked.py."""

Chooser: TypeAlias = Callable[[str], ScheduleConfig]
"""From a kernel's `subject` to how it is scheduled."""


@dataclass(frozen=True, eq=False)
class Code:
    """A scheduled kernel, which becomes one function in an object file of its own."""

    scheduled: ScheduledKernel
    emitted: ScheduledKernel
    """The same work, on the same buffers, in terms of the function's parameters."""
    parameters: Mapping[str, Size]
    key: str
    """Equal only where the object code may be."""
    subject: str
    """Names the kernel before it was scheduled, and the machine."""

    @property
    def symbol(self) -> str:
        return f"pullback_{self.key[:32]}"

    @cached_property
    def scratch_offsets(self) -> list[int]:
        """Where each scratch buffer starts in a thread's memory, and where the last one ends."""
        lengths = (int(x.nbytes) for x in self.scheduled.scratch)
        return list(itertools.accumulate((round_up(n, CACHE_LINE) for n in lengths), initial=0))


@dataclass(frozen=True, eq=False)
class Launch:
    code: Code
    buffers: tuple[Buffer, ...]
    """What the code's buffers stand for in this launch."""
    kernel: Kernel


@dataclass(frozen=True, eq=False)
class StripLoop:
    """Launches that run a strip at a time.

    Where there are strips enough, each thread takes whole ones alone, in its own part of the
    scratch memory. Else all threads work on each strip as a team, in all the parts together.

    Where strips add to the same cells there is an ordered section: a thread enters it only after
    the strip before its own has left it. The order of all sums is thus that of one thread.
    """

    steps: tuple[Work, ...]
    strips: Strips
    arena: Arena
    scratch: Buffer
    buffers: tuple[Buffer, ...]
    """The scratch memory, and what the launches touch outside it."""

    @property
    def count(self) -> Size:
        return sizes.ceil_divide(self.strips.total, self.strips.length)

    @property
    def team_length(self) -> Size:
        return self.strips.length * (THREADS if self.strips.is_elastic else 1)

    @cached_property
    def is_team(self) -> Size:
        """1 if all threads work on each strip, and 0 if they take strips alone."""
        if isinstance(self.strips, LoneStrips):
            return 0
        idle = sizes.ceil_divide(self.count, THREADS) * THREADS - self.count
        reason, overlap = 6 * idle - self.count, self.strips.overlap
        if self.strips.accumulated:
            # A team is about half as efficient, since its temporaries pass between cores.
            reason = THREADS - 1 if overlap == 1 else sizes.maximum(reason, THREADS - 2 * overlap)
        return sizes.minimum(sizes.maximum(reason, 0), 1)

    @property
    def team_count(self) -> Size:
        """The strips that the team works on."""
        return self.is_team * sizes.ceil_divide(self.strips.total, self.team_length)

    @property
    def queue_count(self) -> int:
        """One to claim strips from, and one for each ordered section."""
        return 1 + sum(is_ordered for is_ordered, _ in self.sections)

    @cached_property
    def sections(self) -> list[tuple[bool, list[Work]]]:
        """The launches of each kernel or inner loop, and whether they are an ordered section."""
        runs = itertools.groupby(self.steps, lambda x: id(_source(x)))
        sections = [(_source(steps[0]), steps) for steps in (list(run) for _, run in runs)]
        shared = self.strips.accumulated
        return [(not shared.isdisjoint([*x.reads, *x.writes]), steps) for x, steps in sections]


@dataclass(frozen=True, eq=False)
class RepeatLoop:
    """Launches that run again and again. Their temporaries lie in the scratch memory."""

    steps: tuple[Work, ...]
    repeat: Repeat
    arena: Arena
    scratch: Buffer

    @property
    def buffers(self) -> list[Buffer]:
        return [self.scratch, *self.repeat.buffers]


def _source(step: Work) -> Kernel | Strips | Repeat | LibraryCall:
    if isinstance(step, LibraryCall):
        return step
    if isinstance(step, RepeatLoop):
        return step.repeat
    return step.kernel if isinstance(step, Launch) else step.strips


Work: TypeAlias = Launch | StripLoop | RepeatLoop | LibraryCall
Step: TypeAlias = Work | Guard


@dataclass(frozen=True)
class Preparation:
    """Launches that read only frozen weights. They run first, if `memory` starts with a word < 1.

    The caller keeps that memory between calls. After its first cache line comes their arena.
    """

    steps: tuple[Step, ...]
    arena: Arena
    memory: Buffer


@dataclass(frozen=True)
class Launches:
    steps: tuple[Step, ...]
    context: Context
    external: tuple[Buffer, ...]
    """The arguments, then any links, then any preparation's memory, then the constants."""
    arena: Arena
    preparation: Preparation | None = None

    @property
    def all_steps(self) -> tuple[Step, ...]:
        return (*self.preparation.steps, *self.steps) if self.preparation else self.steps

    @property
    def size_names(self) -> tuple[str, ...]:
        """The plan's, then the thread count. With calls, then that of the one that enters."""
        return (*self.context.typical_sizes, *["%entering"] * bool(self.calls))

    @cached_property
    def flat(self) -> list[Launch]:
        return [step for _, step in walk(self.all_steps) if isinstance(step, Launch)]

    @cached_property
    def calls(self) -> list[LibraryCall]:
        return [step for _, step in walk(self.steps) if isinstance(step, LibraryCall)]

    @property
    def timed(self) -> list[Launch | LibraryCall]:
        return [*self.flat, *self.calls]

    @cached_property
    def kernels(self) -> list[Code]:
        """One for each function."""
        return list({launch.code.key: launch.code for launch in self.flat}.values())

    @property
    def scratch_bytes(self) -> int:
        """For each thread."""
        return max((code.scratch_offsets[-1] for code in self.kernels), default=0)

    @property
    def is_parallel(self) -> bool:
        """Whether the caller is to enter with a team. A stage with calls starts its own."""
        return self.has_tasks and not self.calls

    @cached_property
    def has_tasks(self) -> bool:
        has_strips = any(isinstance(x, StripLoop) and x.count != 1 for _, x in walk(self.steps))
        return has_strips or any(x.code.scheduled.tasks not in (0, 1) for x in self.flat)


def walk(steps: Sequence[Step], depth: int = 0) -> Iterator[tuple[int, Step]]:
    for step in steps:
        yield depth, step
        if isinstance(step, StripLoop | RepeatLoop):
            yield from walk(step.steps, depth + 1)


def untuned(subject: str) -> ScheduleConfig:
    return ScheduleConfig()


def sequence(
    plan: Plan,
    machine: Machine,
    choose: Chooser = untuned,
    on_scheduled: Callable[[Code], None] = lambda code: None,
) -> Launches:
    context = Context(machine, {**plan.typical_sizes, str(THREADS): 1})
    once, kernels = rewritten(plan, context)
    room = machine.cache_bytes // 2
    whole = {*plan.external, *(buffer for kernel in once for buffer in kernel.writes)}
    steps = dump.run_pass("strips", in_strips, kernels, whole, context, room, show=format_steps)
    if any(isinstance(step, Repeat) for step in steps):
        steps = dump.run_pass("repeats", arrange_repeats, steps, plan, context, show=format_steps)
    scheduler = _Scheduler(choose, on_scheduled)
    return dump.run_pass("schedule", scheduler.stage, once, steps, plan, context, show=_listing)


def _listing(launches: Launches) -> str:
    calls = []
    for code, buffers in ((launch.code, launch.buffers) for launch in launches.flat):
        given = [*code.parameters.items(), *zip(code.emitted.buffers, buffers, strict=True)]
        calls.append(f"{code.symbol}({', '.join(f'{name}={x}' for name, x in given)})")
    bodies = [format_scheduled(code.symbol, code.emitted) for code in launches.kernels]
    return "\n\n".join(["\n".join(calls), *bodies])


class _Scheduler:
    """Schedules each distinct kernel once."""

    def __init__(self, choose: Chooser, on_scheduled: Callable[[Code], None]) -> None:
        self._choose, self._on_scheduled = choose, on_scheduled
        self._done: dict[str, tuple[Canonical[Kernel], list[Code]]] = {}

    def stage(
        self,
        once: Iterable[Kernel],
        cut: Iterable[Kernel | Guard | Strips | Repeat | LibraryCall],
        plan: Plan,
        context: Context,
    ) -> Launches:
        steps: list[Step] = []
        for step in cut:
            steps += [step] if isinstance(step, Guard) else self._launches(step, context)
        external, preparation = [*plan.arguments, *plan.constants], None
        outside = set(external)
        if first := [launch for kernel in once for launch in self._launches(kernel, context)]:
            uses = [[x for x in launch.buffers if x not in outside] for launch in first]
            made = {x for used in uses for x in used}
            arena = plan_arena([*uses, [x for step in steps for x in step.buffers if x in made]])
            memory = Buffer("prepared", as_dtype("uint8"), CACHE_LINE + arena.size)
            external.insert(len(plan.arguments), memory)
            outside, preparation = outside | made, Preparation(tuple(first), arena, memory)
        if any(isinstance(step, LibraryCall) for _, step in walk(steps)):
            external.insert(len(plan.arguments), LINKS)
        arena = _arena(steps, outside, context)
        return Launches(tuple(steps), context, tuple(external), arena, preparation)

    def _launches(self, step: PlanStep, context: Context) -> Iterator[Work]:
        if isinstance(step, LibraryCall):
            yield step
            return
        if isinstance(step, Repeat):
            body = [
                y
                for x in step.steps
                if not isinstance(x, Guard)
                for y in self._launches(x, context)
            ]
            arena = _arena(body, step.views)
            yield RepeatLoop(
                tuple(body), step, arena, Buffer("pass", as_dtype("uint8"), arena.size)
            )
            return
        if isinstance(step, Strips):
            yield self._strip_loop(step, context)
            return
        assert isinstance(step, Kernel)
        canonical: Canonical[Kernel] = canonicalize(step)
        subject = cache.cache_key(canonical.signature, context.machine, context.typical_sizes)
        if subject not in self._done:
            self._done[subject] = canonical, list(self._codes(canonical.kernel, subject, context))
        first, codes = self._done[subject]
        actual = canonical.places(first, (x for code in codes for x in code.scheduled.buffers))
        for code in codes:
            yield Launch(code, tuple(actual[buffer] for buffer in code.scheduled.buffers), step)

    def _codes(self, kernel: Kernel, subject: str, context: Context) -> Iterator[Code]:
        machine, names, config = context.machine, context.typical_sizes, self._choose(subject)
        for scheduled in schedule(kernel, Context(machine, names, config)):
            named: dict[str, Size] = {name: sizes.Name(name).size for name in names}
            emitted, parameters = generalized(scheduled) or (scheduled, named)
            buffers = [(x.name, x.dtype, x.count) for x in (*emitted.buffers, *emitted.scratch)]
            parts: list[object] = [machine, list(parameters), buffers, emitted]
            if len({name for name, _, _ in buffers}) < len(buffers):
                # The text of the loops cannot tell such buffers apart.
                parts += subject, config
            code = Code(scheduled, emitted, parameters, cache.code_key(GENERATOR, *parts), subject)
            self._on_scheduled(code)
            yield code

    def _strip_loop(self, cut: Strips, context: Context) -> StripLoop:
        start, length = LEVELS[cut.level]
        most = {length: cut.length, **{x.name: x.most for x in cut.lookups}}
        inner = context.assuming({start.text: 0, **{x.text: context.size(most[x]) for x in most}})
        body = (step for step in cut.steps if not isinstance(step, Guard))
        steps = [launch for step in body for launch in self._launches(step, inner)]
        outside = dict.fromkeys([*cut.reads, *cut.writes])
        arena = _arena(steps, outside)
        count = sizes.substitute(arena.size, most)
        if not cut.accumulated or cut.overlap > 1 or cut.is_elastic:
            owners = sizes.minimum(THREADS, cut.count) if isinstance(cut, LoneStrips) else THREADS
            for_one = sizes.substitute(count, {sizes.Name(str(THREADS)): 1})
            count = sizes.ceil_divide(for_one, CACHE_LINE) * CACHE_LINE * owners
        scratch = Buffer("scratch", as_dtype("uint8"), count)
        return StripLoop(tuple(steps), cut, arena, scratch, (scratch, *outside))


def _arena(
    steps: Iterable[Step], outside: Collection[Buffer], context: Context | None = None
) -> Arena:
    uses = (step.reads if isinstance(step, Guard) else step.buffers for step in steps)
    return plan_arena([[x for x in used if x not in outside] for used in uses], context)
