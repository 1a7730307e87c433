"""`pb.vmap` against loops over the mapped axis."""

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch, normal

import pullback as pb
from pullback import ops


def on_reference(function):
    return pb.compile(function, target="reference")


def test_axes_may_be_nested_like_the_arguments_and_the_results():
    def one(pair, w, scale, *, shift):
        return {"y": (pair["a"] + pair["b"]) @ w * scale + shift, "w": w, "text": "kept"}

    a, b, w, shift = normal(3, 5), normal(3), normal(3, 2), normal(5)
    mapped = pb.vmap(one, ({"b": None, "a": -1}, None, None), {"y": 1, "w": None, "text": None})
    found = on_reference(mapped)({"a": a, "b": b}, w, 2, shift=shift)
    np.testing.assert_allclose(found["y"], ((a.T + b) @ w * 2).T + shift)
    np.testing.assert_array_equal(found["w"], w)


def test_maps_nest_and_close_over_tensors():
    def ours(x, y):
        return pb.vmap(lambda a: pb.vmap(lambda b: ops.tanh((a - b) @ x[0]))(y))(x)

    def theirs(x, y):
        return torch.tanh((x[:, None] - y) @ x[0])

    assert_matches_torch(ours, theirs, normal(4, 3), normal(5, 3))


def test_each_example_gets_the_gradient_of_its_own_scan():
    def loss(w, x):
        def step(carry, x):
            h, count = carry
            return (ops.tanh(h @ w + x / count), count + 1), count

        (h, _), counts = ops.scan(step, (ops.zeros(3, "float64"), 1.0), x)
        return h.sum() * counts.sum()

    w, x = normal(3, 3), normal(4, 5, 3)
    found = on_reference(pb.vmap(pb.grad(loss), (None, 0)))(w, x)
    np.testing.assert_allclose(found, [on_reference(pb.grad(loss))(w, own) for own in x])


def test_it_runs_on_torch_tensors_under_autograd():
    x = torch.tensor(normal(4, 3), requires_grad=True)
    pb.vmap(lambda row: (row * row).sum())(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())


@pytest.mark.parametrize(
    ("in_axes", "out_axes", "error", "text"),
    [
        (0, 0, pb.ShapeError, "got 2 in argument.0, 3 in argument.1"),
        (None, 0, pb.ShapeError, "one length, got none"),
        ((0,), 0, pb.ArgumentError, "expected in_axes to be an int"),
        ((0.0, 1), 0, pb.ArgumentError, "got 0.0"),
        ((0, 2), 0, pb.ShapeError, "in_axes to name an axis of argument.1"),
        ((0, 1), 2, pb.ShapeError, "out_axes to name an axis of result"),
        ((0, 1), None, pb.ArgumentError, "an axis in out_axes for result"),
    ],
)
def test_bad_axes_are_named(in_axes, out_axes, error, text):
    with pytest.raises(error, match=text):
        on_reference(pb.vmap(ops.add, in_axes, out_axes))(normal(2, 3), normal(3, 2))
