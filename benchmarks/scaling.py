"""What must stay small or linear: a call's overhead, a long run's memory, many look-ups."""

from __future__ import annotations

import statistics
import time
import timeit
from collections.abc import Iterator
from unittest import mock

from torch.nn.functional import cross_entropy

import pullback as pb
from benchmarks import embeddings, steps
from benchmarks.contest import Run, median_seconds
from benchmarks.isolation import in_a_new_process, resident_megabytes
from benchmarks.tables import table
from pullback.backends.runtime import threads


def report() -> Iterator[str]:
    return table(("What", "Measured:"), _rows())


def _rows() -> Iterator[tuple[str, str]]:
    yield "Python's part of step.mlp", f"{1e6 * _overhead():.0f} µs"
    yield "Growth of the resident set in 10,000 steps of it", f"{in_a_new_process(growth):.2f} MB"
    bags = {count: embeddings.Bags(count)(False).ours["pullback"] for count in (512, 5120)}
    few, many = median_seconds(bags, 4).values()
    yield "tt.11M with 10× the look-ups", f"{many / few:.1f}× the time"


def _mlp_step() -> Run:
    model, optimizer, batch = steps.WORKLOADS[0].build.parts()
    step = pb.train_step(model, cross_entropy, optimizer, batch)
    step(*batch)
    return lambda: step(*batch)


def _overhead() -> float:
    """The median of a call's time, less that of its native function."""
    step, launch, native = _mlp_step(), threads.run_on_threads, []

    def timed(function: int, argument: int, count: int) -> None:
        start = time.perf_counter()
        launch(function, argument, count)
        native.append(time.perf_counter() - start)

    with mock.patch.object(threads, "run_on_threads", timed):
        whole = timeit.repeat(step, number=1, repeat=5000)
    return statistics.median(a - b for a, b in zip(whole, native, strict=True))


def growth() -> float:
    step = _mlp_step()
    for _ in range(100):
        step()
    before = resident_megabytes()
    for _ in range(10_000):
        step()
    return resident_megabytes() - before
