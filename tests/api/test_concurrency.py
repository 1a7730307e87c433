"""Threads, DataLoader workers, and long runs."""

import copy
import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from eager_training import assert_close, eager_step, normal, sgd
from torch import nn
from torch.nn.functional import mse_loss

import pullback as pb
from pullback.ir.lazy import cached_property


def test_a_lazy_property_of_one_object_does_not_wait_for_that_of_another():
    meeting = threading.Barrier(2, timeout=60)

    class Lazy:
        place = cached_property(lambda _: meeting.wait())

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda x: x.place, [Lazy(), Lazy()])) == {0, 1}


def test_threads_trace_compile_and_differentiate_one_operator_at_once():
    @pb.op
    def wave(x):
        return pb.ops.sin(x) * x

    def differentiate(length):
        x = normal(length).requires_grad_()
        wave(x).sum().backward()
        assert_close(x.grad, (x.cos() * x + x.sin()).detach())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(differentiate, [3, 50_000, 3, 50_000] * 5))


def test_threads_build_steps_at_once_and_take_turns_on_one():
    models = [nn.Linear(30, 20).double() for _ in range(3)]
    twin, batch = copy.deepcopy(models[0]), (normal(50, 30), normal(50, 20))
    optimizer = sgd(twin)
    with ThreadPoolExecutor(3) as pool:
        step, *_ = pool.map(lambda model: pb.train_step(model, mse_loss, sgd(model), batch), models)
        list(pool.map(lambda _: step(*batch), range(200)))
    for _ in range(200):
        eager_step(twin, mse_loss, optimizer, batch)
    assert_close(models[0].state_dict(), twin.state_dict())


scaled_sum = pb.op(lambda x, scale: pb.ops.sum(x * scale, 0))


class Sums(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, scale):
        return scaled_sum(torch.ones(300, 200), scale)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_workers_run_what_was_compiled_and_compile_more():
    assert Sums()[0].sum() == 0
    loader = torch.utils.data.DataLoader(Sums(), num_workers=2, multiprocessing_context="fork")
    assert [y.unique().tolist() for y in loader] == [[0], [300], [600], [900]]


@pytest.mark.slow
def test_ten_thousand_steps_leave_nothing_behind():
    model = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.1)).double()
    x, y = normal(10_000, 3), normal(10_000, 4)
    step = pb.train_step(model, mse_loss, torch.optim.Adam(model.parameters()), (x[:9], y[:9]))

    def held_after(sizes):
        for size in sizes:
            step(x[:size], y[:size])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        # Sizes are remembered, but only so many.
        before = held_after(np.arange(10_000, 5000, -1))
        assert held_after(np.arange(1, 10_001) % 8000 + 1) < before + 1_000_000
    finally:
        tracemalloc.stop()
