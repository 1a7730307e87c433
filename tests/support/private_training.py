"""A loop of one-example autograd calls, as the oracle for private gradients."""

import copy

import scipy.stats
import torch
from eager_training import assert_close, moved

import pullback as pb


def each_gradient(model, loss_fn, batch):
    """The examples' losses, and their gradients over all trained parameters as rows."""
    trained = [x for x in model.parameters() if x.requires_grad]
    losses, rows = [], []
    for *inputs, target in zip(*(x.split(1) for x in batch), strict=True):
        losses.append(loss_fn(model(*inputs), target).reshape(()))
        rows.append(flat(torch.autograd.grad(losses[-1], trained, materialize_grads=True)))
    return torch.stack(losses).detach(), torch.stack(rows)


def clipped_sum(rows, limit):
    return (rows * (limit / rows.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)


def flat(tensors):
    return torch.cat([x.flatten() for x in tensors])


class Probe:
    """A private step that leaves the weights alone, and returns the gradient it would apply."""

    def __init__(self, model, loss_fn, example, privacy, target="reference", **options):
        self.trained = [x for x in model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.SGD(self.trained, lr=0, momentum=0.5)
        self.step = pb.train_step(
            model, loss_fn, self.optimizer, example, privacy, target=target, **options
        )

    def __call__(self, *batch):
        # The first momentum is the gradient.
        self.optimizer.state.clear()
        self.loss = self.step(*batch)
        return flat(self.optimizer.state[x]["momentum_buffer"] for x in self.trained)


def check_private_step(model, loss_fn, batch, target="reference", oracle=None, device="cpu"):
    """In float64, at a limit that clips half of the examples."""
    model = model.double()
    losses, rows = each_gradient(oracle or copy.deepcopy(model), loss_fn, batch)
    limit = rows.norm(dim=1).quantile(0.45).item()
    model, batch = moved(model, device), moved(batch, device)
    probe = Probe(model, loss_fn, batch, pb.Privacy(limit, 0), target)
    assert_close(probe(*batch).cpu(), clipped_sum(rows, limit) / len(rows))
    assert_close(probe.loss.cpu(), losses.mean())
    return probe


def assert_standard_normal(draws):
    """Independent rows of independent N(0, 1). Each test fails by chance less than once in 10⁸."""
    draws = draws.double()
    bound = 6 / draws.shape[1] ** 0.5
    lagged = torch.cat([draws, draws.roll(1, 1), draws.square()])
    correlations = torch.corrcoef(lagged) - torch.eye(len(lagged))
    # x and x² are not independent: their sample correlation has five times the usual variance.
    for offset in (2 * len(draws), -2 * len(draws)):
        correlations.diagonal(offset).div_(5**0.5)
    assert correlations.abs().max() < 1.25 * bound
    assert draws.mean(1).abs().max() < bound
    assert (draws.std(1) - 1).abs().max() < bound
    assert scipy.stats.kstest(draws.flatten().numpy(), "norm").pvalue > 1e-9
