"""A plan as the list of routines to launch, with a place for every buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.backends.cache import cache_key
from pullback.backends.common import tiling as strips
from pullback.backends.common.arena import CACHE_LINE, Arena, plan_arena, round_up
from pullback.backends.cpu.loops import THREADS, Routine
from pullback.backends.cpu.passes.winograd import with_winograd
from pullback.backends.cpu.printer import format_routine, format_steps
from pullback.backends.cpu.schedule import Context, Habits, schedule
from pullback.ir import Size, dump, sizes
from pullback.ir.kernels import Buffer, Guard, Kernel, Plan
from pullback.ir.kernels.canonical import Canonical, canonicalize
from pullback.ir.lazy import cached_property
from pullback.ir.types import as_dtype

# A call's frame is an array of int64: the addresses of the counters, the scratch memory and the
# arena; then the named sizes and the thread count; then the addresses of the external buffers.
FRAME_HEADER = 3
# The counters are words: the threads that have joined, the time at which the latest launch ended,
# time that belongs to no launch, and each launch's time. The queues follow, a cache line each.
JOINED, CLOCK, IDLE, TIMES = range(4)
WORD = 8

Chooser: TypeAlias = Callable[[str], Habits]
"""From a kernel's `subject` to how it is scheduled."""


@dataclass(frozen=True)
class KernelCode:
    """The routines of one distinct kernel. They share an object file."""

    key: str
    routines: tuple[Routine, ...]
    canonical: Canonical
    size_names: tuple[str, ...]
    subject: str
    """Names the kernel and the machine, where `key` names the habits too."""

    @property
    def symbols(self) -> list[str]:
        return [f"pullback_{self.key[:32]}_{i}" for i in range(len(self.routines))]


@dataclass(frozen=True, eq=False)
class Launch:
    symbol: str
    routine: Routine
    buffers: tuple[Buffer, ...]
    """What the routine's buffers stand for in this launch."""
    kernel: Kernel
    size_names: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class StripLoop:
    """Launches that run a strip at a time.

    Where there are strips enough, each thread takes whole ones alone, in a room of its own. Else
    all threads work on each strip as a team, in all the rooms together.

    Strips that add to the same cells run as a pipeline: a thread enters such a section only after
    the strip before its own has left it. The order of all sums is thus that of one thread. If the
    strips are elastic, a slower thread takes shorter ones.
    """

    steps: tuple[Launch | StripLoop, ...]
    strips: strips.Strips
    arena: Arena
    rooms: Buffer
    buffers: tuple[Buffer, ...]
    """The rooms, and what the steps touch outside them."""

    @property
    def count(self) -> Size:
        return sizes.ceil_divide(self.strips.total, self.strips.length)

    @property
    def team_length(self) -> Size:
        return self.strips.length * (THREADS if self.strips.is_elastic else 1)

    @property
    def is_team(self) -> Size:
        """1 if all threads work on each strip, and 0 if they take strips alone."""
        idle = sizes.ceil_divide(self.count, THREADS) * THREADS - self.count
        reason = 6 * idle - self.count
        if self.strips.accumulated:
            # A team is about half as efficient, since its temporaries pass between cores.
            overlap = self.strips.overlap
            reason = THREADS - 1 if overlap == 1 else sizes.maximum(reason, THREADS - 2 * overlap)
        return sizes.minimum(sizes.maximum(reason, 0), 1)

    @property
    def team_count(self) -> Size:
        """The most strips that the team works on."""
        whole = sizes.ceil_divide(self.strips.total, self.team_length)
        return self.is_team * whole

    @property
    def queues(self) -> int:
        """One to claim strips from, and one for each ordered section."""
        return 1 + sum(is_ordered for is_ordered, _ in self.sections)

    @cached_property
    def sections(self) -> list[tuple[bool, list[Launch | StripLoop]]]:
        """The steps of each kernel or inner loop, and whether strips take turns at them."""
        runs = itertools.groupby(self.steps, lambda x: id(_source(x)))
        sections = [(_source(steps[0]), steps) for steps in (list(run) for _, run in runs)]
        shared = self.strips.accumulated
        return [(not shared.isdisjoint([*x.reads, *x.writes]), steps) for x, steps in sections]


def _source(step: Launch | StripLoop) -> Kernel | strips.Strips:
    return step.kernel if isinstance(step, Launch) else step.strips


Step: TypeAlias = Launch | StripLoop | Guard


@dataclass(frozen=True)
class Launches:
    steps: tuple[Step, ...]
    kernels: tuple[KernelCode, ...]
    context: Context
    external: tuple[Buffer, ...]
    """The arguments, then the constants."""
    arena: Arena

    @property
    def size_names(self) -> tuple[str, ...]:
        """The plan's, then the thread count."""
        return tuple(self.context.typical_sizes)

    @cached_property
    def routines(self) -> list[Routine]:
        return [routine for code in self.kernels for routine in code.routines]

    @cached_property
    def flat(self) -> list[Launch]:
        return [step for _, step in walk(self.steps) if isinstance(step, Launch)]

    @cached_property
    def slots(self) -> dict[Buffer, int]:
        """The word of the frame that holds each external buffer's address."""
        first = FRAME_HEADER + len(self.size_names)
        return {buffer: first + i for i, buffer in enumerate(self.external)}

    @cached_property
    def timers(self) -> dict[Launch, int]:
        return {launch: TIMES + i for i, launch in enumerate(self.flat)}

    @cached_property
    def scratch_bytes(self) -> int:
        """For each thread."""
        return max((scratch_offsets(routine)[-1] for routine in self.routines), default=CACHE_LINE)

    @cached_property
    def padded_bytes(self) -> int:
        """How far into a thread's scratch memory there may be padding."""
        ends = (scratch_offsets(routine)[-1] for routine in self.routines if routine.reads_padding)
        return max(ends, default=CACHE_LINE)

    @property
    def first_queue(self) -> int:
        return round_up((TIMES + len(self.flat)) * WORD, CACHE_LINE)

    @cached_property
    def counter_bytes(self) -> Size:
        return self.first_queue + queue_count(self.steps) * CACHE_LINE

    def signature(self) -> str:
        """All that the entry function depends on."""
        places = {b: (i, b.count) for i, b in enumerate(self.external)} | dict(self.arena.offsets)
        lines: list[object] = [self.size_names, self.padded_bytes]
        for depth, step in walk(self.steps):
            if isinstance(step, StripLoop):
                places |= step.arena.offsets
                cut = step.strips
                sections = [(is_ordered, len(steps)) for is_ordered, steps in step.sections]
                lines.append((cut.total, cut.length, step.team_count, step.rooms.count, sections))
                lines.append((cut.is_elastic, bool(cut.accumulated)))
            name = step.symbol if isinstance(step, Launch) else type(step).__name__
            lines.append((depth, name, [places[buffer] for buffer in touched(step)]))
        return repr(lines)


def walk(steps: Sequence[Step], depth: int = 0) -> Iterator[tuple[int, Step]]:
    for step in steps:
        yield depth, step
        if isinstance(step, StripLoop):
            yield from walk(step.steps, depth + 1)


def untuned(subject: str) -> Habits:
    return Habits()


def sequence(plan: Plan, context: Context, choose: Chooser = untuned) -> Launches:
    external = (*plan.arguments, *plan.constants)
    context = context.assuming({str(THREADS): 1})
    steps: Sequence[strips.Step] = plan.steps
    if plan.options.precision != "exact":
        steps = dump.run_pass("winograd", with_winograd, steps, context, show=format_steps)
    room = context.machine.cache_bytes // 2
    steps = dump.run_pass(
        "strips", strips.in_strips, steps, set(external), context, room, show=format_steps
    )
    return dump.run_pass("schedule", _scheduled, steps, external, context, choose, show=_listing)


def _scheduled(
    cut: Sequence[strips.Step], external: tuple[Buffer, ...], context: Context, choose: Chooser
) -> Launches:
    kernels = _Kernels(choose)
    steps = _sequenced(cut, context, kernels)
    arena = _arena(list(map(touched, steps)), set(external), context)
    return Launches(steps, tuple(kernels.codes.values()), context, external, arena)


def _listing(launches: Launches) -> str:
    calls = [
        f"{x.symbol}({', '.join(map('{}={}'.format, x.routine.buffers, x.buffers))})"
        for x in launches.flat
    ]
    routines = {x.symbol: x.routine for x in launches.flat}
    return "\n\n".join(["\n".join(calls), *itertools.starmap(format_routine, routines.items())])


class _Kernels:
    """Schedules each distinct kernel once."""

    def __init__(self, choose: Chooser) -> None:
        self.codes: dict[str, KernelCode] = {}
        self._choose = choose

    def code(self, canonical: Canonical, context: Context) -> KernelCode:
        subject = cache_key(canonical.signature, context.machine, context.typical_sizes)
        if subject not in self.codes:
            habits = self._choose(subject)
            routines = schedule(
                canonical.kernel, Context(context.machine, context.typical_sizes, habits)
            )
            key, names = cache_key(subject, habits), tuple(context.typical_sizes)
            self.codes[subject] = KernelCode(key, tuple(routines), canonical, names, subject)
        return self.codes[subject]


def _sequenced(
    steps: Iterable[strips.Step], context: Context, kernels: _Kernels
) -> tuple[Step, ...]:
    sequenced: list[Step] = []
    for step in steps:
        if isinstance(step, strips.Strips):
            sequenced.append(_strip_loop(step, context, kernels))
        else:
            sequenced += [step] if isinstance(step, Guard) else _launches(step, context, kernels)
    return tuple(sequenced)


def _launches(kernel: Kernel, context: Context, kernels: _Kernels) -> Iterator[Launch]:
    canonical = canonicalize(kernel)
    code = kernels.code(canonical, context)
    actual = dict(zip(code.canonical.originals, canonical.originals.values(), strict=True))
    for symbol, routine in zip(code.symbols, code.routines, strict=True):
        for own in (buffer for buffer in routine.buffers if buffer not in actual):
            # A temporary of the schedule's. Each use of the kernel gets its own.
            actual[own] = Buffer(own.name, own.dtype, own.count)
        buffers = tuple(actual[buffer] for buffer in routine.buffers)
        yield Launch(symbol, routine, buffers, kernel, code.size_names)


def _strip_loop(cut: strips.Strips, context: Context, kernels: _Kernels) -> StripLoop:
    start, length = strips.LEVELS[cut.level]
    inner = context.assuming({start.text: 0, length.text: cut.length})
    sequenced = _sequenced(cut.steps, inner, kernels)
    steps = [step for step in sequenced if not isinstance(step, Guard)]
    outside = dict.fromkeys([*cut.reads, *cut.writes])
    arena = _arena([step.buffers for step in steps], outside)
    one_room = sizes.substitute(arena.size, {length: cut.length, sizes.Name(str(THREADS)): 1})
    count = sizes.ceil_divide(one_room, CACHE_LINE) * CACHE_LINE * THREADS
    if cut.accumulated and cut.overlap == 1 and not cut.is_elastic:
        count = sizes.substitute(arena.size, {length: cut.length})
    rooms = Buffer("rooms", as_dtype("uint8"), count)
    return StripLoop(tuple(steps), cut, arena, rooms, (rooms, *outside))


def touched(step: Step) -> Sequence[Buffer]:
    return step.reads if isinstance(step, Guard) else step.buffers


def _arena(
    uses: Sequence[Sequence[Buffer]], outside: Collection[Buffer], context: Context | None = None
) -> Arena:
    return plan_arena([[b for b in used if b not in outside] for used in uses], context)


def queue_count(steps: Sequence[Step]) -> Size:
    """One for each time that the team shares out tasks or strips, and for each ordered section."""
    return sizes.total(
        step.team_count * queue_count(step.steps) + step.queues
        if isinstance(step, StripLoop)
        else 1
        for step in steps
    )


def scratch_offsets(routine: Routine) -> list[int]:
    """Where each scratch buffer starts in a thread's memory, and where the last one ends.

    The first line holds the thread's own clock, and its run of tasks.
    """
    lengths = (round_up(int(b.count) * b.dtype.itemsize, CACHE_LINE) for b in routine.scratch)
    return list(itertools.accumulate(lengths, initial=CACHE_LINE))
