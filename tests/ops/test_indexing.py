"""Indexing by tensors against torch, and the checks on indices."""

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch, normal
from differences import run

import pullback as pb
from pullback import ops
from pullback.ir.errors import ArgumentError, OutOfRangeError

X = normal(3, 4, 5)
INDEX = np.array([[2, 0, 2], [1, 2, 2]])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_take(axis):
    assert_matches_torch(
        lambda x, index: ops.take(x, index, axis),
        lambda x, index: x[(*[slice(None)] * axis, index)],
        *(X, INDEX),
    )


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_take_along_axis(axis):
    index = np.repeat(X.argsort(axis), 2, axis)
    assert_matches_torch(
        lambda x, index: ops.take_along_axis(x, index, axis),
        lambda x, index: torch.take_along_dim(x, index, axis),
        *(X, index),
    )


def test_scatter_add():
    assert_matches_torch(
        lambda values, index: ops.scatter_add(values, index, 4),
        lambda values, index: values.new_zeros(4, 5).index_put((index,), values, accumulate=True),
        *(normal(2, 3, 5), INDEX),
    )


def test_scatter_max_shares_the_gradient_among_ties():
    assert_matches_torch(
        lambda values, index: ops.scatter_max(values, index, 3),
        lambda values, index: values.new_full((3,), -9).scatter_reduce(0, index, values, "amax"),
        *(np.array([1.0, 4, 1, 2, 0, 1]), INDEX.ravel()),
    )


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_scatter_set_lets_the_last_write_win(target):
    assert_matches_torch(
        ops.scatter_set,
        lambda table, values, _: torch.stack([values[0, 1], table[1], values[1, 0], table[3]]),
        *(normal(4, 5), normal(2, 3, 5), np.array([[2, 0, 2], [2, -1, 4]])),
        target=target,
    )


def test_an_index_out_of_range_reads_zero_and_adds_nothing():
    table, index = np.array([1.0, 2.0, 4.0]), np.array([-1, 2, 3])
    assert run(ops.gather, table, index)[0].tolist() == [0, 4, 0]
    assert run(lambda x, i: ops.scatter_add(x, i, 3), table, index)[0].tolist() == [0, 0, 2]


@pytest.mark.parametrize("target", ["reference", "cpu"])
@pytest.mark.parametrize("bad", [-1, 3])
def test_take_says_which_index_is_out_of_range(target, bad):
    index = np.array([[0, 1], [bad, 7]])
    message = rf"take: expected an index in \[0, 3\), got {bad} at position \[1, 0\]"
    with pytest.raises(OutOfRangeError, match=message):
        run(ops.take, X, index, target=target)


def test_check():
    def root(x):
        return ops.sqrt(ops.check(x, x >= 0, "root: expected no negative number"))

    assert run(root, np.array([4.0]))[0].tolist() == [2]
    with pytest.raises(ArgumentError, match=r"no negative number, got -2.5 at position \[1\]"):
        run(root, np.array([4, -2.5]))


def test_a_scattered_term_is_finished_before_it_joins_its_cell():
    def residuals(a, b, c):
        return ops.scatter_add(a * b + c, np.zeros(2, "int64"), 3)

    a = np.ones((2, 16), "float32")
    b, c = a * np.float32([[1], [1e8]]), a * np.float32([[0], [-1e8]])
    np.testing.assert_array_equal(pb.compile(residuals)(a, b, c)[0], a[0])
