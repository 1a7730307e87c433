"""From a model to the end of its first step, in a new process: with empty caches, and again."""

from __future__ import annotations

import compileall
import importlib.util
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence

import torch
from torch.nn.functional import cross_entropy

from benchmarks.contest import Workload
from benchmarks.isolation import Process
from benchmarks.steps import Trainer, Training, sgd, with_inductor, with_pullback
from benchmarks.tables import table

# Inductor keeps its precompiled headers under TMPDIR, whatever its own variable says.
_CACHES = (
    "PULLBACK_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TMPDIR",
    "XDG_CACHE_HOME",
    "CCACHE_DIR",
)
_PACKAGES = ("pullback", "pullback.backends", "pullback.compiler", "pullback.ir", "pullback.ops")


def report(workloads: Sequence[Workload], has_peer: bool) -> Iterator[str]:
    ratios = []

    def row(workload: Workload) -> list[object]:
        cold, warm = starts(workload.shape)
        cells = [workload.name, workload.shape, f"{cold:.1f}", f"{warm:.1f}"]
        if not has_peer:
            return [*cells, "–", "–"]
        (theirs,) = starts(workload.shape, trainer=with_inductor, count=1)
        ratios.append(theirs / cold)
        return [*cells, f"{theirs:.1f}", f"{ratios[-1]:.2f}×"]

    columns = "Workload", "Shape", "Cold, s:", "Warm, s:", "Inductor cold, s:", "Ratio:"
    yield from table(columns, map(row, workloads))
    yield ""
    if ratios:
        yield f"- Geometric mean of cold: {statistics.geometric_mean(ratios):.2f}×."


def starts(
    training: Training,
    python: str = sys.executable,
    trainer: Trainer = with_pullback,
    count: int = 2,
) -> list[float]:
    """The seconds in each of `count` processes. They share caches, which are empty at first."""
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(count):
            with Process(python, **dict.fromkeys(_CACHES, folder)) as process:
                times.append(process.call(_first_step, training, trainer))
    return times


def _first_step(training: Training, trainer: Trainer) -> float:
    # pip leaves bytecode for torch, but none for a checkout.
    for package in _PACKAGES:
        for folder in importlib.util.find_spec(package).submodule_search_locations:
            compileall.compile_dir(folder, quiet=2)
    model, x, y = training.parts()
    optimizer = sgd(model)
    start = time.perf_counter()
    loss = float(trainer(model, optimizer, x, y)())
    seconds = time.perf_counter() - start
    untrained, *_ = training.parts()
    with torch.no_grad():
        expected = float(cross_entropy(untrained(x), y))
    if not math.isclose(loss, expected, rel_tol=1e-4):
        raise AssertionError(f"expected a loss of {expected}, got {loss}")
    return seconds
