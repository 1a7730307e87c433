"""Loops: whole steps of recurrent networks, and a recurrence that is written with `ops.scan`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from random import Random
from typing import Self

import torch
from torch import nn

import pullback as pb
from benchmarks.contest import Contest, Peers, near
from benchmarks.networks import Examples
from benchmarks.operators import Operation, Operator

CLASSES = 10


@dataclass(frozen=True)
class Recurrent:
    """Its inputs are as wide as its state. The mean of its outputs over time is classified."""

    layer: type[nn.RNNBase]
    steps: int
    width: int
    depth: int = 1

    def __str__(self) -> str:
        return f"{self.steps} steps, {self.depth} layers of width {self.width}"

    @property
    def size(self) -> float:
        return self.depth * self.steps * self.width**2

    def varied(self, random: Random) -> Self:
        return replace(self, steps=near(random, self.steps), width=near(random, self.width))

    def model(self) -> nn.Module:
        return _RecurrentModel(self.layer(self.width, self.width, self.depth, batch_first=True))

    def examples(self, count: int) -> Examples:
        return torch.randn(count, self.steps, self.width), torch.randint(CLASSES, (count,))


class _RecurrentModel(nn.Module):
    def __init__(self, layers: nn.RNNBase) -> None:
        super().__init__()
        self.layers, self.head = layers, nn.Linear(layers.hidden_size, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(x)[0].mean(1))


@dataclass(frozen=True)
class SelectiveScan(Operation):
    """Mamba's recurrence: hₜ = exp(Δₜ·A)·hₜ₋₁ + Δₜ·uₜ·Bₜ and yₜ = Cₜ·hₜ, for each channel."""

    batch: int
    steps: int
    width: int
    states: int

    def __str__(self) -> str:
        return f"{self.batch}×{self.steps} steps, width {self.width}, {self.states} states"

    @property
    def size(self) -> float:
        return self.batch * self.steps * self.width * self.states

    def varied(self, random: Random) -> SelectiveScan:
        lengths = self.batch, self.steps, self.width, self.states
        return SelectiveScan(*(near(random, length) for length in lengths))

    def inputs(self) -> list[torch.Tensor]:
        u = torch.randn(self.batch, self.steps, self.width)
        a = -self.states * torch.rand(self.width, self.states)
        b, c = (torch.randn(self.batch, self.steps, self.states) for _ in range(2))
        return [x.requires_grad_() for x in (u, 0.1 * torch.rand_like(u), a, b, c)]

    def operators(self) -> tuple[Operator, Operator]:
        return pb.op(_with_scan), _in_a_loop

    def contest(self, peers: Peers) -> Contest:
        # torch.compile would unroll the loop, and compile every step.
        return super().contest(Peers.EAGER if peers is Peers.ALL else peers)


def _with_scan(u, delta, a, b, c):
    def step(h, x):
        u, delta, b, c = x
        h = pb.ops.exp(delta[..., None] * a) * h + (delta * u)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    start = pb.ops.zeros((u.shape[0], *a.shape), u.dtype)
    _, y = pb.ops.scan(step, start, [x.transpose(1, 0, 2) for x in (u, delta, b, c)])
    return y.transpose(1, 0, 2)


def _in_a_loop(*inputs: torch.Tensor) -> torch.Tensor:
    """With `unbind`, since the gradient of each indexing would be as large as the whole."""
    u, delta, a, b, c = inputs
    h, ys = u.new_zeros(len(u), *a.shape), []
    for ut, dt, bt, ct in zip(*(x.unbind(1) for x in (u, delta, b, c)), strict=True):
        h = torch.exp(dt[..., None] * a) * h + (dt * ut)[..., None] * bt[:, None]
        ys.append((h * ct[:, None]).sum(-1))
    return torch.stack(ys, 1)
