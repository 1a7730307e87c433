"""torch's own scans, and its running products and extremes."""

import math

import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, Twins, assert_close, normal, sgd, weight
from private_training import check_private_step
from through_dynamo import check, compiled, fresh  # noqa: F401
from torch import nn
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan

import pullback as pb

AXES = {"input": {0: "batch", 1: "length"}, "target": {0: "batch"}}


def in_python(body, carry, xs, reverse=False):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = body(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


def recurrence(m, x):
    def body(state, row):
        with torch.no_grad():
            damping = state["h"].sigmoid()
        h = (m.layer(state["h"]) * damping + row).tanh()
        return {"h": h, "count": state["count"] + 1}, h * state["count"]

    start = {"h": x.new_zeros(x.shape[0], 3), "count": torch.tensor(0)}
    last, ys = m.loop[0](body, start, x.transpose(0, 1), reverse=True)
    return last["h"] + ys[0] + ys.mean(0)


def looping(loop):
    torch.manual_seed(0)
    return Formula(recurrence, layer=nn.Linear(3, 3), loop=[loop]).double()


def sequences(count, length):
    return normal(count, length, 3), normal(count, 3)


@pytest.mark.slow
def test_a_scan_in_a_step_at_any_length():
    twins = Twins(looping(scan), F.mse_loss, sequences(2, 4), dynamic_axes=AXES)
    twins.options, twins.eager_model.loop = {}, [in_python]
    twins.check_step(*sequences(2, 4))
    with compilations() as programs:
        twins.check_step(*sequences(3, 7))
    assert not programs


@pytest.mark.slow
def test_a_scan_in_private_steps_and_micro_batches():
    check_private_step(looping(scan), F.mse_loss, sequences(5, 4), oracle=looping(in_python))
    twins = Twins(looping(scan), F.mse_loss, sequences(2, 4))
    twins.eager_model.loop = [in_python]
    twins.check_step(*sequences(2, 4), after=[sequences(3, 4)])


@pytest.mark.slow
def test_micro_batches_of_a_scan_that_keeps_few_of_its_states():
    """Its weight's gradient is then summed over the examples within a loop."""

    def forward(m, x):
        def body(h, row):
            h = (row[:, :, None] * m.a).sigmoid() * h + row[:, :, None]
            return h, h.mean(2)

        return m.loop[0](body, x.new_zeros(x.shape[0], 3, 40), x.transpose(0, 1))[1].mean(0)

    twins = Twins(Formula(forward, a=weight(3, 40), loop=[scan]), F.mse_loss, sequences(2, 38))
    twins.eager_model.loop = [in_python]
    with compilations() as programs:
        twins.check_step(*sequences(2, 38), after=[sequences(3, 38)])
    assert sum("scan(" in str(program.stage.graph) for program in programs) == 1


def stepped(body, x, **members):
    model = Formula(lambda m, x: scan(lambda *a: body(m, *a), x[0] * m.w, x)[1], **members)
    model.w = weight()
    return pb.train_step(model, lambda y, _: (y.sum(), y), sgd(model), (x, x), target="reference")


@pytest.mark.slow
def test_each_step_draws_its_own_numbers():
    x = torch.ones(30, 40, dtype=torch.float64)
    _, y = stepped(lambda m, h, row: (h + 1, F.dropout(row, 0.5) + 0 * h), x)(x, x)
    assert len(y.unique(dim=0)) == 30 and 0.9 < y.mean() < 1.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda m, h, row: (h + m.count.add_(1), row + h), "writes to a tensor"),
        (
            lambda m, h, row: (h + 1, row + h if row.sum() > 0 else -row),
            "needs a value in or after",
        ),
        (lambda m, h, row: (h + row[row > 0].sum(), row + h), "size or an integer that depends"),
        (lambda m, h, row: (h.repeat(2), row + 1), r"float64\[3\].*got float64\[6\]"),
    ],
)
def test_what_a_body_may_not_do(body, message):
    with pytest.raises(pb.PullbackError, match=message):
        stepped(body, normal(4, 3), count=nn.Buffer(torch.zeros(())))


@pytest.mark.slow
def test_steps_that_sum_over_the_examples_cannot_be_taken_apart():
    def forward(m, x):
        return scan(lambda h, row: (h + row - h.mean(0), h + 1), x[:, 0] * m.w, x, dim=1)[0]

    model = Formula(forward, w=weight(3))
    with pytest.raises(pb.UnsupportedError, match="mixes the examples"):
        pb.train_step(model, F.mse_loss, sgd(model), sequences(4, 2), pb.Privacy(1.0, 1.0))
    with pytest.raises(pb.UnsupportedError, match="cannot join micro-batches"):
        Twins(model, F.mse_loss, sequences(4, 2)).step.accumulate(*sequences(4, 2))


def linear_recurrence(a, b):
    def combine(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    return associative_scan(combine, (a, b), 1, reverse=True)[1]


FUNCTIONS = {
    "scan": (
        lambda x, w: scan(lambda h, row: (h * w[0] + row, h.sin()), w[1], x)[1],
        lambda x, w: in_python(lambda h, row: (h * w[0] + row, h.sin()), w[1], x)[1],
    ),
    "associative_scan": (
        linear_recurrence,
        lambda a, b: (
            in_python(lambda h, x: [x[0] * h + x[1]] * 2, 0, torch.stack([a.T, b.T], 1), True)[1].T
        ),
    ),
    "map": (lambda x, w: torch_map(lambda row: (row @ w.T).sin(), x), lambda x, w: (x @ w.T).sin()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_in_steps_and_under_torch_compile(name):
    (function, plain), x = FUNCTIONS[name], normal(3, 3)
    twins = Twins(Formula(lambda m, x: function(x, m.w), w=weight(3, 3)), F.mse_loss, (x, x))
    twins.eager_model.function = lambda m, x: plain(x, m.w)
    twins.check_step(x, x)
    ours = torch.compile(
        function, backend="pullback", options={"target": "reference"}, fullgraph=True
    )
    inputs = x.clone().requires_grad_(), weight(3, 3)
    got, expected = (torch.autograd.grad(f(*inputs).sin().sum(), inputs) for f in (ours, plain))
    assert_close(got, expected)


@pytest.mark.slow
def test_running_products_and_extremes():
    def running(x):
        whole = (4 * x).long()
        exact = whole.cumprod(1), *whole.cummin(0), *(x > 0).cummax(1), x[0, 0].cummax(0)[1]
        return x.cumprod(1), x.cumprod(0), *x.cummax(1), *x.cummin(0), x.logcumsumexp(1), exact

    x = normal(4, 6).round(decimals=1)
    x[0, 2] = x[1, 1] = x[1, 4] = x[2, 0] = 0
    x[3, 1:4] = 1
    check(running, [x], [x[:2, :3]], dynamic=True)


@pytest.mark.slow
def test_logcumsumexp_has_a_second_derivative_where_its_cotangent_is_zero():
    def curvature(function, x):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    x = torch.tensor([0, -1, 2], dtype=torch.float64, requires_grad=True)
    ours = compiled(lambda x: x.logcumsumexp(0))
    assert_close(curvature(ours, x), curvature(lambda x: x.exp().cumsum(0).log(), x))


def test_running_values_with_nan_and_infinities():
    inf, nan = math.inf, math.nan
    x = torch.tensor([[-inf, -inf, 1, 800, 2], [1, nan, 5, nan, 2], [0, inf, inf, 1, -inf]])
    for name in ("cumprod", "cummax", "logcumsumexp"):
        got = pb.compile(getattr(pb.ops, name), target="reference")(x.numpy())
        expected = x.cummax(1)[0] if name == "cummax" else getattr(x, name)(1)
        torch.testing.assert_close(torch.tensor(got), expected, equal_nan=True)
