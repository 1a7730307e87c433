"""grid_sample and deformable convolution: the forward pass and every gradient."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from random import Random

import torch
import torchvision
from torch.nn import functional

import pullback as pb
from benchmarks.contest import near
from benchmarks.operators import Operation, Operator


@dataclass(frozen=True)
class Grid(Operation):
    batch: int
    channels: int
    image: tuple[int, int]
    needs_input_gradient: bool = True

    def __str__(self) -> str:
        shape = "×".join(map(str, (self.batch, self.channels, *self.image)))
        return shape if self.needs_input_gradient else f"{shape}, no input gradient"

    @property
    def size(self) -> float:
        return self.batch * self.channels * math.prod(self.image)

    def varied(self, random: Random) -> Grid:
        batch, channels, *image = (
            near(random, length) for length in (self.batch, self.channels, *self.image)
        )
        return replace(self, batch=batch, channels=channels, image=tuple(image))

    def inputs(self) -> list[torch.Tensor]:
        x = torch.randn(self.batch, self.channels, *self.image)
        theta = torch.eye(2, 3) + 0.1 * torch.randn(self.batch, 2, 3)
        grid = functional.affine_grid(theta, list(x.shape), align_corners=False)
        lengths = torch.tensor(self.image[::-1])  # A grid has x before y.
        pixels = (grid + 1) * lengths / 2 - 0.5 + 0.25 * torch.randn_like(grid)
        grid = (off_the_kinks(pixels) + 0.5) * 2 / lengths - 1
        return [x.requires_grad_(self.needs_input_gradient), grid.requires_grad_()]

    def operators(self) -> tuple[Operator, Operator]:
        return tuple(
            functools.partial(module.grid_sample, align_corners=False)
            for module in (pb.nn.functional, functional)
        )


@dataclass(frozen=True)
class Deformable(Operation):
    """3×3 with a mask, and with as many filters as channels."""

    batch: int
    channels: int
    image: tuple[int, int]
    groups: int = 1

    def __str__(self) -> str:
        shape = "×".join(map(str, (self.batch, self.channels, *self.image)))
        return shape if self.groups == 1 else f"{shape}, {self.groups} groups"

    @property
    def size(self) -> float:
        return self.batch * self.channels**2 * math.prod(self.image) / self.groups

    def varied(self, random: Random) -> Deformable:
        groups = near(random, self.groups)
        channels = groups * near(random, self.channels // self.groups)
        image = tuple(near(random, length) for length in self.image)
        return Deformable(near(random, self.batch), channels, image, groups)

    def inputs(self) -> list[torch.Tensor]:
        inputs = [
            torch.randn(self.batch, self.channels, *self.image),
            off_the_kinks(torch.randn(self.batch, 18 * self.groups, *self.image)),
            torch.randn(self.channels, self.channels // self.groups, 3, 3),
            torch.randn(self.channels),
            torch.rand(self.batch, 9 * self.groups, *self.image),
        ]
        return [x.requires_grad_() for x in inputs]

    def operators(self) -> tuple[Operator, Operator]:
        def padded(conv: Operator) -> Operator:
            return lambda *tensors: conv(*tensors[:4], padding=1, mask=tensors[4])

        return padded(pb.nn.functional.deform_conv2d), padded(torchvision.ops.deform_conv2d)


def off_the_kinks(pixels: torch.Tensor) -> torch.Tensor:
    """The slope jumps at whole numbers, where rounding would decide a comparison of gradients."""
    return pixels.floor() + (pixels - pixels.floor()).clamp(0.001, 0.999)
