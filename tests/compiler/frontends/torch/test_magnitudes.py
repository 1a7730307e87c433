"""Values and gradients against eager torch, far from ordinary magnitudes and at awkward ones."""

import math

import pytest
import torch
import torch.nn.functional as F

SIZES = [0, 1e-39, 1e-20, 1e-6, 0.1, 0.2, 0.3, 0.7, 1, 2, 20, 89.2, 1e20, 3e38, math.inf]
VALUES = torch.tensor([math.nan, *SIZES, *(-size for size in SIZES)])
PAIRS = torch.cartesian_prod(VALUES, VALUES).T.contiguous()
ROWS = torch.tensor(
    [
        *([scale * x for x in (1, -2, 3, 0.5)] for scale in (1e-25, 1, 1e20)),
        *([odd, 1, -2, 3] for odd in (math.nan, math.inf, -math.inf, 0)),
        [1e7 + 1, 1e7 - 2, 1e7 + 3, 1e7],
        [1e30, 1e-30, 1e30, 1e-30],
    ]
)


def outcome(function, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    y = function(*leaves)
    cotangent = 1 + torch.arange(y.numel()).reshape(y.shape) % 3 / 4
    return y.detach(), *torch.autograd.grad(y, leaves, cotangent.to(y.dtype))


def compiled(function, target="reference"):
    torch._dynamo.reset()
    return torch.compile(function, backend="pullback", fullgraph=True, options={"target": target})


def assert_like_torch(function, *inputs):
    """Each number is torch's, or what torch finds in float64."""
    found, narrow = (outcome(f, inputs) for f in (compiled(function), function))
    wide = outcome(function, [x.double() for x in inputs])
    for number, (got, *wanted) in enumerate(zip(found, narrow, wide, strict=True)):
        first, second = (got.isclose(x.float(), 1e-4, 1e-36, equal_nan=True) for x in wanted)
        is_right = first | second
        if number > 0:
            # torch's formula for a gradient may give ∞ − ∞ or 0·∞ where there is a limit.
            is_right |= ~wanted[0].isfinite()
        assert is_right.all(), (number, [x[(~is_right).nonzero()[0, 0]] for x in inputs])


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def logit_loss(x):
    """Only its gradient, since torch's value cancels."""
    losses = F.binary_cross_entropy_with_logits(x, torch.zeros_like(x), reduction="none")
    return losses - losses.detach()


UNARY = {
    **named(torch, "abs acosh asin asinh atanh cosh exp2 log1p logit rsqrt sign sinh tanh"),
    **named(F, "elu gelu logsigmoid mish silu softplus"),
    "zeroth power": lambda x: x**0,
    "clamp": lambda x: x.clamp(-0.5, 3).nan_to_num(),
    "clamp to NaN": lambda x: x.clamp(min=math.nan),
    "missing target": lambda x: F.l1_loss(x, torch.ones_like(x), reduction="none").nan_to_num(),
    "logit loss": logit_loss,
}
BINARY = {
    **named(torch, "atan2 hypot logaddexp pow"),
    "lerp": lambda a, b: a.lerp(b, 1.0),
    "prelu": lambda x, slope: F.prelu(x[None], slope)[0],
    "huber": lambda a, b: F.huber_loss(a, b, reduction="none"),
}
DIVISIONS = {
    **named(torch, "fmod remainder"),
    "floor": lambda a, b: a.div(b, rounding_mode="floor"),
    "trunc": lambda a, b: a.div(b, rounding_mode="trunc"),
}
ALONG_ROWS = {
    **{name: lambda x, name=name: getattr(x, name)(1) for name in ("var", "std", "prod")},
    "cumsum": lambda x: x.cumsum(1),
    "log_softmax": lambda x: x.log_softmax(1),
}


@pytest.mark.parametrize("name", UNARY)
def test_functions_of_one_number(name):
    assert_like_torch(UNARY[name], VALUES)


@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_numbers(name):
    assert_like_torch(BINARY[name], *PAIRS)


@pytest.mark.parametrize("name", ALONG_ROWS)
def test_functions_of_rows(name):
    assert_like_torch(ALONG_ROWS[name], ROWS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", DIVISIONS)
def test_rounding_division_is_exact(name, dtype):
    a, b = torch.cartesian_prod(*[torch.tensor([*SIZES, 0.9, 3, -1, -0.1], dtype=dtype)] * 2).T
    # torch's vector code gives NaN for a quotient beyond float32's range.
    a, b = (x[~((a / b).abs() > 1e38) | (b == 0)] for x in (a, b))
    (y, *grads), (exact, *wanted) = (
        outcome(f, (a, b)) for f in (compiled(DIVISIONS[name]), DIVISIONS[name])
    )
    torch.testing.assert_close(y, exact, rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close([g[y.isfinite()] for g in grads], [g[y.isfinite()] for g in wanted])


def test_native_rounding_division():
    def both(a, b):
        return a // b, a % b

    a, b = torch.tensor([[2, 0.7, -1, 1e20, -1, 5], [0.2, 0.1, 0.1, 0.3, math.inf, 0]])
    for pair in ((a, b), (a.double(), b.double())):
        found = compiled(both, "cpu")(*pair)
        torch.testing.assert_close(found, both(*pair), rtol=0, atol=0, equal_nan=True)


def test_a_norm_whose_squares_overflow_does_not_erase_its_input():
    x = torch.tensor([[1e20, 1, -2, 3], [4, 1, -2, 3]])
    y = compiled(lambda x: F.layer_norm(x, (4,)))(x)
    assert y.isnan().tolist() == [[True] * 4, [False] * 4]


def test_hardsigmoid_passes_no_gradient_at_nan():
    assert_like_torch(F.hardsigmoid, VALUES)


def test_nearest_exact_breaks_ties_as_torch_does_for_channels_last():
    """Row 20 of 41 lies between the two. torch's kernel for the default format takes the other."""

    def resize(x):
        return F.interpolate(x, (41, 141), mode="nearest-exact")

    x = torch.randn(1, 4, 2, 6).contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(outcome(compiled(resize), [x]), outcome(resize, [x]))


def test_a_bag_is_not_spoiled_by_its_padding():
    def bags(table, weights):
        index, offsets = torch.tensor([0, 1, 2, 1]), torch.tensor([0, 2])
        return F.embedding_bag(
            index, table, offsets, mode="sum", per_sample_weights=weights, padding_idx=1
        )

    inputs = torch.tensor([[1, 2], [math.nan, 0], [3, 4]]), torch.tensor([1, math.inf, 2, 3])
    torch.testing.assert_close(outcome(compiled(bags), inputs), outcome(bags, inputs))


@pytest.mark.parametrize(
    ("mode", "antialias", "shape", "scales"),
    [
        *(
            (mode, antialias, (4, 5), scales)
            for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
            for antialias in {False, mode.startswith("bi")}
            for scales in ((1.2, 1.6), (1.2, 1.1), (2.2, 2))
        ),
        ("nearest", False, (4,), (1.2,)),
        ("nearest", False, (4, 100), (2.2, 1.6)),
        ("nearest", False, (4, 5, 3), (1.2, 1.6, 2.3)),
        ("trilinear", False, (4, 5, 3), (1.2, 1.6, 2.3)),
    ],
)
def test_a_scale_that_keeps_or_doubles_a_length(mode, antialias, shape, scales):
    def resize(x):
        return F.interpolate(x, scale_factor=scales, mode=mode, antialias=antialias)

    x = torch.randn(1, 2, *shape, dtype=torch.float64, generator=torch.manual_seed(0))
    torch.testing.assert_close(outcome(compiled(resize), [x]), outcome(resize, [x]))
