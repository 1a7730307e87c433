"""What becomes one kernel, and that state is updated in place only when that is safe."""

import numpy as np
import pytest

import pullback as pb
from pullback import ops
from pullback.compiler.driver import compile_graph
from pullback.ir import TensorType, trace
from pullback.ir.kernels import Contraction


def program(function, *shapes, **options):
    types = {f"x{i}": TensorType(shape, np.dtype("float64")) for i, shape in enumerate(shapes)}
    return compile_graph(trace(function, types), **options)


def kernels(compiled):
    return list({id(s.kernel): s.kernel for s in compiled.executable.launches.steps}.values())


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def test_movement_and_pointwise_work_are_one_kernel():
    compiled = program(lambda x: ops.pad(ops.exp(x).T[::-1], [(1, 2)]) * 2 + 1, (20, 30))
    assert len(kernels(compiled)) == 1
    expected = np.pad(np.exp(normal(20, 30)).T[::-1], [(0, 0), (1, 2)]) * 2 + 1
    np.testing.assert_allclose(compiled(normal(20, 30))[0], expected)


def test_a_layer_is_one_contraction_with_its_epilogue():
    def layer(x, weight, bias, skip):
        return ops.relu(ops.conv2d(x * 2, weight, bias, stride=2, padding=1) + skip)

    (kernel,) = kernels(program(layer, (2, 16, 12, 12), (32, 16, 3, 3), (32,), (2, 32, 6, 6)))
    assert isinstance(kernel, Contraction) and len(kernel.writes) == 1


def test_sums_of_one_tensor_share_a_pass():
    assert len(kernels(program(lambda x: (x.sum(1), (x * x).sum(1)), (20, 30)))) == 1


@pytest.mark.parametrize(
    "update",
    [
        lambda a, b: (a + b, b * 2),
        lambda a, b: (b, a),
        lambda a, b: (a.T + 1, b[::-1] + a),
        lambda a, b: (a @ a, a @ b - b),
        lambda a, b: (a - a.sum(0), b - a.T @ b),
    ],
    ids=["pointwise", "swap", "moved", "products", "sums"],
)
def test_every_update_reads_the_old_state(update):
    state = normal(150, 150), normal(150, 150) ** 2
    expected = [x.copy() for x in update(*state)]
    program(update, (150, 150), (150, 150), updates={0: 0, 1: 1})(*state)
    np.testing.assert_allclose(state, expected, atol=1e-10)


def test_a_failed_check_leaves_the_state_alone():
    def update(state, x):
        return state + ops.check(x, x < 5, "expected a small number")

    compiled, state = program(update, (9,), (9,), updates={0: 0}), np.zeros(9)
    with pytest.raises(pb.ArgumentError, match=r"small number, got 5.0 at position \[5\]"):
        compiled(state, np.arange(9.0))
    assert not state.any()
    compiled(state, np.ones(9))
    assert state.all()
