"""Training steps under `torch.autocast` on a CPU, against the same steps in float32."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from benchmarks.contest import Run, median_seconds
from benchmarks.isolation import in_a_new_process
from benchmarks.memory import RETURNING, rise
from benchmarks.steps import with_pullback
from benchmarks.tables import table
from benchmarks.workloads import LISTED

NAMES = ("lm.llama", "step.encoder", "step.resnet18")
SECONDS = 10


def report() -> Iterator[str]:
    columns = ("float32, ms:", "bfloat16, ms:", "Ratio:", "float32, MB:", "bfloat16, MB:", "Ratio:")
    yield from table(("Workload", *columns), map(_row, NAMES))


def _row(name: str) -> list[str]:
    seconds = median_seconds({x: _step(name, x) for x in (False, True)}, SECONDS)
    times = [1e3 * x for x in seconds.values()]
    sizes = [in_a_new_process(_megabytes, name, x, **RETURNING) for x in (False, True)]
    cells = (f"{a:.0f} {b:.0f} {b / a:.2f}".split() for a, b in (times, sizes))
    return [name, *(cell for triple in cells for cell in triple)]


def _megabytes(name: str, is_mixed: bool) -> float:
    return rise(_step(name, is_mixed), calls=3)


def _step(name: str, is_mixed: bool) -> Run:
    shape, mode = LISTED[name], torch.autocast("cpu", torch.bfloat16, enabled=is_mixed)
    model, x, y = shape.parts()
    with mode:
        return mode(with_pullback(model, shape.optimizer(model), x, y, shape.loss))
