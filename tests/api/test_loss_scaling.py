"""float16 steps against eager torch with its GradScaler."""

import copy
import math

import own_optimizers
import pytest
import torch
import torch.nn.functional as F
from eager_training import assert_same, state_of
from onnx_running import OnnxFile
from processes import joined_group, run_on_two_processes
from through_dynamo import compiled, fresh, slow_but  # noqa: F401
from torch import nn

import pullback as pb


def autocast():
    return torch.autocast("cpu", torch.float16)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def batch(size=1.0):
    return torch.randn(6, 4), torch.randn(6, 3) * size


def scaled_step(model, optimizer, scaler, x, y, limit=None):
    optimizer.zero_grad()
    with autocast():
        loss = F.mse_loss(model(x), y)
    scaler.scale(loss).backward()
    if limit is not None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), limit)
    scaler.step(optimizer)
    scaler.update()


def step_for(model, optimizer, target="reference", **options):
    with autocast():
        step = pb.train_step(model, F.mse_loss, optimizer, batch(), target=target, **options)
    return step


def assert_near(got, expected):
    """The gradients differ by float16's roundings, and a step by far more."""
    torch.testing.assert_close(got, expected, rtol=0.01, atol=1e-3)


class Wary(torch.optim.SGD):
    def step(self):
        if not self.param_groups[0]["params"][0].grad.isfinite().all():
            raise ValueError("a gradient is not finite")
        super().step()


OPTIMIZERS = {
    "adam": lambda x: torch.optim.Adam(x, 0.05, eps=0.01),
    "dampened": lambda x: torch.optim.SGD(x, 0.1, 0.9, 0.5),
    "asgd": lambda x: torch.optim.ASGD(x, 0.1),
    "lookahead": own_optimizers.Lookahead,
    "wary": lambda x: Wary(x, 0.1),
}


@pytest.mark.parametrize("name", slow_but(OPTIMIZERS, "adam", "dampened", "asgd"))
def test_steps_are_skipped_as_by_torchs_scaler(name):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    eager = copy.deepcopy(model)
    ours, theirs = (OPTIMIZERS[name](list(x.parameters())) for x in (model, eager))
    step = step_for(model, ours, clip_grad_norm=0.5)
    for size in (1e6, 0.1, 0.1, 1e6, 0.1):
        before, (x, y) = state_of(model, ours), batch(size)
        with autocast():
            step(x, y)
        scaled_step(eager, theirs, scaler, x, y, limit=0.5)
        assert step.loss_scale == scaler.get_scale()
        after, expected = state_of(model, ours), state_of(eager, theirs)
        # A first step that is skipped may leave zeros, where torch has no state yet.
        for part in ["model", "state"] if expected["state"] else ["model"]:
            assert_near(after[part], expected[part])
            if size > 1:
                assert_same(after[part], before[part])
    assert step.loss_scale == 2**14


def test_the_scale_grows_and_travels_in_checkpoints():
    model = network()
    step = step_for(model, optimizer := torch.optim.Adam(model.parameters()))
    step.loss_scale = 8
    optimizer.param_groups[0]["loss_scale_growth_tracker"] = 1998
    with autocast():
        step(*batch())
    checkpoint = copy.deepcopy(optimizer.state_dict())
    resumed = torch.optim.Adam(model.parameters())
    later = step_for(model, resumed)
    resumed.load_state_dict(checkpoint)
    assert later.loss_scale == 8
    with autocast():
        later(*batch())
        assert (later.loss_scale, step.loss_scale) == (16, 8)
        resumed.load_state_dict(torch.optim.Adam(model.parameters()).state_dict())
        assert later.loss_scale == 16
        later(*batch())
    assert later.loss_scale == 16
    for scale in (0, 1e50):
        with pytest.raises(pb.ArgumentError, match="loss_scale: expected a finite number above 0"):
            step.loss_scale = scale


@pytest.mark.parametrize("pattern", [[math.nan] * 90, [math.nan, 1] * 45])
def test_training_recovers_from_batches_of_nan(pattern):
    model, (x, y) = network(), batch(0.1)
    step = step_for(model, optimizer := torch.optim.SGD(model.parameters(), 0, momentum=1e-9))
    with autocast():
        for factor in [*pattern, *[1] * 11]:
            step(x * factor, y)
    (expected,) = torch.autograd.grad(F.mse_loss(model(x), y), weight := model[0].weight)
    assert_near(optimizer.state[weight]["momentum_buffer"], expected)
    assert step.loss_scale >= 32


def test_the_loss_shows_that_no_scale_helps():
    model, example = network(), batch()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = state_of(model, optimizer)
    with autocast():
        steep = lambda y, _: (y * 0).float().sum().sqrt()  # noqa: E731
        step = pb.train_step(model, steep, optimizer, example, target="reference")
        losses = torch.stack([step(*example) for _ in range(50)])
    assert (losses[:48] == 0).all() and losses[48:].isnan().all()
    assert_same(state_of(model, optimizer), before)


def test_small_gradients_survive_only_with_it():
    def gradient(**options):
        model = nn.Linear(4, 3, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0, momentum=0.5)
        with autocast():
            example = torch.ones(1, 4), None
            step = pb.train_step(
                model,
                lambda y, _: y.float().sum() * 1e-8,
                optimizer,
                example,
                target="reference",
                **options,
            )
            step(*example)
        return optimizer.state[model.weight]["momentum_buffer"].mean().item(), step.loss_scale

    assert gradient() == (pytest.approx(1e-8, rel=1e-3), 2**16)
    assert gradient(loss_scaling=False) == (0, None)


@pytest.mark.slow
def test_small_gradients_survive_in_a_gradient_graph(tmp_path):
    model, (x, y), path = network(), batch(), tmp_path / "gradient.onnx"

    def loss(out, y):
        return F.mse_loss(out, y) * 1e-9

    with autocast():
        pb.export_gradient(model, loss, (x, y), path)
    (expected,) = torch.autograd.grad(loss(model(x), y), model[0].weight)
    assert_near(torch.tensor(OnnxFile(path)(x, y)["0.weight_grad"]) * 1e9, expected * 1e9)


@pytest.mark.parametrize("how", ["exact", pytest.param("mean", marks=pytest.mark.slow)])
def test_one_micro_batch_that_overflows_skips_the_step(how):
    def spread(y, t):
        """It takes a second pass."""
        return F.mse_loss(y, t).sqrt() + F.l1_loss(y, t).square() * 1e-3

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    before = state_of(model, optimizer)
    with autocast():
        step = pb.train_step(
            model, spread, optimizer, batch(), target="reference", micro_batches=how
        )
        step.accumulate(*batch(1e7))
        step(*batch())
        assert step.loss_scale == 2**15
        assert_same(state_of(model, optimizer), before)
        step.accumulate(*batch())
        step(*batch())
    assert step.loss_scale == 2**15 and not model[0].bias.equal(before["model"]["0.bias"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dampened", "asgd"])
def test_a_saved_step_goes_on_scaling(name, tmp_path):
    model = network()
    step = step_for(model, OPTIMIZERS[name](model.parameters()), "cpu")
    step.save(tmp_path / "step.pbk")
    loaded = pb.load(tmp_path / "step.pbk")
    step.loss_scale = loaded.loss_scale = 1024
    step.profile(runs=1)  # The first step is still to come.
    for x, y in map(batch, (1e6, 1, 1)):
        loaded(x, y)
        with autocast():
            step(x, y)
    assert step.loss_scale == loaded.loss_scale == 512
    found = {name: torch.as_tensor(x) for name, x in loaded.state_dict().items()}
    torch.testing.assert_close(found, dict(model.state_dict()))


@pytest.mark.slow
def test_a_layer_that_updates_itself_is_skipped_too():
    bag = pb.nn.TTEmbeddingBag(12, 4, [2], optimizer=pb.nn.OptimType.EXACT_ADAGRAD, use_cache=False)
    model, (_, y), x = nn.Sequential(bag, network()), batch(), torch.randint(12, (6, 2))
    optimizer = torch.optim.SGD(model[1].parameters(), 0.1)
    before = state_of(model, optimizer)
    with autocast():
        step = pb.train_step(model, F.mse_loss, optimizer, (x, y), target="reference")
        step(x, y * 1e6)
        assert_same(state_of(model, optimizer), before)
        step(x, y * 0.1)
    assert bag.optimizer_state[0].any()


def test_torchs_scaler_through_torch_compile():
    model = network()
    eager, run = copy.deepcopy(model), compiled(model)
    ours, theirs = (OPTIMIZERS["adam"](x.parameters()) for x in (model, eager))
    scalers = torch.amp.GradScaler("cpu"), torch.amp.GradScaler("cpu")
    for x, y in map(batch, (1e6, 0.1, 0.1)):
        scaled_step(run, ours, scalers[0], x, y)
        scaled_step(eager, theirs, scalers[1], x, y)
    assert scalers[0].get_scale() == scalers[1].get_scale() == 2**15
    assert_near(state_of(model, ours), state_of(eager, theirs))


@pytest.mark.slow
def test_all_processes_skip_together(tmp_path):
    run_on_two_processes(__file__, tmp_path)


if __name__ == "__main__":
    with joined_group() as rank:
        torch.manual_seed(rank)
        model = network().half()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.param_groups[0]["loss_scale"] = 1024 << rank
        step = step_for(model, optimizer)
        before = state_of(model, optimizer)
        with autocast():
            step(*batch(1e6 if rank else 1))
            assert_same(state_of(model, optimizer), before)
            step(*batch())
        everyones = [None] * 2
        torch.distributed.all_gather_object(everyones, (step.loss_scale, model[0].bias.tolist()))
        assert everyones[0] == everyones[1] and step.loss_scale == 512
        assert not model[0].bias.equal(before["model"]["0.bias"])
        step.loss_scale = 2.0**-32
        with autocast():
            assert step(*batch(1e17 if rank else 1)).isnan()
