"""grad, vjp and jvp against derivatives worked out by hand."""

from collections import namedtuple

import numpy as np
import pytest
import torch
from compilations import compilations
from numpy.testing import assert_allclose

import pullback as pb
from pullback import ops

X, Y = np.random.default_rng(0).standard_normal((2, 5))


def traced(function, *args):
    return pb.compile(function, target="reference")(*args)


def waves(x, y):
    return ops.sum(ops.sin(x) * y)


def test_argnums():
    assert_allclose(traced(pb.grad(waves), X, Y), np.cos(X) * Y)
    assert_allclose(traced(pb.grad(waves, argnums=-1), X, Y), np.sin(X))
    value, (dy, dx) = traced(pb.value_and_grad(waves, argnums=(1, 0)), X, Y)
    assert_allclose([dy, dx], [np.sin(X), np.cos(X) * Y])
    assert_allclose(value, np.sin(X) @ Y)


def test_gradients_are_nested_like_the_arguments():
    Layer = namedtuple("Layer", "weight bias")

    def loss(model, scale):
        return scale * ops.sum(model["layers"][0].weight ** 2)

    grads = traced(pb.grad(loss), {"layers": [Layer(X, None)], "unused": Y}, 3)
    assert_allclose(grads["layers"][0].weight, 6 * X)
    assert grads["layers"][0].bias is None
    assert_allclose(grads["unused"], np.zeros(5))


def test_aux_is_returned_and_not_differentiated():
    def loss(x):
        return ops.sum(x * x), {"twice": 2 * x, "best": ops.argmax(x, 0), "name": "loss"}

    grad, aux = traced(pb.grad(loss, has_aux=True), X)
    assert_allclose([grad, aux["twice"]], [2 * X, 2 * X])
    assert (aux["best"], aux["name"]) == (X.argmax(), "loss")
    (value, _), _ = traced(pb.value_and_grad(loss, has_aux=True), X)
    assert_allclose(value, X @ X)
    _, tangent, aux = traced(lambda x: pb.jvp(loss, (x,), (Y,), has_aux=True), X)
    assert_allclose(tangent, 2 * X @ Y)
    assert_allclose(traced(lambda x: pb.vjp(loss, x, has_aux=True)[1](3.0), X), [6 * X])


def test_any_order():
    derivative = ops.sin
    for order in range(1, 6):
        derivative = pb.grad(derivative)
        assert_allclose(traced(derivative, np.float64(0.3)), np.sin(0.3 + order * np.pi / 2))


def test_hessian_vector_products_in_every_nesting():
    def f(x):
        return ops.sum(x**3) + ops.sum(x) ** 2

    products = [
        lambda x, v: pb.jvp(pb.grad(f), (x,), (v,))[1],
        lambda x, v: pb.grad(lambda x: pb.jvp(f, (x,), (v,))[1])(x),
        lambda x, v: pb.grad(lambda x: pb.grad(f)(x) @ v)(x),
        lambda x, v: pb.vjp(pb.grad(f), x)[1](v)[0],
    ]
    for product in products:
        assert_allclose(traced(product, X, Y), 6 * X * Y + 2 * Y.sum())


def test_an_inner_derivative_treats_what_it_closes_over_as_constant():
    x = np.float64(3)
    # d/dx (x · d/dy (x + y)) is 1. Confusing the two variables gives 2.
    assert traced(pb.grad(lambda x: x * pb.grad(lambda y: x + y)(x)), x) == 1
    assert traced(pb.grad(lambda x: pb.grad(lambda y: x * x * y)(x)), x) == 6
    assert traced(pb.grad(lambda x: pb.grad(lambda y: x * y * y)(2.0)), x) == 4
    assert traced(pb.grad(lambda x: pb.jvp(lambda y: x * y, (x,), (x,))[1]), x) == 6
    assert traced(lambda x: pb.grad(lambda a, b: a * b * b, (0, 1))(x, x), x) == (9, 18)


def test_python_floats():
    slope = pb.grad(pb.grad(ops.tanh))
    assert_allclose(slope(0.3), -2 * np.tanh(0.3) / np.cosh(0.3) ** 2, rtol=1e-12)
    with compilations() as compiled:
        assert slope(0.0) == 0
    assert not compiled
    by_scale = pb.grad(lambda scale, x: ops.sum(scale * x))(2.0, X.astype("float32"))
    assert_allclose(by_scale, X.sum(dtype="float32"), rtol=1e-6, strict=True)


def test_a_direct_call_follows_changes_to_what_the_function_reads():
    weights = np.ones(5)
    gradient = pb.grad(lambda x: x @ weights)
    assert_allclose(gradient(X), np.ones(5))
    weights[:] = Y
    assert_allclose(gradient(X), Y)


def test_vjp_and_jvp_on_arrays():
    def f(x, y):
        return {"product": x * y, "total": ops.sum(x)}

    x = X.copy()
    result, pullback = pb.vjp(f, x, Y)
    assert_allclose(result["product"], X * Y)
    x[:] = 0
    assert_allclose(pullback({"total": 2.0, "product": Y}), [Y * Y + 2, Y * X])
    _, tangent = pb.jvp(f, (X, Y), (Y, X))
    assert_allclose(tangent["product"], Y * Y + X * X)
    with compilations() as compiled:
        pb.vjp(f, Y, X)[1]({"product": X, "total": 5.0})
        pb.jvp(f, (Y, X), (X, X))
    assert not compiled


def test_a_gradient_of_torch_tensors_takes_part_in_autograd():
    x = torch.tensor(X, requires_grad=True)
    gradient = pb.grad(waves)(x, Y)
    gradient.sum().backward()
    assert_allclose(gradient.detach(), np.cos(X) * Y)
    assert_allclose(x.grad, -np.sin(X) * Y)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pb.grad(ops.sin)(X), pb.ShapeError, r"float scalar, got .*float64\[5\]"),
        (lambda: pb.grad(lambda x: ops.argmax(x, 0))(X), pb.DTypeError, "float scalar"),
        (lambda: pb.grad(ops.sum)(np.arange(3)), pb.DTypeError, r"floats .* got int64\[3\]"),
        (lambda: pb.grad(ops.sin)(3), pb.DTypeError, "floats to differentiate by, got 3"),
        (lambda: pb.grad(waves, 2)(X, Y), pb.ArgumentError, "among the 2 positional"),
        (lambda: pb.grad(waves, (0, -2))(X, Y), pb.ArgumentError, "distinct"),
        (lambda: pb.grad(waves, has_aux=True)(X, Y), pb.ArgumentError, r"\(result, aux\)"),
        (lambda: pb.jvp(ops.sin, X, Y), pb.ArgumentError, "as tuples"),
        (lambda: pb.jvp(waves, (X, Y), (X,)), pb.ShapeError, "tangent.1; got tangent.0"),
        (lambda: pb.jvp(ops.sin, (X,), (1.0,)), pb.ShapeError, r"tangent of type float64\[5\]"),
        (lambda: pb.vjp(ops.sin, X)[1](Y[:1]), pb.ShapeError, r"cotangent of type float64\[5\]"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()
