"""Operators on 16-bit floats have torch's dtypes, and lose no more than eager torch does."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import pullback as pb
from pullback import ops

HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
ROWS, IMAGES, HEADS = (6, 300), (2, 4, 9, 9), (2, 40, 16)
CLASSES = np.arange(6)


def same(function):
    return function, function


def recurrence(xs, w):
    h = xs[0] * 0
    for x in xs:
        h = torch.tanh(F.linear(h, w) * 0.1 + x)
    return h


CASES = {
    "number": (*same(lambda x: x * 0.1), ROWS),
    "cube": (*same(lambda x: x**3), ROWS),
    "remainder": (*same(lambda x: x % 0.3), ROWS),
    "mean": (*same(lambda x: x.mean()), (7, 10001)),
    "shared": (*same(lambda x: x[0] + x[0:1].T.T[0] * 3 - x.sum(0)), ROWS),
    "matmul": (*same(lambda a, b: a @ b), ROWS, (300, 20)),
    "var": (lambda x: ops.var(x, -1, correction=1), lambda x: x.var(-1), ROWS),
    "gelu": (ops.gelu, F.gelu, ROWS),
    "silu": (ops.silu, F.silu, ROWS),
    "tanh": (ops.tanh, torch.tanh, ROWS),
    "erfc": (ops.erfc, torch.erfc, ROWS),
    "softmax": (ops.softmax, lambda x: x.softmax(-1), ROWS),
    "log_softmax": (ops.log_softmax, lambda x: x.log_softmax(-1), ROWS),
    "cumsum": (ops.cumsum, lambda x: x.cumsum(-1), ROWS),
    "cumprod": (ops.cumprod, lambda x: x.cumprod(-1), (50, 4)),
    "sort": (ops.sort, lambda x: x.sort(stable=True).values, (2, 1100)),
    "linear": (ops.linear, F.linear, ROWS, (20, 300), (20,)),
    "conv": (ops.conv, F.conv2d, IMAGES, (5, 4, 3, 3), (5,)),
    "avg_pool": (lambda x: ops.avg_pool(x, (3, 3)), lambda x: F.avg_pool2d(x, 3), IMAGES),
    "layer_norm": (ops.layer_norm, lambda x, w: F.layer_norm(x, [300], w), ROWS, (300,)),
    "rms_norm": (ops.rms_norm, lambda x: F.rms_norm(x, [300]), ROWS),
    "batch_norm": (ops.batch_norm, lambda x: F.batch_norm(x, None, None, training=True), IMAGES),
    "attention": (ops.attention, F.scaled_dot_product_attention, HEADS, HEADS, HEADS),
    "mse_loss": (ops.mse_loss, F.mse_loss, ROWS, ROWS),
    "cross_entropy": (
        lambda x: ops.cross_entropy(x, CLASSES),
        lambda x: F.cross_entropy(x, torch.tensor(CLASSES)),
        ROWS,
    ),
    "take": (
        lambda x: ops.take(x, np.arange(900) % 3),
        lambda x: x[torch.arange(900) % 3],
        (3, 50),
    ),
    "vmap": (*(f(lambda a, b: a @ b) for f in (pb.vmap, torch.vmap)), HEADS, (2, 16)),
    "scan": (
        lambda xs, w: ops.scan(
            lambda h, x: (ops.tanh(ops.linear(h, w) * 0.1 + x), None), xs[0] * 0, xs
        )[0],
        recurrence,
        (5, 40, 16),
        (16, 16),
    ),
}


def with_gradients(function, inputs, dtype):
    leaves = [x.to(dtype).requires_grad_() for x in inputs]
    y = function(*leaves)
    cotangent = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return [y.detach(), *torch.autograd.grad(y, leaves, cotangent.to(dtype))]


def assert_as_good_as_eager(name, dtype, target):
    ours, theirs, *shapes = CASES[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).double() for shape in shapes]
    found = with_gradients(pb.compile(ours, target=target), inputs, dtype)
    eager, exact = (with_gradients(theirs, inputs, x) for x in (dtype, torch.float64))
    for y, usual, wanted in zip(found, eager, exact, strict=True):
        assert y.dtype == usual.dtype
        assert (y - wanted).norm() <= 1.1 * (usual - wanted).norm()


@HALVES
@pytest.mark.parametrize("name", CASES)
def test_an_operator_is_as_accurate_as_eager(name, dtype):
    assert_as_good_as_eager(name, dtype, "reference")


@pytest.mark.parametrize("name", ["conv", "scan", "take"])
def test_so_it_is_in_native_code(name):
    assert_as_good_as_eager(name, torch.bfloat16, "cpu")


def run(function, *inputs):
    return pb.compile(function, target="reference")(*inputs)


def test_results_are_promoted_as_in_torch():
    b, h, f = (torch.ones(2, 3, dtype=x) for x in (torch.bfloat16, torch.float16, torch.float32))
    found = run(lambda b, h, f, i: (b + h, b * f, b / i, h * 2.5, b > h), b, h, f, f.long())
    assert [y.dtype for y in found] == [f.dtype, f.dtype, b.dtype, h.dtype, torch.bool]
    assert run(lambda b, f: ops.layer_norm(weight=f[0], x=b), b, f).dtype == b.dtype
    assert run(ops.mse_loss, b, f).dtype == f.dtype


def test_numbers_beyond_float16_take_part_whole():
    x = torch.full((70000,), 2.0**-10, dtype=torch.float16)
    found = run(lambda x: (x[:1] * 1e5, x.mean(), x[:1] / x.shape[0] * 4096), x)
    expected = x[:1] * 1e5, x.mean(), x[:1] / 70000 * 4096
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@HALVES
def test_a_comparison_rounds_its_number(dtype):
    assert run(lambda x: x == 0.1, torch.tensor(0.1, dtype=dtype))


def test_an_explicit_cast_rounds_inside_a_kernel():
    x = torch.linspace(1, 2, 100)
    found = pb.compile(lambda x: (x * 3).astype("bfloat16").astype("float32") + x)(x)
    assert torch.equal(found, (x * 3).bfloat16() + x)


def test_cotangents_add_up_in_float32():
    """In bfloat16, 256 + 1 is 256."""

    def in_a_row(w):
        return sum(ops.pad(w, [(i, 0)]).astype("float32").sum() for i in range(320))

    def in_a_loop(w):
        return ops.scan(lambda total, _: (total + w[0], None), 0.0, None, length=320)[0]

    for loss in in_a_row, in_a_loop:
        assert run(pb.grad(loss), torch.ones(1, dtype=torch.bfloat16)) == 320


def test_an_update_is_rounded_once_and_its_state_keeps_its_dtypes():
    torch.manual_seed(0)
    w, g, mean = torch.randn(3, 50).bfloat16()
    arguments = w, g, torch.tensor(300.0), mean, torch.rand(50)

    def update(*arguments):
        return ops.adam(*arguments, lr=0.1)[:4]

    exact = run(update, *(x.float() for x in arguments))
    expected = [y.to(x.dtype) for y, x in zip(exact, (w, *arguments[2:]), strict=True)]
    torch.testing.assert_close(run(update, *arguments), expected, rtol=0, atol=0)


@HALVES
def test_random_numbers_keep_their_range(dtype):
    name = str(dtype).removeprefix("torch.")
    draws = (ops.random_uniform, ops.random_normal)
    uniform, normal = run(lambda key: [f(key, 20000, name) for f in draws], torch.tensor(1))
    assert uniform.dtype == normal.dtype == dtype
    assert uniform.min() >= 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.01
    assert abs(normal.float().std() - 1) < 0.02
