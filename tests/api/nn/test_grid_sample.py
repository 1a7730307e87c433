import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from against_torch import assert_matches_torch, normal
from compilations import compilations, torch_operators
from differences import check_derivatives
from eager_training import Formula, Twins, weight
from marks import slowly
from torch.testing._internal.common_methods_invocations import op_db

import pullback as pb
from pullback import ops

grid_sample, affine_grid = pb.nn.functional.grid_sample, pb.nn.functional.affine_grid
MODES, PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def passes(function, x, grid, **options):
    """The result and both gradients."""
    leaves = [x.detach().requires_grad_(), grid.detach().requires_grad_()]
    y = function(*leaves, **options)
    cotangent = torch.arange(y.numel(), dtype=y.dtype).cos().view(y.shape)
    return y, *torch.autograd.grad(y, leaves, cotangent)


def assert_near(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        largest = wanted.abs().max().item() if wanted.numel() else 0
        torch.testing.assert_close(got, wanted.to(got.dtype), rtol=0, atol=1e-4 * largest)


@pytest.mark.slow
def test_torchs_own_samples():
    (info,) = (op for op in op_db if op.name == "nn.functional.grid_sample")
    samples = list(info.sample_inputs("cpu", torch.float32))
    assert len(samples) >= 30
    for sample in samples:
        arguments = sample.input, *sample.args
        assert_near(*(passes(f, *arguments, **sample.kwargs) for f in (grid_sample, F.grid_sample)))


@pytest.mark.parametrize("options", [*itertools.product(MODES, PADDINGS, [False, True])], ids=str)
@pytest.mark.parametrize("lengths", [(4, 5), (1, 3)])
def test_the_definition_in_float64(options, lengths):
    assert_matches_torch(
        lambda x, grid: ops.grid_sample(x, grid, *options),
        lambda x, grid: F.grid_sample(x, grid, *options),
        normal(2, 3, *lengths),
        2 * normal(2, 6, 7, 2),
    )


@pytest.mark.parametrize("channels", [1, 3, 6, *slowly(40)])
def test_images_large_enough_for_strips(channels):
    torch.manual_seed(channels)
    options = {"align_corners": False}
    for batch in (1, 0, 5):
        x = torch.randn(batch, channels, 90, 130)
        # Odd multiples of 1/2048 keep clear of the kinks, where float32 may pick the other side.
        grid = (torch.randint(-1200, 1200, (batch, 200, 210, 2)) * 2 + 1) / 2048
        exact = passes(F.grid_sample, x.double(), grid.double(), **options)
        assert_near(passes(grid_sample, x, grid, **options), exact)


def test_the_bits_do_not_depend_on_the_thread_count():
    x, grid = torch.randn(1, 3, 90, 130), torch.rand(1, 200, 210, 2) * 2.2 - 1.1
    usual, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(passes(grid_sample, x, grid))
    finally:
        torch.set_num_threads(usual)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("padding", "slopes"), [("border", [0, 2, 2, 2, 0]), ("zeros", [2, 2, 2, 2, -8])]
)
def test_slopes_at_the_pixels_themselves(padding, slopes):
    x = torch.arange(5.0).expand(1, 1, 5, 5)
    grid = affine_grid(torch.eye(2, 3)[None], x.shape, align_corners=True).requires_grad_()
    grid_sample(x, grid, padding_mode=padding, align_corners=True).sum().backward()
    assert grid.grad[0, 2, :, 0].tolist() == slopes


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", [MODES[0], *slowly(*MODES[1:])])
def test_wild_coordinates_disturb_nothing(mode, padding):
    x, options = torch.randn(1, 3, 4, 5), {"mode": mode, "padding_mode": padding}
    wild = torch.tensor([math.inf, 3e38, -math.inf, -3e38, math.nan, 2.0**31, -(2.0**63)])
    grid = torch.rand(1, 2, 7, 2) * 2 - 1
    grid[0, 0] = wild[:, None]
    y, dx, dgrid = passes(grid_sample, x, grid, **options)
    tame = passes(grid_sample, x, grid.where(grid.abs() <= 1, 0), **options)
    assert torch.equal(y[:, :, 1], tame[0][:, :, 1]) and torch.equal(dgrid[:, 1], tame[2][:, 1])
    assert y[0, :, 0, 4].isnan().all() and dx.isfinite().all()
    if padding != "reflection":
        edges = x[0, :, [-1, -1, 0, 0], [-1, -1, 0, 0]] * (padding == "border")
        torch.testing.assert_close(y[0, :, 0, :4], edges)
        assert not dgrid[0, 0, :4].any()


def test_an_index_cast_from_nan_stays_in_bounds():
    pick = pb.compile(lambda table, at: ops.gather(table, at.astype("int32")))
    at = np.array([np.nan, 1, np.inf, -np.inf, 3e38] * 9, "float32")
    assert pick(np.array([5.0, 7.0]), at).tolist() == [0, 7, 0, 0, 0] * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "padding", "shapes"),
    [
        ("bilinear", "zeros", [(2, 2, 3, 4), (2, 2, 3, 2)]),
        ("bicubic", "reflection", [(1, 2, 3, 4), (1, 2, 2, 2)]),
        ("bilinear", "border", [(1, 1, 2, 3, 2), (1, 2, 1, 2, 3)]),
    ],
)
def test_derivatives_of_both_orders_and_modes(mode, padding, shapes):
    arrays = [normal(*shape) for shape in shapes]
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda x, grid: grid_sample(x, grid, mode, padding), leaves)
    check_derivatives(lambda x, grid: ops.grid_sample(x, grid, mode, padding), arrays)


def test_jvp_against_finite_differences():
    point, direction = (normal(1, 2, 4, 5), normal(1, 3, 3, 2)), (normal(1, 2, 4, 5) ** 2, 0.3)
    direction = direction[0], np.full_like(point[1], direction[1])
    _, tangent = pb.jvp(ops.grid_sample, point, direction)
    ahead, behind = (
        pb.compile(ops.grid_sample)(*(x + step * d for x, d in zip(point, direction, strict=True)))
        for step in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(tangent, (ahead - behind) / 2e-6, atol=1e-7)


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(2, 3, 4, 5), (2, 1, 1, 3), (1, 2, 3, 1, 4)])
def test_affine_grid(size, align_corners):
    theta = torch.randn(size[0], len(size) - 2, len(size) - 1, requires_grad=True)
    grids = [f(theta, size, align_corners) for f in (affine_grid, F.affine_grid)]
    cotangent = torch.randn_like(grids[0])
    assert_near(*((grid, *torch.autograd.grad(grid, theta, cotangent)) for grid in grids))


def test_an_unwanted_gradient_is_not_computed_and_torch_does_no_sampling():
    x, grid = torch.randn(2, 5, 6, 7), torch.rand(2, 3, 3, 2, requires_grad=True)
    with compilations() as programs:
        operators = torch_operators(lambda: grid_sample(x, grid).sum().backward())
    assert len(programs) == 2 and not any("scatter" in p.explain() for p in programs)
    assert not any("grid_sampler" in name for name in operators)


@pytest.mark.slow
@pytest.mark.parametrize("module", [F, pb.nn.functional], ids=["torch", "pullback"])
def test_within_a_training_step(module):
    def forward(m, x):
        grid = module.affine_grid((x.mean((2, 3)) @ m.a).view(-1, 2, 3), x.shape, False)
        return module.grid_sample(x * m.b, grid, padding_mode="border", align_corners=False)

    def batch(size):
        return tuple(torch.randn(2, size, 3, 6, 5, dtype=torch.float64))

    model = Formula(forward, a=weight(3, 6), b=weight(3, 1, 1))
    twins = Twins(model, F.mse_loss, batch(4), target="cpu")
    for size in (4, 3):
        twins.check_step(*batch(size))


@pytest.mark.parametrize(
    ("x", "grid", "options", "message"),
    [
        ((2, 3, 4, 5), (2, 4, 5, 3), {}, r"expected a grid \[batch, H_out, W_out, 2\]"),
        ((2, 3, 4, 5), (3, 4, 5, 2), {}, r"expected grid of shape \[2, …\], got \[3, 4, 5, 2\]"),
        ((2, 3, 4), (2, 4, 1), {}, r"expected an input \[N, C, H, W\]"),
        ((2, 3, 0, 5), (2, 4, 5, 2), {}, "at least one pixel"),
        ((1, 1, 2, 2, 2), (1, 2, 2, 2, 3), {"mode": "bicubic"}, "bicubic expected an input"),
        ((1, 1, 2, 2), (1, 2, 2, 2), {"mode": "linear"}, "expected mode among"),
        ((1, 1, 2, 2), (1, 2, 2, 2), {"padding_mode": "wrap"}, "expected padding_mode among"),
    ],
)
def test_bad_arguments(x, grid, options, message):
    with pytest.raises(ValueError, match=message):
        grid_sample(torch.zeros(x), torch.zeros(grid), **options)


def test_bad_dtypes_and_maps():
    with pytest.raises(pb.DTypeError, match="floats of one dtype"):
        grid_sample(torch.zeros(1, 1, 2, 2), torch.zeros(1, 2, 2, 2).double())
    with pytest.raises(pb.ShapeError, match=r"theta of shape \[batch, 2, 3\]"):
        affine_grid(torch.zeros(1, 3, 3), (1, 1, 2, 2))
    with pytest.raises(pb.ShapeError, match=r"expected a size \(1, C"):
        affine_grid(torch.zeros(1, 2, 3), (2, 1, 2, 2))
