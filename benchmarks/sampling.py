"""grid_sample and deformable convolution: the forward pass and every gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchvision
from torch.nn import functional

import pullback as pb
from benchmarks.contest import Contest, Workload
from benchmarks.operators import operator_contest


@dataclass(frozen=True)
class Grid:
    batch: int
    channels: int
    side: int
    needs_input_gradient: bool = True

    def __call__(self, with_torch_compile: bool) -> Contest:
        torch.manual_seed(0)
        x = torch.randn(self.batch, self.channels, self.side, self.side)
        theta = torch.eye(2, 3) + 0.1 * torch.randn(self.batch, 2, 3)
        grid = functional.affine_grid(theta, list(x.shape), align_corners=False)
        pixels = (grid + 1) * self.side / 2 - 0.5 + 0.25 * torch.randn_like(grid)
        grid = (_off_the_kinks(pixels) + 0.5) * 2 / self.side - 1
        ours, theirs = (
            functools.partial(module.grid_sample, align_corners=False)
            for module in (pb.nn.functional, functional)
        )
        inputs = [x.requires_grad_(self.needs_input_gradient), grid.requires_grad_()]
        return operator_contest(ours, theirs, inputs, with_torch_compile, reformatted=[0])


@dataclass(frozen=True)
class Deformable:
    batch: int
    channels: int
    side: int
    groups: int = 1

    def __call__(self, with_torch_compile: bool) -> Contest:
        torch.manual_seed(0)
        batch, channels, places = self.batch, self.channels, (self.side, self.side)
        inputs = [
            torch.randn(batch, channels, *places),
            _off_the_kinks(torch.randn(batch, 18 * self.groups, *places)),
            torch.randn(channels, channels // self.groups, 3, 3),
            torch.randn(channels),
            torch.rand(batch, 9 * self.groups, *places),
        ]

        def padded(conv: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
            return lambda *tensors: conv(*tensors[:4], padding=1, mask=tensors[4])

        ours, theirs = padded(pb.nn.functional.deform_conv2d), padded(torchvision.ops.deform_conv2d)
        inputs = [x.requires_grad_() for x in inputs]
        return operator_contest(ours, theirs, inputs, with_torch_compile, reformatted=[0])


def _off_the_kinks(pixels: torch.Tensor) -> torch.Tensor:
    """The slope jumps at whole numbers, where rounding would decide a comparison of gradients."""
    return pixels.floor() + (pixels - pixels.floor()).clamp(0.001, 0.999)


WORKLOADS = [
    Workload("grid.features", Grid(8, 32, 128)),
    Workload("grid.image", Grid(16, 3, 256)),
    Workload("grid.grid_only", Grid(16, 3, 256, needs_input_gradient=False)),
    Workload("deform.56", Deformable(4, 64, 56)),
    Workload("deform.groups", Deformable(2, 256, 28, groups=4)),
    Workload("odd.grid.single", Grid(1, 19, 151)),
    Workload("odd.grid.grey", Grid(63, 1, 29)),
    Workload("odd.deform.single", Deformable(1, 27, 41)),
]
