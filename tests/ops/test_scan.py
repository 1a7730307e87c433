"""`ops.scan` against Python loops in torch."""

import numpy as np
import pytest
import torch
from against_torch import assert_matches_torch, normal
from compilations import compilations

import pullback as pb
from pullback import ir, ops
from pullback.backends.cpu import CpuBackend
from pullback.backends.reference import ReferenceBackend
from pullback.compiler import driver
from pullback.compiler.transforms.autodiff import gradient_sources
from pullback.compiler.transforms.data_sizes import positions
from pullback.compiler.transforms.padding import padded
from pullback.ir.kernels import Repeat
from pullback.ir.loops import runs_in


class OnlyGraphs(ReferenceBackend):
    runs_loops = False

    def compile(self, stage):
        assert not runs_in(stage.graph.nodes)
        return super().compile(stage)


class OnlyKernels(CpuBackend):
    runs_loops = False

    def compile(self, plan):
        assert not any(isinstance(step, Repeat) for step in plan.steps)
        return super().compile(plan)


@pytest.fixture(
    params=[
        "reference",
        OnlyGraphs,
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("cpu:check", "cuda-sim:check", OnlyKernels)
        ),
    ]
)
def target(request, monkeypatch):
    if isinstance(request.param, str):
        return request.param
    monkeypatch.setattr(driver, "backend_for", lambda name: request.param())
    return "cpu"


def loop(body, carry, xs, reverse=False):
    """`scan` in torch, for a tuple of xs and one y."""
    steps = list(zip(*xs, strict=True))
    ys = []
    for x in reversed(steps) if reverse else steps:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def lstm(scan, m, reverse=False):
    def run(x, h, wi, wh, b):
        def step(carry, x):
            gates, n = x[0] @ wi.T + carry[0] @ wh.T + b, h.shape[1]
            i, f, g, o = (gates[:, k * n : (k + 1) * n] for k in range(4))
            c = m.sigmoid(f) * carry[1] + m.sigmoid(i) * m.tanh(g)
            return (y := m.sigmoid(o) * m.tanh(c), c), y

        (_, c), ys = scan(step, (h, h * 0.5), (x,), reverse)
        return ys + c

    return run


def lstm_arrays(steps=5, batch=3, width=4):
    shapes = (steps, batch, 6), (batch, width), (4 * width, 6), (4 * width, width), (4 * width,)
    return [normal(*shape) * 0.3 for shape in shapes]


def selective(scan, m, reverse=False):
    def run(u, dt, b, c, a, h):
        def step(h, x):
            u, dt, b, c = x
            h = m.exp(-(dt[..., None] ** 2) * a * a) * h + (dt * u)[..., None] * b[:, None]
            return h, (h * c[:, None]).sum(-1)

        h, ys = scan(step, h, (u, dt, b, c), reverse)
        return ys + h.sum(-1)

    return run


def selective_arrays(steps, batch=2, width=32, states=16):
    rng = np.random.default_rng(0)
    shapes = [(steps, batch, width)] * 2 + [(steps, batch, states)] * 2
    return [rng.standard_normal(x) for x in (*shapes, (width, states), (batch, width, states))]


def nested(scan, m):
    def run(x, w):
        def row(h, x):
            h, ys = scan(lambda g, z: (m.tanh(g @ w + z[0] * h), g * z[0]), h, x, True)
            return h, ys.sum(0)

        return scan(row, x[0, 0], (x,))[1]

    return run


@pytest.mark.parametrize("reverse", [False, True])
def test_an_lstm(target, reverse):
    ours, theirs = lstm(ops.scan, ops, reverse), lstm(loop, torch, reverse)
    assert_matches_torch(ours, theirs, *lstm_arrays(), target=target)


@pytest.mark.parametrize(("steps", "reverse"), [(3, False), (81, True), (83, False)])
def test_a_selective_scan_whose_long_forms_keep_few_states(target, steps, reverse):
    ours, theirs = selective(ops.scan, ops, reverse), selective(loop, torch, reverse)
    assert_matches_torch(ours, theirs, *selective_arrays(steps), target=target)


def test_loops_nest(target):
    arrays = normal(3, 4, 5), normal(5, 5)
    assert_matches_torch(nested(ops.scan, ops), nested(loop, torch), *arrays, target=target)


def test_a_table_that_each_step_looks_up(target):
    def run(scan, take):
        return lambda table, index: scan(
            lambda h, i: (h * take(table, i[0]), h), take(table, index[0]), (index,)
        )[1]

    arrays = normal(5, 3), np.array([[0, 1], [4, 4], [1, 2]])
    ours, theirs = run(ops.scan, ops.gather), run(loop, lambda table, i: table[i])
    assert_matches_torch(ours, theirs, *arrays, target=target)


CASES = {
    "lstm": (lstm, lstm_arrays()),
    "blocks": (selective, selective_arrays(67)),
    "nested": (nested, [normal(3, 4, 5), normal(5, 5)]),
}


@pytest.mark.parametrize("case", CASES)
def test_second_derivatives_and_forward_mode(case):
    make, arrays = CASES[case]
    ours, theirs, everything = make(ops.scan, ops), make(loop, torch), range(len(arrays))

    def our_penalty(*xs):
        grads = pb.grad(lambda *xs: (ours(*xs) ** 2).mean(), everything)(*xs)
        return sum((g * g).mean() for g in grads) + (pb.jvp(ours, xs, xs)[1] ** 2).mean()

    def their_penalty(*xs):
        grads = torch.autograd.grad((theirs(*xs) ** 2).mean(), xs, create_graph=True)
        tangent = torch.autograd.functional.jvp(theirs, xs, xs, create_graph=True)[1]
        return sum((g * g).mean() for g in grads) + (tangent**2).mean()

    assert_matches_torch(our_penalty, their_penalty, *(x * 0.5 for x in arrays))


def test_a_backward_rule_holds_within_a_body():
    @ir.Composite
    def doubling_gradient(x):
        return x

    doubling_gradient.backward(lambda grad, x: 2 * grad)
    last = pb.grad(
        lambda x: ops.scan(lambda h, _: (doubling_gradient(h), None), x, None, length=5)[0]
    )
    assert pb.compile(last, target="reference")(np.float32(1)) == 32


def test_a_named_length_may_be_anything(target):
    ours, theirs = selective(ops.scan, ops), selective(loop, torch)
    grads = pb.grad(lambda *xs: (ours(*xs) ** 2).sum(), range(6))
    names = {name: {0: "n"} for name in ("u", "dt", "b", "c")}
    compiled = pb.compile(
        lambda u, dt, b, c, a, h: grads(u, dt, b, c, a, h), target=target, dynamic_axes=names
    )
    assert not any(x.any() for x in compiled(*selective_arrays(0)))
    for steps in (1, 64, 131):
        leaves = [torch.tensor(x, requires_grad=True) for x in selective_arrays(steps)]
        expected = torch.autograd.grad((theirs(*leaves) ** 2).sum(), leaves)
        for found, wanted in zip(compiled(*selective_arrays(steps)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("steps", [0, 1, 4, 5])
def test_nests_numbers_and_carries_that_trade_places(target, steps):
    def run(x):
        def step(carry, x):
            new = {"b": carry["a"], "a": carry["b"] + x["x"], "count": carry["count"] + 1}
            return new | {"none": None}, [carry["count"], None, x["x"], 7, new["a"]]

        return ops.scan(step, {"a": 1, "b": 0.1, "count": 0, "none": None}, {"x": x})

    a, b, expected = 1, 0.1, []
    for value in (x := normal(steps)):
        a, b = b + value, a
        expected.append(a)
    carry, ys = pb.compile(run, target=target)(x)
    assert carry == {"a": a, "b": b, "count": steps, "none": None}
    assert ys[1] is None
    for found, wanted in zip(
        [ys[0], *ys[2:]], [range(steps), x, [7] * steps, expected], strict=True
    ):
        np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("reverse", "text"), [(False, r"5.0 at position \[1, 1\]"), (True, r"6.0 at position \[2, 0\]")]
)
def test_a_check_names_the_first_step_that_fails(target, reverse, text):
    def run(x):
        def step(h, x):
            return ops.check(h + x, h + x < 5, "expected a small sum"), None

        return ops.scan(step, x[0] * 0, x, reverse)[0]

    compiled = pb.compile(run, target=target)
    np.testing.assert_array_equal(compiled(np.ones((4, 2))), [4, 4])
    with pytest.raises(pb.PullbackError, match=f"expected a small sum, got {text}"):
        compiled(np.array([[1.0, 2], [1, 3], [5, 1], [1, 1]]))


def test_the_gradient_sees_the_random_numbers_of_each_step(target):
    def run(x, key):
        def step(h, i):
            return ops.dropout(h, ops.derive_key(key, i), 0.2), None

        def unrolled(x):
            for i in range(3):
                x, _ = step(x, i)
            return x

        return pb.grad(lambda x: ops.scan(step, x, ir.iota(3))[0].sum())(x), unrolled(x)

    found, expected = pb.compile(run, target=target)(np.ones(40), np.int64(3))
    assert 0 < np.count_nonzero(expected) < 40
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (
            lambda x: ops.scan(lambda h, x: (h + x, None), 0.0, x),
            pb.ShapeError,
            r"keep carry a float32\[\], got float32\[3\]",
        ),
        (
            lambda x: ops.scan(lambda h, x: ({"h": h["h"] > 0}, None), {"h": x}, x),
            pb.DTypeError,
            "keep carry.h a float32",
        ),
        (
            lambda x: ops.scan(lambda h, x: ((h, h), None), x, x),
            pb.ShapeError,
            "return carry; got carry.0, carry.1",
        ),
        (lambda x: ops.scan(lambda h, x: h, x, x), pb.ArgumentError, r"return \(carry, y\)"),
        (
            lambda x: ops.scan(lambda h, x: (h, x), x, (x, x.T)),
            pb.ShapeError,
            r"xs.0: float32\[2, 3\], xs.1: float32\[3, 2\]",
        ),
        (lambda x: ops.scan(lambda h, x: (h, x), x, x.sum()), pb.ShapeError, r"xs: float32\[\]"),
        (lambda x: ops.scan(lambda h, x: (h, x), x, None), pb.ShapeError, "got neither"),
        (lambda x: ops.scan(lambda h, x: (h, x), x, None, length=-1), pb.ShapeError, "length=-1"),
        (lambda x: ops.scan(None, x, x), pb.ArgumentError, "a function as the body"),
    ],
)
def test_bad_input_is_named(call, error, text):
    with pytest.raises(error, match=text):
        pb.compile(call, target="reference")(np.ones((2, 3), "float32"))


def test_a_tensor_that_leaves_the_body_by_the_side_is_refused():
    def run(x):
        seen = []
        ops.scan(lambda h, x: (seen.append(h) or h, None), x, x)
        return seen[0]

    with pytest.raises(pb.PullbackError, match="belongs to another trace"):
        pb.compile(run, target="reference")(np.ones(2))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("rows", [[0, 1, 0, 1, 1, 0], [1, 0, 0, 0, 0, 1], [0] * 6])
def test_the_length_and_the_batch_may_come_from_data(rows, reverse):
    rows, columns = np.array(rows, bool), np.array([True, False, True])

    def step(m, w):
        return lambda h, x: (m.log(x[0]) * w + h * h.mean(),) * 2

    def ours(x, w):
        for mask in (columns, rows):
            x = ops.gather(x.T, positions(ir.as_tensor(mask)))
        h, ys = ops.scan(step(ops, w), ops.zeros(x.shape[1:], x.dtype) + w, (x,), reverse)
        return padded([h.sum() + (ys * ys).sum()])[0]

    def theirs(x, w):
        picked, h = x[rows][:, columns], w.expand(2)
        h, ys = loop(step(torch, w), h, (picked,), reverse) if rows.any() else (h, picked)
        return h.sum() + (ys * ys).sum()

    x = np.where(rows[:, None] & columns, normal(6, 3) ** 2, np.nan)
    assert_matches_torch(ours, theirs, x, np.array(0.3))


def test_autograd_saves_what_the_forward_loop_stacks_and_can_go_on_to_second_order():
    ours = pb.compile(lstm(ops.scan, ops), target="reference")
    leaves, results = [torch.tensor(x, requires_grad=True) for x in lstm_arrays()], []
    for function in (ours, lstm(loop, torch)):
        first = torch.autograd.grad(function(*leaves).sum(), leaves)
        (grad,) = torch.autograd.grad(function(*leaves).sum(), leaves[0], create_graph=True)
        results.append([*first, *torch.autograd.grad((grad**2).sum(), leaves)])
    torch.testing.assert_close(*results)


def test_an_input_that_no_gradient_passes_through_gets_none():
    def run(x, a, b):
        return ops.scan(lambda h, x: ((h[0] * x, h[1] * b), ops.stop_gradient(a)), (a, a), x)[0][0]

    x, a, b = (ir.placeholder("x", shape, "float32") for shape in [(3,), (), ()])
    sources = gradient_sources(run(x, a, b))
    assert x.node in sources and a.node in sources and b.node not in sources


def test_a_body_may_know_a_size_that_none_of_its_axes_is(target):
    def run(x):
        start = ops.pad(x, [(1, 0)])
        return ops.scan(lambda h, _: (h * x.shape[0], None), start, None, length=2)[0]

    compiled = pb.compile(run, target=target, dynamic_axes={"x": {0: "n"}})
    np.testing.assert_array_equal(compiled(np.ones(3)), [0, 9, 9, 9])


def test_two_ys_may_turn_out_to_be_one(target):
    def run(x):
        return ops.scan(lambda h, x: (h + x, [h, h * 1, h * x, h * x * 1]), x[0], x)[1]

    found = pb.compile(run, target=target)(np.arange(1.0, 4))
    np.testing.assert_array_equal(found, [[1, 2, 4]] * 2 + [[1, 4, 12]] * 2)


def test_a_float_in_the_body_that_keeps_changing_compiles_only_once_more():
    rates = [0.5]

    @pb.op(target="reference")
    def decayed(x):
        return ops.scan(lambda h, _: (h * rates[-1], None), x, None, length=2)[0]

    with compilations() as programs:
        for rate in (2.0, 3.0, 4.0, 5.0):
            rates.append(rate)
            assert decayed(np.ones(())) == rate * rate
    assert len(programs) == 2
