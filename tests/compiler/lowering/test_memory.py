"""Reordering and rematerialising lower the peak, and change no result."""

import pytest
import torch
import torch.nn.functional as F
from eager_training import Twins, normal
from plans import plan_of
from torch import nn

import pullback as pb
from pullback import ops
from pullback.backends.registry import backend_for
from pullback.ir.kernels import Target


def attention_gradient(length, width, **options):
    def loss(x, weight):
        for _ in range(3):
            x = ops.softmax(x @ x.transpose([0, 2, 1]), -1) @ x
            x = ops.relu(x.reshape(-1, 8 * width) @ weight).reshape(x.shape)
        return (x * x).sum()

    def gradient(x, weight):
        return pb.grad(loss, (0, 1))(x, weight)

    return plan_of(gradient, (8, length, width), (8 * width, 8 * width), **options)


def repeated(plan):
    return [x for x in plan.temporaries if x.name.endswith(".again")]


@pytest.mark.parametrize("width", [24, 64, 128, 200])
def test_attention_weights_are_computed_again_at_any_width(width):
    assert any(x.count == 8 * 2048**2 for x in repeated(attention_gradient(2048, width)))


def test_what_fits_the_targets_cache_is_kept():
    assert not repeated(attention_gradient(2048, 64, target=Target(cache_bytes=1 << 30)))


@pytest.fixture
def small_cache(monkeypatch):
    monkeypatch.setattr(backend_for("cpu"), "target_description", Target(cache_bytes=100_000))
    torch.manual_seed(0)


def test_activations_are_computed_again_from_the_old_weights(small_cache):
    blocks = [nn.Sequential(nn.Linear(80, 160), nn.GELU(), nn.Linear(160, 80)) for _ in range(3)]
    batch = normal(128, 80), normal(128, 80)
    twins = Twins(nn.Sequential(*blocks), F.mse_loss, batch, target="cpu")
    for _ in range(2):
        twins.check_step(*batch)
    assert ".again" in twins.step.explain()


@pytest.mark.slow
def test_attention_weights_come_out_the_same_again(small_cache):
    layers = [nn.TransformerEncoderLayer(16, 2, 16, 0.0, batch_first=True) for _ in range(2)]
    batch = normal(4, 50, 16), normal(4, 50, 16)
    twins = Twins(nn.Sequential(*layers), F.mse_loss, batch, target="cpu")
    for size in (4, 3):
        twins.check_step(*(x[:size] for x in batch))
    assert ".again" in twins.step.explain()
