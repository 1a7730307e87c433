"""Whole training steps: forward, cross-entropy, backward, and SGD with momentum."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from torch import nn
from torch.nn.functional import cross_entropy

import pullback as pb
from benchmarks.contest import Contest, Run, Work, Workload, wrong

# A contestant's first gradient may be this many times further from the float64 one than eager
# float32's is, in relative L2 norm, and may always be as far as the floor.
ERROR_MULTIPLE = 5
ERROR_FLOOR = 1e-4


@dataclass(frozen=True)
class Training:
    model: Callable[[], nn.Module]
    inputs: Callable[[], torch.Tensor]
    classes: int

    def parts(self) -> tuple[nn.Module, torch.optim.SGD, tuple[torch.Tensor, torch.Tensor]]:
        torch.manual_seed(0)
        model, x = self.model(), self.inputs()
        return model, sgd(model), (x, torch.randint(self.classes, x.shape[:1]))

    def __call__(self, with_torch_compile: bool) -> Contest:
        original, _, (x, y) = self.parts()
        formats = {"": torch.contiguous_format}
        if x.ndim == 4:
            formats[", channels-last"] = torch.channels_last
        optimizers: dict[str, torch.optim.SGD] = {}

        def contestant(name: str, kind: Trainer, model: nn.Module, x: torch.Tensor) -> Run:
            optimizers[name] = sgd(model)
            return kind(model, optimizers[name], x, y)

        def entrants(kinds: dict[str, Trainer]) -> dict[str, Run]:
            return {
                name + label: contestant(
                    name + label,
                    kind,
                    copy.deepcopy(original).to(memory_format=memory),
                    x.contiguous(memory_format=memory),
                )
                for (name, kind), (label, memory) in itertools.product(
                    kinds.items(), formats.items()
                )
            }

        torch.compiler.reset()
        rivals = {"eager": _eager} | ({"torch.compile": _inductor} if with_torch_compile else {})
        ours, peers = entrants({"pullback": _pullback}), entrants(rivals)

        def compare() -> None:
            wide = x.double() if x.is_floating_point() else x
            oracle = contestant("exact", _eager, copy.deepcopy(original).double(), wide)
            exact = _first_gradient(oracle, optimizers["exact"])
            errors = {
                name: float((_first_gradient(run, optimizers[name]) - exact).norm() / exact.norm())
                for name, run in (ours | peers).items()
            }
            usual = max(error for name, error in errors.items() if name.startswith("eager"))
            for name, error in errors.items():
                if not error <= max(ERROR_MULTIPLE * usual, ERROR_FLOOR):
                    raise wrong(name, f"{error:.1e} in its gradient; all: {errors}")

        return Contest(ours, peers, compare, work_of_a_step(original, x, y))


def sgd(model: nn.Module, **options: bool) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, **options)


def work_of_a_step(model: nn.Module, x: torch.Tensor, y: torch.Tensor) -> Work:
    """Weights and momentum are read and written."""
    traffic = x.nbytes + 4 * sum(weight.nbytes for weight in model.parameters())
    return Work(lambda: cross_entropy(model(x), y).backward(), traffic)


def _first_gradient(run: Run, optimizer: torch.optim.SGD) -> torch.Tensor:
    """After one step, the momentum is the gradient."""
    run()
    states = (optimizer.state[p] for p in optimizer.param_groups[0]["params"])
    return torch.cat([state["momentum_buffer"].flatten() for state in states]).double()


Trainer = Callable[[nn.Module, torch.optim.SGD, torch.Tensor, torch.Tensor], Run]


def _pullback(
    model: nn.Module, optimizer: torch.optim.SGD, x: torch.Tensor, y: torch.Tensor
) -> Run:
    step = pb.train_step(model, cross_entropy, optimizer, (x, y), target=x.device.type)
    return lambda: step(x, y)


def _eager(model: nn.Module, optimizer: torch.optim.SGD, x: torch.Tensor, y: torch.Tensor) -> Run:
    return _loop(lambda: cross_entropy(model(x), y), optimizer)


def _inductor(
    model: nn.Module, optimizer: torch.optim.SGD, x: torch.Tensor, y: torch.Tensor
) -> Run:
    loss = torch.compile(lambda x, y: cross_entropy(model(x), y), dynamic=False)
    return _loop(lambda: loss(x, y), optimizer)


def _loop(loss: Callable[[], torch.Tensor], optimizer: torch.optim.SGD) -> Run:
    # torch's fastest SGD on a CPU, and not its default.
    optimizer.param_groups[0]["fused"] = True

    def run() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return run


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def cnn() -> nn.Module:
    blocks = [
        nn.Sequential(
            nn.Conv2d(narrow, wide, 3, padding=1), nn.GroupNorm(8, wide), nn.ReLU(), nn.AvgPool2d(2)
        )
        for narrow, wide in itertools.pairwise([3, 32, 64, 128, 128])
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(128 * 2 * 2, 10))


def mobilenet_v2() -> nn.Module:
    # Without dropout, so that all contestants compute the same gradient.
    return torchvision.models.mobilenet_v2(dropout=0.0)


class Encoder(nn.Module):
    def __init__(self, depth: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(8192, 256)
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(256, 4, 1024, 0.0, "gelu", batch_first=True)
                for _ in range(depth)
            )
        )
        self.head = nn.Linear(256, 10)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.embedding(tokens)).mean(1))


def _images(*shape: int) -> Callable[[], torch.Tensor]:
    return lambda: torch.randn(shape)


WORKLOADS = [
    Workload("step.mlp", Training(mlp, _images(64, 784), 10)),
    Workload("step.cnn", Training(cnn, _images(128, 3, 32, 32), 10)),
    Workload(
        "step.resnet18", Training(torchvision.models.resnet18, _images(16, 3, 128, 128), 1000)
    ),
    Workload("step.mobilenet_v2", Training(mobilenet_v2, _images(16, 3, 128, 128), 1000)),
    Workload("step.encoder", Training(Encoder, lambda: torch.randint(8192, (16, 128)), 10)),
    Workload("odd.step.single", Training(Encoder, lambda: torch.randint(8192, (1, 97)), 10)),
]
