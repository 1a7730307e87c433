"""Where the time goes.

    with profile() as kernels:
        step(x, y)
    print(kernels.table())

The runner has one thread time its launches, so a profile needs no other build.
"""

from __future__ import annotations

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

from pullback.backends.common.report import describe_kernel
from pullback.backends.cpu.launches import Launch
from pullback.backends.cpu.report import describe_schedule


class Profile:
    def __init__(self) -> None:
        self._seconds: dict[Launch, list[float]] = defaultdict(list)

    def record(self, launches: Sequence[Launch], seconds: Sequence[float]) -> None:
        for launch, spent in zip(launches, seconds, strict=True):
            self._seconds[launch].append(spent)

    def medians(self) -> dict[Launch, float]:
        """The seconds of each launch, in the order that they ran."""
        return {launch: statistics.median(times) for launch, times in self._seconds.items()}

    def table(self, rows: int | None = 20) -> str:
        """The slowest kernels, with the launches of each added up."""
        by_code = defaultdict(list)
        for launch, seconds in self.medians().items():
            by_code[launch.code].append((launch, seconds))
        totals = {code: sum(s for _, s in uses) for code, uses in by_code.items()}
        lines = [f"{1e3 * sum(totals.values()):9.3f} ms in {len(self._seconds)} launches"]
        for code in sorted(totals, key=totals.__getitem__, reverse=True)[:rows]:
            launch, count = by_code[code][0][0], len(by_code[code])
            lines.append(f"{1e3 * totals[code]:9.3f} ms  {count}× {describe_kernel(launch.kernel)}")
            lines.append(f"{'':17}{describe_schedule(launch.code.scheduled)}")
            origins = dict.fromkeys(use.kernel.origin for use, _ in by_code[code])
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
