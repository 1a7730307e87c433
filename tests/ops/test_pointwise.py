"""Pointwise functions against torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from against_torch import assert_matches_torch, normal

from pullback import ops

# With the points at which functions have kinks, steps and ties.
X = np.concatenate([normal(20) * 2, [-1, -0.5, 0, 0.5, 1, 1.5, 2.5]])


UNARY = "abs ceil cos erf exp expm1 floor isnan negative relu round sigmoid sign sin square tanh"


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_any_number(name):
    assert_matches_torch(getattr(ops, name), getattr(torch, name), X)


@pytest.mark.parametrize("name", ["log", "log1p", "sqrt", "rsqrt"])
def test_functions_of_positive_numbers(name):
    assert_matches_torch(getattr(ops, name), getattr(torch, name), abs(X) + 0.1)


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide", "maximum", "minimum"])
def test_binary_functions_broadcast(name):
    assert_matches_torch(getattr(ops, name), getattr(torch, name), X, np.array([[0.5], [-1]]))


def test_power():
    assert_matches_torch(ops.power, torch.pow, abs(X), np.array([[0], [1], [2.5]]))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (ops.silu, F.silu),
        (ops.gelu, F.gelu),
        (lambda x: ops.gelu(x, approximate=True), lambda x: F.gelu(x, approximate="tanh")),
        (lambda x: ops.leaky_relu(x, 0.2), lambda x: F.leaky_relu(x, 0.2)),
        (lambda x: ops.clip(x, -0.9, 0.6), lambda x: x.clamp(-0.9, 0.6)),
        (lambda x: ops.clip(x, high=0.6), lambda x: x.clamp(max=0.6)),
        (lambda x: ops.where(x > 0, x * x, 3), lambda x: torch.where(x > 0, x * x, 3)),
        (lambda x: x * ops.stop_gradient(x), lambda x: x * x.detach()),
        (lambda x: ops.cast(x, "int32"), lambda x: x.int()),
    ],
)
def test_composed_functions(ours, theirs):
    assert_matches_torch(ours, theirs, X)
