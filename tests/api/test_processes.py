"""Two gloo processes on loopback against one process on the joined batch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from eager_training import assert_close, assert_same, eager_step, normal, sgd, state_of
from processes import joined_group, run_on_two_processes
from torch import nn

import pullback as pb


@pytest.mark.slow
def test_two_processes(tmp_path):
    run_on_two_processes(__file__, tmp_path)


def network(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)).double()


def images(count):
    return normal(count, 2, 3, 3), torch.randint(3, (count,))


def check_train_step(rank):
    # Each process starts from weights of its own, and has a share of its own size.
    model, alone = network(seed=rank), network(seed=0)
    optimizer, eager = (torch.optim.AdamW(m.parameters(), 0.1) for m in (model, alone))
    loss_fn = nn.CrossEntropyLoss(ignore_index=0)
    step = pb.train_step(model, loss_fn, optimizer, images(2), clip_grad_norm=0.5)
    for cuts in ([3, 5], [2, 1, 4, 3], [6, 6]):
        batch = images(sum(cuts))
        *early, last = list(zip(*(x.split(cuts) for x in batch), strict=True))[rank::2]
        for micro_batch in early:
            step.accumulate(*micro_batch)
        expected = eager_step(alone, loss_fn, eager, batch, clip_grad_norm=0.5)
        assert_close(step(*last), expected)
        assert_close(state_of(model, optimizer), state_of(alone, eager))


def check_means_are_joined_and_other_losses_averaged(rank):
    def means(y, t):
        return F.cross_entropy(y, t, ignore_index=0) + y.square().mean()

    def dice(y, t):
        return (y.sigmoid()[:, 0] * t).sum() / (y.sigmoid().sum() + t.sum())

    def total(y, t):
        return F.cross_entropy(y, t, reduction="sum")

    def contrastive(y, t):
        return F.cross_entropy(y @ y.T, torch.arange(y.shape[0]))

    for loss_fn in (means, dice, total, contrastive):
        model, alone = network(seed=0), network(seed=0)
        for side in (model, alone):  # Its vectors advance once, however the batch is cut.
            torch.manual_seed(0)
            nn.utils.parametrizations.spectral_norm(side[-1])
        step = pb.train_step(model, loss_fn, sgd(model), images(2), target="reference")
        x, y = images(9)
        # Only the first process has micro-batches.
        own = slice(0, 6) if rank == 0 else slice(6, 9)
        if rank == 0 and loss_fn is not contrastive:
            step.accumulate(x[:4], y[:4])
            own = slice(4, 6)

        def averaged(out, t, loss_fn=loss_fn):
            return (loss_fn(out[:6], t[:6]) + loss_fn(out[6:], t[6:])) / 2

        expected = eager_step(alone, means if loss_fn is means else averaged, sgd(alone), (x, y))
        assert_close(step(x[own], y[own]), expected)
        assert_close(model.state_dict(), alone.state_dict())


def press_ctrl_c(*_):
    raise KeyboardInterrupt


def check_a_refusal_reaches_every_process(rank):
    model = nn.Sequential(nn.BatchNorm2d(2), network(seed=0)).double()
    twin = copy.deepcopy(model)
    steps = [
        pb.train_step(
            m, F.cross_entropy, torch.optim.SGD(m.parameters(), 0.1), images(2), target="reference"
        )
        for m in (model, twin)
    ]
    first, (x, y) = images(2), images(3)
    for step in steps:
        step.accumulate(*first)
    with pytest.raises(pb.PullbackError, match="target class" if rank else "1 of 2 processes"):
        steps[0](x, y + 9 * rank)
    # A new hook makes the step trace again, which is where Ctrl-C finds one of the processes.
    with (
        model.register_forward_hook(press_ctrl_c if rank else lambda *_: None),
        pytest.raises(KeyboardInterrupt if rank else pb.VerificationError),
    ):
        steps[0](x, y)
    for step in steps:
        step(x, y)
    assert_same(model.state_dict(), twin.state_dict())


def check_distributed_data_parallel(rank):
    # With more than one bucket of weights, Dynamo cuts the graph into pieces.
    model = nn.Sequential(
        network(seed=0), nn.Linear(3, 400), nn.Tanh(), nn.Linear(400, 400)
    ).double()
    alone = copy.deepcopy(model)
    parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
    compiled = torch.compile(parallel, backend="pullback")
    optimizer, eager = (torch.optim.SGD(m.parameters(), 0.1) for m in (model, alone))
    for count in (8, 8, 4):
        batch = images(count)
        eager_step(compiled, F.cross_entropy, optimizer, [x.chunk(2)[rank] for x in batch])
        eager_step(alone, F.cross_entropy, eager, batch)
        assert_close(model.state_dict(), alone.state_dict())


if __name__ == "__main__":
    with joined_group() as rank:
        check_train_step(rank)
        check_means_are_joined_and_other_losses_averaged(rank)
        check_a_refusal_reaches_every_process(rank)
        check_distributed_data_parallel(rank)
