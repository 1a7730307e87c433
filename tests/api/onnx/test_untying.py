"""torch's exporters store equal weights once, and each must still get its own gradient."""

import copy

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from pullback.cli import main


class Fresh(nn.Module):
    """Equal norms and biases, a copied layer, a shared weight, and a norm that is called twice."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (
            nn.LayerNorm(4),
            nn.LayerNorm(4),
            nn.LayerNorm(4, bias=False),
        )
        self.a, self.b, self.tied = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.b.weight
        for layer in (self.a, self.b, self.tied):
            nn.init.constant_(layer.bias, 0.1)
        self.twin = copy.deepcopy(self.a)

    def forward(self, x):
        x = self.second(self.a(self.first(x)).tanh())
        x = self.third(self.twin(x).tanh())
        return self.tied(self.second(self.b(x.flatten(0, -2))))


def gradients_through_a_file(model, x, folder, dynamo):
    path, grad = str(folder / "model.onnx"), str(folder / "grad.onnx")
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model.eval(), (x,), path, dynamo=dynamo, **names)
    assert not main(["grad", path, "-o", grad])
    y = model(x)
    y.backward(seed := torch.randn_like(y))
    session = onnxruntime.InferenceSession(grad)
    return session.run(None, {"x": x.numpy(), "y_grad": seed.numpy()})[1:]


def count_equal(grads, expected):
    """An exporter may have transposed the weight."""
    forms = expected.numpy(), expected.numpy().T
    return sum(
        any(grad.shape == form.shape and np.allclose(grad, form, atol=1e-4) for form in forms)
        for grad in grads
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])
@pytest.mark.parametrize("dynamo", [False, True])
def test_each_parameter_has_its_own_gradient(dynamo, shape, tmp_path):
    torch.manual_seed(0)
    model = Fresh()
    grads = gradients_through_a_file(model, torch.randn(shape), tmp_path, dynamo)
    found = {name: count_equal(grads, x.grad) for name, x in model.named_parameters()}
    assert found == dict.fromkeys(found, 1) and len(grads) == len(found)
