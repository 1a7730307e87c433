"""A signal at any moment of a call finds all of its changes, or none."""

import contextlib
import copy
import functools
import itertools
import operator
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from eager_training import (
    Formula,
    Twins,
    assert_close,
    assert_same,
    eager_step,
    normal,
    sgd,
    state_of,
)
from torch import nn

import pullback as pb
from pullback.backends.runtime.interrupts import Uninterrupted

# Python drops an exception that is raised while it closes a generator.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    # A job in the background starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def interrupted(call, moment):
    """Press Ctrl-C as the call makes its n-th call. Returns the exception, if it got that far."""
    calls = itertools.count()

    def press(frame, event, argument):
        if event in ("call", "c_return") and next(calls) == moment:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(press)
        call()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.setprofile(None)
    return None


def moments(call, count=40):
    """Spread over the call, and dense where it begins and ends."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    call()
    sys.setprofile(None)
    total = events.count("call") + events.count("c_return")
    ends = [*range(1, count), *range(total - count, total)]
    return sorted({*ends, *range(1, total, max(total // count, 1))})


def is_same(a, b):
    try:
        assert_same(a, b)
    except AssertionError:
        return False
    return True


def batch(count=4):
    return normal(count, 3), normal(count, 2)


def normalised():
    return nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).double()


@pytest.mark.parametrize("waiting", [0, 1])
def test_a_first_step_is_taken_whole_or_not_at_all(waiting):
    """The first also creates the optimizer's state. What is left out is made up for afterwards."""
    model, early, late = normalised(), batch(), batch()
    optimizer, start = sgd(model), copy.deepcopy(model.state_dict())
    step = pb.train_step(model, F.mse_loss, optimizer, late, target="reference")

    def restart():
        model.load_state_dict(start)
        optimizer.state.clear()
        for _ in range(waiting):
            step.accumulate(*early)
        return state_of(model, optimizer)

    restart(), step(*late)
    before = restart()
    tried, after, outcomes = moments(lambda: step(*late)), state_of(model, optimizer), set()
    for moment in tried:
        restart()
        interrupted(lambda: step(*late), moment)
        outcomes.add(is_undone := is_same(state_of(model, optimizer), before))
        if is_undone:
            step(*late)
        assert_same(state_of(model, optimizer), after)
    assert outcomes == {True, False}


def test_a_step_that_is_one_native_call_is_whole_without_holding_signals_back():
    model, late = nn.Linear(3, 2).double(), batch()
    step = pb.train_step(model, F.mse_loss, optimizer := sgd(model), late, target="cpu")
    step(*late), step(*late)
    outcomes = set()
    for moment in moments(lambda: step(*late)):
        twin, twin_optimizer = copy.deepcopy((model, optimizer))
        before, version = state_of(model, optimizer), model.weight._version
        interrupted(lambda: step(*late), moment)
        outcomes.add(is_undone := is_same(state_of(model, optimizer), before))
        if not is_undone:
            eager_step(twin, F.mse_loss, twin_optimizer, late)
            assert_close(state_of(model, optimizer), state_of(twin, twin_optimizer))
            assert model.weight._version > version
    assert outcomes == {True, False}


def test_a_micro_batch_counts_whole_or_not_at_all():
    layer = Formula(lambda m, x: (m.seen.add_(1), m.layer(x))[1], layer=nn.Linear(3, 2))
    layer.register_buffer("seen", torch.zeros(()))
    twins, early, late = Twins(layer, F.mse_loss, batch()), batch(), batch(3)
    twins.step.accumulate(*early)
    tried = moments(lambda: twins.step.accumulate(*early), 25)
    layer.seen.fill_(0)
    twins.check_step(*late, after=[early] * 2, accumulated=True)
    for moment in tried:
        layer.seen.fill_(0)
        interrupted(lambda: twins.step.accumulate(*early), moment)
        waiting = [early] * int(layer.seen)
        layer.seen.copy_(twins.eager_model.seen)
        twins.check_step(*late, after=waiting, accumulated=True)


def private_twins():
    model = nn.Linear(3, 4).double()
    for side in (model, copy.deepcopy(model)):
        example, privacy = (normal(4, 3), torch.randint(4, (4,))), pb.Privacy(0.1, 0)
        yield side, pb.train_step(side, F.cross_entropy, sgd(side), example, privacy, "reference")


@pytest.mark.parametrize("method", ["__call__", "accumulate"])
@pytest.mark.parametrize("cause", ["label", "Ctrl-C"])
def test_a_private_step_that_fails_discards_its_micro_batches(method, cause):
    (model, step), (twin, fresh) = private_twins()
    x, y = normal(4, 3), torch.randint(4, (4,))
    step.accumulate(x * 9, y)
    said = "has discarded its micro-batches, 1 in all"
    if cause == "label":
        with pytest.raises(pb.OutOfRangeError) as caught:
            getattr(step, method)(x, y + 4)
        assert said in str(caught.value)
    else:
        assert said in interrupted(lambda: getattr(step, method)(x, y), 9).__notes__[0]
    assert_close(step(x, y), fresh(x, y))
    assert_close(model.state_dict(), twin.state_dict())
    assert step.private_steps == 1


def test_a_loaded_step_is_taken_whole_or_not_at_all(tmp_path):
    model, path = nn.Sequential(nn.Linear(3, 2), nn.Dropout()).double(), tmp_path / "step.pbk"
    pb.train_step(model, F.mse_loss, sgd(model), batch()).save(path, entry_points=[])
    data = [x.numpy() for x in batch()]
    step = pb.load(path)
    start, courses = step.state_dict(), []
    for _ in range(3):
        step(*data)
        courses.append(step.state_dict())
    for moment in moments(lambda: step(*data), 20):
        fresh = pb.load(path)
        interrupted(functools.partial(fresh, *data), moment)
        is_undone = np.array_equal(fresh.state_dict()["0.bias"], start["0.bias"])
        fresh(*data)  # which shows the momentum and the dropout's key
        np.testing.assert_equal(fresh.state_dict(), courses[0 if is_undone else 1])
    for moment in moments(lambda: step.load_state_dict(start), 20):
        step.load_state_dict(courses[2])
        interrupted(lambda: step.load_state_dict(start), moment)
        are_old = {np.array_equal(x, courses[2][name]) for name, x in step.state_dict().items()}
        assert len(are_old) == 1


@pytest.mark.parametrize("presses", [1, 2])
def test_a_trace_stops_at_its_next_operator_or_at_a_second_ctrl_c(presses):
    # Most other marks of progress are undone with the trace.
    after_signal, after_layer = threading.Lock(), threading.Lock()

    def forward(m, x):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        after_signal.acquire()
        y = m.layer(x)
        after_layer.acquire()
        return y

    model = Formula(forward, layer=nn.Linear(3, 2).double())
    weights = list(model.parameters())
    with pytest.raises(KeyboardInterrupt):
        pb.train_step(model, F.mse_loss, sgd(model), batch(), target="reference")
    assert after_signal.locked() == (presses == 1) and not after_layer.locked()
    assert all(map(operator.is_, model.parameters(), weights))


@contextlib.contextmanager
def on_termination(action):
    """As programs do: `action`, and then an exception."""

    def handle(*_):
        action()
        raise TimeoutError

    before = signal.signal(signal.SIGTERM, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_handler_waits_for_a_trace_and_finds_the_real_weights():
    def forward(m, x):
        signal.raise_signal(signal.SIGTERM)
        return m.layer(x)

    model, seen = Formula(forward, layer=nn.Linear(3, 2).double()), []
    with on_termination(lambda: seen.append(model.layer.weight)), pytest.raises(TimeoutError):
        pb.train_step(model, F.mse_loss, sgd(model), batch(), target="reference")
    assert len(seen) == 1 and seen[0] is model.layer.weight


@pytest.mark.slow
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_handler_may_save_while_the_step_is_saving(is_loaded, tmp_path, monkeypatch):
    model = nn.Linear(3, 2).double()
    step = pb.train_step(model, F.mse_loss, sgd(model), batch())
    if is_loaded:
        step.save(tmp_path / "start.pbk", entry_points=[])
        step = pb.load(tmp_path / "start.pbk")

    def flush(descriptor):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(os, "fsync", flush)
    with on_termination(lambda: step.save(tmp_path / "last.pbk")), pytest.raises(TimeoutError):
        step.save(tmp_path / "periodic.pbk")
    for name in ("periodic.pbk", "last.pbk"):
        saved = pb.load(tmp_path / name).state_dict()["weight"]
        np.testing.assert_array_equal(saved, model.weight.detach())


def test_other_handlers_wait_too_and_other_threads_need_not():
    events = []
    before = signal.signal(signal.SIGTERM, lambda *_: events.append("handled"))
    try:
        with Uninterrupted():
            with Uninterrupted():
                signal.raise_signal(signal.SIGTERM)
            events.append("finished")
    finally:
        signal.signal(signal.SIGTERM, before)
    assert events == ["finished", "handled"]
    twins = Twins(normalised(), F.mse_loss, batch())
    with ThreadPoolExecutor() as pool:
        pool.submit(twins.check_step, *batch()).result()
