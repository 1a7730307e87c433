"""Products with gathered matrices: by runs of equal indices, and in strips."""

import numpy as np
import pytest
import torch

import pullback as pb
from pullback import ops

MATRICES = 70
COUNTED = {name: {0: "count"} for name in ("x", "index", "bins")}


def turned(x, table, index):
    return ops.einsum("nak,nrk->nar", x, ops.gather(table, index, has_runs=True))


def picked(table, index):
    padded = np.concatenate([table, np.zeros_like(table[:1])]).astype(float)
    return padded[np.where((index >= 0) & (index < len(table)), index, len(table))]


def indices(rng, count, is_sorted=True):
    """Some lie outside the table."""
    index = rng.integers(-1, MATRICES + 1, count)
    return np.sort(index) if is_sorted else index


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "dtype"), [(4, 32, 64, "float32"), (3, 19, 37, "float64")]
)
def test_runs_of_any_length(fenced, rows, columns, depth, dtype):
    rng = np.random.default_rng(0)
    function = fenced(turned, dynamic_axes={"x": {0: "count"}, "index": {0: "count"}})
    table = rng.standard_normal((MATRICES, columns, depth), dtype)
    for index in (indices(rng, 600), indices(rng, 50, False), np.full(300, 7), [69], []):
        index = np.asarray(index, "int64")
        x = rng.standard_normal((len(index), rows, depth), dtype)
        expected = x @ picked(table, index).transpose(0, 2, 1)
        np.testing.assert_allclose(
            function(x, table, index), expected, atol=100 * np.finfo(dtype).resolution
        )
    assert "by runs" in function.explain()


def test_a_hint_where_there_is_no_matrix():
    def dots(x, table, index):
        rows = ops.gather(table, index, has_runs=True)
        return ops.einsum("nk,nk->n", rows, x[:, None].broadcast_to(rows.shape))

    rng = np.random.default_rng(0)
    x, table, index = rng.standard_normal(40), rng.standard_normal((MATRICES, 32)), indices(rng, 40)
    np.testing.assert_allclose(pb.compile(dots)(x, table, index), picked(table, index).sum(1) * x)


def pipeline(x, table, index, bins):
    """It has a ragged product, a result to write, long rows to add to, and short ones."""
    y = turned(x, table, index)
    z = ops.einsum("nar,nrk->nak", y, ops.gather(table, index))
    outer = ops.einsum("nar,nak->nrk", y, z)
    return z, ops.scatter_add(outer, index, MATRICES), ops.scatter_add(y, bins, 9)


def arguments(rng, count):
    x, table = (rng.standard_normal(s, "float32") for s in [(count, 4, 256), (MATRICES, 32, 256)])
    return x, table / 16, indices(rng, count), rng.integers(9, size=count)


def test_strips_read_no_index_beyond_the_last(fenced):
    rng, function = np.random.default_rng(0), fenced(pipeline, dynamic_axes=COUNTED)
    for count in (2500, 17, 1, 0):
        x, table, index, bins = given = arguments(rng, count)
        y = x @ picked(table, index).transpose(0, 2, 1)
        z = y @ picked(table, index)
        outer = [np.einsum("nar,nak->rk", y[index == i], z[index == i]) for i in range(MATRICES)]
        expected = z, outer, [y[bins == i].sum(0) for i in range(9)]
        for found, exact in zip(function(*given), expected, strict=True):
            np.testing.assert_allclose(found, exact, atol=1e-3)
    assert "in strips" in function.explain()


def test_the_bits_do_not_depend_on_where_strips_cut_the_runs():
    given, function = arguments(np.random.default_rng(0), 2500), pb.compile(pipeline)
    usual, results = torch.get_num_threads(), set()
    try:
        for count in (1, 2, 3, 3, 4, 64):
            torch.set_num_threads(count)
            results.add(b"".join(y.tobytes() for y in function(*given)))
    finally:
        torch.set_num_threads(usual)
    assert len(results) == 1
    assert "in strips" in function.explain() and "by runs" in function.explain()
