"""Milliseconds for a training step on `cpu`, on `onednn` and in eager torch, which take turns."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import pullback as pb


def perceptron(*widths: int) -> nn.Module:
    layers = (x for i, n in enumerate(widths[1:]) for x in (nn.ReLU(), nn.Linear(widths[i], n)))
    return nn.Sequential(*list(layers)[1:])


def stepper(model: nn.Module, target: str, x: Tensor, y: Tensor) -> Callable[[], object]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    if target != "eager":
        step = pb.train_step(model, cross_entropy, optimizer, (x, y), target=target)
        return lambda: step(x, y)

    def eager() -> None:
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()

    return eager


def medians(steps: dict[str, Callable[[], object]], seconds: float = 5) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in steps}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    return {name: round(1e3 * statistics.median(spent), 3) for name, spent in times.items()}


def main() -> None:
    for name, model, shape in [
        ("MLP 64-64-10", perceptron(64, 64, 10), (32, 64)),
        ("MLP 784-1024-1024-10", perceptron(784, 1024, 1024, 10), (256, 784)),
        ("ResNet-18", torchvision.models.resnet18(num_classes=10), (16, 3, 64, 64)),
    ]:
        x, y = torch.randn(shape), torch.randint(10, shape[:1])
        steps = {t: stepper(copy.deepcopy(model), t, x, y) for t in ("cpu", "onednn", "eager")}
        print(name, list(shape), medians(steps))


if __name__ == "__main__":
    main()
