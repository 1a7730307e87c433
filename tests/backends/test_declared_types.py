"""A backend without float64, or without the 16-bit floats."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from eager_training import Formula, eager_step, weight
from torch import nn
from torch.nn.functional import cross_entropy, l1_loss

import pullback as pb
from pullback import ir, ops
from pullback.backends import GraphBackend, backend_for, registry
from pullback.backends.cpu import CpuBackend
from pullback.backends.reference import ReferenceBackend
from pullback.compiler.driver import compile_graph
from pullback.compiler.training import noise
from pullback.conformance import CHECKS, checks_for
from pullback.ir.loops import all_nodes

NARROW = ["bool", "uint8", "int8", "int16", "int32", "int64", "uint32", "uint64", "float32"]


class Narrow(ReferenceBackend):
    dtypes = NARROW

    def compile(self, stage):
        assert {x.dtype.name for x in (*stage.graph.inputs, *all_nodes(stage.graph))} <= {*NARROW}
        return super().compile(stage)


class NarrowCpu(CpuBackend):
    dtypes = NARROW


class Silent(GraphBackend):
    def compile(self, stage):
        return ReferenceBackend().compile(stage)


@pytest.fixture(autouse=True)
def installed():
    kinds = {"narrow": Narrow, "narrow-cpu": NarrowCpu, "silent": Silent}
    paths = {name: f"{registry.__name__}:{kind.__name__}" for name, kind in kinds.items()}
    classes = {kind.__name__: kind for kind in kinds.values()}
    with mock.patch.dict(registry._BUILT_IN, paths), mock.patch.dict(vars(registry), classes):
        yield
    backend_for.cache_clear()


def on_numbers(function, target, count):
    """It gives its results as state, which may be float64."""
    names = [f"x{i}" for i in range(count)]
    graph = ir.trace(function, dict.fromkeys(names, ir.TensorType((), np.dtype(float))))
    program = compile_graph(graph, target, updates={0: 0})

    def run(*values):
        program(*(arrays := list(map(np.array, values))))
        return arrays[0]

    return run


EXTREMES = [0.0, 1.0, -1.0, 1 - 2**-40, 2**24 + 1.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("target", ["narrow", "narrow-cpu"])
@pytest.mark.parametrize("name", ["add", "multiply", "divide", "maximum"])
def test_arithmetic_on_numbers_has_forty_bits(name, target):
    run = on_numbers(lambda a, b: a.map(name, b), target, 2)
    rng = np.random.default_rng(0)
    drawn = rng.choice([-1, 1], (200, 2)) * 10 ** rng.uniform(-12, 12, (200, 2))
    with np.errstate(all="ignore"):
        for a, b in [*drawn, *((a, b) for a in EXTREMES for b in EXTREMES)]:
            floor = 2**-44 * min(abs(a), 1e30) if name == "add" and a == a else 0
            np.testing.assert_allclose(run(a, b), getattr(np, name)(a, b), 2**-40, floor)


@pytest.mark.parametrize("target", ["narrow", "narrow-cpu"])
def test_a_bias_correction_is_as_accurate_as_float32_can_hold(target):
    run = on_numbers(lambda beta, count: ops.sqrt(1 - beta**count), target, 2)
    for beta in (0.0, 0.5, 0.86, 0.9, 0.95, 0.999, 0.999999, 1 - 1e-8):
        for count in (1.0, 2.0, 5.0, 77.0, 500.0, 1e4, 1e6 + 1, 1e9):
            np.testing.assert_allclose(run(beta, count), (1 - beta**count) ** 0.5, 4e-7)


def test_a_schedule_turns_where_it_does_in_float64():
    run = on_numbers(lambda n, share: ops.where(n / 1000 < share, share, ops.cos(n)), "narrow", 2)
    for n in range(1, 100):
        assert run(n - 1.0, n / 1000) == n / 1000
        np.testing.assert_allclose(run(float(n), n / 1000), np.cos(n), atol=2e-7)


def trained(make_optimizer, target, steps=12):
    """The errors of a compiled step and of eager torch, both against torch in float64."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))
    x, y, first = torch.randn(16, 6), torch.randint(3, (16,)), copy.deepcopy(model)
    models = [model, copy.deepcopy(model), copy.deepcopy(model).double()]
    optimizers = [make_optimizer(m.parameters()) for m in models]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(o, 2 * steps) for o in optimizers]
    step = pb.train_step(model, cross_entropy, optimizers[0], (x, y), target=target)
    for _ in range(steps):
        step(x, y)
        eager_step(models[1], cross_entropy, optimizers[1], (x, y))
        eager_step(models[2], cross_entropy, optimizers[2], (x.double(), y))
        for schedule in schedules:
            schedule.step()
    start, ours, eager, exact = (
        nn.utils.parameters_to_vector(m.parameters()).detach().double() for m in (first, *models)
    )
    return [float((x - exact).norm() / (exact - start).norm()) for x in (ours, eager)]


OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.01},
    "Adam": {"betas": (0.9, 0.99999)},
    "AdamW": {},
    "RAdam": {},
    "NAdam": {},
    "RMSprop": {"alpha": 0.9999},
}


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((name, "narrow") for name in OPTIMIZERS),
        pytest.param("AdamW", "narrow-cpu", marks=pytest.mark.slow),
    ],
)
def test_a_float32_step_is_as_accurate_as_in_torch(name, target):
    kind = getattr(torch.optim, name)
    ours, eager = trained(lambda weights: kind(weights, lr=0.03, **OPTIMIZERS[name]), target)
    assert ours < 2 * eager + 2e-7


def test_positions_need_no_float64():
    def positions(x):
        return x + torch.arange(0.5, 50, 0.7)[:9] + torch.linspace(-1, 1e4, 9)

    model, batch = (
        Formula(lambda self, x: positions(x * self.w), w=weight(9)).float(),
        torch.ones(2, 9),
    )
    expected = l1_loss(model(batch), batch).detach()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    step = pb.train_step(model, l1_loss, optimizer, (batch, batch), target="narrow")
    torch.testing.assert_close(step(batch, batch), expected)


def test_a_private_step_with_dropout_compiles():
    model = nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 3))
    batch = torch.randn(16, 6), torch.randint(3, (16,))
    privacy = pb.Privacy(noise_multiplier=100.0, max_grad_norm=1.0, expected_batch_size=16)
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model[0].weight.detach().clone()
    pb.train_step(model, cross_entropy, optimizer, batch, privacy=privacy, target="narrow")(*batch)
    assert 0.5 < (model[0].weight - before).std() / (100 / 16) < 1.6


@pytest.mark.parametrize("target", ["narrow", "narrow-cpu"])
def test_noise_is_added_exactly_and_then_rounded_once(target):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal(9999) * 10 ** rng.uniform(-9, 5, 9999)).astype("float32")
    units = rng.integers(-(2**31), 2**31, 9999, "int32")
    got = pb.compile(lambda x, n: noise._plus_units(x, n, 1.0), target=target)(x, units)
    exact = np.round(x.astype(float) * 2**27) + units
    np.testing.assert_array_equal(got, (exact * 2.0**-27).astype("float32"))


@pytest.mark.parametrize(
    ("function", "argument", "place"),
    [
        (lambda x: x.astype("float32"), np.ones(3), r"the input x \(float64\[3\]\)"),
        (lambda x: x.astype(float).sum().astype("float32"), np.ones(3, "float32"), "cast"),
        (lambda x: x / 3, np.ones(()), "divide"),
        (lambda x: ops.floor(x).astype("float32"), np.ones(()), "floor"),
    ],
)
def test_a_program_that_needs_float64_is_refused(function, argument, place):
    with pytest.raises(pb.UnsupportedError, match=f"narrow has no float64: .* got {place}"):
        pb.compile(function, target="narrow")(argument)


def test_a_refusal_names_the_module():
    class Precise(nn.Module):
        def forward(self, x):
            return x.double().softmax(1).float()

    model, batch = nn.Sequential(nn.Linear(3, 3), Precise()), (torch.ones(2, 3), torch.ones(2, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with pytest.raises(pb.UnsupportedError, match=r"no float64.* in .*Precise"):
        pb.train_step(model, nn.functional.mse_loss, optimizer, batch, target="narrow")(*batch)


def test_a_backend_that_declares_nothing_gets_no_16_bit_floats():
    assert pb.compile(ops.sin, target="silent")(np.zeros(2)).tolist() == [0, 0]
    with pytest.raises(pb.UnsupportedError, match="silent has no float16"):
        pb.compile(ops.sin, target="silent")(np.zeros(2, "float16"))
    CHECKS["half/pad/float16"]("silent")


def test_the_conformance_suite_follows_the_declaration():
    checks = checks_for("narrow")
    assert not [name for name in checks if name.endswith(("float64", "float16"))]
    assert checks_for("reference").keys() == CHECKS.keys()
    for name in (x for x in checks if x not in CHECKS or x.startswith("call/")):
        checks[name]("narrow")
