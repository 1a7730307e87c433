"""Rows that are ragged, picked by indices further on, or summed one after another."""

import numpy as np
import pytest
import torch

import pullback as pb
from pullback import ops


@pytest.mark.parametrize("width", [3, 15, 22])
def test_a_rows_last_vector_leaves_its_neighbour_alone(fenced, width):
    def products(table, index, x):
        rows = (ops.gather(table, index)[:, None] * x[:, :, None]).sum(1)
        return rows, ops.scatter_add(rows, index, table.shape[0])

    random = np.random.default_rng(width)
    table, x = (random.integers(-9, 9, shape).astype("f") for shape in [(5, width), (37, 6)])
    index = random.integers(5, size=37)
    rows, sums = table[index] * x.sum(1, keepdims=True), np.zeros_like(table)
    np.add.at(sums, index, rows)
    np.testing.assert_equal(tuple(fenced(products)(table, index, x)), (rows, sums))


@pytest.mark.parametrize("count", [0, 3, 2001])
def test_looking_ahead_stops_at_the_last_index(fenced, count):
    def messages(table, source, target):
        rows = ops.gather(table, source) * ops.gather(table, target)
        return ops.scatter_add(rows, target, table.shape[0])

    random = np.random.default_rng(count)
    table = random.integers(-9, 9, (16_000, 43)).astype("f")
    source, target = random.integers(-50, 16_050, (2, count))
    is_inside = (np.minimum(source, target) >= 0) & (np.maximum(source, target) < len(table))
    expected = np.zeros_like(table)
    np.add.at(expected, target[is_inside], table[source[is_inside]] * table[target[is_inside]])
    function = fenced(messages, dynamic_axes={name: {0: "edges"} for name in ("source", "target")})
    np.testing.assert_array_equal(function(table, source, target), expected)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(0, 40), (16, 33), (36, 64), (700, 43)])
def test_sums_over_whole_rows_start_afresh_at_each_call(fenced, shape):
    function = fenced(lambda x, y: (x * y, (x * y).sum(0), ops.pad(x, [(1, 0), (0, 0)]).max(0)))
    for seed in range(2):
        x, y = np.random.default_rng(seed).integers(-9, 9, (2, *shape)).astype("f")
        expected = x * y, (x * y).sum(0), x.max(0, initial=0)
        np.testing.assert_equal(tuple(function(x, y)), expected)


@pytest.mark.slow
def test_a_large_matrixs_runs_round_alike_on_any_number_of_threads():
    def gradient(x, y, index):
        def product(table):
            return ops.einsum("nk,nkr->nr", x, ops.gather(table, index, has_runs=True))

        return pb.vjp(product, ops.zeros((3, 130, 257), x.dtype))[1](ops.tanh(y * y + x[:, :1]))[0]

    random = np.random.default_rng(0)
    x, y = (random.standard_normal((5000, width), "f") for width in (130, 257))
    index = np.sort(random.integers(3, size=5000))
    function, usual, results = pb.compile(gradient), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(function(x, y, index))
    finally:
        torch.set_num_threads(usual)
    terms = np.tanh(y.astype("d") ** 2 + x[:, :1])
    expected = [x[index == i].T @ terms[index == i] for i in range(3)]
    np.testing.assert_allclose(results[0], expected, atol=1e-3)
    assert len({result.tobytes() for result in results}) == 1
    assert "by runs, blocks" in function.explain()
