"""float16 and bfloat16 in the layers: computed in float32, and rounded once."""

import copy
import functools

import pytest
import torch
import torchvision
from marks import slowly
from torch.nn import functional

import pullback as pb

HALVES = [torch.float16, torch.bfloat16]


def deform(module):
    return lambda x, offset, weight: module.deform_conv2d(x, offset, weight, padding=1)


OPERATORS = {
    "conv2d": (pb.nn.functional.conv2d, functional.conv2d, [(2, 3, 6, 6), (4, 3, 3, 3), (4,)]),
    "grid_sample": (
        pb.nn.functional.grid_sample,
        functools.partial(functional.grid_sample, align_corners=False),
        [(2, 3, 5, 5), (2, 4, 4, 2)],
    ),
    "affine_grid": (
        lambda theta: pb.nn.functional.affine_grid(theta, (2, 1, 3, 4)),
        lambda theta: functional.affine_grid(theta, (2, 1, 3, 4), align_corners=False),
        [(2, 2, 3)],
    ),
    "deform_conv2d": (
        deform(pb.nn.functional),
        deform(torchvision.ops),
        [(1, 2, 4, 4), (1, 18, 4, 4), (3, 2, 3, 3)],
    ),
}


def drawn(shapes, dtype):
    torch.manual_seed(0)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def assert_rounded_once(found, exact, dtype):
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-5)


@pytest.mark.parametrize("dtype", [HALVES[0], *slowly(HALVES[1])])
@pytest.mark.parametrize("name", OPERATORS)
def test_results_and_gradients(name, dtype):
    ours, theirs, shapes = OPERATORS[name]
    inputs = drawn(shapes, dtype)
    wide = [x.detach().double().requires_grad_() for x in inputs]
    y, exact = ours(*inputs), theirs(*wide)
    dy = torch.randn_like(y)
    found = [y, *torch.autograd.grad(y, inputs, dy)]
    expected = [exact, *torch.autograd.grad(exact, wide, dy.double())]
    for got, wanted in zip(found, expected, strict=True):
        assert_rounded_once(got, wanted, dtype)


@pytest.mark.parametrize("first", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["conv2d", "grid_sample", "deform_conv2d"])
def test_autocast_gives_torchs_dtype(name, first):
    ours, theirs, shapes = OPERATORS[name]
    inputs = [*drawn(shapes[:1], first), *drawn(shapes[1:], torch.float32)]
    with torch.autocast("cpu", torch.bfloat16):
        y = ours(*inputs)
        # torchvision has no kernel for bfloat16. In float16, its result is typed as its input.
        dtype = first if name == "deform_conv2d" else theirs(*inputs).dtype
    assert_rounded_once(y, theirs(*(x.double() for x in inputs)), dtype)
    y.sum().backward()
    assert all(x.grad.isfinite().all() for x in inputs)


def test_mixed_dtypes_are_refused_without_autocast():
    x, weight = drawn([(2, 3, 6, 6), (4, 3, 3, 3)], torch.float32)
    with pytest.raises(pb.DTypeError, match=r"one dtype.* torch\.float16 and torch\.float32"):
        pb.nn.functional.conv2d(x.half(), weight)


def test_an_operator_of_ones_own_promotes_as_torch_does():
    product = pb.op(lambda a, b: (a * b, a > b))
    a = torch.tensor([300.0, 3.0]).half()
    assert [y.dtype for y in product(a, a)] == [torch.float16, torch.bool]
    assert product(a, a.float())[0].tolist() == [90_000, 9]


@pytest.mark.slow
def test_private_layers_under_autocast():
    torch.manual_seed(0)
    quiet = {"clip": 0.1, "std": 0}
    layers = pb.nn.PrivateConv2d(2, 4, 3, **quiet), pb.nn.PrivateGroupNorm(2, 4, **quiet)
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), pb.nn.PrivateLinear(16, 3, **quiet))
    twin, x = copy.deepcopy(model), torch.randn(5, 2, 4, 4)
    with torch.autocast("cpu", torch.float16):
        y = model(x)
    assert y.dtype == torch.float16
    y.square().sum().backward()
    twin(x).square().sum().backward()
    for ours, exact in zip(model.parameters(), twin.parameters(), strict=True):
        assert (ours.grad - exact.grad).norm() <= 1e-2 * exact.grad.norm()


def test_conv2d_backward_adds_into_halves():
    x, weight, dy, dw = (
        x.detach() for x in drawn([(3, 6, 6), (4, 3, 3, 3), (4, 4, 4), (4, 3, 3, 3)], torch.float16)
    )
    exact = dw + torch.nn.grad.conv2d_weight(x[None].double(), weight.shape, dy[None].double())
    dx = torch.empty_like(x)
    pb.nn.functional.conv2d_backward(
        dy, x, weight, out=(dx, dw, None), req=("write", "add", "null")
    )
    assert_rounded_once(dw, exact, torch.float16)
    assert_rounded_once(dx, functional.conv_transpose2d(dy.double(), weight.double()), dx.dtype)


def test_a_bag_of_halves_keeps_its_optimizer_wide():
    torch.manual_seed(0)
    adagrad = pb.nn.OptimType.EXACT_ADAGRAD
    bag = pb.nn.TTEmbeddingBag(12, 4, [2], optimizer=adagrad, use_cache=False).half()
    twin = copy.deepcopy(bag).float()
    indices, offsets = torch.tensor([0, 3, 3, 11]), torch.tensor([0, 1, 4])
    results = [layer(indices, offsets) for layer in (bag, twin)]
    for y in results:
        y.sum().backward()
    assert bag.eps == 1e-10 and bag.optimizer_state[0].dtype == torch.float32
    for got, exact in [results, *zip(bag.tt_cores, twin.tt_cores, strict=True)]:
        assert_rounded_once(got, exact.double(), torch.float16)
