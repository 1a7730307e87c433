"""Scans and their gradients, in onnxruntime."""

import pytest
from onnx_running import assert_matches_reference, random_array

import pullback as pb
from pullback import ops
from pullback.ir import named

TIME, BATCH = named("time"), named("batch")


def nested(x, w, reverse):
    def inner(total, column):
        return total * 0.5 + column, total

    def step(carry, row):
        h, count = carry
        total, _ = ops.scan(inner, ops.zeros(row.shape[:1], row.dtype), row.T)
        h = ops.tanh(h @ w + row + total[:, None] / (BATCH + 1))
        return (h, count + 1), (ops.softmax(h), count)

    return ops.scan(step, (ops.ones(x.shape[1:], x.dtype), 0), x, reverse)


@pytest.mark.parametrize("reverse", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_any_length_and_none(reverse):
    def with_gradients(x, w):
        def loss(x, w):
            (h, _), (ys, _) = nested(x, w, reverse)
            return h.sum() + (ys * ys).sum()

        return nested(x, w, reverse), pb.grad(loss, (0, 1))(x, w)

    w = random_array(3, 3)
    others = [(random_array(*shape, 3), w) for shape in [(0, 2), (1, 1), (3, 0), (0, 0)]]
    shapes = [(TIME, BATCH, 3), (3, 3)]
    file = assert_matches_reference(
        with_gradients, random_array(5, 2, 3), w, shapes=shapes, also=others
    )
    assert file.operators["Loop"] == 2


def test_a_check_within_a_loop_stops_the_run():
    def function(x):
        return ops.scan(lambda h, row: (ops.check(h + row, h < 3, "too large"), None), 0.0, x)[0]

    file = assert_matches_reference(function, random_array(4) * 0, shapes=[(TIME,)])
    with pytest.raises(Exception, match="too large"):
        file(random_array(5) * 0 + 1)
