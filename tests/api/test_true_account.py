"""The ledger through rollbacks, branches and wrappers, and draws that are used twice."""

import copy
import pickle
import random
from collections import Counter

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import pullback as pb
from pullback import draws
from pullback.draws import Given, History, chance_of_count
from pullback.privacy import Ledger
from pullback.torch.account import TorchAccount

X = torch.randn(1000, 4, generator=torch.Generator().manual_seed(0))
DATA, PRIVACY = TensorDataset(X, X[:, :1]), pb.Privacy(1, 4, 50, 0.05, seed=0)


class Step(TorchAccount):
    """A step's part in its account, without the time that compiling takes."""

    def __init__(self, privacy=PRIVACY, like=None, wrap=lambda x: x):
        self.model = like.model if like else nn.Linear(4, 1)
        self.optimizer = like.optimizer if like else torch.optim.SGD(self.model.parameters())
        super().__init__(privacy, wrap(self.optimizer), None, "")

    def __call__(self, *batch):
        self.add(batch)
        self.join([self.share()])
        self.commit()

    def batches(self, dataset, steps, **options):
        return super().batches(dataset, steps, None, options)


def compiled_step():
    optimizer = torch.optim.SGD((model := nn.Linear(4, 1)).parameters())
    step = pb.train_step(model, F.mse_loss, optimizer, DATA[:5], PRIVACY, "reference")
    step.optimizer = optimizer
    return step


def train(step, steps):
    for batch in step.batches(DATA, steps):
        step(*batch)
    return copy.deepcopy(step.optimizer.state_dict())


def stored(optimizer):
    return Ledger.decoded(optimizer.state_dict()["param_groups"][0]["privacy_ledger"])


class Wrapper(torch.optim.SGD):
    """As Lightning's, it borrows all that it lacks, until loading gives it groups of its own."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


def test_a_wrapper_and_its_optimizer_have_one_account():
    step = Step()
    wrapper = Wrapper(step.optimizer)
    outer, early = Step(like=step, wrap=lambda _: wrapper), train(step, 1)
    for count, loader in enumerate([wrapper, wrapper, step.optimizer], 2):
        train(outer, 1)
        loader.load_state_dict(early)
        assert stored(wrapper).steps == stored(step.optimizer).steps == count


def test_a_checkpoint_closes_a_wrappers_gap():
    checkpoint, inner = train(Step(), 2), torch.optim.SGD(nn.Linear(4, 1).parameters())
    inner.load_state_dict(inner.state_dict())  # as accelerate's `prepare` does
    step = Step(wrap=lambda _: Wrapper(inner))
    assert step.ledger.has_gap
    inner.load_state_dict(checkpoint)
    assert step.ledger.steps == 2 and not step.ledger.has_gap


def test_whatever_is_saved_after_a_rollback_holds_every_step_and_the_fault():
    step = Step()
    optimizer, early = step.optimizer, train(step, 2)
    step(*DATA[:])
    bare = torch.optim.SGD(step.model.parameters(), lr=0.1)
    for state in (early, bare.state_dict()):
        optimizer.load_state_dict(state)
        for each in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)), optimizer):
            assert stored(each).steps == 3 and "too large" in stored(each).fault
    optimizer.param_groups = bare.param_groups
    assert stored(optimizer).steps == 3
    early["param_groups"][0]["privacy_ledger"] = "[]"
    with pytest.raises(pb.ArgumentError, match="ledger as it was saved"):
        optimizer.load_state_dict(early)
    assert step.ledger.steps == 3


def test_loading_adds_the_steps_that_are_not_shared():
    one, other, unrelated = Step(), Step(pb.Privacy(1, 4, 50, 0.05, seed=1)), Step()
    other.optimizer.load_state_dict(start := train(one, 5))
    for state in (train(one, 5), start, train(other, 4)):
        other.optimizer.load_state_dict(state)
    other.set_steps(14)
    assert other.ledger.steps == 14
    for state in (train(unrelated, 3), other.optimizer.state_dict()) * 2:
        unrelated.optimizer.load_state_dict(state)
    assert unrelated.ledger.steps == 17


def test_a_merged_ledger_never_has_fewer_steps_than_the_union():
    rng, runs = random.Random(0), [(Ledger(), frozenset())] * 4
    for time in range(400):
        ledger, steps = runs[i := rng.randrange(4)]
        if rng.random() < 0.2:
            other, more = rng.choice(runs)
            runs[i] = ledger.merged(Ledger.decoded(other.encoded())), steps | more
        else:
            settings, writer = (rng.randrange(3), 0.1), f"{i} {time // 3}"
            ledger = ledger.raised_to(ledger.steps + 1, settings, writer)
            runs[i] = ledger, steps | {(time, settings)}
        ledger, steps = runs[i]
        assert ledger.counts >= Counter(settings for _, settings in steps)
        assert ledger.merged(Ledger.decoded(ledger.encoded())).counts == ledger.counts


def test_a_ledger_stays_small_over_thousands_of_resumptions():
    ledgers = [Ledger()]
    for i in range(2000):
        ledgers.append(ledgers[-1].raised_to(i + 1, (1 + i % 2, 0.1), f"{i:020}"))
    assert len(ledgers[-1].encoded()) < 3000
    assert ledgers[-1].merged(ledgers[-60]).steps == 2000


@pytest.mark.parametrize(
    ("mean", "change"),
    [(5, lambda x: x.view(len(x), -1)), (50, torch.clone), (50, lambda x: x.flip(0))],
)
def test_a_draw_is_known_in_another_step_and_another_form(mean, change):
    step = Step(privacy := pb.Privacy(1, 4, mean, mean / 1000, seed=0))
    other = Step(privacy, like=step)
    for batch in step.batches(DATA, 3):
        step(*map(change, batch))
    assert stored(step.optimizer).fault is None
    other(*map(change, batch))
    assert "one in two steps" in stored(step.optimizer).fault


def own_draws(seed, steps):
    generator = torch.Generator().manual_seed(seed)
    return [DATA[torch.rand(len(X), generator=generator) < 0.05] for _ in range(steps)]


def restarted(batches, checkpoint=None):
    """As in a new process, which has nothing but the checkpoint and the cache."""
    draws._machines_key.cache_clear()
    step = Step()
    if checkpoint is not None:
        step.optimizer.load_state_dict(checkpoint)
    for batch in batches:
        step(*batch)
    return step.optimizer


def test_a_resumed_run_knows_the_draws_of_earlier_ones():
    checkpoint = None
    for seed in range(5):
        checkpoint = (optimizer := restarted(own_draws(seed, 4), checkpoint)).state_dict()
    assert stored(optimizer).fault is None
    for replayed in own_draws(0, 1), own_draws(3, 4)[::-1]:
        assert "one in two steps" in stored(restarted(replayed, checkpoint)).fault


def test_seals_tell_nothing_without_the_machines_key(monkeypatch, tmp_path):
    (batch,), tiny = own_draws(0, 1), DATA[:1]
    optimizers = [restarted([x]) for x in (batch, batch, tiny)]
    seals = [seal for x in optimizers for seal in stored(x).seals]
    assert len(set(seals)) == 3 and len(set(map(len, seals))) == 1
    monkeypatch.setenv("PULLBACK_CACHE_DIR", str(tmp_path))
    assert stored(restarted([batch], optimizers[0].state_dict())).fault is None
    draws._machines_key.cache_clear()


@pytest.mark.parametrize(("seeds", "is_shared"), [((0, 0), True), ((0, 1), False)])
def test_processes_may_not_share_a_draw(seeds, is_shared):
    steps = [Step(pb.Privacy(1, 4, 100, 0.05)) for _ in seeds]
    for step, seed in zip(steps, seeds, strict=True):
        step.add(*own_draws(seed, 1))
    shares = [step.share() for step in steps]
    for step in steps:
        step.join(shares)
        step.commit()
        assert ("two steps or processes" in (step.ledger.fault or "")) == is_shared
    assert steps[0].ledger.seals == steps[1].ledger.seals


def test_a_draw_may_be_cut_by_hand_and_may_serve_another_account():
    step, other = compiled_step(), Step()
    for x, y in step.batches(DATA, 3):
        step.accumulate(x[:9], y[:9])
        step(x[9:], y[9:])
        other(x, y)
    assert stored(step.optimizer).fault is stored(other.optimizer).fault is None


@pytest.mark.parametrize(
    ("rows", "rate"), [(X[:3], 0.3), (X[:40], 0.999), (X, 1), (X[:, :2].sign(), 0.1), (X, 1e-9)]
)
def test_draws_that_are_equal_by_chance_pass(rows, rate):
    history, rng = History(), np.random.default_rng(0)
    for step in range(1, 200):
        chosen = rows.numpy()[rng.random(len(rows)) < rate]
        (given := Given()).add([chosen, np.arange(len(chosen))])
        assert history.copy_fault([given.fingerprints], (), rate, step) is None


def test_the_bound_on_a_counts_chance():
    for rate in (0.003, 0.05, 0.26, 0.3, 0.5, 0.7, 0.99):
        chances = scipy.stats.binom.pmf(np.arange(1, 9)[:, None], np.arange(1, 3000), rate)
        assert chances.max() <= chance_of_count(rate) + 1e-12


def test_the_test_of_sizes_goes_on_in_a_Step():
    first = Step()
    for step in (first, Step(pb.Privacy(1, 5, 50, 0.05), like=first)):
        assert stored(first.optimizer).fault is None
        for _ in range(6):
            step(torch.ones(50, 4), torch.ones(50, 1))
    assert "too regular" in stored(first.optimizer).fault


def test_another_steps_draws_count_at_their_own_rate():
    old = Step(pb.Privacy(1, 4, 50, 0.1, seed=0))
    new = Step(like=old)
    for i, batch in enumerate(old.batches(TensorDataset(*DATA[:500]), 4)):
        new(*(x.clone() if i % 2 else x for x in batch))
    assert stored(new.optimizer).counts == {(4, 0.1): 4} and stored(new.optimizer).fault is None


def test_another_steps_empty_draws_are_tested_with_the_rest():
    step = Step(pb.Privacy(1, 4, 1, 0.001, seed=0))
    for batch in Step(pb.Privacy(1, 4, 1, 0.002, seed=0)).batches(TensorDataset(*DATA[:500]), 90):
        step(*batch)
    assert stored(step.optimizer).fault is None and stored(step.optimizer).counts[4, 0.002] > 85


def test_a_bad_option_is_refused_at_the_call():
    step = Step()
    for name in ("num_worker", "prefetch_factor", "persistent_workers", "timeout"):
        with pytest.raises(pb.ArgumentError, match=name):
            step.batches(DATA, 1, **{name: 2})


@pytest.mark.slow
def test_a_loaded_step_knows_its_draws_and_hands_its_account_back(tmp_path):
    train(step := compiled_step(), 2)
    step.save(path := tmp_path / "step.pbk", "cpu", entry_points=[])
    loaded = pb.load(path)
    for x, y in step.batches(DATA, 3):
        loaded(x.numpy(), y.numpy())
    loaded.save(path)
    step(*DATA[:47])
    for each in (loaded, pb.load(path)):
        step.optimizer.param_groups[0]["privacy_ledger"] = each.privacy_ledger
        assert step.private_steps == 6 and stored(step.optimizer).fault is None
    loaded(x.numpy().copy(), y.numpy().copy())
    with pytest.raises(pb.VerificationError, match="one in two steps"):
        loaded.epsilon(1e-5)


@pytest.mark.slow
def test_a_loaded_steps_weights_carry_its_account(tmp_path):
    compiled_step().save(path := tmp_path / "step.pbk", "cpu", entry_points=[])
    loaded, other, model = pb.load(path), pb.load(path), nn.Linear(4, 1)
    for x, y in (batches := own_draws(0, 3)):
        loaded(x.numpy(), y.numpy())
    for _ in range(2):
        other.load_state_dict(loaded.state_dict())
    model.load_state_dict(loaded.state_dict())
    optimizer = torch.optim.SGD(model.parameters())
    step = pb.train_step(model, F.mse_loss, optimizer, DATA[:5], PRIVACY, "reference")
    assert step.epsilon(1e-5) == other.epsilon(1e-5) == loaded.epsilon(1e-5) > 0

    # As a C library saves them.
    other.load_state_dict({**model.state_dict(), "privacy/steps": np.array(9)})
    with pytest.raises(pb.VerificationError, match=r"set step\.private_steps"):
        other.epsilon(1e-5)
    other.private_steps = step.private_steps = 9
    other.save(path)
    other = pb.load(path)
    assert other.epsilon(1e-5) == step.epsilon(1e-5)
    other(*(x.numpy() for x in batches[0]))
    with pytest.raises(pb.VerificationError, match="one in two steps"):
        other.epsilon(1e-5)
