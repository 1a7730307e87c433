"""Layers whose backward pass clips each example's gradient and adds noise, tensor by tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from pullback import ops
from pullback.compiler.frontends.torch import metadata
from pullback.compiler.training.noise import KEY_WORDS, fresh_key, with_noise
from pullback.compiler.training.privacy import require_number
from pullback.compiler.transforms.per_example import Examples, clipped_sums
from pullback.function import JitFunction
from pullback.ir import Composite, Tensor, placeholder
from pullback.ir.errors import ArgumentError, DTypeError
from pullback.ir.types import widened
from pullback.nn.convolution import Conv2d, Convolution, check_operands
from pullback.torch import half_precision
from pullback.torch.tf32 import WithoutTF32
from pullback.transforms import vjp


class _Private(torch.nn.Module):
    """With gᵢ from example i, a parameter gets Σ gᵢ·min(1, clip/‖gᵢ‖) + clip·std·N(0, I)."""

    clip: float
    std: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = {name: kwargs.pop(name, None) for name in ("clip", "std")}
        super().__init__(*args, **kwargs)
        for name, value in settings.items():
            if value is None:
                raise ArgumentError(
                    f"{type(self).__name__}: {name}: expected this keyword, got none. With "
                    "clip=math.inf and std=0, nothing is clipped or noised"
                )
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        what = f"{type(self).__name__}: {name}"
        if name == "clip":
            value = require_number(what, value, "a number above 0", lambda x: x > 0)
        elif name == "std":
            value = require_number(
                what, value, "a finite number, at least 0", lambda x: 0 <= x < math.inf
            )
        settings = {**vars(self), name: value}
        if settings.get("std") and settings.get("clip") == math.inf:
            raise ArgumentError(f"{what}: expected a finite clip to scale the noise, got inf")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, clip={self.clip}, std={self.std}"

    def _run(
        self, function: Callable[..., Any], input: torch.Tensor, *options: Any
    ) -> torch.Tensor:
        parameters: list[Any] = [self.weight, self.bias]
        if self.std and torch.is_grad_enabled():
            deviation = self.clip * self.std
            # A clipped sum that is rounded before its noise could move by more than the bound.
            wide = map(metadata.widened, parameters)
            parameters = [x if x is None else _Noisy.apply(x, deviation) for x in wide]
        result: torch.Tensor = function(input, *parameters, self.clip, options)
        return result


class PrivateConv2d(_Private, Conv2d):
    """`torch.nn.Conv2d`, plus the required keywords `clip` and `std`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        check_operands("PrivateConv2d", input, self.weight)
        input, padding = self._padded(input)
        conv2d = functools.partial(_conv2d, self.precision, self.tune)
        dtype = half_precision.product_dtype("conv2d", input, self.weight, self.bias)
        y = self._run(conv2d, input, self.stride, padding, self.dilation, self.groups)
        return y.to(dtype or y.dtype)


class PrivateLinear(_Private, torch.nn.Linear):
    """`torch.nn.Linear`, plus the required keywords `clip` and `std`. Examples lie on axis 0."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.ndim == 1:
            return self.forward(input.unsqueeze(0)).squeeze(0)
        dtype = half_precision.product_dtype("linear", input, self.weight, self.bias)
        return self._run(_linear, input).to(dtype or input.dtype)


class PrivateGroupNorm(_Private, torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`, plus the required keywords `clip` and `std`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._run(_group_norm, input, self.num_groups, self.eps).to(input.dtype)


def _clipping(layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`layer(input, weight, bias, *options)`, with clipped gradients for the weight and bias."""

    @Composite
    def clipped(input: Tensor, weight: Any, bias: Any, clip: float, options: Any) -> Tensor:
        return layer(input, weight, bias, *options)

    @clipped.backward
    def _(grad: Tensor, input: Tensor, weight: Any, bias: Any, clip: float, options: Any) -> Any:
        x, dy = (placeholder("example", (1, *y.shape[1:]), y.dtype) for y in (input, grad))
        examples = Examples(input.shape[0], {x.node: input[:, None], dy.node: grad[:, None]})
        dx, *others = vjp(lambda *tensors: layer(*tensors, *options), x, weight, bias)[1](dy)
        sums = [clipped_sums(examples, [g], clip)[0] for g in others if g is not None]
        return examples.stack(dx.node).reshape(input.shape), *sums

    def function(input: Tensor, weight: Any, bias: Any, clip: float, options: Any) -> Tensor:
        if weight is not None and widened(input.dtype) != widened(weight.dtype):
            raise DTypeError(f"expected an input of the weight's {weight.dtype}, got {input.type}")
        return (clipped if clip < math.inf else clipped.forward)(input, weight, bias, clip, options)

    return function


def _normalize(x: Tensor, weight: Any, bias: Any, groups: int, eps: float) -> Tensor:
    return ops.group_norm(x, groups, weight, bias, eps)


_BATCHED: Any = {"input": {0: "batch"}}
_conv2d = Convolution(_clipping(ops.conv), WithoutTF32)
_linear = JitFunction(_clipping(ops.linear), dynamic_axes=_BATCHED, options=WithoutTF32())
_group_norm = JitFunction(_clipping(_normalize), dynamic_axes=_BATCHED)


@JitFunction
def _with_noise(grad: Tensor, key: Tensor, deviation: float) -> Tensor:
    return with_noise([grad], key, 0, deviation)[0]


class _Noisy(torch.autograd.Function):
    """The identity. Its key is drawn in the backward pass, so that a second one gets another."""

    @staticmethod
    def forward(ctx: Any, parameter: torch.Tensor, deviation: float) -> torch.Tensor:
        ctx.deviation = deviation
        return parameter.view_as(parameter)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _with_noise(grad, _fresh_key(grad), ctx.deviation), None


@torch.library.custom_op(
    "pullback::fresh_key", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)
)
def _fresh_key(grad: torch.Tensor) -> torch.Tensor:
    """An operator, so that `torch.compile` draws at every run and not once."""
    return grad.new_tensor(fresh_key(), dtype=torch.int64)


_fresh_key.register_fake(lambda grad: grad.new_empty(KEY_WORDS, dtype=torch.int64))
