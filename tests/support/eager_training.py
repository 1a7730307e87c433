"""Training in eager torch, as the oracle for compiled steps."""

import contextlib
import copy

import torch
from torch import nn
from torch.utils import _pytree as pytree

import pullback as pb


def eager_step(model, loss_fn, optimizer, batch, clip_grad_norm=None):
    optimizer.zero_grad()
    *inputs, target = pytree.tree_map_only(torch.Tensor, torch.clone, list(batch))
    keywords = inputs.pop() if isinstance(inputs[-1], dict) else {}
    loss = loss_fn(model(*inputs, **keywords), target)
    loss.backward()
    if clip_grad_norm is not None:
        nn.utils.clip_grad_norm_(model.parameters(), clip_grad_norm)
    optimizer.step()
    return loss.detach().reshape(())


def assert_close(got, expected):
    """For float64, where only the order of sums may differ."""
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-11, check_stride=False)


def state_of(model, optimizer):
    state = {"model": dict(model.state_dict()), "state": optimizer.state_dict()["state"]}
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to("cpu", copy=True), state)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def sgd(model):
    """With weight decay and momentum, a gradient of zero differs from no gradient."""
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def moved(nest, device):
    """A module is moved in place, with the tensors that are its plain attributes."""
    if device == "cpu":
        return nest
    if not isinstance(nest, nn.Module):
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), nest)
    for module in nest.modules():
        plain = {name: x for name, x in vars(module).items() if torch.is_tensor(x)}
        vars(module).update(moved(plain, device))
    return nest.to(device)


class Twins:
    """One model trained twice over in float64: by a compiled step, and eagerly."""

    device = "cpu"
    """Where the step's model and batches go. The fixture `each_device` sets it."""

    def __init__(self, model, loss_fn, example, make_optimizer=sgd, target="reference", **options):
        self.options = options
        self.model, self.loss_fn = model.double(), loss_fn
        self.eager_model = copy.deepcopy(self.model)
        self.optimizer = make_optimizer(moved(self.model, self.device))
        self.eager_optimizer = make_optimizer(self.eager_model)
        if self.device != "cpu":
            loss_fn = moved(copy.deepcopy(loss_fn), self.device)
            example = moved(example, self.device)
        with self._default_device():
            self.step = pb.train_step(
                self.model, loss_fn, self.optimizer, example, target=target, **options
            )

    def __call__(self, *batch):
        with self._default_device():
            return self.step(*moved(batch, self.device))

    def _default_device(self):
        return contextlib.nullcontext() if self.device == "cpu" else torch.device(self.device)

    @property
    def sides(self):
        return (self.model, self.optimizer), (self.eager_model, self.eager_optimizer)

    def check_step(self, *batch, after=(), accumulated=False):
        """`after` holds micro-batches, which the step may have `accumulated` already."""
        joined = [torch.cat(parts) for parts in zip(*after, batch, strict=True)] if after else batch
        clip = self.options.get("clip_grad_norm")
        expected = eager_step(self.eager_model, self.loss_fn, self.eager_optimizer, joined, clip)
        for micro_batch in () if accumulated else after:
            self.step.accumulate(*moved(micro_batch, self.device))
        loss = self(*batch)
        assert self.device in ("cpu", loss.device.type)
        assert_close(loss.to(expected.device), expected)
        assert_close(*(state_of(*side) for side in self.sides))


class Formula(nn.Module):
    """A model whose forward is `function(self, *inputs)`, with the given attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def weight(*shape):
    return nn.Parameter(normal(*shape))
