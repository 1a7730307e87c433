"""How loops are lowered, shared among threads, saved and replayed."""

import re

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch, normal
from c_library import OK, Library
from eager_training import Formula, assert_close, eager_step, sgd
from plans import plan_of
from torch.nn.functional import mse_loss

import pullback as pb
from pullback import ir, ops
from pullback.backends.cpu.launches import RepeatLoop, StripLoop, sequence
from pullback.backends.cpu.machine import MACHINES
from pullback.ir.kernels import Contraction, Repeat


def rnn_gradients(x, u, w, v):
    def loss(u, w, v):
        def step(h, x):
            return (h := ops.tanh(x @ u + h @ w)), h @ v

        return (ops.scan(step, ops.zeros((x.shape[1], w.shape[0])), x)[1] ** 2).sum()

    return pb.value_and_grad(loss, (0, 1, 2))(u, w, v)


def selective_gradients(u, a):
    def loss(u, a):
        # As Mamba's reference does, it spells out a tensor with a state for each step.
        decay = ops.exp(ops.einsum("tbd,dn->tbdn", u, a))

        def step(h, x):
            return (h := x[0] * h + x[1][..., None]), h.sum(-1)

        return (ops.scan(step, ops.zeros(decay.shape[1:]), (decay, u))[1] ** 2).sum()

    return pb.grad(loss, (0, 1))(u, a)


def launches_of(function, *shapes):
    return sequence(plan_of(function, *shapes), MACHINES["x86-64-v3"])


def test_each_pass_of_a_recurrent_layer_is_one_loop_with_one_product():
    plan = plan_of(rnn_gradients, (ir.named("n"), 16, 24), (24, 32), (32, 32), (32, 40))
    loops = [step for step in plan.steps if isinstance(step, Repeat)]
    assert [sum(isinstance(x, Contraction) for x in loop.steps) for loop in loops] == [1, 1]


def test_threads_take_rows_of_the_batch_through_all_steps():
    launches = launches_of(rnn_gradients, (9, 32, 24), (24, 64), (64, 64), (64, 40))
    strips = [step for step in launches.steps if isinstance(step, StripLoop)]
    assert [(x.count, type(x.steps[0])) for x in strips] == [(2, RepeatLoop)] * 2


@pytest.mark.parametrize("steps", [10_000, ir.named("n")])
def test_a_long_scan_keeps_few_states(steps):
    size = launches_of(selective_gradients, (steps, 2, 8), (8, 256)).arena.size
    states = ir.sizes.evaluate(size, {"n": 10_000, "%threads": 2}) / (2 * 8 * 256 * 4)
    assert states < 600


@pytest.mark.slow
def test_results_have_the_same_bits_on_any_number_of_threads():
    shapes = (7, 37, 24), (24, 200), (200, 200), (200, 40)
    arrays = [(normal(*shape) * 0.1).astype("float32") for shape in shapes]
    compiled, before = pb.compile(rnn_gradients), torch.get_num_threads()
    assert re.search(r"in strips of \d+ of 37:\s+7 times", compiled.explain(*arrays))
    results = []
    try:
        for threads in (1, 3, 8):
            torch.set_num_threads(threads)
            results.append(compiled(*arrays))
    finally:
        torch.set_num_threads(before)
    np.testing.assert_equal(results[1:], results[:-1])
    expected = pb.compile(rnn_gradients, target="reference")(*arrays)
    torch.testing.assert_close(results[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_saved_loop_runs_at_any_length(tmp_path):
    weights = [(normal(*shape) * 0.3).astype("float32") for shape in [(5, 9), (9, 9), (9, 2)]]
    compiled = pb.compile(rnn_gradients, dynamic_axes={"x": {0: "n", 1: "batch"}})
    compiled.save(tmp_path / "rnn.pbk", np.ones((3, 2, 5), "float32"), *weights)
    loaded, reference = pb.load(tmp_path / "rnn.pbk"), pb.compile(rnn_gradients, target="reference")
    for shape in [(0, 3, 5), (4, 0, 5), (1, 1, 5), (200, 45, 5)]:
        x = normal(*shape).astype("float32")
        torch.testing.assert_close(
            loaded(x, *weights), reference(x, *weights), rtol=1e-3, atol=1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu:check", "cuda-sim"])
def test_a_body_with_a_convolution_and_rows_that_meet(target):
    def run(m, conv, x, w, h):
        hs = []
        for i in range(len(x)):
            hs.append(h := step(m, conv, w, h, x[i]))
        return m.stack(hs)

    def step(m, conv, w, h, x):
        return m.tanh(conv(h - h.mean(0), w, padding=1) + x)

    def ours(x, w, h):
        return ops.scan(lambda h, x: (step(ops, ops.conv, w, h, x),) * 2, h, x)[1]

    arrays = normal(3, 2, 16, 8, 8), normal(16, 16, 3, 3) * 0.1, normal(2, 16, 8, 8)
    assert_matches_torch(ours, lambda *xs: run(torch, torch.conv2d, *xs), *arrays, target=target)


@pytest.mark.slow
def test_a_library_for_c_trains_a_recurrent_layer(tmp_path):
    torch.manual_seed(0)
    model = Formula(lambda self, x: self.layer(x)[0].mean(1))
    model.layer = torch.nn.GRU(5, 160, batch_first=True).double()
    batches = [(torch.randn(n, 40, 5).double(), torch.randn(n, 160).double()) for n in (33, 1, 9)]
    step = pb.train_step(model, mse_loss, sgd(model), batches[0], target="reference")
    step.emit_c(tmp_path, target="cpu", entry_points=[])
    library, optimizer = Library(tmp_path), sgd(model)
    assert library.open(33, 3) == OK
    for batch in batches:
        assert_close(library.step(*batch), eager_step(model, mse_loss, optimizer, batch).item())
    library.close()
