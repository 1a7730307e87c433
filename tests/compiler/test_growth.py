"""What would grow faster than the model, by counts. benchmarks/scaling.py has the times."""

import gc
import itertools

import numpy as np
import pytest
import torch
from plans import graph_of, plan_of

import pullback as pb
from pullback import ops
from pullback.backends.common.tiling import in_strips
from pullback.compiler.driver import collector_paused, compile_graph
from pullback.compiler.passes.pieces import join_pieces
from pullback.compiler.passes.simplify import simplify
from pullback.ir.kernels import Estimator, Strips, scalars
from pullback.ir.kernels.dependence import Dependences
from pullback.ir.kernels.indexing import volume

# The start, the stop and the step of each slice of an axis of 24.
SLICES = {
    "steps": [(t, t + 1, 1) for t in range(24)],
    "gaps": [(t, t + 1, 1) for t in range(3, 22, 2)],
    "overlaps": [(t, t + 3, 1) for t in range(22)] * 2,
    "prefixes": [(0, t + 1, 1) for t in range(24)],
    "strides": [(t, t + 4, 2) for t in range(20)],
    "mixed": [(t, t + n, 1) for t, n in np.random.default_rng(0).integers(1, [22, 3], (60, 2))],
}


@pytest.mark.parametrize("name", SLICES)
def test_joined_pieces_give_torchs_gradient(name):
    def loss(x):
        parts = [x[:, a:b:step] for a, b, step in np.array(SLICES[name]).tolist()]
        parts += [x[i] for i in range(10)] + [x]
        return sum((i * part * part).sum() for i, part in enumerate(parts, 2))

    x = torch.randn(10, 24, dtype=torch.float64, requires_grad=True)
    loss(x).backward()
    graph = graph_of(pb.grad(loss), pb.ir.TensorType((10, 24), np.dtype("d")))
    joined = join_pieces(simplify(compile_graph(graph, "reference").stage.graph))
    assert "concat" in str(joined)
    np.testing.assert_allclose(compile_graph(joined, "reference")(x.detach().numpy())[0], x.grad)


def test_the_gradient_of_a_loop_over_a_tensors_steps_is_linear_in_them():
    def work(length):
        def last(x):
            state = 0
            for t in range(length):
                state = ops.tanh(state + x[:, t])
            return state.sum()

        kernels = plan_of(pb.grad(last), (64, length, 64)).steps
        return sum(volume(x.axes) * len(scalars.subexpressions(x.roots)) for x in kernels)

    assert work(50) <= 6 * work(10)


def test_a_group_of_strips_grows_without_searching_itself_again(monkeypatch):
    def searched(depth):
        def chain(x, w):
            for _ in range(depth):
                x = x @ w
            return x

        plan, count = plan_of(chain, (1 << 20, 16), (16, 16)), itertools.count()
        monkeypatch.setattr(Dependences, "predecessors", lambda *x: [next(count), find(*x)][1])
        (strips,) = in_strips(plan.steps, plan.arguments, Estimator({}), 1 << 19)
        assert isinstance(strips, Strips) and len(strips.steps) == depth
        return next(count)

    find = Dependences.predecessors
    assert searched(40) <= 5 * searched(10)


def test_rewriting_leaves_no_cycles_for_the_paused_collector():
    with collector_paused():
        plan = plan_of(lambda x, w: (x @ w) @ w, (1 << 20, 16), (16, 16))
        in_strips(plan.steps, plan.arguments, Estimator({}), 1 << 19)
        assert not [x for x in gc.get_objects(0) if issubclass(type(x), scalars.Rewriter)]
