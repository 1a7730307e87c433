"""Attention against torch's."""

import numpy as np
import pytest
import torch.nn.functional as F
from against_torch import assert_matches_torch, normal

from pullback import ops

QUERY, KEY, VALUE = normal(2, 3, 4, 5), normal(2, 3, 6, 5), normal(2, 3, 6, 7)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [None, 0.3])
def test_attention(causal, scale):
    assert_matches_torch(
        lambda *inputs: ops.attention(*inputs, causal=causal, scale=scale),
        lambda *inputs: F.scaled_dot_product_attention(*inputs, is_causal=causal, scale=scale),
        *(QUERY, KEY, VALUE),
    )


@pytest.mark.parametrize("is_additive", [False, True])
def test_masks_that_hide_whole_rows(is_additive):
    allowed = normal(2, 1, 4, 6) > 0
    allowed[0, 0, 1] = False
    mask = np.where(allowed, normal(4, 6), -np.inf) if is_additive else allowed
    assert_matches_torch(ops.attention, F.scaled_dot_product_attention, QUERY, KEY, VALUE, mask)
