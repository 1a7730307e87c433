"""Where the time goes.

    with profile() as kernels:
        step(x, y)
    print(kernels.table())

Every launch notes the time at which it ends, so a profile needs no other build and costs nothing.
"""

from __future__ import annotations

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from pullback.backends.cpu.launches import Launch, Launches
from pullback.backends.cpu.report import describe_kernel
from pullback.ir import Array


class Profile:
    def __init__(self) -> None:
        self._seconds: dict[Launch, list[float]] = defaultdict(list)

    def record(self, launches: Launches, start: int, ends: Array) -> None:
        """Times are in nanoseconds. A step that ran no task has the end 0."""
        durations = np.diff(np.maximum.accumulate(np.maximum(ends, start)), prepend=start)
        for step, duration in zip(launches.steps, durations, strict=True):
            if isinstance(step, Launch):
                self._seconds[step].append(float(duration) / 1e9)

    def medians(self) -> dict[Launch, float]:
        """The seconds of each launch, in the order that they ran."""
        return {launch: statistics.median(times) for launch, times in self._seconds.items()}

    def table(self, rows: int | None = 20) -> str:
        """The slowest routines, with the launches of each added up."""
        by_symbol = defaultdict(list)
        for launch, seconds in self.medians().items():
            by_symbol[launch.symbol].append((launch, seconds))
        totals = {symbol: sum(s for _, s in uses) for symbol, uses in by_symbol.items()}
        lines = [f"{1e3 * sum(totals.values()):9.3f} ms in {len(self._seconds)} launches"]
        for symbol in sorted(totals, key=totals.__getitem__, reverse=True)[:rows]:
            launch, count = by_symbol[symbol][0][0], len(by_symbol[symbol])
            lines.append(
                f"{1e3 * totals[symbol]:9.3f} ms  {count}× {describe_kernel(launch.kernel)}"
            )
            lines.append(f"{'':17}{launch.routine.tasks} tasks, {launch.routine.summary}")
            origins = dict.fromkeys(use.kernel.origin for use, _ in by_symbol[symbol])
            lines += [f"{'':17}from {origin}" for origin in origins if origin]
        return "\n".join(lines)


current: ContextVar[Profile | None] = ContextVar("profile", default=None)


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Record every cpu stage that this thread runs meanwhile."""
    token = current.set(recording := Profile())
    try:
        yield recording
    finally:
        current.reset(token)
