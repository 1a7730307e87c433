"""torch's `grid_sample` and `affine_grid`, and torchvision's deformable convolution."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from pullback import ops
from pullback.compiler.frontends.torch import metadata
from pullback.compiler.transforms.narrow_products import with_narrow_products
from pullback.function import JitFunction
from pullback.ir import Tensor, types
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError
from pullback.ops.sliding import PerAxis, per_axis
from pullback.torch import half_precision


def grid_sample(
    input: torch.Tensor,
    grid: torch.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> torch.Tensor:
    """`torch.nn.functional.grid_sample`. Compiled once for each geometry, whatever the batch."""
    _require_batch("grid_sample", input=input, grid=grid)
    if half_precision.are_among([input, grid]) and torch.is_autocast_enabled(input.device.type):
        input, grid = map(metadata.widened, [input, grid])
    result: torch.Tensor = _grid_sample(input, grid, mode, padding_mode, bool(align_corners))
    return result


def affine_grid(
    theta: torch.Tensor, size: Sequence[int], align_corners: bool | None = None
) -> torch.Tensor:
    """`torch.nn.functional.affine_grid`."""
    _require_batch("affine_grid", theta=theta)
    if len(size) < 2 or size[0] != theta.shape[0]:
        raise ShapeError(
            f"affine_grid: expected a size ({theta.shape[0]}, C, *lengths) for a theta of shape "
            f"{list(theta.shape)}, got {list(size)}"
        )
    result: torch.Tensor = _affine_grid(theta, tuple(size[1:]), bool(align_corners))
    return result


def deform_conv2d(
    input: torch.Tensor,
    offset: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: PerAxis = (1, 1),
    padding: PerAxis = (0, 0),
    dilation: PerAxis = (1, 1),
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """`torchvision.ops.deform_conv2d`, with derivatives of any order."""
    masks = {} if mask is None else {"mask": mask}
    _require_batch("deform_conv2d", input=input, offset=offset, **masks)
    geometry = stride, padding, dilation
    result: torch.Tensor = _deform(input, offset, weight, bias, geometry, mask, input.is_cuda)
    return result.to(input.dtype)


class DeformConv2d(nn.Module):
    """`torchvision.ops.DeformConv2d`, with the same constructor, initialisation and state dict."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: PerAxis,
        stride: PerAxis = 1,
        padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ArgumentError(
                f"DeformConv2d: expected groups to divide both in_channels={in_channels} and "
                f"out_channels={out_channels}, got {groups}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis("DeformConv2d", "kernel_size", kernel_size, 2)
        self.stride = per_axis("DeformConv2d", "stride", stride, 2)
        self.padding = per_axis("DeformConv2d", "padding", padding, 2, least=0)
        self.dilation = per_axis("DeformConv2d", "dilation", dilation, 2)
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = nn.Parameter(torch.empty(shape))
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Uniform within ±1/√fan-in."""
        bound = 1 / math.sqrt(math.prod(self.weight.shape[1:]))
        for parameter in self.parameters(recurse=False):
            nn.init.uniform_(parameter, -bound, bound)

    def forward(
        self, input: torch.Tensor, offset: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        geometry = self.stride, self.padding, self.dilation
        return deform_conv2d(input, offset, self.weight, self.bias, *geometry, mask)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups"
        options = ", ".join(f"{name}={getattr(self, name)}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {options}, bias={self.bias is not None}"


def _require_batch(user: str, **tensors: torch.Tensor) -> None:
    """The traced operators see only a named batch size, and so cannot report the numbers."""
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise DTypeError(
                f"{user}: expected {name} to be a torch tensor, got {type(x).__name__}; "
                f"for other tensors use pullback.ops.{user}"
            )
        first = next(iter(tensors.values()))
        if not x.ndim or x.shape[0] != first.shape[0]:
            batch = first.shape[0] if first.ndim else "N"
            raise ShapeError(f"{user}: expected {name} of shape [{batch}, …], got {list(x.shape)}")


def _grid_of(theta: Tensor, size: tuple[int, ...], align_corners: bool) -> Tensor:
    return ops.affine_grid(theta, (theta.shape[0], *size), align_corners)


def _deformed(
    x: Tensor, offset: Tensor, weight: Tensor, bias: Any, geometry: Any, mask: Any, is_on_gpu: bool
) -> Any:
    arguments: Any = x, offset, weight, bias, *geometry, mask
    if is_on_gpu and types.is_half(x.dtype):  # Tensor cores take nothing wider.
        return with_narrow_products(ops.deform_conv2d, arguments, x.dtype)
    return ops.deform_conv2d(*arguments)


def _batched(function: Any, *arguments: str) -> JitFunction:
    return JitFunction(function, dynamic_axes={name: {0: "batch"} for name in arguments})


_grid_sample = _batched(ops.grid_sample, "x", "grid")
_affine_grid = _batched(_grid_of, "theta")
_deform = _batched(_deformed, "x", "offset", "mask")
