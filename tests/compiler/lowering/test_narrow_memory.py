"""16-bit values stay 16-bit in memory, and the passes see through their casts."""

import numpy as np
import pytest
from plans import assert_printed, graph_of, plan_of

import pullback as pb
from pullback import ops
from pullback.backends.cpu import machine
from pullback.backends.cpu.passes.pipeline import rewritten
from pullback.backends.cpu.schedule import Context
from pullback.compiler.transforms.partition import Partition
from pullback.ir import TensorType
from pullback.ir.kernels import Contraction, Scatter, Target
from pullback.ir.types import BFLOAT16, FLOAT32, INT64


def half(*shape):
    return TensorType(shape, BFLOAT16)


def narrow(x):
    return x.astype(BFLOAT16)


def large(buffers):
    return [x.dtype for x in buffers if x.count > 1000]


def test_mixed_precision_copies_no_weight_and_rounds_no_weights_gradient():
    def descend(x, u, v):
        def loss(u, v):
            return (ops.relu(narrow(x) @ narrow(u)) @ narrow(v)).widened().max()

        return pb.grad(loss, (0, 1))(u, v)

    plan = plan_of(descend, (64, 32), (32, 48), (48, 40))
    assert set(large(plan.temporaries)) == {BFLOAT16}
    assert {x.count for x in plan.temporaries}.isdisjoint([64 * 32, 32 * 48, 48 * 40])
    stores = [x for step in plan.steps for x in step.stores if x.buffer in plan.arguments]
    assert [type(x.value).__name__ for x in stores] == ["Product"] * 2


def test_a_padded_operand_is_one_masked_load_and_the_bias_is_added_before_rounding():
    expected = """
    contraction i2 < 8, i3 < 30 over k0 < 8, k1 < 3 {
      l3 = i3 + k1
      v0 = (x#0[30*k0 + l3 - 1] if l3 - 1 >= 0 and -l3 + 30 >= 0 else 0)
      left = float32(v0)
      right = float32(w#1[24*i2 + 3*k0 + k1])
      cast#3[30*i2 + i3] = bfloat16(product + float32(b#2[i2]))
    }
    """
    shapes = half(8, 30), half(8, 8, 3), half(8)
    assert_printed(plan_of(lambda x, w, b: ops.conv(x, w, b, padding=1), *shapes), expected)


def test_what_every_reader_rounds_is_stored_rounded():
    def both(x, y):
        return narrow(ops.concat([x, y]))[::2] * 3

    def only_one(x, y):
        return both(x, y), ops.concat([x, y])[1::2] * 3

    assert large(plan_of(both, (999,), (999,)).temporaries) == [BFLOAT16]
    assert large(plan_of(only_one, (999,), (999,)).temporaries) == [FLOAT32]


def test_a_block_of_logits_is_narrow_and_holds_its_own_gradient():
    def step(x, w, classes):
        return pb.grad(lambda x, w: ops.cross_entropy(x @ w, classes), (0, 1))(x, w)

    shapes = half(2048, 256), half(256, 4096), TensorType((2048,), INT64)
    plan = plan_of(step, *shapes, target=Target(panel_bytes=64))
    (strips,) = (step for step in plan.steps if hasattr(step, "private"))
    assert large(strips.private) == [BFLOAT16]


def test_a_strided_convolutions_gradient_still_gathers():
    def step(x, w):
        return pb.grad(lambda x: ops.conv(x, w, stride=2).max())(x)

    plan = plan_of(step, half(2, 16, 12, 12), half(16, 16, 2, 2))
    assert sum(isinstance(x, Contraction) for x in plan.steps) == 1 + 4


def test_an_update_visits_only_the_rows_that_were_looked_up():
    def step(table, rows):
        return table - 0.1 * pb.grad(lambda t: ops.gather(t, rows).max())(table)

    plan = plan_of(step, half(5000, 32), TensorType((10,), INT64), updates={0: 0})
    (update,) = (x for x in plan.steps if plan.arguments[0] in x.writes)
    assert isinstance(update, Scatter)


def test_a_loop_reads_and_stacks_narrow_values():
    def step(xs, w):
        def loss(xs, w):
            return ops.scan(lambda h, x: (ops.tanh(h @ w + x), None), xs[0], xs)[0].max()

        return pb.grad(loss, (0, 1))(xs, w)

    plan = plan_of(step, half(20, 16, 40), half(40, 40))
    stacks = [x.dtype for x in plan.temporaries if x.count >= 40 * 40]
    assert set(stacks) == {BFLOAT16}


def test_autograd_saves_a_convolutions_result_rounded_and_channels_last():
    def layer(x, w, b):
        return ops.tanh(ops.conv(x, w, b))

    graph = graph_of(layer, half(2, 8, 9, 9), half(8, 8, 3, 3), half(8))
    partition = Partition(graph, [0, 1], any_order=False, with_residuals=True)
    assert [x.type for x in partition.residuals] == [half(2, 8, 7, 7)]
    assert partition.residual_layouts == ((0, 2, 3, 1),)


@pytest.mark.parametrize(
    ("layer", "x", "w"),
    [
        (ops.linear, (20, 64), (96, 64)),
        (lambda x, w: ops.conv(x, w, padding=1), (1, 128, 7, 7), (128, 128, 3, 3)),
    ],
)
def test_prepared_weights_stay_narrow(layer, x, w):
    plan = plan_of(lambda x, w: layer(x, w), half(*x), half(*w), frozen=[1])
    once, each_call = rewritten(plan, Context(machine.AVX2, plan.typical_sizes))
    kept = {x for k in once for x in k.writes} & {x for step in each_call for x in step.reads}
    assert set(large(kept)) == {BFLOAT16} and sum(x.count for x in kept) == np.prod(w)


def test_experts_are_still_multiplied_by_runs():
    rng, ends = np.random.default_rng(0), np.array([30, 30, 100])
    x, w = (rng.integers(-2, 3, shape).astype(BFLOAT16) for shape in [(100, 32), (3, 24, 32)])
    experts = pb.compile(lambda x, w, ends: ops.grouped_matmul(x, w.transpose(0, 2, 1), ends))
    expected = np.concatenate([x[:30].astype("f") @ w[0].T, x[30:].astype("f") @ w[2].T])
    assert (experts(x, w, ends) == expected).all() and "by runs" in experts.explain()


def test_attention_written_by_hand_still_skips_what_its_mask_hides():
    def attention(q, k, v):
        is_seen = ops.arange(203)[:, None] >= ops.arange(203)
        return ops.softmax(ops.where(is_seen, q @ k.transpose(0, 2, 1) * 0.25, -np.inf)) @ v

    inputs = np.random.default_rng(0).standard_normal((3, 2, 203, 16)).astype(BFLOAT16)
    native, reference = (pb.compile(attention, target=x) for x in ("cpu", "reference"))
    found, expected = (f(*inputs).astype("f") for f in (native, reference))
    # Sums in another order round a few elements the other way. One rounding more would move all.
    assert np.linalg.norm(found - expected) < 3e-4 * np.linalg.norm(expected)
    assert "%columns" in native.explain()
