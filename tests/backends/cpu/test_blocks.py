"""Matrix products cut into many blocks, between guard pages and against numpy."""

import dataclasses
import random

import numpy as np
import pytest
import torch
from plans import graph_of

from pullback import ops
from pullback.backends.cpu.guard_pages import GuardPageBackend
from pullback.backends.cpu.machine import this_machine
from pullback.compiler import driver
from pullback.ir import sizes

EPILOGUES = [lambda y, b: y, lambda y, b: ops.relu(y + b), lambda y, b: ops.tanh(y / 30) * b]


def compiled(monkeypatch, function, shapes, typical):
    """For so small a cache that every axis is cut."""
    backend = GuardPageBackend(dataclasses.replace(this_machine(), cache_bytes=16384))
    graph = graph_of(function, *shapes)
    with monkeypatch.context() as patch:
        patch.setattr(driver, "backend_for", lambda target: backend)
        program = driver.compile_graph(graph, "cpu", typical_sizes=typical)
    return graph, program


def drawn(seed, monkeypatch):
    draw = random.Random(seed)
    lengths = {name: draw.choice([16, 64, 96, 150, 197, 320]) for name in "mkn"}
    named = draw.sample("mkn", seed % 3)
    turned, epilogue = [draw.random() < 0.5 for _ in "ab"], draw.choice(EPILOGUES)

    def shapes(m, k, n):
        return [(k, m) if turned[0] else (m, k), (n, k) if turned[1] else (k, n), (n,)]

    def layer(a, b, bias):
        return epilogue((a.T if turned[0] else a) @ (b.T if turned[1] else b), bias)

    symbols = lengths | {name: sizes.named(name) for name in named}
    graph, program = compiled(monkeypatch, layer, shapes(**symbols), lengths)
    others = [lengths | {name: length} for name in named for length in (0, 1, 401)]
    return graph, program, [shapes(**each) for each in (lengths, *others)]


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 30))]
)
def test_any_layout_epilogue_and_length(seed, monkeypatch):
    graph, program, calls = drawn(seed, monkeypatch)
    reference, rng = driver.compile_graph(graph, "reference"), np.random.default_rng(seed)
    for shapes in calls:
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        np.testing.assert_allclose(program(*arrays)[0], reference(*arrays)[0], atol=2e-4)


def test_shares_of_any_length_give_the_same_bits():
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(500, 1100), (90, 1100)]]
    graph = graph_of(lambda a, b: a @ b.T, *(x.shape for x in arrays))
    program, before, results = driver.compile_graph(graph, "cpu"), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(program(*arrays)[0])
    finally:
        torch.set_num_threads(before)
    assert all(np.array_equal(results[0], other) for other in results)
    np.testing.assert_allclose(results[0], arrays[0] @ arrays[1].T, atol=1e-3)
