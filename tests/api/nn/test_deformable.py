import math
import random

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
import torchvision
from compilations import compilations
from differences import check_derivatives
from eager_training import Formula, Twins

import pullback as pb
from pullback import ops
from pullback.ir import sizes

deform_conv2d = pb.nn.functional.deform_conv2d


def operands(batch, width, filters, groups, fields, taps, side, dtype=torch.float64, **geometry):
    x, weight = (
        torch.randn(batch, groups * width, *side),
        torch.randn(groups * filters, width, *taps),
    )
    places = F.conv2d(torch.zeros(1, 1, *side), torch.zeros(1, 1, *taps), **geometry).shape[2:]
    planes = fields * math.prod(taps)
    offset, mask = 2 * torch.randn(batch, 2 * planes, *places), torch.rand(batch, planes, *places)
    named = {"input": x, "offset": offset, "weight": weight, "bias": torch.randn(len(weight))}
    return {name: x.to(dtype).requires_grad_() for name, x in (named | {"mask": mask}).items()}


def passes(function, tensors, **geometry):
    y = function(**tensors, **geometry)
    cotangent = torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape)
    return y, *torch.autograd.grad(y, list(tensors.values()), cotangent)


def assert_matches_torchvision(tensors, **geometry):
    found, expected = (
        passes(f, tensors, **geometry) for f in (deform_conv2d, torchvision.ops.deform_conv2d)
    )
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_random_geometries(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)

    def pair(*choices):
        return draw.choice(choices), draw.choice(choices)

    groups, fields = [(1, 1), (2, 2), (1, 3), (2, 1), (2, 3), (4, 2)][seed % 6]
    width = math.lcm(groups, fields) // groups * draw.choice([1, 3, 8, 17])
    shapes = width, draw.choice([1, 5, 18]), groups, fields, pair(1, 2, 3), pair(5, 8, 11)
    geometry = {"stride": pair(1, 2), "padding": pair(0, 1, 2), "dilation": pair(1, 2)}
    left_out = draw.sample(["mask", "bias"], draw.choice([0, 1, 2]))
    with compilations() as programs:
        for batch in (33, 1, 0):
            tensors = operands(batch, *shapes, **geometry)
            tensors = {name: x for name, x in tensors.items() if name not in left_out}
            assert_matches_torchvision(tensors, **geometry)
            tensors["offset"].data.zero_()
            assert_matches_torchvision(tensors, **geometry)
    assert len(programs) == 2


@pytest.mark.slow
def test_the_columns_exist_a_strip_at_a_time():
    shapes = 32, 16, 1, 1, (3, 3), (60, 50)
    with compilations() as programs:
        for batch in (1, 3):
            assert_matches_torchvision(operands(batch, *shapes, padding=1), padding=1)
    for program in programs:
        arena = program.executable.launches.arena.size
        small, large = (sizes.evaluate(arena, {"batch": n, "%threads": 2}) for n in (4, 40))
        columns = 36 * 32 * 9 * 60 * 50 * 8
        assert large - small < columns / 2


@pytest.mark.parametrize(
    ("at", "value", "slopes"),
    [
        ((0, 0), 1, [3, 1]),
        ((1, 0), 4, [-4, 4]),
        ((-0.25, 0), 0.75, [1, 0.75]),
        ((1.25, 0), 3, [-4, 3]),
        ((-1, 0), 0, [1, 0]),
        ((2, 0), 0, [0, 0]),
        ((math.inf, -3e38), 0, [0, 0]),
    ],
)
def test_values_and_right_hand_slopes(at, value, slopes):
    x, offset = torch.tensor([[[[1.0, 2], [4, 8]]]]), torch.zeros(1, 2, 2, 2)
    offset[0, :, 0, 0] = torch.tensor(at)
    y = deform_conv2d(x, offset.requires_grad_(), torch.ones(1, 1, 1, 1))[0, 0, 0, 0]
    assert y == value and torch.autograd.grad(y, offset)[0][0, :, 0, 0].tolist() == slopes


def test_a_nan_offset_spoils_only_its_own_point():
    tensors = operands(1, 4, 2, 1, 1, (2, 2), (4, 4))
    tensors["offset"].data[0, 3, 1, 1] = math.nan
    y, dx, *_ = passes(deform_conv2d, tensors)
    assert y.isnan().sum((0, 1)).tolist() == [[0, 0, 0], [0, 2, 0], [0, 0, 0]]
    assert dx.isfinite().all()


@pytest.mark.slow
def test_derivatives_of_both_orders_and_modes():
    torch.manual_seed(0)
    leaves = list(operands(1, 1, 1, 2, 2, (2, 1), (3, 2)).values())
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *x: deform_conv2d(*x[:4], mask=x[4]), leaves)

    def forward(*x):
        return ops.deform_conv2d(*x[:4], mask=x[4])

    point = [x.detach().numpy() for x in leaves]
    check_derivatives(forward, point)
    _, tangent = pb.jvp(forward, point, point)
    ahead, behind = (pb.compile(forward)(*(x * (1 + d) for x in point)) for d in (1e-6, -1e-6))
    np.testing.assert_allclose(tangent, (ahead - behind) / 2e-6, atol=1e-7)


def test_the_layer_is_torchvisions():
    layers = []
    for kind in (pb.nn.DeformConv2d, torchvision.ops.DeformConv2d):
        torch.manual_seed(0)
        layers.append(kind(4, 6, (3, 2), stride=2, padding=1, groups=2))
    torch.testing.assert_close(*(layer.state_dict() for layer in layers))
    arguments = torch.randn(2, 4, 7, 7), torch.randn(2, 12, 4, 4), torch.rand(2, 6, 4, 4)
    torch.testing.assert_close(*(layer(*arguments) for layer in layers))
    with pytest.raises(pb.ArgumentError, match="groups to divide"):
        pb.nn.DeformConv2d(4, 5, 3, groups=2)


def network(kind):
    def forward(m, x):
        offset, mask = m.predict(x).split([18, 9], 1)
        return m.deform(x, offset, mask.sigmoid())

    predict = torch.nn.Conv2d(8, 27, 3, padding=1)
    return Formula(forward, predict=predict, deform=kind(8, 8, 3, padding=1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torchvision.ops.DeformConv2d, pb.nn.DeformConv2d])
def test_within_a_training_step(kind):
    batches = [tuple(torch.randn(2, n, 8, 6, 5, dtype=torch.float64)) for n in (4, 3)]
    twins = Twins(network(kind), F.mse_loss, batches[0], target="cpu")
    for batch in batches:
        twins.check_step(*batch)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torchvision.ops.DeformConv2d, pb.nn.DeformConv2d])
def test_the_gradient_graph_runs_in_onnxruntime(kind, tmp_path):
    torch.manual_seed(0)
    model = network(kind)
    pb.export_gradient(model, F.mse_loss, tuple(torch.randn(2, 2, 8, 6, 5)), tmp_path / "g.onnx")
    x, y = torch.randn(2, 3, 8, 6, 5)
    session = onnxruntime.InferenceSession(tmp_path / "g.onnx")
    _, *found = session.run(None, {"input": x.numpy(), "target": y.numpy()})
    expected = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
    torch.testing.assert_close(tuple(map(torch.from_numpy, found)), expected)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("offset", (2, 18, 3, 4), r"expected an offset \[batch, G·18, 3, 3\]"),
        ("offset", (2, 17, 3, 3), r"expected an offset \[batch, G·18, 3, 3\]"),
        ("offset", (2, 54, 3, 3), "G divides the 4 input channels"),
        ("offset", (3, 18, 3, 3), r"expected offset of shape \[2, …\]"),
        ("mask", (2, 18, 3, 3), r"expected a mask \[batch, 9, 3, 3\]"),
        ("weight", (2, 3, 3, 3), r"expected a weight \[O, 4 / groups, KH, KW\]"),
        ("bias", (3,), r"expected a bias \[2\]"),
        ("input", (2, 4, 5), r"expected an input \[N, C, H, W\]"),
        ("input", (2, 4, 2, 2), "at least the kernel's span"),
    ],
)
def test_wrong_shapes(name, shape, message):
    tensors = operands(2, 4, 2, 1, 1, (3, 3), (5, 5)) | {name: torch.zeros(shape).double()}
    with pytest.raises(pb.ShapeError, match=message):
        deform_conv2d(**tensors)
