"""The installed plug-in. `pullback backends --check opencl` is the rest of its tests."""

import copy

import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy

import pullback as pb
from pullback.backends import backend_for


def test_a_cnn_learns_digits_as_it_does_in_torch():
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images[:, None] / 16), torch.tensor(digits.target)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(256, 10)
    ).double()
    twin = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, twin))
    step = pb.train_step(model, cross_entropy, ours, (images[:64], labels[:64]), target="opencl")
    assert "OpenCL" in step.explain()

    for batch in torch.arange(1500).split(64) * 3:
        step(images[batch], labels[batch])
        theirs.zero_grad()
        cross_entropy(twin(images[batch]), labels[batch]).backward()
        theirs.step()

    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=1e-9, atol=1e-9)
    assert (model(images[1500:]).argmax(1) == labels[1500:]).double().mean() > 0.8


@pytest.mark.parametrize(("variant", "expected"), [("99", "among 0"), ("fast", "number")])
def test_a_device_that_does_not_exist_is_refused(variant, expected):
    with pytest.raises(pb.UnsupportedError, match=f"opencl: expected a device.* {expected}"):
        backend_for(f"opencl:{variant}")
