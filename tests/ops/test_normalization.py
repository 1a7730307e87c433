"""Normalisation against torch, and its hand-written backward rule at the second order."""

import pytest
import torch
import torch.nn.functional as F
from against_torch import assert_matches_torch, normal
from differences import check_derivatives

from pullback import ops
from pullback.ir.errors import ShapeError

SHAPES = [(5, 6), (3, 6, 7), (2, 6, 3, 5)]
WEIGHT, BIAS = normal(2, 6)


@pytest.mark.parametrize("shape", SHAPES)
def test_batch_norm_in_training(shape):
    assert_matches_torch(
        ops.batch_norm,
        lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, training=True),
        *(normal(*shape) + 10, WEIGHT, BIAS),
    )


def test_batch_norm_with_given_statistics():
    statistics = (normal(6), normal(6) ** 2)
    assert_matches_torch(
        lambda x, weight: ops.batch_norm(x, weight, eps=0.1, statistics=statistics),
        lambda x, weight: F.batch_norm(x, *map(torch.tensor, statistics), weight, eps=0.1),
        *(normal(2, 6, 3), WEIGHT),
    )


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("groups", [1, 2, 3])
def test_group_norm(shape, groups):
    assert_matches_torch(
        lambda x, weight, bias: ops.group_norm(x, groups, weight, bias),
        lambda x, weight, bias: F.group_norm(x, groups, weight, bias),
        *(normal(*shape), WEIGHT, BIAS),
    )


@pytest.mark.parametrize("rank", [1, 2])
def test_layer_norm(rank):
    x = normal(3, 4, 5)
    assert_matches_torch(
        lambda x, weight, bias: ops.layer_norm(x, weight, bias, rank=rank),
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        *(x, *normal(2, *x.shape[-rank:])),
    )


@pytest.mark.parametrize("norm", [ops.batch_norm, ops.layer_norm, lambda x: ops.group_norm(x, 2)])
def test_second_derivatives(norm):
    check_derivatives(norm, [normal(3, 4, 5)])


def test_bad_shapes():
    with pytest.raises(ShapeError, match="a multiple of 4"):
        ops.group_norm(normal(2, 6), 4)
    with pytest.raises(ShapeError, match="one value per channel"):
        ops.batch_norm(normal(2, 5), WEIGHT)
