"""Assignments to `.data`, the standard streams, sets of labels, and locks between processes."""

import collections
import contextlib
import io
import multiprocessing
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import pullback as pb

slow = pytest.mark.slow


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(4, 3, generator=generator, dtype=torch.float64)
    return x, torch.randint(3, (4,), generator=generator)


class Model(torch.nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.kept = use, []
        self.weight = torch.nn.Parameter(torch.tensor([1.0, -2.0, 0.5]).double())
        self.register_buffer("mean", torch.ones(3).double())
        self.plain = torch.full((3,), 2.0).double()

    def forward(self, x):
        h = x * self.weight
        return h if (result := self.use(self, h)) is None else result


def stepping(model, loss=F.cross_entropy, is_eager=False):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def eager(x, y):
        optimizer.zero_grad()
        (value := loss(model(x), y)).backward()
        optimizer.step()
        return value.detach()

    return (
        eager if is_eager else pb.train_step(model, loss, optimizer, batch(0), target="reference")
    )


def average(self, h):
    view, old = self.mean[:2], self.mean.data
    self.mean.data = 0.9 * self.mean + 0.1 * h.detach().mean(0)
    with torch.no_grad():
        self.plain.data = self.plain * 0.5 + h[0]
        self.mean += 1
    self.mean.data *= 0.5
    self.kept += [view, self.mean.clone()]
    return h * self.mean + old * self.plain + view.sum()


def swap(self, h):
    self.mean.data, self.plain.data = self.plain.data, self.mean.data
    return h * self.mean


def shared_with_value(self, h):
    self.plain.data = value = h.detach().sum(0)
    value.add_(1)
    return h * self.plain if self.plain.sum() > 3 else h


def codebook(self, h):
    nearest = (h * self.mean).argmax(1)
    self.mean.data = self.mean + F.one_hot(nearest, 3).sum(0)


def only_written(self, h):
    self.plain.data = h[1]


def constant(self, h):
    self.plain.data = self.plain * 2
    return h * self.plain


def intermediate(self, h):
    self.kept.append(signs := h.detach())
    signs.data = signs.sign()
    return h * signs


@pytest.mark.parametrize(
    "use",
    [average]
    + [
        pytest.param(x, marks=slow)
        for x in (swap, shared_with_value, codebook, only_written, constant, intermediate)
    ],
)
def test_assigning_to_data(use):
    def run(is_eager):
        step = stepping(model := Model(use), is_eager=is_eager)
        losses = [step(*batch(i)).clone() for i in range(3)]
        return losses, model.state_dict(), model.plain, model.kept

    torch.testing.assert_close(run(False), run(True))


def rebind(self, h):
    self.mean = self.mean + h.detach().mean(0)


@pytest.mark.parametrize("use", [average, rebind])
def test_views_from_before_a_step_keep_what_it_replaces(use):
    def run(is_eager):
        step, history = stepping(model := Model(use), is_eager=is_eager), []
        for i in range(3):
            history += [model.state_dict()["mean"], model.plain[1:]]
            step(*batch(i))
        return history

    torch.testing.assert_close(run(False), run(True))


def assign(x, value):
    x.data = value


def after_use(self, h):
    h = h * self.mean
    self.mean.data = self.mean + 1
    return h


def in_place_after_use(self, h):
    h = h * self.mean
    self.mean.data[0] += 1
    return h


def after_checkpoint(self, h):
    h = checkpoint(lambda h: (h + self.mean).sin(), h, use_reentrant=False)
    self.mean.data = self.mean + 1
    return h


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda _, h: h.retain_grad(), "retain_grad"),
        *(
            pytest.param(*x, marks=slow)
            for x in [
                (after_use, "that the backward pass reads"),
                (in_place_after_use, "that the backward pass reads"),
                (after_checkpoint, "that the backward pass reads"),
                (lambda m, h: assign(m.weight, h[0]), "a parameter"),
                (lambda m, h: assign(h, h.sign()), "needs a gradient"),
                (lambda m, h: assign(m.mean, h[0, :2]), r"float64\[3\] on cpu, got float64\[2\]"),
                (lambda m, h: assign(m.plain, h[0].float()), "got float32"),
                (lambda m, h: assign(m.mean, m.weight.data), "another tensor's memory"),
            ]
        ),
    ],
)
def test_refused_in_one_line(use, message):
    with pytest.raises(pb.UnsupportedError, match=message) as raised:
        stepping(Model(use))
    assert len(str(raised.value).splitlines()) == 3


def test_streams_are_those_of_the_call(monkeypatch):
    monkeypatch.setattr(sys, "stdout", first := io.StringIO())
    monkeypatch.setattr(sys, "__stdout__", first)

    def use(_, h):
        print("held", file=first)
        print("plain")
        sys.stdout.write("written\n")
        print("error", file=sys.stderr)
        old, sys.stdout = sys.stdout, first
        print("redirected")
        sys.stdout = old

    step = stepping(Model(use))
    assert sys.stdout is first
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(out):
        step(*batch(1))
    assert (first.getvalue(), out.getvalue()) == ("held\nredirected\n", "plain\nwritten\nerror\n")


@slow
def test_labels_in_a_set_a_counter_and_an_array():
    def run(is_eager):
        pairs, seen, counts = np.zeros((3, 3)), set(), collections.Counter()

        def loss(output, y):
            np.add.at(pairs, (y.numpy(), y.numpy()), 1)
            seen.update(y.tolist())
            seen.add(10 + y[0].item())
            counts.update(y.tolist())
            return F.cross_entropy(output, y)

        step = stepping(Model(lambda _, h: h), loss, is_eager)
        for i in range(12):  # A step that traced at each would warn.
            step(*batch(i))
        return pairs.tolist(), seen, counts

    assert run(False) == run(True)


def test_shared_value_is_read_and_written_under_its_lock():
    shared, held = multiprocessing.Value("i", 0), []

    class Rival(io.StringIO):
        """It runs after the compiled code, and adds as another process would have meanwhile."""

        def write(self, text):
            held.append(shared.get_lock()._semlock._is_mine())
            shared.value += 10

    rival = Rival()

    def use(_, h):
        rival.write("before")
        with shared.get_lock():
            shared.value += 1
            rival.write("within")

    stepping(Model(use))(*batch(1))
    assert (shared.value, held) == (21, [False, True])


@slow
@pytest.mark.parametrize("make", [multiprocessing.RawValue, multiprocessing.Value])
def test_another_lock_is_refused(make):
    shared, lock = make("i", 0), multiprocessing.Lock()

    def use(_, h):
        with lock:
            shared.value += 1

    with pytest.raises(pb.UnsupportedError, match="changing shared under the lock"):
        stepping(Model(use))
    assert (shared.value, lock.acquire(False)) == (0, True)
