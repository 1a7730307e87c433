"""How long `train_step` takes in a new process: with an empty cache, and then with that cache."""

from __future__ import annotations

import functools
import tempfile
import time
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import pullback as pb
from benchmarks.isolation import in_a_new_process
from benchmarks.steps import WORKLOADS, Training
from benchmarks.tables import table


def _deep(blocks: int) -> nn.Module:
    def block() -> list[nn.Module]:
        return [nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh()]

    return nn.Sequential(*(layer for _ in range(blocks) for layer in block()))


TRAININGS = {w.name: w.build for w in WORKLOADS if w.family == "step"} | {
    f"{blocks} × (Linear, LayerNorm, Tanh)": Training(
        functools.partial(_deep, blocks), lambda: torch.randn(32, 64), 64
    )
    for blocks in (30, 300)
}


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
