"""One convolution with a bias: the forward pass and every gradient, through autograd."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

import pullback as pb
from benchmarks.contest import Contest, Workload

FORMATS = {"": torch.contiguous_format, ", channels-last": torch.channels_last}
# Of the largest value in a result.
TOLERANCE = 1e-4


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
        side = (self.side - 1) // self.stride + 1
        x = torch.randn(self.batch, self.channels, self.side, self.side)
        weight = torch.randn(self.filters, self.channels // self.groups, self.taps, self.taps)
        bias = torch.randn(self.filters)
        grad = torch.randn(self.batch, self.filters, side, side)

        def contestant(
            conv: Callable[..., torch.Tensor],
            memory: torch.memory_format,
            dtype: torch.dtype = torch.float32,
        ) -> Callable[[], list[torch.Tensor]]:
            *inputs, dy = (t.to(dtype, memory_format=memory, copy=True) for t in (x, weight, grad))
            inputs.append(bias.to(dtype, copy=True))
            wanted = [t.requires_grad_() for t in inputs[not self.needs_input_gradient :]]

            def run() -> list[torch.Tensor]:
                y = conv(*inputs, self.stride, self.taps // 2, 1, self.groups)
                return [y.detach(), *torch.autograd.grad(y, wanted, dy)]

            return run

        rivals: dict[str, Callable[..., torch.Tensor]] = {"eager": torch.conv2d}
        if with_torch_compile:
            torch.compiler.reset()
            rivals["torch.compile"] = torch.compile(torch.conv2d, dynamic=False)
        ours, peers = (
            {n + label: contestant(f, m) for n, f in side.items() for label, m in FORMATS.items()}
            for side in ({"pullback": pb.nn.functional.conv2d}, rivals)
        )
        exact = contestant(torch.conv2d, torch.contiguous_format, torch.float64)()
        for name, run in (ours | peers).items():
            for got, expected in zip(run(), exact, strict=True):
                error = float((got - expected).abs().max() / expected.abs().max())
                if not error <= TOLERANCE:
                    raise AssertionError(f"{name} is off by {error:.1e} of the largest value")
        products = 2 + self.needs_input_gradient
        return Contest(ours, peers, 2 * products * grad.numel() * weight[0].numel())


WORKLOADS = [
    Workload("conv.56", Geometry(32, 64, 64, 56)),
    Workload("conv.14", Geometry(32, 256, 256, 14)),
    Workload("conv.stride2", Geometry(32, 64, 128, 56, stride=2)),
    Workload("conv.1x1", Geometry(32, 256, 64, 56, taps=1)),
    Workload("conv.stem", Geometry(16, 3, 64, 224, 7, 2, needs_input_gradient=False)),
    Workload("conv.grouped", Geometry(16, 128, 128, 56, groups=32)),
    Workload("conv.depthwise", Geometry(16, 144, 144, 56, groups=144)),
]
