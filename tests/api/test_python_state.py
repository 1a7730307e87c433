"""Loops whose model and loss read and write Python's state, against eager torch."""

import argparse
import array as arrays
import collections
import dataclasses
import functools
import io
import itertools
import logging
import math
import random
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from compilations import compilations
from eager_training import Formula, assert_close, normal, sgd, weight
from habits import Loop, Meter, imports, nothing
from torch import nn

import pullback as pb

GAIN = 1.0


def closure(_):
    beta = 0

    def anneal(i):
        nonlocal beta
        beta += 0.25

    return lambda h: h + beta / h.shape[0] * h.tanh(), anneal, nothing


def global_variable(_):
    globals()["GAIN"] = 1.0
    return lambda h: GAIN - h / GAIN, lambda i: globals().update(GAIN=2 + i / 8), nothing


def schedule(_):
    args = argparse.Namespace(step=0, total=8, idle=0)

    def use(h):
        warm = min(1, float(args.step) / 2) * math.cos(args.step / args.total)
        return (h * warm + np.exp(-args.step) * h.clamp(-0.5, args.step + 0.5)) / 2

    return use, lambda i: vars(args).update(step=args.step + 1, idle=i), nothing


def table(_):
    at, temperatures = {"epoch": 0}, np.linspace(1, 2, 16)
    return lambda h: h / temperatures[at["epoch"]], lambda i: at.update(epoch=i + 1), nothing


def mixup(_):
    state = {"mix": (0.5, torch.arange(3))}

    def use(h):
        share, order = state["mix"]
        return share * h + (1 - share) * h[:, order]

    return use, lambda i: state.update(mix=(1 / (i + 3), torch.arange(3).roll(i))), nothing


def listed_weights(model):
    model.shares = [1.0, 2.0, 3.0]

    def use(h):
        return h * torch.tensor(model.shares, dtype=h.dtype) / sum(model.shares)

    return use, lambda i: setattr(model, "shares", [1.0, i / 2, 3.0]), nothing


def array(_):
    shares = np.ones(3)
    return lambda h: h * torch.from_numpy(shares), lambda i: shares.put(i % 3, i / 4), nothing


def class_attribute(_):
    class Base:
        scale = 1.0

    class Scaled(Base):
        __slots__ = ()

        @property
        def twice(self):
            return 2 * super().scale

        def __call__(self, h):
            return h * self.twice

    return Scaled(), lambda i: setattr(Base, "scale", 1 / (i + 2)), nothing


def mixin(_):
    class Mixin:
        scale = 1.0

    class Scaled:
        def __call__(self, h):
            return h * super().scale

    class Both(Scaled, Mixin):
        scale = None

    return Both(), lambda i: setattr(Mixin, "scale", 1 / (i + 2)), nothing


def comprehension(_):
    def use(h, options):
        return torch.stack([options.scale * column for column in h.unbind(1)], dim=1)

    args = argparse.Namespace(scale=1.0)
    return lambda h: use(h, options=args), lambda i: setattr(args, "scale", 1 / (i + 2)), nothing


def partial_keyword(_):
    use = functools.partial(torch.add, other=0.5)
    return use, lambda i: use.keywords.update(other=i / 4), nothing


def replaced_config(model):
    config = dataclasses.make_dataclass("Config", ["w1", "name"], frozen=True)
    model.config = config(1.0, "first")

    def change(i):
        model.config = config(i / 2, str(i))

    return lambda h: h * getattr(model.config, f"w{h.ndim - 1}"), change, nothing


def switch(_):
    options = types.SimpleNamespace(kinds=["tanh"])

    def change(i):
        options.kinds[0] = ("sin", "tanh")[i % 2]

    return lambda h: getattr(torch, next(iter(options.kinds)))(h), change, nothing


def teacher(_):
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).double().requires_grad_(False)

    def change(i):
        net.train(i % 2 == 1)
        net[0].weight.mul_(0.9)

    return lambda h: h + net(h.detach()), change, net.state_dict


def counters(model):
    model.calls, model.ticks, counts = 0, torch.tensor(0.0), collections.Counter(rows=0)

    def use(h):
        model.calls += 1
        model.ticks += 1
        counts["rows"] += h.shape[0]
        return h / model.calls + model.ticks / 8

    return use, nothing, lambda: (model.calls, model.ticks, dict(counts))


def metrics(_):
    meter, history, window = Meter(), {"means": []}, collections.deque(maxlen=2)

    def use(h):
        meter.update(h.square().mean().item(), h.shape[0])
        history["means"].append({"mean": float(h.detach().mean()), "signs": (h > 0).sum()})
        window.append(h.detach()[0])
        history["first"] = (first := h.detach()[0, 0].clone()).item()
        first.zero_()
        return h

    return use, nothing, lambda: (vars(meter), history, list(window))


def running_average(model):
    model.center = None

    def use(h):
        mean = h.detach().mean(0)
        model.center = mean if model.center is None else 0.9 * model.center + 0.1 * mean
        return h - model.center / 2

    return use, nothing, lambda: [] if model.center is None else model.center


def hook(_):
    layer, seen, stack = nn.Tanh(), {}, []

    @layer.register_forward_hook
    def keep(module, inputs, y):
        seen["y"] = y
        stack.append(y)

    def use(h):
        stack.clear()
        return layer(h) + seen["y"] * stack[0]

    return use, nothing, lambda: (seen, stack)


def bystanders(model):
    logger = logging.getLogger("bystander")
    model.trainer = types.SimpleNamespace(step=0, losses=[], scale=0.5, is_verbose=False)

    def use(h):
        logger.debug("in the step of %s", model.trainer)
        if model.trainer.is_verbose:
            print(model.trainer.step)
        return h * model.trainer.scale

    def change(i):
        model.trainer.step = model.epoch = i + 1
        model.trainer.losses.append(i)

    return use, change, nothing


def arithmetic(_):
    options = types.SimpleNamespace(share=0.5, count=1)

    def use(h):
        a, classes = options.share, torch.zeros(h.shape[0], dtype=torch.long)
        assert isinstance(a, float) and 0 < a < 1
        h = torch.where(h > a, h, a * h) + a ** h.tanh() + a / (h * h + 1) + torch.full((3,), a)
        h = torch.lerp(h, h.sin(), a).add(h, alpha=a) + (torch.arange(3) < options.count) * a
        return (h + F.cross_entropy(h, classes, label_smoothing=a)) / 8

    return use, lambda i: vars(options).update(share=1 / (i + 4), count=i), nothing


def indirect(model):
    model.owner = owner = Meter()
    proxy, cached, default = weakref.proxy(owner), functools.cache(Meter), {"scale": 1}
    scheduler = torch.optim.lr_scheduler.ExponentialLR(sgd(nn.Linear(1, 1)), 0.5)
    scheduler.optimizer.step()

    @torch.no_grad()
    def shift(options=default):
        return proxy.sum + cached().sum + options.get("scale") * scheduler.get_last_lr()[0]

    def change(i):
        owner.sum = cached().sum = default["scale"] = i / 4 + 0.5
        scheduler.step()

    cached()
    return lambda h: h + shift() / 4, change, nothing


def per_thread(_):
    local = threading.local()
    local.scale = 1.0
    return lambda h: h * local.scale, lambda i: setattr(local, "scale", 1 / (i + 2)), nothing


def outer_gradient(_):
    x = torch.ones(3, requires_grad=True)
    x.grad = torch.ones(3)
    return lambda h: h * x.grad, lambda i: setattr(x, "grad", torch.rand(3)), nothing


def large_table(_):
    rows = np.ones(5000)
    return lambda h: h * float(rows[-1]), lambda i: rows.put(-1, 1 / (i + 2)), nothing


def tagged_parameter(model):
    model.w.decay, model.w.uses = 0.5, 0
    rates, chosen, identities = {model.w: 0.5}, {model.w}, {id(model.w)}

    def use(h):
        (w,) = model.parameters()
        w.uses += 1
        return h * getattr(w, "decay", 0) + rates.get(w, 0) * (w in chosen) * (id(w) in identities)

    def change(i):
        model.w.decay = rates[model.w] = 1 / (i + 3)

    return use, change, lambda: (model.w.uses, model.w in rates, model.w in chosen)


def logged(model):
    logger, args = logging.getLogger("logged"), argparse.Namespace(step=0)

    def use(h):
        start = time.perf_counter()
        model.last = h.detach()
        logger.debug(f"step {args.step} of {h.shape[0]} took {time.perf_counter() - start:.3f}")
        return h

    return use, lambda i: setattr(args, "step", i + 1), nothing


def packed_array(_):
    scales = arrays.array("d", [1.0])
    return lambda h: h * scales[0], lambda i: scales.insert(0, 1 / (i + 2)), nothing


def size_as_text(_):
    counts = collections.Counter()

    def use(h):
        counts[f"{h.shape[0]}"] += 1
        return h * {"4": 1.0}.get(str(h.shape[0]), 0.5)

    return use, nothing, lambda: dict(counts)


def progress_bar(_):
    bar = pytest.importorskip("tqdm").tqdm(total=9, file=io.StringIO())
    return lambda h: bar.set_description("train") or h, lambda i: bar.update(), nothing


# Those of a group change at once. Each group with the most programs that it may compile.
GROUPS = {
    "numbers": ([closure, global_variable, schedule, table, arithmetic], 2),
    "containers": ([mixup, listed_weights, array, replaced_config], 2),
    "objects": ([class_attribute, mixin, comprehension, partial_keyword, indirect], 2),
    "switches": ([switch, teacher], 2),
    "state": ([running_average], 2),
    "writes": ([counters, metrics, hook, bystanders], 1),
}
HABITS = [habit for habits, _ in GROUPS.values() for habit in habits]


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_habits_are_followed_without_tracing_again_and_again(group):
    (habits, most), sizes = GROUPS[group], [4, 4, 5, 4, 3, 4]
    expected = (loop := Loop(habits)).run(loop.eager(), sizes)
    with compilations() as programs, imports() as spy:
        assert_close((loop := Loop(habits)).run(loop.compiled(), sizes), expected)
    assert len(programs) <= most and spy.call_count <= most


@pytest.mark.parametrize(
    ("habits", "most"),
    [
        ([per_thread, outer_gradient, large_table, tagged_parameter], 2),
        ([logged, progress_bar], 3),
        ([packed_array], 4),
        ([size_as_text], 4),
    ],
)
def test_rarer_habits_are_followed(habits, most):
    expected = (loop := Loop(habits)).run(loop.eager(), sizes := [4, 4, 5, 4])
    with imports() as spy:
        assert_close((loop := Loop(habits)).run(loop.compiled(), sizes), expected)
    assert spy.call_count <= most


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_loops(seed):
    logs = []
    for make_step in (Loop.eager, Loop.compiled):
        chance = random.Random(seed)
        loop, sizes = Loop(chance.sample(HABITS, 4)), chance.choices([2, 4, 5], k=6)
        logs.append(loop.run(make_step(loop), sizes, lambda c=chance: c.random() < 0.5))
    assert_close(*logs)


def test_what_is_imported_or_looked_up_by_name_is_followed(monkeypatch):
    def habit(_):
        monkeypatch.setitem(sys.modules, "settings", module := types.ModuleType("settings"))
        module.scale = globals()["GAIN"] = 1.0

        def use(h):
            from settings import scale

            return h * scale + globals()["GAIN"]

        return (
            use,
            lambda i: globals().update(GAIN=0.5) if i else setattr(module, "scale", 2),
            nothing,
        )

    expected = (loop := Loop([habit])).run(loop.eager(), [4, 4, 4])
    assert_close((loop := Loop([habit])).run(loop.compiled(), [4, 4, 4]), expected)


@pytest.mark.slow
def test_a_failed_call_and_a_profile_write_nothing():
    loop = Loop([counters, metrics])
    step, before = loop.compiled(), loop.state()
    with pytest.raises(pb.ShapeError):
        step(normal(4, 3), normal(5, 3))
    with pytest.raises(pb.UnsupportedError, match="cpu target"):
        step.profile(normal(4, 3), normal(4, 3))
    assert_close(loop.state(), before)


def test_micro_batches_are_joined_by_the_size_that_a_changing_number_is_divided_by():
    ours, eager = Loop([closure]), Loop([closure])
    step, whole = ours.compiled(), eager.eager()
    for i in range(2):
        ours.changes[0](i), eager.changes[0](i)
        x, target = normal(7, 3), normal(7, 3)
        step.accumulate(x[:3], target[:3])
        assert_close((step(x[3:], target[3:]), ours.state()), (whole(x, target), eager.state()))


def test_each_micro_batch_has_its_own_numbers_and_writes():
    ours, eager = Loop([closure, metrics]), Loop([closure, metrics])
    step = ours.compiled(micro_batches="mean")
    for i, call in enumerate([step.accumulate, step.accumulate, step]):
        x, target = normal(4, 3), normal(4, 3)
        call(x, target)
        eager.loss_fn(eager.model(x), target)
        assert_close(ours.state()[1:], eager.state()[1:])
        ours.changes[0](i), eager.changes[0](i)


@pytest.mark.slow
def test_files_take_numbers_as_they_are_and_write_nothing(tmp_path):
    loop, batch = Loop([closure, metrics]), (normal(4, 3), normal(4, 3))
    loop.run(step := loop.compiled(), [4, 4])
    before = loop.state()
    step.save(tmp_path / "step.pbk", target="cpu", entry_points=[])
    pb.export_gradient(loop.model, loop.loss_fn, batch, tmp_path / "gradient.onnx")
    assert_close(loop.state(), before)
    x, target = normal(6, 3), normal(6, 3)
    saved = pb.load(tmp_path / "step.pbk")(x.numpy(), target.numpy())
    assert_close(float(saved), step(x, target).item())


@pytest.mark.parametrize(("habit", "name"), [(counters, "calls"), (running_average, "center")])
def test_a_file_refuses_state_that_it_cannot_carry(habit, name, tmp_path):
    loop = Loop([habit])
    with pytest.raises(pb.UnsupportedError, match=f"(?s)make it a buffer.*model.{name}"):
        loop.compiled().save(tmp_path / "step.pbk")


def test_a_private_step_keeps_nothing_of_its_examples():
    loop, privacy = Loop([hook]), pb.Privacy(noise_multiplier=1.0, max_grad_norm=1.0)
    with pytest.raises(pb.UnsupportedError, match=r"(?s)private step.*stack"):
        pb.train_step(loop.model, loop.loss_fn, loop.optimizer, [normal(4, 3)] * 2, privacy)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda m: m.chance.random(), r"(?s)random numbers.*model\.chance"),
        (lambda m: np.random.rand(), r"(?s)random numbers.*numpy.random, from .*test_python_state"),
        (lambda m: np.random.default_rng().random(), "random numbers"),
        (lambda m: next(m.numbers), r"iterator model\.numbers"),
        (lambda m: math.gamma(m.w.sum().item()), "a number taken from a tensor"),
        (lambda m: len(m.optimizer.state[m.w]), "the optimizer's state"),
        (lambda m: m.w is m.optimizer.param_groups[0]["params"][0], "`is` on a parameter"),
        (lambda m: m.log.append(io.BufferedReader(io.BytesIO())) or 1, "cannot be copied"),
    ],
)
def test_a_refusal_leaves_everything_as_it_was(function, reason):
    def forward(m, x):
        m.log.append(x)
        return x * m.w * function(m)

    model = Formula(
        forward, w=weight(3), log=[], chance=random.Random(0), numbers=itertools.count()
    )
    model.optimizer = sgd(model)
    with pytest.raises(pb.UnsupportedError, match=reason):
        pb.train_step(model, F.mse_loss, sgd(model), [normal(4, 3)] * 2, target="reference")
    assert not model.log and next(model.numbers) == 0
    assert model.chance.random() == random.Random(0).random()


def test_an_operator_follows_what_it_and_its_backward_rule_read():
    options, shift = types.SimpleNamespace(scale=1.0, reversal=1.0), np.zeros(3)
    scaled = pb.op(lambda x: x * options.scale + shift, target="reference")
    scaled.backward(lambda grad, x: -options.reversal * grad)
    with compilations() as programs:
        for round in range(2):
            for options.scale, options.reversal, shift[0] in [
                (1, 1, 0),
                (2, 1, 0),
                (2, 3, 0),
                (2, 3, 1),
            ]:
                y = scaled(x := normal(3).requires_grad_())
                y.sum().backward()
                assert_close(y, x * options.scale + torch.tensor(shift))
                assert_close(x.grad, torch.full_like(x, -options.reversal))
            programs[:] = programs if round else []
    assert not programs


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_a_function_compiles_once_more_for_numbers_and_arrays_that_keep_changing(target):
    scale, shift, x = 1.0, np.zeros(3), np.arange(3.0)
    function = pb.compile(lambda x: x * math.sqrt(scale) + shift, target=target)
    with compilations() as programs:
        for scale in (1.0, 2.0, 3.0, 4.0):
            shift += scale
            assert_close(function(x), x * math.sqrt(scale) + shift)
    assert len(programs) <= 2


def test_an_operator_follows_the_values_of_a_module_s_tensors():
    net, x = nn.Sequential(nn.Linear(3, 3)).double(), normal(3)
    whole = pb.op(lambda x: x * net[0].bias.detach().numpy(), target="reference")
    first = pb.op(lambda x: x * next(net.parameters())[0, 0].item(), target="reference")
    for _ in range(2):
        assert_close((whole(x), first(x)), (x * net[0].bias, x * net[0].weight[0, 0]))
        for parameter in net.parameters():
            parameter.data.add_(1)


def test_the_rest_of_a_large_array_is_not_guarded():
    rows = np.ones(5000)
    loop = Loop([lambda _: (lambda h: h * rows[0], lambda i: rows.put(1, i), nothing)])
    with imports() as spy:
        loop.run(loop.compiled(), [4, 4])
    assert spy.call_count == 1


def test_torch_compile_follows_what_its_operators_read():
    scale, x = 1.0, normal(3)
    scaled = pb.op(lambda x: x * scale, target="reference")
    function = torch.compile(
        lambda x: scaled(x) + 1, backend="pullback", options={"target": "reference"}
    )
    for scale in (1.0, 2.0, 1.0):
        assert_close(function(x), x * scale + 1)


def test_a_step_follows_what_its_operators_read():
    def habit(_):
        options = {"scale": 1.0}
        scaled = pb.op(lambda x: x * options["scale"], target="reference")
        scaled(normal(4, 3))
        return scaled, lambda i: options.update(scale=i + 2.0), nothing

    expected = (loop := Loop([habit])).run(loop.eager(), [4, 4, 4])
    assert_close((loop := Loop([habit])).run(loop.compiled(), [4, 4, 4]), expected)
