"""Loops among the launches, against the recording stand-in for the driver."""

import numpy as np
import pytest
from against_torch import normal
from gpu_checks import compiling

import pullback as pb
from pullback import ir, ops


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


def through_attention(q, k, table):
    """The scatter into the table needs strips."""

    def attend(table):
        at = ops.clip(ir.iota(q.shape[1])[:, None] - ir.iota(k.shape[1]), 0, 4)
        return ops.softmax(q @ k.transpose([0, 2, 1]) + ops.gather(table, at)) @ k

    return ops.softmax(k @ q.transpose([0, 2, 1])) @ q, pb.grad(lambda x: attend(x).sum())(table)


@pytest.mark.slow
def test_saved_walks_and_strips_are_replayed_as_a_graph(gpu, tmp_path):
    axes = {"q": {1: "n"}, "k": {1: "n"}}
    with compiling("cuda:sm_80", cache_bytes=1 << 16) as stages:
        compiled = pb.compile(through_attention, target="cuda:sm_80", dynamic_axes=axes)
        compiled.save(tmp_path / "saved.pbk", normal(2, 9, 8), normal(2, 9, 8), normal(5))
    assert stages.having("walk") and stages.has_strips
    loaded, reference = (
        pb.load(tmp_path / "saved.pbk"),
        pb.compile(through_attention, target="reference"),
    )
    for length in (131, 131, 3):
        arguments = normal(2, length, 8), normal(2, length, 8), normal(5)
        for got, expected in zip(loaded(*arguments), reference(*arguments), strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-10)
    assert len(gpu.take("cuGraphLaunch")) == 1
