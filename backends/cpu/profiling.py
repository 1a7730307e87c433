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
from pullback.ir.kernels import LibraryCall


class Profile:
    def __init__(self) -> None:
        self._seconds: dict[Launch | LibraryCall, list[float]] = defaultdict(list)

    def record(self, launches: Sequence[Launch | LibraryCall], seconds: Sequence[float]) -> None:
        for launch, spent in zip(launches, seconds, strict=True):
            self._seconds[launch].append(spent)

    def medians(self) -> dict[Launch, float]:
        """The seconds of each launch of a kernel, in the order that they ran."""
        return {x: statistics.median(s) for x, s in self._seconds.items() if isinstance(x, Launch)}

    def table(self, rows: int | None = 20) -> str:
        """The slowest kernels and calls to libraries, with the launches of each added up."""
        alike = defaultdict(list)
        for x, times in self._seconds.items():
            alike[x.code if isinstance(x, Launch) else x].append((x, statistics.median(times)))
        totals = {key: sum(s for _, s in uses) for key, uses in alike.items()}
        lines = [f"{1e3 * sum(totals.values()):9.3f} ms in {len(self._seconds)} launches"]
        for key in sorted(totals, key=totals.__getitem__, reverse=True)[:rows]:
            first, *_ = uses = [x for x, _ in alike[key]]
            start = f"{1e3 * totals[key]:9.3f} ms  {len(uses)}× "
            if isinstance(first, Launch):
                lines.append(start + describe_kernel(first.kernel))
                lines.append(f"{'':17}{describe_schedule(first.code.scheduled)}")
            else:
                lines.append(start + str(first))
            origins = dict.fromkeys((x.kernel if isinstance(x, Launch) else x).origin for x in uses)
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
