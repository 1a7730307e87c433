"""`per_example_grad` against a loop of `grad` calls."""

import numpy as np
import pytest
import torch

import pullback as pb
from pullback import ops
from pullback.ir import Composite
from pullback.ir import primitives as p


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def on_reference(function, **options):
    return pb.compile(function, target="reference", **options)


def looped(function, w, *batch):
    one = on_reference(pb.grad(function))
    return np.stack([one(w, *(x[i : i + 1] for x in batch)) for i in range(len(batch[0]))])


def regression(w, x, y):
    return ops.mean((ops.tanh(x @ w) - y) ** 2)


def woven(x):
    weave = p.Interleave((1, 1, 2), (*x.shape[:2], 8))
    return x.apply(weave, x * x)


def as_index(x):
    return (abs(x) * 2).astype("int64")


# w is [3, 4] and x is [n, 3, 4]. Between them they use every primitive.
BODIES = {
    "movement": lambda w, x: ops.pad(ops.flip(x * w, 1)[:, 1:, ::2], [(1, 2)], 0.5).transpose(
        2, 0, 1
    ),
    "assembly": lambda w, x: ops.concat([woven(x * w), w.broadcast_to(x.shape)], 2),
    "reduction": lambda w, x: (x * w).max(1) * (x + w).sum(1),
    "sliding": lambda w, x: ops.max_pool(ops.conv(x, w[None, :, :2], padding=1), [2], 1),
    "shared table": lambda w, x: ops.gather(w, as_index(x)),
    "shared tables": lambda w, x: ops.gather(w, as_index(x).transpose(1, 0, 2), 1),
    "own table": lambda w, x: ops.sort(x * w)[..., 1:],
    "scatter": lambda w, x: ops.scatter_max(x * w, as_index(x), 2, 2).map("maximum", -9),
    "check": lambda w, x: ops.check(x * w, x < 99, "too large"),
    "random": lambda w, x: x * ops.dropout(w, np.int64(3), 0.5),
}


@pytest.mark.parametrize("name", BODIES)
def test_every_primitive(name):
    def loss(w, x):
        return ops.sum(ops.sin(BODIES[name](w, x)))

    w, x = normal(3, 4), normal(5, 3, 4)
    np.testing.assert_allclose(on_reference(pb.per_example_grad(loss))(w, x), looped(loss, w, x))


def test_any_batch_size_in_one_program():
    axes = {"x": {0: "n"}, "y": {0: "n"}}
    each, w = on_reference(pb.per_example_grad(regression), dynamic_axes=axes), normal(3, 2)
    x, y = normal(6, 3), normal(6, 2)
    expected = looped(regression, w, x, y)
    for count in (6, 1, 0):
        np.testing.assert_allclose(each(w, x[:count], y[:count]), expected[:count])


def test_on_torch_tensors_with_trees_aux_and_shared_arguments():
    def loss(x, scale, parameters, *, y):
        error = scale * (x @ parameters["w"] + parameters["b"]) - y
        return error * error, error

    x, y, w, b, scale = map(torch.tensor, (normal(4, 3), normal(4), normal(3), normal(), 2.0))
    grads, error = pb.per_example_grad(loss, 2, True, shared=1)(x, scale, {"w": w, "b": b}, y=y)
    torch.testing.assert_close(error[:, 0], 2 * (x @ w + b) - y)
    torch.testing.assert_close(grads, {"w": 4 * error * x, "b": 4 * error[:, 0]})


def test_it_nests_and_keeps_backward_rules():
    @Composite
    def rounded(x, w):
        return ops.round(x * w)

    @rounded.backward
    def _straight_through(grad, x, w):
        return grad * w, (grad * x).sum(0)

    def loss(w, x):
        return ops.sum(ops.sin(rounded(x, w)) * w)

    def stacked(w, x):
        return ops.sum(pb.per_example_grad(loss)(w, x) ** 2)

    def unrolled(w, x):
        return sum(ops.sum(pb.grad(loss)(w, x[i : i + 1]) ** 2) for i in range(len(x)))

    w, x = normal(3), normal(4, 3)
    got, expected = (on_reference(pb.grad(f, (0, 1)))(w, x) for f in (stacked, unrolled))
    for pair in zip(got, expected, strict=True):
        np.testing.assert_allclose(*pair)
    inside = on_reference(pb.per_example_grad(stacked))
    np.testing.assert_allclose(inside(w, x), looped(stacked, w, x))


def test_mixing_is_refused():
    def loss(w, x):
        return ops.sum(ops.sin(ops.batch_norm(x * w)))

    with pytest.raises(pb.UnsupportedError, match="mixes the examples"):
        pb.per_example_grad(loss)(normal(3), normal(4, 3))


@pytest.mark.parametrize("batch", [(), (normal(4, 3), normal(5, 2)), (normal(), normal())])
def test_a_batch_needs_a_row_for_each_example(batch):
    with pytest.raises(pb.ShapeError, match="one row for each example"):
        pb.per_example_grad(regression)(normal(3, 2), *batch)
