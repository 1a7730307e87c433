"""One convolution with a bias: the forward pass and every gradient, through autograd."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch

import pullback as pb
from benchmarks.contest import Contest, Workload
from benchmarks.operators import operator_contest


@dataclass(frozen=True)
class Geometry:
    batch: int
    channels: int
    filters: int
    side: int
    taps: int = 3
    stride: int = 1
    groups: int = 1
    needs_input_gradient: bool = True

    def __call__(self, with_torch_compile: bool) -> Contest:
        torch.manual_seed(0)
        x = torch.randn(self.batch, self.channels, self.side, self.side)
        weight = torch.randn(self.filters, self.channels // self.groups, self.taps, self.taps)
        bias = torch.randn(self.filters, requires_grad=True)
        inputs = [x.requires_grad_(self.needs_input_gradient), weight.requires_grad_(), bias]
        options = {"stride": self.stride, "padding": self.taps // 2, "groups": self.groups}
        ours, theirs = (
            functools.partial(conv, **options) for conv in (pb.nn.functional.conv2d, torch.conv2d)
        )
        return operator_contest(ours, theirs, inputs, with_torch_compile, reformatted=[0, 1])


WORKLOADS = [
    Workload("conv.56", Geometry(32, 64, 64, 56)),
    Workload("conv.14", Geometry(32, 256, 256, 14)),
    Workload("conv.stride2", Geometry(32, 64, 128, 56, stride=2)),
    Workload("conv.1x1", Geometry(32, 256, 64, 56, taps=1)),
    Workload("conv.stem", Geometry(16, 3, 64, 224, 7, 2, needs_input_gradient=False)),
    Workload("conv.grouped", Geometry(16, 128, 128, 56, groups=32)),
    Workload("conv.depthwise", Geometry(16, 144, 144, 56, groups=144)),
    Workload("odd.conv", Geometry(7, 37, 53, 45)),
    Workload("odd.conv.single", Geometry(1, 96, 80, 33)),
    Workload("odd.conv.5x5", Geometry(5, 24, 40, 61, taps=5, stride=2)),
]
