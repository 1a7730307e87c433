"""How long `train_step` takes in a new process: with an empty cache, and then with that cache."""

from __future__ import annotations

import dataclasses
import tempfile
import time
from collections.abc import Iterator

import torch
from torch.nn.functional import cross_entropy

import pullback as pb
from benchmarks.isolation import in_a_new_process
from benchmarks.steps import WORKLOADS, Encoder
from benchmarks.tables import table

TRAININGS = {w.name: w.build for w in WORKLOADS if w.family == "step"}
TRAININGS["step.encoder, 10× the layers"] = dataclasses.replace(
    TRAININGS["step.encoder"], model=lambda: Encoder(depth=40)
)


def report() -> Iterator[str]:
    return table(("Step", "Cold, s:", "From the cache, s:"), map(_row, TRAININGS))


def _row(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as cache:
        times = [in_a_new_process(seconds_for, name, PULLBACK_CACHE_DIR=cache) for _ in range(2)]
    return [name, *(f"{seconds:.1f}" for seconds in times)]


def seconds_for(name: str) -> float:
    """Tracing, planning, building and linking. Importing torch and making the model are not."""
    model, optimizer, (x, y) = TRAININGS[name].parts()
    start = time.perf_counter()
    step = pb.train_step(model, cross_entropy, optimizer, (x, y))
    seconds = time.perf_counter() - start
    expected = cross_entropy(model(x), y).detach()
    torch.testing.assert_close(step(x, y), expected, rtol=1e-4, atol=0)
    return seconds
