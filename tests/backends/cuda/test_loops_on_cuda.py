"""Loops among the launches, against the recording stand-in for the driver."""

import numpy as np
import pytest
from against_torch import normal

import pullback as pb
from pullback import ops


def gradient(x, w):
    return pb.grad(lambda w: ops.scan(lambda h, x: (ops.tanh(h * w + x), None), w, x)[0].sum())(w)


@pytest.mark.slow
def test_a_saved_loop_is_replayed_as_one_graph_at_each_length(gpu, tmp_path):
    compiled = pb.compile(gradient, target="cuda:sm_80", dynamic_axes={"x": {0: "n"}})
    compiled.save(tmp_path / "loop.pbk", normal(2, 3), w := normal(3))
    loaded = pb.load(tmp_path / "loop.pbk")
    for steps in (0, 5, 5, 9, 5):
        x, w = normal(steps, 3), w * 0.9
        np.testing.assert_allclose(loaded(x, w), pb.compile(gradient, target="reference")(x, w))
    assert len(gpu.take("cuGraphLaunch")) == 2
