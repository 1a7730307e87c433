"""A plan as the list of routines to launch, with a place for every buffer."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import itertools
from dataclasses import dataclass
from pathlib import Path

import pullback.backends
import pullback.ir
from pullback.backends.arena import CACHE_LINE, Arena, plan_arena, round_up
from pullback.backends.canonical import Canonical, canonicalize
from pullback.backends.cpu.loops import Routine
from pullback.backends.cpu.schedule import Context, schedule
from pullback.ir.kernels import Buffer, Guard, Kernel, Plan

# A call's frame is an array of int64: the addresses of the counters, the scratch memory and the
# arena; then the named sizes; then the addresses of the external buffers.
FRAME_HEADER = 3
COUNTER_BYTES = CACHE_LINE


@dataclass(frozen=True)
class KernelCode:
    """The routines of one distinct kernel. They share an object file."""

    key: str
    routines: tuple[Routine, ...]
    canonical: Canonical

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


@dataclass(frozen=True)
class Launches:
    steps: tuple[Launch | Guard, ...]
    kernels: tuple[KernelCode, ...]
    size_names: tuple[str, ...]
    external: tuple[Buffer, ...]
    """The arguments, then the constants."""
    arena: Arena

    @functools.cached_property
    def routines(self) -> list[Routine]:
        return [routine for code in self.kernels for routine in code.routines]

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """For each thread."""
        return max((scratch_offsets(routine)[-1] for routine in self.routines), default=0)

    @property
    def counter_bytes(self) -> int:
        """A queue for each step, after one that counts the threads."""
        return (len(self.steps) + 1) * COUNTER_BYTES

    def signature(self) -> str:
        """All that the entry function depends on."""
        places = {b: (i, b.count) for i, b in enumerate(self.external)} | dict(self.arena.offsets)
        steps = [
            (step.symbol, [places[b] for b in step.buffers])
            if isinstance(step, Launch)
            else [places[b] for b in step.reads]
            for step in self.steps
        ]
        return repr((steps, self.size_names))


def sequence(plan: Plan, context: Context) -> Launches:
    kernels: dict[str, KernelCode] = {}
    steps: list[Launch | Guard] = []
    for step in plan.steps:
        if isinstance(step, Guard):
            steps.append(step)
            continue
        canonical = canonicalize(step)
        key = cache_key(canonical.signature, context.machine, context.typical_sizes)
        if key not in kernels:
            kernels[key] = KernelCode(key, tuple(schedule(canonical.kernel, context)), canonical)
        code = kernels[key]
        actual = dict(zip(code.canonical.originals, canonical.originals.values(), strict=True))
        for symbol, routine in zip(code.symbols, code.routines, strict=True):
            for own in (buffer for buffer in routine.buffers if buffer not in actual):
                # A temporary of the schedule's. Each use of the kernel gets its own.
                actual[own] = Buffer(own.name, own.dtype, own.count)
            steps.append(Launch(symbol, routine, tuple(actual[b] for b in routine.buffers), step))
    external = (*plan.arguments, *plan.constants)
    placed = set(external)
    uses = [step.buffers if isinstance(step, Launch) else step.reads for step in steps]
    arena = plan_arena([[buffer for buffer in used if buffer not in placed] for used in uses])
    return Launches(
        tuple(steps), tuple(kernels.values()), tuple(plan.typical_sizes), external, arena
    )


def scratch_offsets(routine: Routine) -> list[int]:
    """Where each scratch buffer starts in a thread's memory, and where the last one ends."""
    lengths = (round_up(int(b.count) * b.dtype.itemsize, CACHE_LINE) for b in routine.scratch)
    return list(itertools.accumulate(lengths, initial=0))


def cache_key(*parts: object) -> str:
    return hashlib.sha256(repr((_toolchain(), parts)).encode()).hexdigest()


@functools.cache
def _toolchain() -> str:
    """A digest of everything between a kernel and its code, so that no stale entry is ever used."""
    digest = hashlib.sha256(importlib.metadata.version("apache-tvm").encode())
    for package in (pullback.ir, pullback.backends):
        for path in sorted(Path(package.__path__[0]).rglob("*")):
            if path.suffix in (".py", ".ll"):
                digest.update(path.read_bytes())
    return digest.hexdigest()
