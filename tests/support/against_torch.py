"""Comparing a function of pullback's operators with one of torch's, in float64."""

import numpy as np
import torch
from differences import run

from pullback.compiler.transforms.autodiff import gradients


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def assert_matches_torch(ours, theirs, *arrays, target="reference"):
    """The result, and the gradient of every float input for a random cotangent."""
    leaves = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in arrays]
    expected = [theirs(*leaves)]
    cotangent = np.random.default_rng(1).standard_normal(expected[0].shape)
    if has_gradient := expected[0].requires_grad:
        floats = [x for x in leaves if x.requires_grad]
        expected += torch.autograd.grad(expected[0], floats, torch.tensor(cotangent))

    def with_gradients(dy, *inputs):
        y = ours(*inputs)
        floats = [x for x in inputs if x.type.is_float]
        return [y, *(gradients([y], [dy], floats) if has_gradient else [])]

    found = run(with_gradients, np.asarray(cotangent), *arrays, target=target)
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wanted.detach(), rtol=1e-10, atol=1e-11, strict=True)
