"""Reductions against torch."""

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch, normal
from differences import run

from pullback import ops

X = normal(3, 4, 5)
TIED = X.round()


@pytest.mark.parametrize(
    ("ours", "theirs", "x"),
    [
        (ops.sum, torch.sum, X),
        (ops.mean, torch.mean, X),
        (ops.max, torch.amax, TIED),
        (ops.min, torch.amin, TIED),
        (ops.logsumexp, torch.logsumexp, X * 500),
        (ops.var, lambda x, axis, keep: torch.var(x, axis, correction=0, keepdim=keep), X),
        (ops.any, torch.any, X > 1),
        (ops.all, torch.all, X > -1),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
@pytest.mark.parametrize("axis", [1, -1, (0, 2), (2, 1, 0)], ids=str)
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions(ours, theirs, x, axis, keepdims):
    assert_matches_torch(lambda x: ours(x, axis, keepdims), lambda x: theirs(x, axis, keepdims), x)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, -1])
def test_softmax_does_not_overflow(name, axis):
    ours, theirs = getattr(ops, name), getattr(torch, name)
    assert_matches_torch(lambda x: ours(x, axis), lambda x: theirs(x, axis), X + 1000)


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_argmax_takes_the_first_maximum_or_nan(axis):
    x = np.where(X > 1.5, np.nan, TIED)
    assert_matches_torch(lambda x: ops.argmax(x, axis), lambda x: torch.argmax(x, axis), x)


def test_logsumexp_of_infinities():
    x = np.array([[-np.inf, -np.inf], [np.inf, 0], [-np.inf, 2]])
    assert run(lambda x: ops.logsumexp(x, 1), x)[0].tolist() == [-np.inf, np.inf, 2]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64"])
def test_integer_extremes(dtype):
    limits = np.iinfo(dtype)
    x = np.array([limits.max, limits.min, 1], dtype)
    assert run(lambda x: (ops.min(x), ops.max(x)), x) == [limits.min, limits.max]
