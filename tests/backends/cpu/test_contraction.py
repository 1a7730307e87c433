"""Convolutions of seeded random geometry, large enough to be blocked, against float64 torch."""

import random

import pytest
import torch

import pullback as pb


def geometry(seed):
    draw = random.Random(seed)
    groups = draw.choice([1, 1, 1, 2, 5, 24])
    widths = [1, 4] if groups == 24 else [3, 9, 17, 40, 70]
    pairs = {
        name: (draw.choice(choices), draw.choice(choices))
        for name, choices in [
            ("taps", [1, 2, 3, 3, 5]),
            ("stride", [1, 1, 2, 3]),
            ("padding", [0, 1, 2]),
            ("dilation", [1, 1, 2]),
        ]
    }
    if seed % 3 == 0:
        pairs |= {"taps": (3, 3), "stride": (1, 1), "dilation": (1, 1)}
    x = (draw.choice([1, 3, 6]), groups * draw.choice(widths), *draw.sample(range(9, 34), 2))
    weight = (groups * draw.choice(widths), x[1] // groups, *pairs.pop("taps"))
    memory = draw.choice([torch.contiguous_format, torch.channels_last])
    return x, weight, {**pairs, "groups": groups}, memory


@pytest.mark.parametrize("seed", range(18))
def test_convolution_and_its_gradients(seed):
    x_shape, weight_shape, options, memory = geometry(seed)
    torch.manual_seed(seed)
    x, weight = (torch.randn(s).contiguous(memory_format=memory) for s in (x_shape, weight_shape))
    ours = [t.requires_grad_() for t in (x, weight, torch.randn(len(weight)))]
    exact = [t.detach().double().contiguous().requires_grad_() for t in ours]
    y, expected = pb.nn.functional.conv2d(*ours, **options), torch.conv2d(*exact, **options)
    dy = torch.randn_like(y)
    found = [y, *torch.autograd.grad(y, ours, dy)]
    wanted = [expected, *torch.autograd.grad(expected, exact, dy.double())]
    for got, want in zip(found, wanted, strict=True):
        assert (got - want).abs().max() <= 1e-4 * want.abs().max()
