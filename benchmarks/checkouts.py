"""This checkout against another, each in a process of its own and on the same workload code."""

from __future__ import annotations

import contextlib
import gc
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks import cold
from benchmarks.contest import Peers, Run, Shape, Workload
from benchmarks.isolation import ALLOCATOR, Process
from benchmarks.tables import geometric_means, table

SECONDS = 3
_FEWEST_ROUNDS = 7
_TURN = 0.08
# OpenMP's threads spin for some milliseconds after their work, and would slow the other process.
_PAUSE = 0.02
_SAMPLED_ELEMENTS = 1000

Row = list[object]


def python_of(checkout: Path) -> str:
    """Raises ValueError unless the checkout's environment imports the checkout's own pullback."""
    python = checkout.absolute() / ".venv" / "bin" / "python"
    if not python.exists():
        raise ValueError(f"expected a checkout with an environment, but there is no {python}")
    command = [python, "-c", "import pullback; print(pullback.__file__, end='')"]
    found = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    if not found or not Path(found).resolve().is_relative_to(checkout.resolve()):
        raise ValueError(f"expected {python} to import its checkout's pullback, got {found!r}")
    return str(python)


class Comparison:
    """A ratio is the other checkout's time over this one's. A failure costs one workload."""

    def __init__(self, other: str | None, seconds: float = SECONDS) -> None:
        """`other` is the other checkout's Python. Only `prepare` can do without."""
        self._pythons = [sys.executable, other] if other else [sys.executable]
        self._seconds = seconds
        self._ratios: list[tuple[str, float]] = []
        self.failures: list[str] = []

    def prepare(self, workloads: Sequence[Workload]) -> Iterator[str]:
        """Fill the kernel caches, and time nothing."""

        def row(workload: Workload, sides: Sequence[Process]) -> Row:
            _load_on(sides, workload.shape)
            return [workload.name, workload.shape]

        return table(("Compiled", "Shape"), self._rows(workloads, row, self._pythons))

    def speed(self, workloads: Sequence[Workload]) -> Iterator[str]:
        columns = "This, ms:", "Other, ms:", "Ratio:", "Its quartiles:", "Results differ by:"
        rows = self._rows(workloads, self._speed_row, self._pythons)
        return table(("Workload", "Shape", *columns), rows)

    def cold(self, workloads: Sequence[Workload]) -> Iterator[str]:
        columns = "Cold, s:", "Other, s:", "Ratio:", "Warm, s:", "Other, s:", "Ratio:"
        rows = self._rows(workloads, lambda workload, _: self._cold_row(workload), [])
        return table(("Workload", *columns), rows)

    def means(self) -> Iterator[str]:
        rows = (
            [group, f"{mean:.2f}×", f"{min(x for g, x in self._ratios if g == group):.2f}×"]
            for group, mean in geometric_means(self._ratios).items()
        )
        return table(("Family", "Geometric mean:", "Least:"), rows)

    def _rows(
        self,
        workloads: Sequence[Workload],
        row: Callable[[Workload, Sequence[Process]], Row],
        pythons: Sequence[str],
    ) -> Iterator[Row]:
        """One process for each of the Pythons serves all workloads, unless one fails."""
        remaining = deque(workloads)
        while remaining:
            try:
                with contextlib.ExitStack() as stack:
                    sides = [stack.enter_context(Process(x, **ALLOCATOR)) for x in pythons]
                    while remaining:
                        yield row(workload := remaining.popleft(), sides)
            except ChildProcessError as error:
                self.failures.append(workload.name)
                yield [workload.name, f"{workload.shape}: {error}"]

    def _speed_row(self, workload: Workload, sides: Sequence[Process]) -> Row:
        pairs = zip(*_load_on(sides, workload.shape), strict=True)
        difference = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
        times: dict[Process, list[float]] = {side: [] for side in sides}
        (ours, theirs), order = times.values(), list(sides)
        end = time.monotonic() + self._seconds
        while len(ours) < _FEWEST_ROUNDS or time.monotonic() < end:
            for side in order:
                times[side].append(side.call(_turn))
            order.reverse()
        # The turns of one round meet the same load on the host.
        low, ratio, high = statistics.quantiles(b / a for a, b in zip(ours, theirs, strict=True))
        self._ratios.append((workload.group, ratio))
        medians = [f"{1e3 * statistics.median(each):.3g}" for each in times.values()]
        cells = f"{ratio:.2f}×", f"{low:.2f}–{high:.2f}", f"{difference:.0e}"
        return [workload.name, workload.shape, *medians, *cells]

    def _cold_row(self, workload: Workload) -> Row:
        starts = [cold.starts(workload.shape, python) for python in self._pythons]
        row: Row = [workload.name]
        for group, ours, theirs in zip(("cold", "warm"), *starts, strict=True):
            self._ratios.append((group, theirs / ours))
            row += [f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}×"]
        return row


def _load_on(sides: Sequence[Process], shape: Shape) -> list[list[np.ndarray]]:
    for side in sides:
        side.submit(_load, shape)
    return [side.result() for side in sides]


# The rest runs in the two processes.
_run: Run | None = None


def _load(shape: Shape) -> list[np.ndarray]:
    """Returns a sample of each result of two calls, the second of which shows any update."""
    global _run
    _run = None
    gc.collect()
    _run = shape.contest(Peers.NONE).ours["pullback"]
    samples = []
    for _ in range(2):
        results = _run()
        for x in results if isinstance(results, list) else [results]:
            stride = x.numel() // _SAMPLED_ELEMENTS | 1
            samples.append(x.detach().flatten()[::stride].numpy().copy())
    return samples


def _turn() -> float:
    """The median seconds of one or more calls."""
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < _TURN:
        _run()
        marks.append(time.perf_counter())
    time.sleep(_PAUSE)
    return float(np.median(np.diff(marks)))
