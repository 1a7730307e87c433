"""ResNet-18's step as a file: its size, the time to load it, and its speed."""

from __future__ import annotations

import json
import statistics
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from torch.nn.functional import cross_entropy

import pullback as pb
from benchmarks.contest import median_seconds
from benchmarks.steps import sgd
from benchmarks.tables import table
from benchmarks.workloads import LISTED

_LOAD = """
import sys, time, pullback
start = time.perf_counter()
pullback.load(sys.argv[1])
print(time.perf_counter() - start)
"""


def report() -> Iterator[str]:
    return table(("step.resnet18, saved", "Measured:"), _rows())


def _rows() -> Iterator[tuple[str, str]]:
    model, *batch = LISTED["step.resnet18"].parts()
    step = pb.train_step(model, cross_entropy, sgd(model), batch)
    arrays = [x.numpy() for x in batch]
    with tempfile.TemporaryDirectory() as folder:
        step.save(path := Path(folder, "step.pbk"))
        yield "The file, with weights and momentum", f"{path.stat().st_size / 1e6:.0f} MB"
        yield "Its code", f"{_code_bytes(path) / 1e6:.2f} MB"
        loads = [subprocess.check_output([sys.executable, "-c", _LOAD, path]) for _ in range(5)]
        yield "`pb.load` in a new process", f"{statistics.median(map(float, loads)):.2f} s"
        loaded = pb.load(path)
    np.testing.assert_allclose(loaded(*arrays), step(*batch), rtol=1e-5)
    seconds = median_seconds({"loaded": lambda: loaded(*arrays), "own": lambda: step(*batch)}, 8)
    yield (
        "Its time ÷ the original step's",
        f"{seconds['loaded'] / seconds['own']:.2f}",
    )


def _code_bytes(path: Path) -> int:
    """As docs/file-format.md has it."""
    with path.open("rb") as file:
        (length,) = struct.unpack("<12xI32x", file.read(48))
        sections = json.loads(file.read(length))["sections"]
    return next(section["length"] for section in sections if section["name"] == "code")
