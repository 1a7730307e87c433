"""What becomes one kernel, and that state is updated in place only when that is safe."""

import numpy as np
import pytest
from plans import assert_printed, plan_of

import pullback as pb
from pullback import ops
from pullback.compiler.driver import compile_graph
from pullback.ir import TensorType, trace


def program(function, *shapes, **options):
    types = {f"x{i}": TensorType(shape, np.dtype("float64")) for i, shape in enumerate(shapes)}
    return compile_graph(trace(function, types), **options)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def test_movement_and_pointwise_work_are_one_kernel():
    plan = plan_of(lambda x: ops.pad(ops.exp(x).T[::-1], [(1, 2)]) * 2 + 1, (20, 30))
    expected = """
    map i0 < 30, i1 < 23 {
      v0 = (x#0[-i0 + 30*i1 - 1] if i1 - 1 >= 0 and -i1 + 20 >= 0 else 0)
      add#1[23*i0 + i1] = fma(select((i1 - 1 >= 0 and -i1 + 20 >= 0), exp(v0), 0.0), 2.0, 1.0)
    }
    """
    assert_printed(plan, expected)


def test_a_layer_is_one_contraction_with_its_epilogue():
    def layer(x, weight, bias, skip):
        return ops.relu(ops.conv(x * 2, weight, bias, stride=2, padding=1) + skip)

    plan = plan_of(layer, (1, 16, 24), (32, 16, 3), (32,), (1, 32, 12))
    expected = """
    contraction i2 < 32, i3 < 12 over k0 < 16, k1 < 3 {
      l3 = 2*i3 + k1
      left = select((l3 - 1 >= 0), (x#0[24*k0 + l3 - 1] if l3 - 1 >= 0 else 0) * 2.0, 0.0)
      right = weight#1[48*i2 + 3*k0 + k1]
      relu#4[12*i2 + i3] = relu((product + bias#2[i2]) + skip#3[12*i2 + i3])
    }
    """
    assert_printed(plan, expected)


def test_sums_of_one_tensor_share_a_pass():
    plan = plan_of(lambda x: (x.sum(1), (x * x).sum(1)), (20, 30))
    expected = """
    reduce i0 < 20 over k0 < 30 {
      v0 = x#0[30*i0 + k0]
      reshape#1[i0] += v0
      reshape#2[i0] += v0 * v0
    }
    """
    assert_printed(plan, expected)


def test_an_update_lands_in_its_gradients_kernel_behind_the_check():
    def descend(weight, x):
        x = ops.check(x, x < 5, "expected a small number")
        return weight - x.T @ x

    plan = plan_of(descend, (9, 9), (20, 9), updates={0: 0})
    expected = """
    temporary max#6: int64[1]
    reduce over k0 < 180 {
      max#6[0] max= select(less(x#1[k0], 5.0), 0, 180 - int64(k0))
    }
    map {
      v0 = max#6[0]
      v1 = select(less(0, v0), 180 - v0, -1)
      select#2[0] = v1
      gather#3[0] = (x#1[v1] if v1 >= 0 and -v1 + 179 >= 0 else 0)
    }
    stop if select#2[0] >= 0
    contraction i0 < 9, i1 < 9 over k0 < 20 {
      left = x#1[i0 + 9*k0]
      right = x#1[i1 + 9*k0]
      weight#0[9*i0 + i1] = weight#0[9*i0 + i1] - product
    }
    """
    assert_printed(plan, expected)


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
