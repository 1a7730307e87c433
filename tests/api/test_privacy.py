"""What the guarantee rests on: bounded sensitivity, the noise, and the accounting."""

import functools
import math
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from eager_training import Formula, assert_close, assert_same, normal, state_of, weight
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opacus.accountants import PRVAccountant
from private_training import Probe, assert_standard_normal, clipped_sum, each_gradient
from processes import joined_group, run_on_two_processes
from torch import nn

import pullback as pb

LIMIT = 0.25


def weighted(output, weights):
    """Lets a test choose each example's cotangent."""
    return (output * weights).sum()


@functools.cache
def every_kind_of_norm():
    """In float32 and compiled, since both overflow and cancellation are at stake."""
    torch.manual_seed(0)

    def forward(m, x, index):
        rows = x.flatten(1).view(-1, 2, 32)
        parts = [
            m.gram(rows),
            m.formed(x.repeat(1, 1, 2, 2)),
            m.kept(rows[..., :2]),
            m.shifted(x.view(-1, 16, 2, 2)),
            F.linear(m.table(index), m.table.weight),
            m.bag(index),
        ]
        return torch.cat([part.flatten(1) for part in parts], 1)

    model = Formula(
        forward,
        gram=nn.Linear(32, 32),
        formed=nn.Conv2d(4, 8, 5, padding=2),
        kept=nn.Linear(2, 2),
        shifted=nn.Conv2d(16, 16, 3, padding=1),
        table=nn.Embedding(20, 16),
        bag=nn.Embedding(20, 4),
    )
    x, index = torch.randn(3, 4, 4, 4), torch.randint(20, (3, 2))
    batch = x, index, torch.randn_like(model(x, index))
    return Probe(model, weighted, batch, pb.Privacy(LIMIT, 0, 1), "cpu"), batch


SCALES = st.integers(-30, 38).map(lambda power: 10.0**power) | st.just(0.0)
FAULTS = st.sampled_from([None, math.nan, math.inf, -math.inf])


@pytest.mark.slow
@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 2**31),
    count=st.integers(0, 3),
    scales=st.tuples(SCALES, SCALES),
    faults=st.tuples(FAULTS, FAULTS) | st.just((None, None)),
    cancels=st.booleans(),
)
@example(seed=0, count=3, scales=(1e6, 1e6), faults=(None, None), cancels=True)
def test_one_more_example_moves_the_sum_by_at_most_the_limit(seed, count, scales, faults, cancels):
    probe, batch = every_kind_of_norm()
    torch.manual_seed(seed)
    x, index, weights = torch.randn_like(batch[0][:1]), batch[1][:1], torch.randn_like(batch[2][:1])
    if cancels:
        # Two positions with nearly one input and opposite cotangents, in one layer only.
        x[:, 2:], index = x[:, :2] * (1 + 1e-4), torch.full_like(index, 7)
        start, width = [(0, 32), (weights.shape[1] - 8, 4)][seed % 2]
        half, weights = weights[:, :width], torch.zeros_like(weights)
        weights[:, start : start + 2 * width] = torch.cat([half, -half], 1)
    for values, scale, fault in zip((x, weights), scales, faults, strict=True):
        values *= scale
        if fault is not None:
            values.view(-1)[seed % values.numel()] = fault
    others, at = [values[:count] for values in batch], seed % (count + 1)
    joined = [
        torch.cat([values[:at], new, values[at:]])
        for values, new in zip(others, (x, index, weights), strict=True)
    ]
    moved = (probe(*joined) - probe(*others)).double().norm()
    assert moved <= (1e-6 if any(faults) else LIMIT * 1.005)


def test_an_example_that_is_not_finite_adds_nothing_through_any_layer():
    model = nn.Sequential(nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8), nn.Flatten(), nn.Linear(8, 9))
    x, y = normal(4, 8, 3, 3), normal(4, 9)
    probe = Probe(model.double(), F.mse_loss, (x, y), pb.Privacy(LIMIT, 0))
    expected = probe(x[1:], y[1:])
    x[0, 0, 0, 0] = math.nan
    assert_close(probe(x, y), expected)
    assert probe.loss.isnan()


def noisy(seed=None, dtype=torch.float64, target="reference", **options):
    """Its gradient is zero, and its noise standard once divided by the batch's size."""
    model = Formula(lambda m, x: 0 * x * (m.a + m.b).sum(), a=weight(80, 50), b=weight(80, 50))
    batch = (torch.ones(4, 1, dtype=dtype),) * 2
    privacy = pb.Privacy(0.5, 8, seed=seed, **options)
    return Probe(model.to(dtype), F.mse_loss, batch, privacy, target), batch


@pytest.mark.parametrize(
    ("dtype", "target"), [(torch.float32, "cpu"), (torch.float64, "reference")]
)
def test_noise_is_standard_and_independent(dtype, target):
    """Across parameters, steps and step objects, whatever torch's seed and the batch's size."""
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        probe, batch = noisy(dtype=dtype, target=target)
        draws += [probe(*(x[:count] for x in batch)) for count in (4, 1, 0)]
    assert_standard_normal(torch.stack(draws).view(-1, 4000))


def test_a_seed_repeats_the_noise_once_for_each_step():
    (first, batch), (second, _), (other, _) = noisy(7), noisy(7), noisy(2**64 - 1)
    draws = [first(*batch), first(*batch)]
    second.step.accumulate(*batch)
    second.step.accumulate(*batch)
    assert_close(second(*batch), draws[0])
    assert_standard_normal(torch.stack([*draws, other(*batch)]))
    first.step.private_steps = 1
    assert_same(first(*batch), draws[1])


def classifier(count):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 9), nn.Tanh(), nn.Linear(9, 3)).double()
    return model, (normal(count, 12), torch.randint(3, (count,)))


@pytest.mark.parametrize("cuts", [[2, 2], [0, 3, 1], [4, 0]])
def test_micro_batches_equal_one_batch(cuts):
    model, batch = classifier(4)
    losses, rows = each_gradient(model, F.cross_entropy, batch)
    probe = Probe(model, F.cross_entropy, batch, pb.Privacy(LIMIT, 0, 2.5))
    *early, last = zip(*(x.split(cuts) for x in batch), strict=True)
    for micro_batch in early:
        probe.step.accumulate(*micro_batch)
    assert_close(probe(*last), clipped_sum(rows, LIMIT) / 2.5)
    assert_close(probe.loss, losses.mean())
    assert probe.step.private_steps == 1


def test_an_empty_batch_is_a_step_with_no_loss():
    model, batch = classifier(0)
    with pytest.raises(pb.ArgumentError, match="expected_batch_size"):
        Probe(model, F.cross_entropy, batch, pb.Privacy(1, 1))
    probe = Probe(model, F.cross_entropy, batch, pb.Privacy(1, 1, 8))
    assert probe(*batch).all() and probe.loss == 0
    probe.step.accumulate(*batch)
    assert probe(*batch).all() and probe.loss == 0
    assert probe.step.private_steps == 2


def test_the_optimizer_and_the_global_limit_get_the_noisy_mean():
    (model, batch), (twin, _) = classifier(4), classifier(4)
    privacy = pb.Privacy(LIMIT, 1, seed=3)
    optimizer, eager = (torch.optim.AdamW(m.parameters(), 0.1) for m in (model, twin))
    step = pb.train_step(model, F.cross_entropy, optimizer, batch, privacy, "reference", 0.1)
    probe = Probe(twin, F.cross_entropy, batch, privacy)
    for _ in range(2):
        grads = probe(*batch).split([x.numel() for x in twin.parameters()])
        for x, grad in zip(twin.parameters(), grads, strict=True):
            x.grad = grad.view_as(x)
        nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
        eager.step()
        step(*batch)
        assert_close(state_of(model, optimizer), state_of(twin, eager))


def test_a_refused_step_changes_and_spends_nothing():
    model, (x, y) = classifier(4)
    probe = Probe(model, F.cross_entropy, (x, y), pb.Privacy(1, 1))
    with pytest.raises(pb.OutOfRangeError, match="target class"):
        probe(x, y + 3)
    with pytest.raises(pb.ShapeError):
        probe(x, y[:3])
    assert probe.step.private_steps == 0 and not probe.optimizer.state


@pytest.mark.slow
def test_memory_has_no_term_in_batch_times_parameters():
    model = Formula(
        lambda m, x: F.linear(
            m.conv(m.dense(m.table(x)).mT[..., None]).mean((2, 3)), m.table.weight
        ),
        table=nn.Embedding(2000, 256),
        dense=nn.Linear(256, 256),
        conv=nn.Conv2d(256, 256, (3, 1)),
    )
    batch = torch.randint(2000, (512, 4)), torch.randint(2000, (512,))
    report = Probe(model, F.cross_entropy, batch, pb.Privacy(1, 1), "cpu").step.explain()
    arena = int(re.search(r"arena of ([\d,]+) bytes", report)[1].replace(",", ""))
    assert arena < 512 * model.dense.weight.nbytes / 4


@pytest.mark.parametrize("bad", [-1, math.nan, math.inf, "1", True, None])
@pytest.mark.parametrize(
    "name", ["max_grad_norm", "noise_multiplier", "expected_batch_size", "sample_rate", "seed"]
)
def test_bad_settings_are_refused(name, bad):
    if bad is None:
        bad = {"noise_multiplier": None, "sample_rate": 1.5, "seed": 2**64}.get(name, 0)
    with pytest.raises(pb.ArgumentError, match=f"Privacy: {name}: expected"):
        pb.Privacy(**{"max_grad_norm": 1, "noise_multiplier": 1, name: bad})


def test_epsilon_agrees_with_another_accountant():
    probe, batch = noisy(expected_batch_size=4, sample_rate=0.2)
    assert probe.step.epsilon(1e-5) == 0
    probe(*batch)
    probe.step.private_steps += 299
    theirs = PRVAccountant()
    theirs.history = [(8, 0.2, 300)]
    # Theirs is an upper bound to within twice `eps_error`.
    assert 0 <= theirs.get_epsilon(1e-5, eps_error=0.01) - probe.step.epsilon(1e-5) <= 0.02


def test_epsilon_at_the_edges():
    model, batch = classifier(2)

    def epsilon(privacy, steps, delta):
        step = Probe(classifier(2)[0], F.cross_entropy, batch, privacy).step
        step.private_steps = steps
        return step.epsilon(delta)

    assert epsilon(pb.Privacy(1, 0, 2, 0.1), 1, 1e-5) == math.inf
    assert 1e3 < epsilon(pb.Privacy(1, 0.05, 2, 0.1), 1000, 1e-5) < math.inf
    with pytest.raises(pb.ArgumentError, match="sample_rate"):
        epsilon(pb.Privacy(1, 1), 1, 1e-5)
    for delta in (0, 1, math.nan):
        with pytest.raises(pb.ArgumentError, match="delta"):
            epsilon(pb.Privacy(1, 1, 2, 0.1), 1, delta)
    with pytest.raises(pb.ArgumentError, match="privacy=None"):
        Probe(model, F.cross_entropy, batch, None).step.epsilon(1e-5)


@pytest.mark.slow
def test_two_processes(tmp_path):
    run_on_two_processes(__file__, tmp_path)


def check_two_processes(rank):
    model, batch = classifier(7)
    losses, rows = each_gradient(model, F.cross_entropy, batch)
    probe = Probe(model, F.cross_entropy, [x.split(4)[rank] for x in batch], pb.Privacy(LIMIT, 0))
    for cuts in ([4, 3], [0, 7]):
        assert_close(probe(*(x.split(cuts)[rank] for x in batch)), clipped_sum(rows, LIMIT) / 7)
        assert_close(probe.loss, losses.mean())

    probe, batch = noisy(expected_batch_size=4)
    draws = torch.stack([probe(*batch) for _ in range(3)])
    assert_standard_normal(draws.view(-1, 4000))
    both = [torch.empty_like(draws) for _ in range(2)]
    dist.all_gather(both, draws)
    assert_same(*both)
    with pytest.raises(pb.ArgumentError, match="the same settings on every process"):
        noisy(expected_batch_size=4 + rank)


if __name__ == "__main__":
    with joined_group() as rank:
        check_two_processes(rank)
