"""Reordering and recomputing lower the peak, and change no result."""

import torch
import torch.nn.functional as F
from eager_training import Twins, normal
from torch import nn


def test_activations_are_computed_again_from_the_old_weights():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(80, 512), nn.GELU(), nn.Linear(512, 80)) for _ in range(4)]
    batch = normal(1024, 80), normal(1024, 80)
    twins = Twins(nn.Sequential(*blocks), F.mse_loss, batch, target="cpu")
    for _ in range(2):
        twins.check_step(*batch)
    assert ".again" in twins.step.explain()


def test_attention_weights_are_computed_again():
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True) for _ in range(2)]
    batch = normal(8, 190, 16), normal(8, 190, 16)
    twins = Twins(nn.Sequential(*layers), F.mse_loss, batch, target="cpu")
    for size in (8, 3):
        twins.check_step(*(x[:size] for x in batch))
    assert ".again" in twins.step.explain()
