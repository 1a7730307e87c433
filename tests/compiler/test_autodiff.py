"""The reverse sweep itself: fan-out, calls, hand-written rules, and what it leaves out."""

import numpy as np
import pytest
from differences import check_derivatives, run

from pullback import ir, ops
from pullback.compiler.transforms.autodiff import gradients, sparse_gradients, tangents
from pullback.ir.errors import ShapeError, UnsupportedError

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0.5, 1.5, (2, 3, 4))


def summed_gradients(function):
    def backward(*inputs):
        y = function(*inputs)
        return gradients([y], [ops.ones_like(y)], inputs)

    return backward


@ir.Composite
def fork(x, y):
    return ops.sin(x) * y, x * x, ops.argmax(y, 1)


@ir.Composite
def rotate(x, y):
    return x * ops.cos(y), x * ops.sin(y)


@rotate.backward
def _(grads, x, y):
    (a, b), (real, imaginary) = grads, rotate(x, y)
    return a * ops.cos(y) + b * ops.sin(y), b * real - a * imaginary


def interleaved_uses(x, y):
    """The second output is first used long after the first."""
    a, b = rotate(x, y)
    return rotate(ops.tanh(a) * y, ops.exp(a))[0] * b


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (ops.exp(x) * ops.exp(x) + x) / (y + x.mean(0)),
        lambda x, y: (x * y, x * y, x),
        lambda x, y: ops.log_softmax(x @ y.T) @ y,
        lambda x, y: fork(x, x),
        lambda x, y: fork(*fork(x, y)[:2])[0],
        lambda x, y: ir.Composite(lambda z: z * ops.sin(x) * y)(x),
        lambda x, y: rotate(x, y)[1],
        interleaved_uses,
    ],
)
def test_three_orders_match_finite_differences(function):
    check_derivatives(function, [X / 2, Y / 2], order=3)


def test_a_hand_written_rule_replaces_the_derived_one():
    @ir.Composite
    def straight_through(x, scale):
        return ops.round(x) * scale

    @straight_through.backward
    def _(grad, x, scale):
        return grad * scale, None

    wrapped = ir.Composite(lambda x, y: straight_through(x * x, y))
    dx, dy = run(summed_gradients(wrapped), X, Y)
    np.testing.assert_allclose(dx, 2 * X * Y)
    np.testing.assert_array_equal(dy, np.zeros_like(Y))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda grad, x, y: grad, r"one gradient for each of \(x, y\), got 1"),
        (lambda grad, x, y: (grad, grad.T), r"float64\[3, 4\] for y, got float64\[4, 3\]"),
    ],
)
def test_a_rule_with_wrong_results_is_refused(rule, message):
    product = ir.Composite(lambda x, y: x * y)
    product.backward(rule)
    with pytest.raises(ShapeError, match=message):
        run(summed_gradients(product), X, Y)


def test_forward_mode_refuses_a_rule_that_is_not_linear():
    clipped = ir.Composite(lambda x: x * 1)
    clipped.backward(lambda grad, x: ops.clip(grad, -1, 1))
    with pytest.raises(UnsupportedError, match="linear"):
        run(lambda x, v: tangents([clipped(x)], [x], [v]), X, Y)


def test_an_input_without_influence_has_no_gradient():
    x, unused, detached = (ir.placeholder("x", [3], "float32") for _ in range(3))
    y = x * ops.stop_gradient(detached)
    found = sparse_gradients([y], [y], [x, unused, detached])
    assert [grad is None for grad in found] == [False, True, True]


def test_a_gradient_that_nobody_asks_for_is_not_computed():
    x, weight = (ir.placeholder("x", shape, "float32") for shape in ([2, 3, 8], [4, 3, 3]))
    y = ops.conv(x, weight)
    dy = ir.placeholder("dy", y.shape, y.dtype)
    _, dw = gradients([y], [dy], [x, weight])
    names = [node.op.name for node in ir.Graph((), (dw.node,)).nodes]
    assert names.count("contract") == 1
    assert "unwindow" not in names


def test_a_cotangent_of_another_type_is_refused():
    x = ir.placeholder("x", [3], "float32")
    with pytest.raises(ShapeError, match=r"cotangent of type float32\[3\], got float32\[\]"):
        gradients([-x], [x.sum()], [x])
