"""Pooling: MaxPool and AveragePool wherever they give the IR's own answer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx_running import (
    assert_matches_reference,
    assert_same_arrays,
    exported,
    random_array,
    traced,
)

from pullback import ops
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import named
from pullback.ir import primitives as p


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_random_pooling_and_its_gradient_match_torch(kind, seed):
    random = np.random.default_rng(seed)
    rank = 1 + seed % 3
    size, stride = random.integers(1, 4, (2, rank)).tolist()
    options = {"padding": [int(random.integers(taps // 2 + 1)) for taps in size]}
    options["ceil_mode"] = bool(random.integers(2))
    if kind == "max":
        options["dilation"] = random.integers(1, 3, rank).tolist()
    else:
        options["count_include_pad"] = bool(random.integers(2))

    def ours(x):
        y = getattr(ops, f"{kind}_pool")(x, size, stride, **options)
        return y, gradients([y], [y], [x])

    # Rounded, so that maxima tie.
    x = random_array(2, 3, *random.integers(5, 9, rank).tolist()).round()
    file = exported(traced(ours, x, shapes=[(named("n"), *x.shape[1:])]))
    for batch in (x, x[:0]):
        tensor = torch.tensor(batch, requires_grad=True)
        y = getattr(F, f"{kind}_pool{rank}d")(tensor, size, stride, **options)
        y.backward(y)
        assert_same_arrays(file(batch).values(), [y.detach().numpy(), tensor.grad.numpy()])
    assert ("MaxPool" in file.operators) == (kind == "max" and set(size) != {1})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pool_keeps_nan_and_infinities(dtype, dilation):
    x = random_array(1, 4, 9, 9, dtype=dtype)
    x[0, 0, 4, 4], x[0, 1], x[0, 2], x[0, 3, 2, 5] = np.nan, -np.inf, np.finfo(dtype).min, np.inf
    file = exported(traced(lambda x: ops.max_pool(x, (3, 3), 1, 1, dilation), x))
    expected = F.max_pool2d(torch.tensor(x), 3, 1, 1, dilation).numpy()
    np.testing.assert_array_equal(file(x)["y0"], expected)
    assert "Gather" not in file.operators


def test_max_pools_gradient_goes_to_a_nan_and_never_to_the_padding():
    x = random_array(1, 3, 6, 6)
    x[0, 0, 3, 3], x[0, 1] = np.nan, -np.inf

    def gradient(x):
        y = ops.max_pool(x, (3, 3), 2, 1)
        return gradients([y], [ops.ones_like(y)], [x])

    file = assert_matches_reference(gradient, x)
    assert file.operators["MaxPool"] == 1 and not {"Gather", "Col2Im"} & set(file.operators)


def test_zeros_padded_before_a_max_pool_still_count():
    x = -np.abs(random_array(1, 2, 4, 4))
    assert_matches_reference(lambda x: ops.max_pool(ops.pad(x, [(1, 1), (1, 1)]), (2, 2)), x)


@pytest.mark.parametrize("fill", [0, -np.inf, 0.5])
@pytest.mark.parametrize("padding", [(1, 0), (4, 3), (-1, 2)])
@pytest.mark.parametrize("shape", [(7, 8), (2, 3, 7, 8), (2, 1, 2, 7, 8)])
def test_reductions_over_any_window(shape, padding, fill):
    def pooled(x):
        windows = x.apply(p.Window((p.Slide(3, 2, 1, padding), p.Slide(2, 1, 2, (1, 1))), fill))
        return windows.max((-2, -1)), windows.mean((-2, -1))

    file = assert_matches_reference(pooled, random_array(*shape))
    assert {"MaxPool", "AveragePool"} <= set(file.operators)
    assert "Gather" not in file.operators


def test_a_sum_over_windows_is_not_rounded_through_an_average():
    x = np.arange(200, dtype="float32").reshape(1, 1, 200)
    file = exported(traced(lambda x: ops.window(x**2, [7]).sum(-1), x))
    np.testing.assert_array_equal(file(x)["y0"][0, 0], np.convolve(x[0, 0] ** 2, [1] * 7, "valid"))
