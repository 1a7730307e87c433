"""`tune=True`: time a few schedules for each kernel, and keep the winners in the cache.

A kernel's speed depends on what its neighbours leave in the caches, so none is timed alone. The
whole stage is built once for each candidate, and every launch in it takes its own time.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from pullback.backends import cache
from pullback.backends.contract import Executable
from pullback.backends.cpu import profiling
from pullback.backends.cpu.executable import NativeStage
from pullback.backends.cpu.launches import Chooser, sequence
from pullback.backends.cpu.machine import Machine
from pullback.backends.cpu.schedule import ScheduleConfig
from pullback.backends.runtime.linked import LinkedStage
from pullback.ir.calls import out_of_memory
from pullback.ir.kernels import Estimator, Guard, Plan

CANDIDATES = (
    ScheduleConfig(),
    ScheduleConfig(cache_share=0.25, prefetches=False),
    ScheduleConfig(cache_share=1.5, points_per_task=65536),
    ScheduleConfig(narrowing=1, points_per_task=4096),
)
_ROUNDS = 9
# A challenger must take less than this share of the default's time, or it may only be noise.
_CLEAR_WIN = 0.95


def winners(plan: Plan, machine: Machine, build: Callable[[Plan, Chooser], NativeStage]) -> Chooser:
    subjects = dict.fromkeys(launch.code.subject for launch in sequence(plan, machine).flat)
    known = {subject: cache.read(_key(subject)) for subject in subjects}
    chosen = {subject: CANDIDATES[entry[0]] for subject, entry in known.items() if entry}
    if undecided := [subject for subject in subjects if subject not in chosen]:

        def trying(config: ScheduleConfig) -> NativeStage:
            return build(trial, lambda subject: chosen.get(subject, config))

        # The made-up data may well fail a check.
        steps = tuple(step for step in plan.steps if not isinstance(step, Guard))
        trial = dataclasses.replace(plan, steps=steps)
        timings = _timed(list(map(trying, CANDIDATES)), plan)
        for subject in undecided:
            seconds = [timing[subject] for timing in timings]
            best = int(np.argmin([seconds[0] * _CLEAR_WIN, *seconds[1:]]))
            cache.write(_key(subject), bytes([best]))
            chosen[subject] = CANDIDATES[best]
    return chosen.__getitem__


def _key(subject: str) -> str:
    return cache.cache_key("winner", subject)


def _timed(stages: Sequence[NativeStage], plan: Plan) -> list[dict[str, float]]:
    """For each stage, the seconds of each kernel. They alternate, so that drift hits all alike."""
    estimate = Estimator(plan.typical_sizes)
    try:
        arrays = [np.ones(estimate.size(x.count), x.dtype) for x in plan.arguments]
    except MemoryError as error:
        raise out_of_memory(error) from None
    addresses, sizes = [x.ctypes.data for x in arrays], list(plan.typical_sizes.values())
    with profiling.profile() as profile:
        for runnable in list(map(_without_libraries, stages)) * _ROUNDS:
            runnable.run(addresses, sizes)
    medians = profile.medians()
    timings: list[dict[str, float]] = [defaultdict(float) for _ in stages]
    for seconds, stage in zip(timings, stages, strict=True):
        for launch in stage.launches.flat:
            seconds[launch.code.subject] += medians[launch]
    return timings


class _Idle(Executable):
    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        pass

    def explain(self) -> str:
        return "nothing"


def _without_libraries(stage: NativeStage) -> Executable:
    count = max((call.callee + 1 for call in stage.launches.calls), default=0)
    return LinkedStage(stage, [_Idle()] * count, [0] * count) if count else stage
