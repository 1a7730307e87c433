"""Write a C library that trains a small CNN to read handwritten digits, and the data for it.

python export.py build [cpu:aarch64]
"""

import sys
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

import pullback as pb

BATCH = 32


def network() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(256, 10)
    )
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16).float().view(-1, 1, 8, 8), torch.tensor(labels)


def main(folder: str, target: str = "cpu") -> None:
    (model, optimizer), (x, y) = network(), digits()
    example = x[:BATCH], y[:BATCH]
    step = pb.train_step(model, nn.functional.cross_entropy, optimizer, example, target=target)
    step.emit_c(folder, "digits")
    Path(folder, "digits.data").write_bytes(x.numpy().tobytes() + y.numpy().tobytes())


if __name__ == "__main__":
    main(*sys.argv[1:])
