"""Grouped products of matrices large enough for each run to be packed."""

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch, normal

from pullback import ops


@pytest.mark.slow
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_runs_of_any_length(order):
    """Of no row, of one, and of several blocks. The last rows have no group."""
    ends, picks = np.array([0, 1, 8, 8, 700]), np.random.default_rng(0).integers(50, size=709)

    def looped(x, w):
        rows = x[picks].tensor_split(ends.tolist())
        products = [part @ matrix for part, matrix in zip(rows, w.permute(order), strict=False)]
        return torch.cat([*products, x.new_zeros(9, products[0].shape[1])]).tanh()

    assert_matches_torch(
        lambda x, w: ops.tanh(ops.grouped_matmul(ops.gather(x, picks), w.transpose(order), ends)),
        looped,
        normal(50, 181),
        normal(5, 181, 203).transpose(order).copy() / 14,
        target="cpu",
    )
