"""Factors, solves and determinants against torch: written out, in one block, and in several."""

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch, normal
from differences import check_derivatives, program_for, run

import pullback as pb
from pullback import ir, ops

lengths = pytest.mark.parametrize("n", [0, 1, 3, 7, pytest.param(67, marks=pytest.mark.slow)])


def definite(*shape):
    x = normal(*shape, shape[-1] + 5)
    return x @ x.swapaxes(-1, -2) / (shape[-1] + 5) + np.eye(shape[-1])


def regular(*shape):
    """Its elimination needs pivots."""
    return np.roll(normal(*shape, shape[-1]) / 10 + np.eye(shape[-1]), 1, -1)


@lengths
def test_cholesky(n):
    assert_matches_torch(ops.cholesky, torch.linalg.cholesky, definite(2, n))


@lengths
@pytest.mark.parametrize(("lower", "is_unit"), [(True, False), (False, True)])
def test_triangular_solves_read_one_triangle(n, lower, is_unit):
    assert_matches_torch(
        lambda a, b: ops.solve_triangular(a, b, lower, is_unit),
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=not lower, unitriangular=is_unit),
        definite(n),
        normal(2, n, 3),
    )


@lengths
def test_elimination(n):
    a = regular(2, n)
    assert_matches_torch(ops.solve, torch.linalg.solve, a, normal(1, n, 3))
    assert_matches_torch(ops.det, torch.linalg.det, a)
    assert_matches_torch(
        lambda a: ops.multiply(*ops.slogdet(a)), lambda a: a.slogdet()[0] * a.slogdet()[1], a
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [lambda a: ops.cholesky(a @ a.T), ops.inv, ops.det, lambda a: ops.slogdet(a)[1]]
)
def test_second_derivatives(function):
    check_derivatives(function, [regular(5)])


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_one_program_serves_every_size(target):
    square = ir.TensorType((ir.named("n"),) * 2, np.dtype(float))
    program = program_for(lambda a: (ops.cholesky(a), ops.inv(a), ops.det(a)), [square], target)
    for a in map(definite, (0, 2, 33)):
        expected = np.linalg.cholesky(a), np.linalg.inv(a), np.linalg.det(a)
        for found, wanted in zip(program(a), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-11, atol=1e-13)


@pytest.mark.slow
def test_compiled_blocks():
    """The inner loop ends in the slot where it began, and its result is gathered from."""
    assert_matches_torch(ops.cholesky, torch.linalg.cholesky, definite(64), target="cpu")


@pytest.mark.parametrize("n", [2, 6])
def test_bad_matrices_are_named(n):
    ones = np.ones((n, n))
    with pytest.raises(pb.PullbackError, match="cholesky: expected a positive definite"):
        run(ops.cholesky, ones)
    with pytest.raises(pb.PullbackError, match="expected an invertible"):
        run(ops.inv, ones)
    with pytest.raises(pb.PullbackError, match="det: expected square matrices"):
        run(ops.det, ones[1:])
    assert run(lambda a: (ops.det(a), *ops.slogdet(a)), ones) == [0, 0, -np.inf]
