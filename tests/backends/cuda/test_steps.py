"""Whole training steps under the checking simulator, against `reference` and eager torch."""

import copy

import pytest
import torch
from eager_training import Twins, assert_close, assert_same, state_of
from small_models import CLASSES, MODELS, batch_of, embedding
from torch.nn.functional import cross_entropy

import pullback as pb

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
