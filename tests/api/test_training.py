"""`train_step` on the cpu target, against eager torch."""

import copy
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula, Twins, assert_same, normal, sgd, state_of, weight
from torch import nn
from torch.optim import SGD

import pullback as pb
from pullback.backends.common import progress
from pullback.compiler import driver

TARGET = "cpu"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def compilations(monkeypatch):
    """Grows by one for each program that a step compiles."""
    graphs, compile_graph = [], driver.compile_graph

    def counting(graph, *args, **kwargs):
        graphs.append(graph)
        return compile_graph(graph, *args, **kwargs)

    monkeypatch.setattr(driver, "compile_graph", counting)
    return graphs


def rows(count=4):
    return normal(count, 5), torch.randint(3, (count,))


def images(count=4):
    return normal(count, 2, 6, 6), torch.randint(3, (count,))


def mlp(make_optimizer=sgd, example=4):
    model = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 3))
    return Twins(model, F.cross_entropy, rows(example), make_optimizer, TARGET)


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(36, 3),
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "maximize": True},
        {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01},
        {"momentum": 0.8, "nesterov": True, "lr": torch.tensor(0.0625)},
    ],
    ids=lambda options: "-".join(options) or "plain",
)
def test_sgd_options(options):
    twins = mlp(lambda model: SGD(model.parameters(), **{"lr": 0.1, **options}))
    for _ in range(3):
        twins.check_step(*rows())
    assert all(x.grad is None for x in twins.model.parameters())


def test_groups_under_a_scheduler_need_one_compilation(compilations):
    def grouped(model):
        groups = [{"params": model[0].parameters(), "weight_decay": 0.1}, {"params": model[3].bias}]
        return SGD(groups, lr=0.1, momentum=0.9)

    twins = mlp(grouped)
    schedulers = [
        torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3], total_steps=10)
        for _, optimizer in twins.sides
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for count in (4, 2, 9, 33):
            twins.check_step(*rows(count))
            for scheduler, (_, optimizer) in zip(schedulers, twins.sides, strict=True):
                scheduler.step()
                optimizer.param_groups[1]["weight_decay"] += 0.01
    assert len(compilations) == 1


@pytest.mark.parametrize("example", [1, 4])
def test_any_batch_size_needs_one_compilation(example, compilations):
    twins = Twins(cnn(), F.cross_entropy, images(example), target=TARGET)
    for count in (1, 4, 7):
        twins.check_step(*images(count))
    assert len(compilations) == 1


def test_train_and_eval_modes_each_compile_once(compilations):
    twins = mlp()
    for mode in (True, False, True, False):
        for model, _ in twins.sides:
            model.train(mode)
        twins.check_step(*rows())
    assert len(compilations) == 2


def test_changes_between_steps_are_honoured():
    def add_group(model, optimizer):
        optimizer.add_param_group({"params": model[0].weight, "lr": 0.02})

    def replace_data(model, _):
        model[3].weight.data = model[3].weight.data * 0.5

    twins = mlp(lambda m: SGD([*m.parameters()][1:], lr=0.1, momentum=0.9, dampening=0.5))
    for model, _ in twins.sides:
        model[3].bias.requires_grad_(False)
    for change in (
        replace_data,
        lambda model, _: model[3].bias.requires_grad_(True),
        replace_data,
        add_group,
        lambda model, _: setattr(model[1], "momentum", 0.5),
        lambda _, optimizer: optimizer.state.clear(),
    ):
        for side in twins.sides:
            change(*side)
        twins.check_step(*rows())


def _first_state(optimizer):
    return optimizer.state[optimizer.param_groups[0]["params"][0]]


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({}, lambda o: o.param_groups[0].update(lr=0.5)),
        ({}, lambda o: o.param_groups[0].update(maximize=True)),
        ({}, lambda o: o.state.pop(o.param_groups[0]["params"].pop())),
        ({}, lambda o: o.param_groups[0]["betas"].__setitem__(0, 0.1)),
        ({}, lambda o: setattr(o, "param_groups", [o.param_groups[0] | {"eps": 0.5}])),
        ({}, lambda o: _first_state(o).update(exp_avg=_first_state(o)["exp_avg"] * 3)),
        ({}, lambda o: _first_state(o).clear()),
        ({}, lambda o: o.state.update(epoch=3)),
        (
            {"lr": torch.tensor(0.25, dtype=torch.float64)},
            lambda o: o.param_groups[0]["lr"].mul_(2),
        ),
    ],
)
def test_a_change_to_the_optimizer_is_noticed_after_steps_without_any(options, change):
    twins = mlp(lambda m: torch.optim.Adam(m.parameters(), eps=0.01, **copy.deepcopy(options)))
    for _, optimizer in twins.sides:
        optimizer.param_groups[0]["betas"] = [0.5, 0.6]
    for _ in range(3):
        twins.check_step(*rows())
    for _, optimizer in twins.sides:
        change(optimizer)
    twins.check_step(*rows())


@pytest.mark.parametrize(
    "hook",
    [
        lambda model, _: model[0].weight.register_hook(lambda grad: 2 * grad),
        lambda model, _: model[0].register_full_backward_hook(lambda *_: None),
        lambda _, optimizer: optimizer.register_step_post_hook(lambda *_: None),
    ],
)
def test_a_hook_is_refused_after_steps_without_any(hook):
    twins = mlp()
    for _ in range(3):
        twins.check_step(*rows())
    hook(twins.model, twins.optimizer)
    with pytest.raises(pb.UnsupportedError, match="hook"):
        twins.step(*rows())


@pytest.mark.parametrize("assign", [False, True])
def test_loading_a_checkpoint(assign, compilations):
    twins = mlp()
    twins.check_step(*rows())
    checkpoint = copy.deepcopy((twins.model.state_dict(), twins.optimizer.state_dict()))
    velocities = checkpoint[1]["state"][0]
    velocities["momentum_buffer"] = velocities["momentum_buffer"].T.contiguous().T
    twins.check_step(*rows())
    for model, optimizer in twins.sides:
        model.load_state_dict(copy.deepcopy(checkpoint[0]), assign=assign)
        optimizer.param_groups[0]["params"] = list(model.parameters())
        optimizer.load_state_dict(copy.deepcopy(checkpoint[1]))
    twins.check_step(*rows())
    assert len(compilations) == 1 + assign


def test_channels_last_parameters_and_inputs():
    x, y = images()
    example = x.contiguous(memory_format=torch.channels_last), y
    twins = Twins(
        cnn().to(memory_format=torch.channels_last), F.cross_entropy, example, sgd, TARGET
    )
    twins.check_step(*example)
    twins.check_step(x, y)
    assert twins.model[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_inputs_of_any_strides():
    twins, (x, y) = mlp(), rows()
    twins.check_step(x.T.contiguous().T, torch.randint(3, (8,))[::2])
    twins.check_step(normal(21)[1:].view(4, 5), y[:1].expand(4))
    twins.check_step(torch._neg_view(x), y)


def test_weights_at_odd_addresses():
    model = nn.Linear(5, 3).double()
    twins = Twins(model, F.cross_entropy, rows(), target=TARGET)
    odd = torch.frombuffer(bytearray(121), dtype=torch.float64, offset=1).view(3, 5)
    model.weight.data = odd.copy_(model.weight.detach())
    twins.step = pb.train_step(model, F.cross_entropy, twins.optimizer, rows())
    twins.check_step(*rows())


@pytest.mark.slow
def test_input_that_is_a_parameters_memory():
    model = Formula(lambda m, x: x @ m.w @ x, w=weight(3, 3))
    twins = Twins(model, F.mse_loss, (normal(3, 3), normal(3, 3)), target=TARGET)
    twins.check_step(model.w.detach(), model.w.detach())


def test_autograd_notices_the_update():
    twins = mlp()
    stale = twins.model(rows()[0]).sum()
    twins.step(*rows())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_each_loss_is_a_tensor_of_its_own():
    twins = mlp()
    first = twins.step(*rows())
    value = first.item()
    assert twins.step(*rows()) != value
    assert first.item() == value and first.shape == ()


@pytest.mark.parametrize(
    ("batch", "error", "message"),
    [
        ((normal(2, 5), torch.tensor([0, 3])), IndexError, r"\[0, 3\), got 3 at position \[1\]"),
        ((normal(2, 5), torch.tensor([-1, 0])), IndexError, "got -1"),
        (rows(1), ValueError, "more than 1 value per channel"),
        (rows(0), ValueError, "at least one example"),
        ((normal(2, 6), rows(2)[1]), ValueError, r"expected shape \[batch, 5\]"),
        ((normal(2, 5), rows(3)[1]), ValueError, "target: expected shape"),
        ((normal(2, 5).float(), rows(2)[1]), TypeError, "expected dtype float64"),
        ((normal(2, 5).numpy(), rows(2)[1]), TypeError, "expected a torch tensor"),
        ((normal(2, 5).requires_grad_() * 2, rows(2)[1]), NotImplementedError, "detach"),
        ((*rows(2), normal(2)), ValueError, "2 tensors, got 3"),
    ],
)
def test_a_refused_call_changes_nothing(batch, error, message):
    twins = mlp()
    for _ in range(2):  # before the optimizer has state, and after
        before = state_of(twins.model, twins.optimizer)
        with pytest.raises(error, match=message) as caught:
            twins.step(*batch)
        assert isinstance(caught.value, pb.PullbackError)
        assert_same(state_of(twins.model, twins.optimizer), before)
        twins.check_step(*rows())


def test_a_profile_names_modules_and_changes_nothing():
    twins = mlp()
    twins.check_step(*rows())
    report = twins.step.profile()
    for origin in ("model.0 (Linear)", "backward of model.1 (BatchNorm1d)", "the loss function"):
        assert f"from {origin}" in report and f"from: {origin}" in twins.step.explain()
    assert float(report.split()[0]) > 0
    twins.check_step(*rows())


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_shows_the_progress_of_a_long_compilation(
    is_terminal, monkeypatch, capsys, tmp_path
):
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(progress, "PATIENCE", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    mlp()
    shown = capsys.readouterr().err
    assert "pullback: compiling" in shown if is_terminal else not shown


def test_batch_norm_accepts_an_example_of_one():
    mlp(example=1).check_step(*rows())


def test_parameters_that_overlap_are_refused():
    model = Formula(lambda m, x: x * m.a + m.b, a=weight(5), b=weight(5))
    batch = normal(2, 5), normal(2, 5)
    step = pb.train_step(model, F.mse_loss, sgd(model), batch, target="reference")
    model.b.data = model.a.data
    with pytest.raises(pb.UnsupportedError, match="shares memory with b"):
        step(*batch)


def with_step_hook(model):
    optimizer = sgd(model)
    optimizer.register_step_pre_hook(lambda *_: None)
    return optimizer


@pytest.mark.parametrize(
    ("make_optimizer", "options", "error", "message"),
    [
        (lambda m: torch.optim.LBFGS(m.parameters()), {}, pb.UnsupportedError, "closure"),
        (with_step_hook, {}, pb.UnsupportedError, "step hooks"),
        (lambda m: sgd(copy.deepcopy(m)), {}, pb.ArgumentError, "a parameter that the loss"),
        (sgd, {"clip_grad_norm": -1.0}, pb.ArgumentError, "clip_grad_norm"),
        (sgd, {"privacy": object()}, pb.ArgumentError, "privacy"),
        (sgd, {"process_group": object()}, pb.ArgumentError, "process_group"),
        (sgd, {"target": "abacus"}, pb.UnsupportedError, "abacus"),
    ],
)
def test_refused_options(make_optimizer, options, error, message):
    model = nn.Linear(5, 3).double()
    with pytest.raises(error, match=message):
        pb.train_step(model, F.cross_entropy, make_optimizer(model), rows(), **options)


def test_a_size_at_which_only_the_draws_differ_gets_a_program_of_its_own():
    def forward(self, x):
        return x * self.w + (0 * torch.rand_like(x) if x.shape[0] == 1 else 0)

    twins = Twins(Formula(forward, w=weight(3)), F.mse_loss, (normal(4, 3), normal(4, 3)))
    for size in (4, 1, 3):
        twins.check_step(normal(size, 3), normal(size, 3))
