"""Whole training steps: forward, cross-entropy, backward, and SGD with momentum or AdamW."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random
from typing import Self

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

import pullback as pb
from benchmarks.contest import Contest, Peers, Run, Work, formats, near, wrong
from benchmarks.networks import Network

# A contestant's first gradient may be this many times further from the float64 one than eager
# float32's is, in relative L2 norm, and may always be as far as the floor.
ERROR_MULTIPLE = 5
ERROR_FLOOR = 1e-4

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Training:
    network: Network
    batch: int

    def __str__(self) -> str:
        return f"{self.batch}×{self.network}"

    @property
    def size(self) -> float:
        return self.batch * self.network.size

    def varied(self, random: Random) -> Self:
        return replace(self, network=self.network.varied(random), batch=near(random, self.batch))

    def parts(self) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
        """The model, its input and the target. They are the same in every process."""
        torch.manual_seed(0)
        return self.network.model(), *self.network.examples(self.batch)

    @property
    def loss(self) -> Loss:
        return cross_entropy

    def optimizer(self, model: nn.Module) -> Optimizer:
        return sgd(model)

    def work(self, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Work:
        return work_of_a_step(model, x, y)

    def contest(self, peers: Peers) -> Contest:
        original, x, y = self.parts()
        optimizers: dict[str, Optimizer] = {}

        def entrants(name: str, trainer: Trainer) -> dict[str, Run]:
            runs = {}
            for label, memory in formats(peers, x).items():
                model = copy.deepcopy(original).to(memory_format=memory)
                optimizer = optimizers[name + label] = self.optimizer(model)
                runs[name + label] = trainer(
                    model, optimizer, x.contiguous(memory_format=memory), y, self.loss
                )
            return runs

        ours, eager = entrants("pullback", with_pullback), entrants("eager", _eager)
        rivals = {} if peers is Peers.NONE else dict(eager)
        if peers is Peers.ALL:
            torch.compiler.reset()
            rivals |= entrants("torch.compile", with_inductor)

        def compare() -> None:
            optimizer = self.optimizer(wide := copy.deepcopy(original).double())
            wide_x = x.double() if x.is_floating_point() else x
            oracle = _eager(wide, optimizer, wide_x, y, self.loss)
            exact = _first_gradient(oracle, optimizer)
            errors = {
                name: float((_first_gradient(run, optimizers[name]) - exact).norm() / exact.norm())
                for name, run in (ours | eager | rivals).items()
            }
            usual = max(errors[name] for name in eager)
            for name, error in errors.items():
                if not error <= max(ERROR_MULTIPLE * usual, ERROR_FLOOR):
                    raise wrong(name, f"{error:.1e} in its gradient; all: {errors}")

        return Contest(ours, rivals, compare, self.work(original, x, y))


class LanguageModel(Training):
    """With AdamW. Its network returns the loss."""

    @property
    def loss(self) -> Loss:
        return own_loss

    def optimizer(self, model: nn.Module) -> Optimizer:
        return torch.optim.AdamW(model.parameters(), 1e-4)

    def work(self, model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Work:
        """Weights and both moments are read and written."""
        traffic = 6 * sum(weight.nbytes for weight in model.parameters())
        return Work(lambda: model(x).backward(), traffic)


def own_loss(loss: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    return loss


def sgd(model: nn.Module, **options: bool) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, **options)


def work_of_a_step(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Work:
    """Weights and momentum are read and written."""
    traffic = x.nbytes + 4 * sum(weight.nbytes for weight in model.parameters())
    return Work(lambda: cross_entropy(model(x), y).backward(), traffic)


def _first_gradient(run: Run, optimizer: Optimizer) -> torch.Tensor:
    """After one step, the momentum or the first moment is a fixed multiple of the gradient."""
    run()
    key = "momentum_buffer" if isinstance(optimizer, torch.optim.SGD) else "exp_avg"
    states = (optimizer.state[p] for p in optimizer.param_groups[0]["params"])
    return torch.cat([state[key].flatten() for state in states]).double()


Trainer = Callable[..., Run]
"""Makes a step, which returns the loss. It takes the arguments of `with_pullback`."""


def with_pullback(
    model: nn.Module,
    optimizer: Optimizer,
    x: torch.Tensor,
    y: torch.Tensor,
    loss: Loss = cross_entropy,
) -> Run:
    step = pb.train_step(model, loss, optimizer, (x, y), target=x.device.type)
    return lambda: step(x, y)


def _eager(
    model: nn.Module, optimizer: Optimizer, x: torch.Tensor, y: torch.Tensor, loss: Loss
) -> Run:
    return in_a_loop(lambda: loss(model(x), y), optimizer)


def with_inductor(
    model: nn.Module,
    optimizer: Optimizer,
    x: torch.Tensor,
    y: torch.Tensor,
    loss: Loss = cross_entropy,
) -> Run:
    compiled = torch.compile(lambda x, y: loss(model(x), y), dynamic=False)
    return in_a_loop(lambda: compiled(x, y), optimizer)


def in_a_loop(loss: Callable[[], torch.Tensor], optimizer: Optimizer) -> Run:
    # torch's fastest update on a CPU, and not its default.
    optimizer.param_groups[0]["fused"] = True

    def run() -> torch.Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value.detach()

    return run
