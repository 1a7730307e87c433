"""ResNet-18's step as a file: its size, the time to load it, and its speed."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch.nn.functional import cross_entropy

import pullback as pb
from benchmarks.contest import median_seconds
from benchmarks.steps import WORKLOADS
from benchmarks.tables import table
from pullback.backends.runtime.bundle import read_bundle

_LOAD = """
import sys, time, pullback
start = time.perf_counter()
pullback.load(sys.argv[1])
print(time.perf_counter() - start)
"""


def report() -> Iterator[str]:
    return table(("step.resnet18, saved", "Measured:"), _rows())


def _rows() -> Iterator[tuple[str, str]]:
    model, optimizer, batch = next(w for w in WORKLOADS if w.name == "step.resnet18").build.parts()
    step, arrays = pb.train_step(model, cross_entropy, optimizer, batch), [x.numpy() for x in batch]
    with tempfile.TemporaryDirectory() as folder:
        step.save(path := Path(folder, "step.pbk"))
        yield "The file, with weights and momentum", f"{path.stat().st_size / 1e6:.0f} MB"
        yield "Its code", f"{len(read_bundle(path).code.content) / 1e6:.2f} MB"
        loads = [subprocess.check_output([sys.executable, "-c", _LOAD, path]) for _ in range(5)]
        yield "`pb.load` in a new process", f"{statistics.median(map(float, loads)):.2f} s"
        loaded = pb.load(path)
    np.testing.assert_allclose(loaded(*arrays), step(*batch), rtol=1e-5)
    seconds = median_seconds({"loaded": lambda: loaded(*arrays), "own": lambda: step(*batch)}, 8)
    yield (
        "Its time ÷ the original step's",
        f"{seconds['loaded'] / seconds['own']:.2f}",
    )
