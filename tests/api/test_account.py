"""The ledger of a private step: through checkpoints and files, and against its batches."""

import copy
import io
import math
import pickle

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import torch
import torch.nn.functional as F
from opacus.accountants import PRVAccountant
from torch import nn

import pullback as pb
from pullback.backends.runtime.bundle import read_sections, write_sections
from pullback.batch_sizes import SizeTest, largest_chance
from pullback.draws import History
from pullback.privacy import Ledger

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the largest alpha")

DELTA = 1e-5
FIRST, SECOND = pb.Privacy(1, 4, 6, 0.05), pb.Privacy(2, 6, 12, 0.1)


def batch(size=6):
    return torch.ones(size, 4), torch.zeros(size, 3)


class Run:
    def __init__(self, kind=torch.optim.SGD):
        self.model = nn.Linear(4, 3)
        self.optimizer = kind(self.model.parameters(), lr=0.1)

    def step(self, privacy=FIRST, sizes=()):
        step = pb.train_step(self.model, F.mse_loss, self.optimizer, batch(), privacy, "reference")
        for size in sizes:
            step(*batch(size))
        return step

    def checkpoint(self):
        torch.save(self.optimizer.state_dict(), file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_as_opacus(epsilon, *history):
    theirs = PRVAccountant()
    theirs.history = [(x.noise_multiplier, x.sample_rate, count) for x, count in history]
    # Theirs is an upper bound to within twice `eps_error`.
    assert 0 <= theirs.get_epsilon(DELTA, eps_error=0.01) - epsilon <= 0.02


@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.RMSprop])
def test_the_account_travels_in_the_optimizers_state(kind):
    run, early, late, idle = (Run(kind) for _ in range(4))
    run.step(sizes=[5, 8, 0])
    idle.optimizer.load_state_dict(run.checkpoint())
    early.optimizer.load_state_dict(idle.checkpoint())
    steps = early.step(), late.step()
    late.optimizer.load_state_dict(run.checkpoint())
    for step in steps:
        assert step.private_steps == 3
        step(*batch())
        assert step.private_steps == 4
    assert copy.deepcopy(early).step().private_steps == 4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("form", ["whole", "named", "flat"])
def test_the_account_travels_in_a_distributed_checkpoint(kind, form, tmp_path):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import state_dict

    options = {"options": state_dict.StateDictOptions(flatten_optimizer_state_dict=form == "flat")}

    def state_of(run):
        if form == "whole":
            return {"own": run.optimizer}
        return {"own": state_dict.get_optimizer_state_dict(run.model, run.optimizer, **options)}

    def load(run):
        checkpoint.load(state := state_of(run), checkpoint_id=tmp_path, no_dist=True)
        if form != "whole":
            state_dict.set_optimizer_state_dict(run.model, run.optimizer, state["own"], **options)

    run, resumed = Run(kind), Run(kind)
    epsilon = run.step(sizes=[5, 8]).epsilon(DELTA)
    checkpoint.save(state_of(run), checkpoint_id=tmp_path, no_dist=True)
    load(resumed)  # too early: the optimizer has no key for the ledger
    step = resumed.step()
    with pytest.raises(pb.VerificationError, match="after train_step"):
        step.epsilon(DELTA)
    load(resumed)
    assert step.private_steps == 2 and step.epsilon(DELTA) == epsilon


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
@pytest.mark.parametrize("is_early", [True, False])
def test_a_checkpoint_without_a_ledger_has_no_epsilon_until_its_steps_are_stated(kind, is_early):
    run, resumed, old = Run(kind), Run(kind), Run(kind).checkpoint()
    assert is_early or run.step().epsilon(DELTA) == 0
    run.optimizer.load_state_dict(old)
    run.step(sizes=[5])
    resumed.optimizer.load_state_dict(run.checkpoint())
    step = resumed.step()
    with pytest.raises(pb.VerificationError, match=r"private_steps .* the ledger has 1"):
        step.epsilon(DELTA)
    step.private_steps = 7
    assert step.epsilon(DELTA) == Ledger().raised_to(7, (4, 0.05), "").epsilon(DELTA, FIRST)


def test_the_account_stays_with_the_model_under_a_new_optimizer():
    run = Run()
    first = run.step(sizes=[5, 8])
    pickled = pickle.dumps(run.model)
    assert b"pullback" not in pickled
    for model in (pickle.loads(pickled), copy.deepcopy(run.model), nn.Sequential(run.model)):
        (other := Run()).model = model
        other.optimizer = torch.optim.Adam(model.parameters())
        assert other.step(sizes=[6]).private_steps == 3
    first(*batch())
    assert first.private_steps == other.step().private_steps == 4


def test_the_account_outlasts_an_adapter_that_is_merged():
    run = Run()
    run.model = nn.Sequential(base := run.model.requires_grad_(False), nn.Linear(3, 3, bias=False))
    run.optimizer = torch.optim.SGD(run.model.parameters())
    run.step(sizes=[5, 8])
    base.weight.copy_(run.model.pop(1).weight.detach() @ base.weight)
    run.optimizer = torch.optim.SGD(base.requires_grad_().parameters())
    assert run.step().private_steps == 2


def test_a_frozen_part_brings_its_account_and_takes_none():
    base = Run()
    base.step(sizes=[5, 8])
    for run in Run(), Run():
        run.model = nn.Sequential(base.model.requires_grad_(False), nn.Linear(3, 3))
        run.optimizer = torch.optim.SGD(run.model.parameters())
        assert run.step(sizes=[6, 4]).private_steps == 4


@pytest.mark.slow
def test_steps_of_different_settings_compose():
    run, resumed = Run(), Run()
    first = run.step()
    first.private_steps = 200
    resumed.optimizer.load_state_dict(run.checkpoint())
    second = resumed.step(SECOND, sizes=[11])
    second.private_steps += 99
    assert_as_opacus(second.epsilon(DELTA), (FIRST, 200), (SECOND, 100))
    run.step(SECOND).private_steps = 300
    assert first.epsilon(DELTA) == second.epsilon(DELTA)


def test_nothing_lowers_the_account():
    run = Run()
    without_account = run.checkpoint()
    step = run.step(sizes=[5])
    earlier = run.optimizer.state_dict()
    step(*batch())
    for state in (earlier, without_account):
        run.optimizer.load_state_dict(state)
        assert step.private_steps == 2
    run.optimizer.state.clear()
    step.private_steps = 0
    step(*batch())
    assert step.private_steps == run.step().private_steps == 3
    (other := Run()).optimizer.load_state_dict(earlier)
    assert other.step().private_steps == 1


def test_a_seeded_run_resumes_with_the_noise_that_was_next():
    run, seeded = Run(), pb.Privacy(1, 1, 6, 0.05, seed=1)
    step = run.step(seeded, sizes=[5, 8])
    resumed = copy.deepcopy(run)
    step(*batch())
    resumed.step(seeded, sizes=[6])
    assert torch.equal(resumed.model.weight, run.model.weight)


@pytest.fixture
def one_name(monkeypatch):
    monkeypatch.setattr("secrets.token_hex", lambda size: "00" * size)


def test_a_checkpoint_holds_no_batchs_size(one_name):
    one, other = Run(), Run()
    one.step(sizes=[5, 8, 0])
    other.step(sizes=[9, 3, 7])
    assert one.checkpoint() == other.checkpoint()


def test_steps_without_a_rate_or_without_noise_stay_in_the_account():
    run, other = Run(), Run()
    run.step(pb.Privacy(1, 1), sizes=[6])
    with pytest.raises(pb.ArgumentError, match="a sample_rate at every step"):
        run.step().epsilon(DELTA)
    other.step(pb.Privacy(1, 0, 6, 0.05), sizes=[6])
    assert other.step().epsilon(DELTA) == math.inf


def test_a_rate_needs_a_stated_batch_size():
    with pytest.raises(pb.ArgumentError, match="expected_batch_size beside sample_rate"):
        pb.Privacy(1, 1, sample_rate=0.1)


def test_rounding_in_the_accountant_does_not_give_an_epsilon_of_zero():
    privacy = pb.Privacy(1, 30, 1, 1e-8)
    assert Ledger().raised_to(1000, (30, 1e-8), "").epsilon(1e-12, privacy) > 0


@pytest.mark.slow
def test_a_saved_step_keeps_the_account(tmp_path):
    run, path = Run(), tmp_path / "step.pbk"
    run.step().private_steps = 200
    step = run.step(SECOND, sizes=[11])
    step.private_steps = 0
    step.save(path, "cpu", entry_points=[])
    loaded = pb.load(path)
    for size in (14, 9):
        loaded(*(x.numpy() for x in batch(size)))
    loaded.save(path)
    step.private_steps = 203
    assert pb.load(path).privacy == SECOND
    assert pb.load(path).epsilon(DELTA) == step.epsilon(DELTA)

    # As 0.1.0 wrote it.
    manifest, sections = read_sections(path)
    del manifest["interface"]["privacy"]["ledger"]
    write_sections(path, manifest, sections)
    assert_as_opacus((loaded := pb.load(path)).epsilon(DELTA), (SECOND, 203))

    loaded.run(dict(zip(loaded.inputs, (x.numpy() for x in batch(120)), strict=True)))
    loaded.save(path)
    with pytest.raises(pb.VerificationError, match="too large"):
        pb.load(path).epsilon(DELTA)


@pytest.mark.slow
def test_a_saved_step_holds_no_batchs_size(tmp_path, one_name):
    for size in (3, 17):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        step = pb.train_step(model, F.mse_loss, optimizer, batch(size), FIRST, "reference")
        step(*batch(size))
        step.save(tmp_path / f"{size}.pbk", "cpu")
    assert read_sections(tmp_path / "3.pbk") == read_sections(tmp_path / "17.pbk")


@pytest.mark.slow
def test_a_contradiction_counts_micro_batches_and_outlasts_a_checkpoint():
    run, resumed = Run(), Run()
    step = run.step()
    for _ in range(4):
        for size in (5, 8, 4):
            step.accumulate(*batch(size))
        step(*batch(7))
    resumed.optimizer.load_state_dict(run.checkpoint())
    for each in (step, resumed.step(SECOND)):
        with pytest.raises(pb.VerificationError, match=r"sample_rate=0\.05 .* too large"):
            each.epsilon(DELTA)


def test_the_examples_of_a_failed_step_do_not_count():
    step = Run().step()
    step.accumulate(*batch(120))
    with pytest.raises(pb.ShapeError):
        step(batch(2)[0], batch(3)[1])
    step(*batch())
    assert_as_opacus(step.epsilon(DELTA), (FIRST, 1))


def first_fault(sizes, mean, rate):
    history = History()
    faults = (history.size_fault(int(size), step, mean, rate) for step, size in enumerate(sizes, 1))
    return next(filter(None, faults), "none")


def binomial(examples, rate, steps):
    return np.random.default_rng(0).binomial(examples, rate, steps)


@pytest.mark.parametrize(
    ("sizes", "mean", "rate", "how"),
    [
        ([1000], 10, 0.01, "large"),
        (binomial(4000, 0.01, 3), 10, 0.01, "large"),
        (binomial(50_000, 0.011, 50), 500, 0.01, "large"),
        ([*binomial(1000, 0.05, 2000), 200], 50, 0.05, "large"),
        ([130] * 2, 100, 1, "large"),
        (binomial(1000, 0.025, 8), 50, 0.05, "small"),
        ([64] * 12, 64, 0.064, "regular"),
        ([6] * 20, 6, 0.05, "regular"),
        ([1] * 80, 1, 0.001, "regular"),
        ([64, 64, 64, 64, 44] * 10, 60, 0.2, "regular"),  # a DataLoader's short last batch
        ([511, 513, 512] * 6, 512, 0.01, "regular"),
    ],
)
def test_sizes_that_poisson_sampling_cannot_give(sizes, mean, rate, how):
    assert f"too {how}" in first_fault(sizes, mean, rate)


@pytest.mark.parametrize(
    ("examples", "rate", "stated"),
    [(139, 0.05, 6), (10, 0.01, 0.1), (21, 1, 20), (100, 0.999, 100), (50_900, 0.1, 5000)],
)
def test_poisson_sizes_pass_under_a_rounded_mean(examples, rate, stated):
    assert first_fault(binomial(examples, rate, 3000), stated, rate) == "none"


@pytest.mark.parametrize(("examples", "rate"), [(3, 0.1), (120, 0.05), (40, 0.9), (9000, 0.2)])
def test_no_bet_gains_on_average_against_poisson_sizes(examples, rate):
    """The premise of the bound on false alarms, summed exactly over the next size."""
    sizes, mean = np.arange(examples + 1), examples * rate
    log_chances = scipy.stats.binom.logpmf(sizes, examples, rate)
    assert math.exp(log_chances.max()) <= largest_chance(mean * (1 - rate))
    for stated in (0.98 * mean, 1.02 * mean):
        test, after = SizeTest(rate, stated, 0.02 * mean), []
        test.fault(round(mean), 1)
        staked = np.logaddexp(test._log_capital, math.log(1 / 6))
        for size in sizes:
            (twin := copy.copy(test)).fault(size, 2)
            after.append(twin._log_capital)
        gains = scipy.special.logsumexp(log_chances[:, None] + after, 0) - staked
        assert gains.max() < 1e-8


@pytest.mark.slow
def test_a_budget_gets_the_least_noise_that_meets_it():
    sizes = {"max_grad_norm": 2, "dataset_size": 1000, "batch_size": 50, "steps": 200}
    privacy = pb.Privacy.for_budget(1, DELTA, **sizes)
    assert privacy == pb.Privacy(2, privacy.noise_multiplier, 50, 0.05)
    step = Run().step(privacy)
    step.private_steps = 200
    assert 0.998 < step.epsilon(DELTA) <= 1
    assert_as_opacus(1, (privacy, 200))


@pytest.mark.parametrize("epsilon", [0.1, pytest.param(1, marks=pytest.mark.slow)])
def test_a_budget_for_whole_batches_has_a_closed_form(epsilon):
    """Four such steps are one Gaussian mechanism with half the noise."""

    def delta(mu):
        above, below = scipy.stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return above - math.exp(epsilon) * below

    exact = 2 / scipy.optimize.brentq(lambda mu: delta(mu) - DELTA, 1e-3, 10)
    sizes = {"max_grad_norm": 1, "dataset_size": 9, "batch_size": 9, "steps": 4}
    assert 1 <= pb.Privacy.for_budget(epsilon, DELTA, **sizes).noise_multiplier / exact < 1.001


@pytest.mark.parametrize(
    "bad",
    [
        {"epsilon": 0},
        {"epsilon": math.inf},
        {"delta": 1},
        {"delta": 0.5},
        {"max_grad_norm": 0},
        {"dataset_size": 2.5},
        {"batch_size": 101},
        {"steps": 0},
    ],
)
def test_a_bad_budget_is_refused(bad):
    good = {"max_grad_norm": 1, "dataset_size": 100, "batch_size": 5, "steps": 10}
    with pytest.raises(pb.ArgumentError, match=f"{next(iter(bad))}: expected"):
        pb.Privacy.for_budget(**{"epsilon": 1, "delta": DELTA, **good, **bad})
