"""Creating and rearranging tensors, against torch."""

import pytest
import torch
import torch.nn.functional as F
from against_torch import assert_matches_torch, normal

from pullback import ops


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: ops.reshape(x, (4, -1)), lambda x: x.reshape(4, -1)),
        (lambda x: ops.transpose(x, (1, 2, 0)), lambda x: x.permute(1, 2, 0)),
        (ops.transpose, lambda x: x.permute(2, 1, 0)),
        (lambda x: ops.moveaxis(x, -1, 0), lambda x: x.movedim(-1, 0)),
        (lambda x: ops.expand_dims(x, -2), lambda x: x.unsqueeze(-2)),
        (lambda x: ops.broadcast_to(x[:, :1], (5, 2, 6, 4)), lambda x: x[:, :1].expand(5, 2, 6, 4)),
        (lambda x: ops.flip(x, (2, 0)), lambda x: x.flip(2, 0)),
        (lambda x: ops.concat([x, x[:, 1:] * 2], 1), lambda x: torch.cat([x, x[:, 1:] * 2], 1)),
        (lambda x: ops.stack([x, -x, x], -1), lambda x: torch.stack([x, -x, x], -1)),
        (lambda x: ops.pad(x, [(1, 0), (-1, 2)], 7), lambda x: F.pad(x, (-1, 2, 1, 0), value=7)),
        (lambda x: x * ops.arange(4) + ops.ones(4), lambda x: x * torch.arange(4) + 1),
        (ops.zeros_like, torch.zeros_like),
    ],
)
def test_movement(ours, theirs):
    assert_matches_torch(ours, theirs, normal(2, 3, 4))
