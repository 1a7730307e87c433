"""Diagonals of matrices whose size varies."""

import pytest
import torch
from eager_training import Twins, normal


@pytest.mark.parametrize("offset", [0, 1, -2])
def test_a_diagonal_keeps_its_size_dynamic(offset):
    def loss(z, _):
        square = z @ z.sin().T
        square.diagonal().mul_(2)
        return square.diagonal(offset).cumsum(0).sin().sum() + square.mean()

    def batch(size):
        return normal(size, 2), normal(size)

    axes = {"input": {0: "batch"}, "target": {0: "batch"}}
    twins = Twins(torch.nn.Linear(2, 2), loss, batch(5), dynamic_axes=axes)
    for size in (5, 8):
        twins.check_step(*batch(size))
