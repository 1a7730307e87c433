"""Extra results of the loss function, and `evaluate`, against eager torch."""

import collections
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager_training import assert_close, assert_same, eager_step, normal, sgd, state_of
from onnx_running import OnnxFile
from torch import nn

import pullback as pb

Pair = collections.namedtuple("Pair", "best outer")
OUTER = torch.arange(3.0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(count):
    return normal(count, 4), torch.randint(3, (count,))


def with_metrics(y, t):
    metrics = {"accuracy": (y.argmax(1) == t).double().mean(), "logits": y, "count": y.shape[0]}
    return F.cross_entropy(y, t), metrics


class Run:
    def __init__(self, loss_fn, norm=nn.BatchNorm1d, **options):
        self.model = nn.Sequential(nn.Linear(4, 5), norm(5), nn.Linear(5, 3)).double()
        self.twin, self.loss_fn = copy.deepcopy(self.model), loss_fn
        self.optimizer, self.eager_optimizer = sgd(self.model), sgd(self.twin)
        options.setdefault("target", "reference")
        self.step = pb.train_step(self.model, loss_fn, self.optimizer, rows(4), **options)

    def eager(self, x, t):
        self.eager_optimizer.zero_grad()
        result = self.loss_fn(self.twin(x), t)
        result[0].backward()
        self.eager_optimizer.step()
        return result


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_extras_are_eagers_and_detached(target):
    run = Run(with_metrics, target=target)
    for count in (4, 7, 2):
        batch = rows(count)
        loss, metrics = run.step(*batch)
        assert_close((loss, metrics), run.eager(*batch))
        assert not metrics["logits"].requires_grad and type(metrics["count"]) is int
    assert_close(run.model.state_dict(), run.twin.state_dict())


def test_any_nest_comes_back():
    scale = 1.0

    def loss_fn(y, t):
        loss = F.cross_entropy(y, t)
        return loss, Pair(y.max(), OUTER), [t, loss, None, "text"], scale * 2

    run = Run(loss_fn)
    for scale in (1.0, 2.0, 3.0):  # noqa: B007
        batch = rows(5)
        got, expected = run.step(*batch), run.eager(*batch)
        assert type(got[1]) is Pair and got[2][2:] == [None, "text"] and got[3] == expected[3]
        assert_close((got[:2], got[2][:2]), (expected[:2], expected[2][:2]))


def test_an_extra_that_is_no_tensor_is_named():
    with pytest.raises(pb.DTypeError, match=r"result\[1\]\['set'\] .* got set"):
        Run(lambda y, t: (y.sum(), {"set": {1}}))
    with pytest.raises(pb.ShapeError, match=r"of one and extras, got shape \[4, 3\]"):
        Run(lambda y, t: (y, y.sum()))


def test_each_micro_batch_has_its_own_extras():
    run = Run(with_metrics, nn.LayerNorm)
    first, last = rows(3), rows(5)
    own = [with_metrics(run.twin(x), t) for x, t in (first, last)]
    assert_close(run.step.accumulate(*first), own[0])
    assert run.step.accumulate(*rows(0))[1] is None
    joined, _ = run.eager(*map(torch.cat, zip(first, last, strict=True)))
    assert_close(run.step(*last), (joined, own[1][1]))
    assert_close(run.model.state_dict(), run.twin.state_dict())


def test_a_private_steps_extras_are_those_of_the_batch():
    run = Run(with_metrics, nn.LayerNorm, privacy=pb.Privacy(1.0, 1.0))
    batch = rows(6)
    expected = with_metrics(run.twin(batch[0]), batch[1])
    assert_close(run.step.evaluate(*batch), expected)
    assert run.step.private_steps == 0
    assert_close(run.step(*batch), expected)
    assert run.step(*rows(0))[1] is None


def test_evaluate_follows_the_mode_and_changes_nothing():
    seen = []

    def loss_fn(y, t):
        seen.append(y.sum().item())
        return with_metrics(y, t)

    run = Run(loss_fn)
    run.step(*rows(4))
    before = state_of(run.model, run.optimizer)
    for is_training, count in (True, 5), (False, 1), (False, 6):
        x, t = rows(count)
        expected = with_metrics(copy.deepcopy(run.model.train(is_training))(x), t)
        with torch.inference_mode():
            assert_close(run.step.evaluate(x, t), expected)
        assert seen[-1] == pytest.approx(expected[1]["logits"].sum().item())
    assert len(seen) == 4
    assert_same(state_of(run.model, run.optimizer), before)


def test_evaluate_leaves_micro_batches_waiting():
    run = Run(with_metrics, nn.LayerNorm)
    first, last = rows(3), rows(5)
    run.step.accumulate(*first)
    run.model.requires_grad_(False)
    run.step.evaluate(*rows(2))
    run.model.requires_grad_(True)
    assert_close(run.step(*last)[0], run.eager(*map(torch.cat, zip(first, last, strict=True)))[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_without_gradients_is_refused(mode):
    run = Run(with_metrics)
    before = state_of(run.model, run.optimizer)
    for call in (run.step, run.step.accumulate):
        with mode(), pytest.raises(pb.ArgumentError, match=r"step\.evaluate"):
            call(*rows(4))
    assert_same(state_of(run.model, run.optimizer), before)


@pytest.mark.slow
def test_a_saved_step_returns_them(tmp_path):
    run = Run(with_metrics)
    run.step.save(tmp_path / "step.pbk", "cpu")
    loaded, (x, t) = pb.load(tmp_path / "step.pbk"), rows(6)
    loss, metrics = loaded(x.numpy(), t.numpy())
    expected, extras = run.eager(x, t)
    np.testing.assert_allclose(loss, expected.item())
    np.testing.assert_allclose(metrics["logits"], extras["logits"].detach())
    assert metrics["count"] == 6
    assert [*loaded.run({"input": x.numpy(), "target": t.numpy()})][:2] == [
        "loss",
        "extras.accuracy",
    ]


def test_exports_return_them_last(tmp_path):
    run = Run(with_metrics)
    pb.export_gradient(run.model, with_metrics, rows(4), tmp_path / "grad.onnx")
    pb.export_step(run.model, with_metrics, run.optimizer, rows(4), tmp_path / "step.onnx")
    x, t = rows(6)
    for name in ("grad.onnx", "step.onnx"):
        session = OnnxFile(tmp_path / name).session
        names = ["extras.accuracy", "extras.logits", "extras.count"]
        assert [y.name for y in session.get_outputs()][-3:] == names
        got = session.run(names, {"input": x.numpy(), "target": t.numpy()})
        for y, expected in zip(got, with_metrics(run.twin(x), t)[1].values(), strict=True):
            np.testing.assert_allclose(y, torch.as_tensor(expected).detach())


def test_evaluate_adds_to_a_metric_in_place_and_spares_a_teachers_buffers():
    total, teacher = torch.zeros((), dtype=torch.float64), nn.BatchNorm1d(3).double()

    def loss_fn(y, t):
        total.add_(loss := F.cross_entropy(teacher(y).detach() + y, t).detach())
        return loss + y.sum() * 0

    step = Run(loss_fn).step
    assert_close(step.evaluate(*rows(4)) + step.evaluate(*rows(5)), total)
    assert teacher.num_batches_tracked == 0


def test_writes_to_the_batch_reach_the_caller():
    def loss_fn(y, t):
        t[t == 2] = -100
        return F.cross_entropy(y, t), None

    run, batch = Run(loss_fn), rows(6)
    for model in (run.model, run.twin):
        model.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(2))
    own = copy.deepcopy(batch)
    for _ in range(2):
        assert_close(run.step(*batch), run.eager(*own))
        assert_same(batch, own)
    with pytest.raises(pb.UnsupportedError, match=r"batch\[1\] is changed in place"):
        run.step(batch[0], batch[1][:1].expand(6))
    assert_same(batch, own)


def test_a_private_step_writes_to_a_copy_of_its_batch():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 2)).double()
    twin, batch = copy.deepcopy(model), (normal(4, 3), normal(4, 2))
    before, privacy = copy.deepcopy(batch), pb.Privacy(1e6, 0)
    pb.train_step(model, F.mse_loss, sgd(model), batch, privacy, "reference")(*batch)
    eager_step(twin, F.mse_loss, sgd(twin), before)
    assert_close(model.state_dict(), twin.state_dict())
    assert_same(batch, before)


def test_a_batch_that_the_optimizer_holds_is_refused():
    run, (x, t) = Run(with_metrics), rows(4)
    run.optimizer.add_param_group({"params": [trained := x.clone().requires_grad_()]})
    run.step(x.requires_grad_(), t)
    with pytest.raises(pb.UnsupportedError, match=r"batch\[0\] is one of the optimizer's"):
        run.step(trained, t)
