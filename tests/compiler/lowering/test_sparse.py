"""A table's update touches only the rows that were looked up, wherever that changes nothing."""

import functools
import re

import pytest
import torch
import torch.nn.functional as F
from eager_training import Formula, Twins, assert_same, normal, state_of
from torch import nn

ROWS, WIDTH = 20_000, 40


def twins_of(forward, optimizer):
    model = Formula(forward, table=nn.Embedding(ROWS, WIDTH, padding_idx=3))
    return Twins(model, F.mse_loss, batch(6), lambda m: optimizer(m.parameters()), target="cpu")


def batch(size):
    indices = torch.randint(ROWS, (size, 4))
    indices[::2, :3] = torch.tensor([ROWS - 1, 3, 0])
    return indices, normal(size, WIDTH)


def arena_bytes(step):
    return int(re.search(r"arena of ([\d,]+)", step.explain())[1].replace(",", ""))


def once(m, indices):
    return m.table(indices).sum(1)


def twice(m, indices):
    return m.table(indices[:, 0]) * F.embedding_bag(indices, m.table.weight)


@pytest.mark.parametrize(
    ("forward", "optimizer", "is_sparse"),
    [
        (once, functools.partial(torch.optim.SGD, lr=0.1), True),
        (twice, functools.partial(torch.optim.Adagrad, lr=0.1, lr_decay=0.1), True),
        (once, functools.partial(torch.optim.SGD, lr=0.1, weight_decay=0.1), False),
        (once, functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9), False),
    ],
    ids=["sgd", "adagrad", "weight decay", "momentum"],
)
def test_it_equals_the_dense_update(forward, optimizer, is_sparse):
    torch.manual_seed(0)
    twins = twins_of(forward, optimizer)
    for size in (6, 50, 2):
        twins.check_step(*batch(size))
    assert (arena_bytes(twins.step) < ROWS * WIDTH * 8) == is_sparse


def test_a_bad_index_changes_no_row_and_weight_decay_may_start_later():
    twins = twins_of(once, functools.partial(torch.optim.SGD, lr=0.1))
    (indices, target), before = batch(6), state_of(*twins.sides[0])
    indices[4, 3] = ROWS
    with pytest.raises(IndexError, match=rf"got {ROWS} at position \[4, 3\]"):
        twins.step(indices, target)
    assert_same(state_of(*twins.sides[0]), before)
    for _, optimizer in twins.sides:
        optimizer.param_groups[0]["weight_decay"] = 0.1
    twins.check_step(*batch(6))
