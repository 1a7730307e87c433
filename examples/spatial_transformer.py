"""A spatial transformer learns to straighten rotated digits.

    python examples/spatial_transformer.py

The model is plain torch. It is never told an angle: it predicts one, resamples the image, and is
judged by how close that comes to the upright digit. The gradient reaches it through the sampler.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import pullback as pb

SIDE = 24
LARGEST_ANGLE = math.radians(60)


def rotated(images, angles):
    cos, sin, zero = angles.cos(), angles.sin(), torch.zeros_like(angles)
    theta = torch.stack([cos, -sin, zero, sin, cos, zero], 1).view(-1, 2, 3)
    grid = F.affine_grid(theta, images.shape, align_corners=False)
    return F.grid_sample(images, grid, align_corners=False)


class Straightener(nn.Module):
    def __init__(self):
        super().__init__()
        self.angle = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * (SIDE // 4) ** 2, 64), nn.ReLU(), nn.Linear(64, 1)),
        )

    def forward(self, images):
        return rotated(images, self.angle(images)[:, 0])


def digits():
    images = torch.tensor(load_digits().images[:, None] / 16, dtype=torch.float32)
    return F.pad(F.interpolate(images, SIDE - 6, mode="bilinear"), [3] * 4)


def tilted(upright):
    angles = (2 * torch.rand(len(upright)) - 1) * LARGEST_ANGLE
    return rotated(upright, angles), angles


def draw(path, rows):
    figure = Figure(figsize=(9, 1.7), layout="constrained")
    for panel, (label, images) in zip(figure.subplots(len(rows)), rows.items(), strict=True):
        panel.imshow(torch.cat(list(images[:12, 0]), 1).numpy(), cmap="gray_r")
        panel.set(ylabel=label, xticks=[], yticks=[])
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--output", default="straightened.png")
    options = parser.parse_args()

    torch.manual_seed(0)
    test, train = digits().split([300, 1497])
    model = Straightener()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    step = pb.train_step(model, F.mse_loss, optimizer, (train[:64], train[:64]))
    for _ in range(options.epochs):
        for upright in train[torch.randperm(len(train))].split(64):
            step(tilted(upright)[0], upright)

    with torch.no_grad():
        before, angles = tilted(test)
        left = angles + model.angle(before)[:, 0]
        draw(options.output, {"before": before, "after": model(before)})
    tilts = (math.degrees(x.abs().mean()) for x in (angles, left))
    print("Mean tilt of held-out digits: {:.1f}° before, {:.1f}° after".format(*tilts))
    print(f"Saved {options.output}")


if __name__ == "__main__":
    main()
