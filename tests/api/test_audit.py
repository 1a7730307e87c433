"""An attack on a private run, whose success bounds ε from below.

A canary is an example whose gradient lies on coordinates of its own. Half of them are in the data.
The attacker sees every update, and guesses which. Under (ε, δ)-differential privacy, no guess has
true positives at a rate above exp(ε) · false positives + δ.
"""

import dataclasses

import numpy as np
import pytest
import scipy.stats
import torch
from eager_training import Formula
from private_training import Probe
from torch import nn

import pullback as pb
from pullback.account import Account
from pullback.compiler.training import step as stages

CANARIES, STEPS, NOISE, RATE, DELTA = 40_000, 4, 2, 0.5, 0.01
MISTAKES = 1e-3
"""The chance that the audit's bound is too high."""


def audit():
    """The empirical ε, and the reported one."""
    tables = {name: nn.Embedding(CANARIES, 1) for name in ("a", "b")}
    # Far above the clipping norm in both layers. Noise that they shared would cancel.
    model = Formula(lambda m, index: 10 * (m.a(index) - m.b(index)), **tables)
    is_member = np.random.default_rng(0).permutation(CANARIES) < CANARIES // 2
    privacy = pb.Privacy(1, NOISE, RATE * is_member.sum(), RATE, seed=0)
    probe = Probe(model, lambda output, _: output.sum(), (torch.arange(2), None), privacy)
    batches = probe.step.batches(np.flatnonzero(is_member).tolist(), STEPS)
    a, b = np.split(np.stack([probe(index, None).numpy() for index in batches], 1), 2)
    # Along each canary's gradient, in deviations of the stated noise: [canary, step].
    seen = (a - b) / 2**0.5 * privacy.expected_batch_size / NOISE
    totals, spreads = seen.sum(1) / STEPS**0.5, seen.std(1)
    guesses = [totals > x for x in np.arange(0, 3, 0.5)] + [spreads > x for x in (0.01, 0.5, 1)]
    bound = max(lower_bound(guess, is_member, MISTAKES / len(guesses)) for guess in guesses)
    return bound, probe.step.epsilon(DELTA)


def lower_bound(guess, is_member, mistakes):
    def interval(hits):
        return scipy.stats.binomtest(hits.sum(), len(hits)).proportion_ci(1 - mistakes, "exact")

    true, false = interval(guess[is_member]).low, interval(guess[~is_member]).high
    return np.log(max((true - DELTA) / false, 1))


def test_the_attack_comes_near_the_reported_epsilon_and_stays_below_it():
    found, reported = audit()
    assert 0.5 * reported < found < reported


def half_the_noise(monkeypatch):
    def planted(model, privacy, noised=stages.noised):
        return noised(model, dataclasses.replace(privacy, noise_multiplier=NOISE / 2))

    monkeypatch.setattr(stages, "noised", planted)


def reused_noise(monkeypatch):
    def planted(self, shares, join=Account.join):
        return 0 * join(self, shares)

    monkeypatch.setattr(Account, "join", planted)


def one_layer_unclipped(monkeypatch):
    def planted(examples, grads, limit, clipped_sums=stages.clipped_sums):
        return clipped_sums(examples, grads[:1], limit) + clipped_sums(examples, grads[1:], 1e9)

    monkeypatch.setattr(stages, "clipped_sums", planted)


@pytest.mark.slow
@pytest.mark.parametrize("plant", [half_the_noise, reused_noise, one_layer_unclipped])
def test_the_audit_catches_a_planted_bug(plant, monkeypatch):
    plant(monkeypatch)
    found, reported = audit()
    assert found > 1.5 * reported
