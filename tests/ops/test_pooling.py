"""Pooling against torch."""

import numpy as np
import pytest
import torch.nn.functional as F
from against_torch import assert_matches_torch, normal

from pullback import ops

# size, stride, padding
GEOMETRIES = [
    ((2,), None, 0),
    ((3,), 4, 1),
    ((2, 2), 2, 1),
    ((3, 3), 2, 1),
    ((3, 2), (1, 3), (1, 0)),
    ((2, 3, 2), 2, 0),
]


def image(rank):
    return normal(2, 3, *(7, 8, 5)[:rank])


@pytest.mark.parametrize(("size", "stride", "padding"), GEOMETRIES)
@pytest.mark.parametrize("dilation", [1, 2])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("has_ties", [False, True])
def test_max_pool(size, stride, padding, dilation, ceil_mode, has_ties):
    x = image(len(size))
    options = (size, stride, padding, dilation, ceil_mode)
    assert_matches_torch(
        lambda x: ops.max_pool(x, *options),
        lambda x: getattr(F, f"max_pool{len(size)}d")(x, *options),
        np.sign(x) if has_ties else x,
    )


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_max_pool_never_picks_the_padding(target):
    x = np.maximum(image(2), 0).round()
    x[0, 0] = -np.inf
    x[1, 1, 3, 3] = np.nan
    assert_matches_torch(
        lambda x: ops.max_pool(x, (3, 3), 2, 1),
        lambda x: F.max_pool2d(x, 3, 2, 1),
        x,
        target=target,
    )


@pytest.mark.parametrize(("size", "stride", "padding"), GEOMETRIES)
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("count_include_pad", [False, True])
def test_avg_pool(size, stride, padding, ceil_mode, count_include_pad):
    options = (padding, ceil_mode, count_include_pad)
    assert_matches_torch(
        lambda x: ops.avg_pool(x, size, stride, *options),
        lambda x: getattr(F, f"avg_pool{len(size)}d")(x, size, stride or size, *options),
        image(len(size)),
    )
