"""Optimizers that have no rule and are traced, against eager torch."""

import contextlib
import copy
import logging
import os
import pprint
import random
import sys
import time
import types
from pathlib import Path

import numpy as np
import own_optimizers as own
import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, Twins, assert_close, assert_same, eager_step, normal, state_of
from marks import slowly
from onnx_running import OnnxFile
from processes import joined_group, run_on_two_processes
from stand_in_gpu import stand_in_gpu
from torch import nn, optim
from torch.utils import _pytree as pytree

import pullback as pb
from pullback.backends.reference import ReferenceBackend
from pullback.torch import traced_optimizer

pytestmark = pytest.mark.filterwarnings("ignore:This overload of")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def traces(monkeypatch):
    """What each trace of an optimizer has found."""
    found, trace = [], traced_optimizer.trace_step
    monkeypatch.setattr(traced_optimizer, "trace_step", lambda x: found.append(x) or trace(x))
    return found


def rows(count=4):
    return normal(count, 5), torch.randint(3, (count,))


def network():
    """One parameter starts at zero, and the loss does not reach another."""
    model = Formula(
        lambda self, x: self.layer(x) * self.scale,
        layer=nn.Linear(5, 3),
        scale=nn.Parameter(torch.ones(3)),
        unused=nn.Parameter(torch.ones(2)),
    )
    model.layer.bias.data.zero_()
    return model.double()


def twins_of(make, target="reference", **options):
    def grouped(model):
        first, *rest = model.parameters()
        return make([{"params": [first], "lr": 0.03}, {"params": rest}])

    return Twins(network(), F.cross_entropy, rows(), grouped, target, **options)


def check(twins, steps=1, **options):
    """The whole `state_dict`, with Python's types."""
    for _ in range(steps):
        twins.check_step(*rows(), **options)
        got, expected = (optimizer.state_dict() for _, optimizer in twins.sides)
        assert pytree.tree_map(type, got) == pytree.tree_map(type, expected)
        assert got["param_groups"] == expected["param_groups"]


TORCH = [
    (optim.RMSprop, {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "maximize": True}),
    pytest.param(optim.Adadelta, {"weight_decay": 0.1}, marks=slow),
    pytest.param(optim.Adamax, {"weight_decay": 0.1}, marks=slow),
    (optim.NAdam, {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    (optim.RAdam, {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    (optim.ASGD, {"t0": 2, "lambd": 0.1}),
    (optim.Rprop, {"step_sizes": (0.01, 0.04)}),
    (optim.Adafactor, {"weight_decay": 0.1}),
]


@pytest.mark.parametrize("foreach", [False, *slowly(True)])
@pytest.mark.parametrize(("kind", "options"), TORCH)
def test_torch_optimizers(kind, options, foreach):
    twins = twins_of(lambda groups: kind(groups, foreach=foreach, **options))
    with compilations() as programs:
        check(twins, 8)
    assert not programs


@pytest.mark.parametrize(
    "kind",
    [
        *(own.Lion, own.Lamb, own.Lookahead),
        *slowly(own.OldAdamW, own.Lars, own.Unanimous, own.SlowList, own.Clipping, own.Averaging),
    ],
)
def test_own_optimizers(kind):
    twins = twins_of(kind)
    with compilations() as programs:
        check(twins, 8)
    assert not programs
    for name in {"steps", "slow", "norms"} & vars(twins.optimizer).keys():
        assert_close(*(getattr(optimizer, name) for _, optimizer in twins.sides))


@slow
def test_in_native_code():
    check(twins_of(own.Lamb, "cpu", clip_grad_norm=0.9), 7)


@pytest.mark.parametrize("options", [{"fused": True}, *slowly({"lr": torch.tensor(0.1)})])
def test_a_subclass_that_changes_nothing(options):
    kind = type("Subclass", (optim.AdamW,), {})
    check(twins_of(lambda groups: kind(groups, **options)), 3)


@slow
def test_a_step_that_is_replaced_on_the_instance_is_followed():
    twins = twins_of(lambda groups: optim.SGD(groups, 0.1))
    check(twins)
    for _, optimizer in twins.sides:
        optimizer.step = lambda step=optimizer.step: [step(), step()]
    check(twins, 2)


@pytest.mark.parametrize("kind", [optim.RMSprop, *slowly(optim.NAdam)])
def test_a_scheduler_compiles_nothing(kind, traces):
    twins = twins_of(lambda x: kind(x, **({"momentum": 0.9} if kind is optim.RMSprop else {})))
    schedulers = [optim.lr_scheduler.OneCycleLR(x, 0.1, total_steps=9) for _, x in twins.sides]
    check(twins)
    count = len(traces)
    with compilations() as programs:
        for _ in range(6):
            for scheduler in schedulers:
                scheduler.step()
            check(twins)
    assert not programs and len(traces) == count


def test_parameters_that_are_alike_are_traced_once_and_keep_their_own_state(traces):
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
    twins = Twins(model, F.cross_entropy, rows(), lambda m: optim.NAdam(m.parameters(), 0.1))
    assert len(traces[0].hidden) == 4
    check(twins, 3)


@slow
def test_the_adafactor_of_transformers():
    from transformers.optimization import Adafactor

    check(twins_of(lambda groups: Adafactor(groups, warmup_init=True, weight_decay=0.1)), 3)


@slow
@pytest.mark.parametrize("kind", [optim.RAdam, own.OldAdamW])
def test_on_a_gpu(kind, monkeypatch):
    monkeypatch.setattr(Twins, "device", "cuda")
    monkeypatch.setattr(ReferenceBackend, "device_type", "cuda")
    with stand_in_gpu():
        check(twins_of(kind), 2)


@slow
def test_settings_that_change_the_way_are_followed():
    twins = twins_of(optim.RMSprop)
    for settings in [{}, {"weight_decay": 0.3}, {"weight_decay": 0.0}, {"maximize": True}]:
        for _, optimizer in twins.sides:
            optimizer.param_groups[1].update(settings)
        check(twins, 2)


def test_what_a_step_reads_and_counts_outside_of_the_optimizer():
    def make(groups):
        config = types.SimpleNamespace(scale=1.0, mode="plain", calls=0, repeats=1)

        class Outer(optim.SGD):
            def step(self):
                config.calls += 1
                for _, p in own.with_gradients(self):
                    p.grad = config.scale * (p.grad if config.mode == "plain" else p.grad.sign())
                for _ in range(config.repeats):
                    super().step()

        configs.append(config)
        return Outer(groups, 0.1)

    configs = []
    twins = twins_of(make)
    for change in [{}, {"scale": 0.5}, {"scale": 0.25}, {"mode": "sign"}, {"repeats": 2}]:
        for config in configs:
            vars(config).update(change)
        with compilations() as programs:
            check(twins)
        assert len(programs) == ("mode" in change or "repeats" in change)
    assert configs[0] == configs[1] and configs[0].calls == 5


def test_a_dict_of_the_optimizer_may_be_replaced():
    def scale(self, p):
        self.options["calls"] += 1
        p.data.mul_(self.options["factor"])

    def make(groups):
        (optimizer := stepping(scale)(groups)).options = {"factor": 0.9, "calls": 0}
        return optimizer

    twins = twins_of(make)
    check(twins)
    for _, optimizer in twins.sides:
        optimizer.options = {"factor": 0.5, "calls": 10}
    check(twins)
    assert twins.optimizer.options == twins.eager_optimizer.options


@pytest.mark.parametrize("kind", [own.OldAdamW, *slowly(own.Lookahead)])
def test_checkpoints_and_eager_steps_in_between(kind):
    twins = twins_of(kind)
    empty = copy.deepcopy(twins.optimizer.state_dict())
    with compilations() as programs:
        check(twins, 2)
        early = copy.deepcopy(twins.optimizer.state_dict())
        batch = rows()
        for model, optimizer in twins.sides:
            eager_step(model, F.cross_entropy, optimizer, batch)
        check(twins, 3)
        for checkpoint in (early, empty):
            for _, optimizer in twins.sides:
                optimizer.load_state_dict(copy.deepcopy(checkpoint))
            check(twins, 2)
    assert not programs


@pytest.mark.parametrize("kind", [own.SlowList, *slowly(optim.Adafactor)])
def test_micro_batches(kind):
    check(twins_of(kind), 3, after=[rows(2), rows(3)])


class Strict(own.OldAdamW):
    def step(self):
        for _, p in own.with_gradients(self):
            if p.grad.abs().max() > 100:
                raise ValueError("a gradient has exploded")
        super().step()


def test_a_step_that_raises_changes_nothing():
    twins = twins_of(Strict)
    x, y = rows()
    for _ in range(2):
        before = state_of(*twins.sides[0])
        with pytest.raises(pb.PullbackError, match="ValueError: a gradient has exploded"):
            twins(x * 1e6, y)
        with pytest.raises(pb.OutOfRangeError):
            twins(x, y + 3)
        assert_same(state_of(*twins.sides[0]), before)
        check(twins)


@slow
def test_a_step_that_raises_after_micro_batches_leaves_the_statistics():
    model = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))
    twins = Twins(
        model, lambda x, y: 1e5 * F.cross_entropy(x, y), rows(), lambda m: Strict(m.parameters())
    )
    twins.step.accumulate(*rows())
    before = state_of(*twins.sides[0])
    with pytest.raises(pb.ArgumentError, match="exploded"):
        twins(*rows())
    assert_same(state_of(*twins.sides[0]), before)


@slow
def test_a_private_step_takes_the_same_gradient_as_under_a_rule(traces):
    def trained(kind):
        torch.manual_seed(0)
        model, privacy = network(), pb.Privacy(1.0, 0.5, seed=3)
        optimizer = kind(model.parameters(), 0.1)
        step = pb.train_step(model, F.cross_entropy, optimizer, rows(), privacy, "reference")
        for _ in range(3):
            step(*rows())
        return state_of(model, optimizer)

    assert_close(trained(type("Subclass", (optim.Adam,), {})), trained(optim.Adam))
    assert len(traces) == 1


def test_noise_from_torch_is_new_at_each_step_and_follows_the_seed():
    class Langevin(optim.SGD):
        def step(self):
            for _, p in own.with_gradients(self):
                p.data.copy_(torch.randn_like(p))

    model = network()
    step = pb.train_step(
        model, F.cross_entropy, Langevin(model.parameters()), batch := rows(), target="reference"
    )
    draws = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        step(*batch)
        draws.append(torch.cat([model.scale, model.layer.bias]).tolist())
    assert draws[0] == draws[2] and len({*draws[0], *draws[1]}) == 12


@slow
@pytest.mark.parametrize("kind", [optim.RAdam, own.Lookahead])
def test_a_saved_step_takes_every_way_from_its_first_call(kind, tmp_path):
    twins = twins_of(kind, "cpu")
    twins.step.save(tmp_path / "step.pbk", entry_points=[])
    assert not twins.optimizer.state
    loaded = pb.load(tmp_path / "step.pbk")
    for count in range(8):
        loaded.set_hyperparameters(1, lr=(lr := 0.1 / (1 + count)), beta1=0.5)
        twins.eager_optimizer.param_groups[1].update(lr=lr, betas=(0.5, 0.999))
        x, y = rows()
        eager_step(twins.eager_model, F.cross_entropy, twins.eager_optimizer, (x, y))
        loaded(x.numpy(), y.numpy())
    twins.model.load_state_dict(loaded.state_dict())
    assert_close(twins.model.state_dict(), twins.eager_model.state_dict())


@pytest.mark.parametrize(
    ("kind", "steps_before"),
    [
        (optim.RAdam, 0),
        *(pytest.param(*x, marks=slow) for x in [(own.Lamb, 2), (own.Lookahead, 0)]),
    ],
)
def test_an_exported_step(kind, steps_before, tmp_path):
    def batch():
        return torch.randn(4, 5), torch.randint(3, (4,))

    optimizer = kind((model := network().float()).parameters())
    for _ in range(steps_before):
        eager_step(model, F.cross_entropy, optimizer, batch())
    before = state_of(model, optimizer)
    pb.export_step(model, F.cross_entropy, optimizer, batch(), tmp_path / "step.onnx")
    assert_same(state_of(model, optimizer), before)
    file, state = OnnxFile(tmp_path / "step.onnx"), {}
    for count in range(7):
        optimizer.param_groups[0]["lr"] = lr = 0.1 / (1 + count)
        got = file(*(own_batch := batch()), **state, **{"group_0.lr": np.array(lr)})
        expected = eager_step(model, F.cross_entropy, optimizer, own_batch)
        assert got.pop("loss") == pytest.approx(expected.item(), rel=1e-4)
        state = {name.removesuffix("_next"): value for name, value in got.items()}
    change = (model.layer.weight - before["model"]["layer.weight"]).detach()
    error = state["layer.weight"] - model.layer.weight.detach().numpy()
    assert np.linalg.norm(error) < 1e-4 * change.norm()


def caught(_, p):
    with contextlib.suppress(Exception):
        torch.linalg.qr(p.view(1, -1))


def shrink(_, p):
    while not p.grad.norm() < 1:
        p.grad /= 2


def stepping(body):
    class Own(optim.SGD):
        def step(self):
            for _, p in own.with_gradients(self):
                body(self, p)

    return Own


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (optim.LBFGS, "closure"),
        (optim.SparseAdam, "dense gradients"),
        (stepping(lambda _, p: p.data.mul_(random.random())), "random numbers from Python"),
        (stepping(lambda _, p: p.data.mul_(time.time())), "the time"),
        (stepping(lambda _, p: p.grad.numpy()), r"numpy\(\) of a tensor, in <lambda>"),
        (stepping(lambda _, p: [0, 1][int(p.sum())]), "a number which varies"),
        (stepping(lambda self, p: self.state[p].update(old=p.data.mul_(2))), "shares memory"),
        (stepping(lambda _, p: F.dropout(p.grad, p.mean().item())), "a number which"),
        pytest.param(stepping(shrink), "as a loop", marks=slow),
        (stepping(caught), "linalg_qr"),
        (stepping(lambda _, p: p.grad.isnan().any() and print("NaN")), "print, logging"),
        (stepping(lambda _, p: logging.getLogger("own").error("%s", p)), "print, logging"),
        (stepping(lambda _, p: logging.error("%s", p)), "print, logging"),
        (stepping(lambda _, p: sys.stderr.write("NaN")), "print, logging"),
        (stepping(lambda _, p: pprint.pprint(p)), "print, logging"),
        (stepping(lambda _, p: open(os.devnull, "a").close()), "or files"),
        (stepping(lambda _, p: Path(os.devnull).write_text("")), "or files"),
        (stepping(lambda _, p: torch.save(p, os.devnull)), "or files"),
        (stepping(lambda self, p: self.state[p].setdefault("log", []).append(1)), "every step"),
    ],
)
def test_refusals_change_nothing(kind, message):
    optimizer = kind((model := network()).parameters())
    before, attributes = state_of(model, optimizer), dict(vars(optimizer))
    with pytest.raises(pb.UnsupportedError, match=message):
        pb.train_step(model, F.cross_entropy, optimizer, rows(), target="reference")
    assert_same(state_of(model, optimizer), before)
    assert vars(optimizer) == attributes


def test_a_log_below_its_loggers_level_is_no_obstacle():
    def descend(_, p):
        logging.getLogger("own").debug("%s", p)
        p.data.sub_(p.grad)

    twins = Twins(network(), F.cross_entropy, rows(), lambda m: stepping(descend)(m.parameters()))
    twins.check_step(*rows())


@slow
def test_two_processes(tmp_path):
    run_on_two_processes(__file__, tmp_path)


def check_two_processes(rank):
    torch.manual_seed(0)
    twins = twins_of(own.SlowList)
    for _ in range(3):
        batch = rows(5)
        eager_step(twins.eager_model, F.cross_entropy, twins.eager_optimizer, batch)
        twins(*(x.split(3)[rank] for x in batch))
        assert_close(*(state_of(*side) for side in twins.sides))


if __name__ == "__main__":
    with joined_group() as rank:
        check_two_processes(rank)
