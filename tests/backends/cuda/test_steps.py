"""Whole training steps under the checking simulator, against `reference` and eager torch."""

import copy

import pytest
import torch
from eager_training import Twins, assert_close, assert_same, state_of
from private_training import Probe, check_private_step
from small_models import CLASSES, MODELS, batch_of, cnn, embedding
from torch import nn
from torch.nn.functional import cross_entropy

import pullback as pb

pytestmark = pytest.mark.slow

TARGET = "cuda-sim:check"


@pytest.mark.parametrize("make", MODELS)
def test_a_step_matches(make):
    torch.manual_seed(0)
    model, draw = make()
    example = batch_of(draw, 4)
    sides = [
        Twins(copy.deepcopy(model), cross_entropy, example, target=t) for t in (TARGET, "reference")
    ]
    for batch in (example, batch_of(draw, 7), batch_of(draw, 2)):
        for twins in sides:
            twins.check_step(*batch)
        assert_close(*(state_of(twins.model, twins.optimizer) for twins in sides))


def test_a_failed_check_changes_no_state():
    torch.manual_seed(0)
    model, draw = embedding()
    tokens, labels = batch_of(draw, 4)
    twins = Twins(model, cross_entropy, (tokens, labels), target=TARGET)
    twins.check_step(tokens, labels)
    before = state_of(twins.model, twins.optimizer)
    for bad in ((tokens + 11, labels), (tokens, labels + CLASSES)):
        with pytest.raises(pb.OutOfRangeError):
            twins.step(*bad)
        assert_same(state_of(twins.model, twins.optimizer), before)
    twins.check_step(tokens, labels)


def private_cnn():
    torch.manual_seed(0)
    model, draw = cnn()
    model[1] = nn.GroupNorm(2, 10)
    return model.double(), batch_of(draw, 5)


def test_a_private_step_clips_as_a_loop_over_examples_does():
    model, batch = private_cnn()
    check_private_step(model, cross_entropy, batch, TARGET)


def test_a_private_step_draws_the_noise_of_reference_even_for_an_empty_batch():
    model, batch = private_cnn()
    privacy = pb.Privacy(0.5, 1.0, seed=7)
    # Steps on one model share its account, and so would draw different noise.
    models = {TARGET: model, "reference": copy.deepcopy(model)}
    probes = [Probe(own, cross_entropy, batch, privacy, t) for t, own in models.items()]
    for count in (5, 0):
        assert_close(*(probe(*(x[:count] for x in batch)) for probe in probes))
