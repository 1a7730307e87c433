"""What must stay small or linear: a call's overhead, a long run's memory, many look-ups."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

from benchmarks.contest import Peers, Run, Shape, median_seconds
from benchmarks.isolation import in_a_new_process, resident_megabytes
from benchmarks.tables import table
from benchmarks.workloads import LISTED
from pullback.backends.runtime import threads


def report() -> Iterator[str]:
    return table(("What", "Measured:"), _rows())


def _rows() -> Iterator[tuple[str, str]]:
    yield "Python's part of step.mlp", f"{1e6 * _overhead():.0f} µs"
    yield "Growth of the resident set in 10,000 steps of it", f"{in_a_new_process(growth):.2f} MB"
    listed = LISTED["tt.11M"]
    bags = {n: _warm(replace(listed, count=n * listed.count)) for n in (1, 10)}
    few, many = median_seconds(bags, 4).values()
    yield "tt.11M with 10× the look-ups", f"{many / few:.1f}× the time"


def _warm(shape: Shape) -> Run:
    run = shape.contest(Peers.NONE).ours["pullback"]
    run()
    return run


def _overhead() -> float:
    """The median of a call's time, less that of its native function."""
    step, launch, native = _warm(LISTED["step.mlp"]), threads.run_on_threads, []

    def timed(function: int, argument: int, count: int) -> None:
        start = time.perf_counter()
        launch(function, argument, count)
        native.append(time.perf_counter() - start)

    with mock.patch.object(threads, "run_on_threads", timed):
        whole = timeit.repeat(step, number=1, repeat=5000)
    return statistics.median(a - b for a, b in zip(whole, native, strict=True))


def growth() -> float:
    step = _warm(LISTED["step.mlp"])
    for _ in range(100):
        step()
    before = resident_megabytes()
    for _ in range(10_000):
        step()
    return resident_megabytes() - before
