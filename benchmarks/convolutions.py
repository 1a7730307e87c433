"""One convolution with a bias: the forward pass and every gradient, through autograd."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from random import Random

import torch

import pullback as pb
from benchmarks.contest import near
from benchmarks.operators import Operation, Operator


@dataclass(frozen=True)
class Convolution(Operation):
    batch: int
    channels: int
    filters: int
    image: tuple[int, int]
    taps: int = 3
    stride: int = 1
    groups: int = 1
    needs_input_gradient: bool = True

    REFORMATTED = (0, 1)

    def __str__(self) -> str:
        height, width = self.image
        parts = [f"{self.batch}×{self.channels}×{height}×{width} → {self.filters}"]
        parts.append(f"{self.taps}×{self.taps}")
        if self.stride > 1:
            parts.append(f"stride {self.stride}")
        if self.groups > 1:
            parts.append(f"{self.groups} groups")
        if not self.needs_input_gradient:
            parts.append("no input gradient")
        return ", ".join(parts)

    @property
    def size(self) -> float:
        return self.batch * self.channels * self.filters * math.prod(self.image) / self.groups

    def varied(self, random: Random) -> Convolution:
        groups = near(random, self.groups)
        return replace(
            self,
            batch=near(random, self.batch),
            channels=groups * near(random, self.channels // self.groups),
            filters=groups * near(random, self.filters // self.groups),
            image=tuple(near(random, length) for length in self.image),
            groups=groups,
        )

    def inputs(self) -> list[torch.Tensor]:
        x = torch.randn(self.batch, self.channels, *self.image)
        weight = torch.randn(self.filters, self.channels // self.groups, self.taps, self.taps)
        bias = torch.randn(self.filters, requires_grad=True)
        return [x.requires_grad_(self.needs_input_gradient), weight.requires_grad_(), bias]

    def operators(self) -> tuple[Operator, Operator]:
        options = {"stride": self.stride, "padding": self.taps // 2, "groups": self.groups}
        return tuple(
            functools.partial(conv, **options) for conv in (pb.nn.functional.conv2d, torch.conv2d)
        )
