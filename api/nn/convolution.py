"""torch's 2-D convolution, as a function and as a layer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, get_args

import torch

from pullback import ops
from pullback.backends.runtime import strides
from pullback.compiler.jit.dispatcher import Dispatcher, Layouts
from pullback.function import JitFunction
from pullback.ir import Tensor
from pullback.ir.errors import DTypeError, ShapeError
from pullback.ir.stage import Options, Precision
from pullback.ops.sliding import Padding, PerAxis
from pullback.torch import half_precision


def conv2d(
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    precision: Precision = "fast",
    tune: bool = False,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d`. Compiled once for each geometry, whatever the batch size.

    `precision` and `tune` are as in `pullback.compile`.
    """
    check_operands("conv2d", input, weight)
    dtype = half_precision.product_dtype("conv2d", input, weight, bias)
    if dtype is not None and input.is_cuda:  # Tensor cores take nothing wider.
        input, weight = input.to(dtype), weight.to(dtype)
        bias = bias if bias is None else bias.to(dtype)
    y = _convolution(precision, tune, input, weight, bias, stride, padding, dilation, groups)
    return y if dtype is None else y.to(dtype)


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with the same constructor, initialisation and state dict."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        precision: Precision = "fast",
        tune: bool = False,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        options = Options(precision, tune)
        self.precision, self.tune = options.precision, options.tune

    def _conv_forward(
        self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        input, padding = self._padded(input)
        geometry = self.stride, padding, self.dilation, self.groups
        return conv2d(input, weight, bias, *geometry, precision=self.precision, tune=self.tune)

    def _padded(self, input: torch.Tensor) -> tuple[torch.Tensor, Padding]:
        """The input, and the zeros that are still to be put around it."""
        if self.padding_mode == "zeros":
            return input, self.padding
        widths = self._reversed_padding_repeated_twice
        return torch.nn.functional.pad(input, widths, mode=self.padding_mode), 0


def check_operands(user: str, input: object, weight: object) -> None:
    """The checks that `ops.conv`, which takes any rank and any kind of tensor, does not make."""
    if not isinstance(input, torch.Tensor) or not isinstance(weight, torch.Tensor):
        raise DTypeError(
            f"{user}: expected torch tensors, got {type(input).__name__} and "
            f"{type(weight).__name__}; for other tensors use pullback.ops.conv2d"
        )
    if input.ndim not in (3, 4) or weight.ndim != 4:
        raise ShapeError(
            f"{user}: expected an input [N, C, H, W] or [C, H, W] and a weight "
            f"[O, C / groups, KH, KW], got {list(input.shape)} and {list(weight.shape)}"
        )


class Convolution:
    """`function(input, weight, bias, …)` on one image or a batch, under each choice of options."""

    def __init__(self, function: Callable[..., Tensor], options: type[Options] = Options) -> None:
        # All are made now, since Dynamo cannot follow the making of one.
        self._functions = {
            choice: _ImageFunction(function, None, {"input": {0: "batch"}}, options(*choice))
            for choice in itertools.product(get_args(Precision), (False, True))
        }

    def __call__(
        self, precision: Precision, tune: bool, input: torch.Tensor, *rest: Any
    ) -> torch.Tensor:
        if (precision, tune) not in self._functions:
            Options(precision, tune)  # raises
        function = self._functions[precision, tune]
        y: torch.Tensor = function(input[None] if input.ndim == 3 else input, *rest)
        return y[0] if input.ndim == 3 else y


class _ImageFunction(JitFunction):
    def result_layouts(self, dispatcher: Dispatcher, inputs: Sequence[torch.Tensor]) -> Layouts:
        """As in torch, either operand being channels-last makes the result so."""
        if _looks_channels_last(inputs[0]) or _looks_channels_last(inputs[1]):
            return (strides.channels_last(4),)
        return dispatcher.row_major_outputs


def _looks_channels_last(x: torch.Tensor) -> bool:
    """Whether the strides grow in the order C, W, H, N, dense or not. A tie means row-major."""
    shape, steps = x.shape, x.stride()
    reach = 0
    for axis in (1, 3, 2):
        if steps[axis] < reach or shape[axis] == 0:
            return False
        reach = steps[axis] * shape[axis]
    return 0 < steps[1] < reach <= steps[0]


def _convolve(input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    return ops.conv(input, weight, bias, *geometry)


_convolution = Convolution(_convolve)
