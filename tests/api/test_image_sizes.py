"""Pooling, cropping and resizing images whose height and width are named, against eager torch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, Twins, normal
from onnx_running import OnnxFile
from torch import nn

import pullback as pb

AXES = {"input": {0: "batch", 2: "h", 3: "w"}}
SHAPES = (2, 1, 12, 16), (3, 1, 17, 23)


def pooled(m, x):
    return F.unfold(F.max_pool2d(m.down(m.valid(x)), 2, ceil_mode=True), 2).unfold(2, 3, 1)


def resized(m, x):
    y, size = m.down(x), x.shape[2:]
    sharp = F.interpolate(y, size) + F.interpolate(y, size, mode="bicubic", align_corners=True)
    doubled = F.interpolate(sharp, scale_factor=2, mode="bilinear")
    return F.interpolate(doubled, (5, size[1]), mode="bilinear")


def cropped(m, x):
    return F.interpolate(m.down(x), scale_factor=2)[..., : x.shape[2], : x.shape[3]] * x


def model_of(function):
    torch.manual_seed(0)
    return Formula(function, down=nn.Conv2d(1, 2, 3, 2, 1), valid=nn.Conv2d(1, 1, 3))


def loss_fn(y, _):
    """Each column counts differently."""
    return (y.sin() * torch.arange(y.shape[-1], dtype=y.dtype).cos()).mean()


def compilations_for(function, shapes, target="reference"):
    with compilations() as programs:
        example = normal(*shapes[0]), None
        twins = Twins(model_of(function), loss_fn, example, target=target, dynamic_axes=AXES)
        twins.options = {}
        for shape in shapes:
            twins.check_step(normal(*shape), None)
    return len(programs)


@pytest.mark.parametrize("function", [pooled, pytest.param(resized, marks=pytest.mark.slow)])
def test_one_program_takes_all_sizes(function):
    assert compilations_for(function, SHAPES) == 1


@pytest.mark.slow
def test_kernels_take_a_length_that_only_the_guards_keep_positive():
    assert compilations_for(lambda m, x: m.down(m.valid(x)), SHAPES, "cpu") == 1


def test_a_crop_that_cuts_nothing_from_the_example_cuts_an_odd_size():
    assert compilations_for(cropped, SHAPES) == 1


@pytest.mark.slow
def test_a_file_takes_even_and_odd_sizes(tmp_path):
    def function(m, x):
        return F.interpolate(cropped(m, x), (7, x.shape[3] - 1), mode="bilinear")

    model, path, axes = model_of(function), tmp_path / "a.onnx", {"input": {0: "batch", 3: "w"}}
    pb.export_gradient(model, loss_fn, (torch.randn(SHAPES[0]), None), path, dynamic_axes=axes)
    session = OnnxFile(path).session
    for count, width in (3, 10), (2, 23), (1, 11):
        x = torch.randn(count, 1, 12, width)
        (expected,) = torch.autograd.grad(loss_fn(model(x), None), model.down.weight)
        (got,) = session.run(["down.weight_grad"], {"input": x.numpy()})
        np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize("target", ["reference", pytest.param("cpu", marks=pytest.mark.slow)])
def test_the_nearest_cell_is_torchs_however_the_step_rounds(target):
    resize = pb.compile(
        lambda x, like: pb.ops.interpolate(x, like.shape, "nearest"),
        dynamic_axes={"x": {0: "old"}, "like": {0: "new"}},
        target=target,
    )
    for old in (2, 14, 26):
        for new in range(2, 100):
            x = torch.arange(old, dtype=torch.float32)
            expected = F.interpolate(x[None, None], new)[0, 0]
            np.testing.assert_array_equal(resize(x.numpy(), np.zeros(new, "f")), expected)


@pytest.mark.slow
def test_a_scale_that_torch_ignores_at_some_sizes_compiles_for_each():
    def function(m, x):
        return F.interpolate(m.down(x), scale_factor=(1, 1.2), mode="bilinear")

    assert compilations_for(function, [(2, 1, 6, 8), (2, 1, 6, 12)]) == 2


def weighted(m, x, mask):
    return m.down(x)[:, 0] * mask


def overwritten(m, x, mask):
    y = m.down(x).permute(0, 2, 3, 1).clone()
    y[mask] = m.down.bias
    return y


@pytest.mark.parametrize("function", [overwritten, pytest.param(weighted, marks=pytest.mark.slow)])
def test_one_program_takes_an_input_of_a_strided_size(function):
    def batch(n, channels, h, w):
        return normal(n, channels, h, w), normal(n, (h + 1) // 2, (w + 1) // 2) > 0, None

    axes = {"input_0": {2: "h", 3: "w"}, "input_1": {1: "rows", 2: "columns"}}
    twins = Twins(model_of(function), loss_fn, batch(2, 1, 12, 15), dynamic_axes=axes)
    twins.options = {}
    with compilations() as programs:
        twins.check_step(*batch(3, 1, 17, 22))
    assert not programs
    with pytest.raises(pb.ShapeError):
        twins(normal(3, 1, 17, 22), normal(3, 8, 11) > 0, None)
