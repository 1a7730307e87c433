"""Convolution, pooling and normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback import ops
from pullback.compiler.torch.rules.table import Mutation, require_one_dtype, rule
from pullback.ir import Tensor, TensorType, sizes
from pullback.ir.errors import UnsupportedError
from pullback.ops.normalization import batch_axes


@rule("linear")
def _linear(out: TensorType, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_one_dtype("linear", x, weight, bias)
    return ops.linear(x, weight, bias)


@rule("_weight_norm_interface")
def _weight_norm(outs: Sequence[TensorType], v: Tensor, g: Tensor, axis: int) -> list[Tensor]:
    others = [a for a in range(v.ndim) if a != axis]
    norm = ops.sqrt((v * v).sum(others, keepdims=True)).reshape(g.shape)
    return [v * (g / norm), ops.stop_gradient(norm)]


@rule("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding")
def _conv(out: TensorType, *arguments: Any) -> Tensor:
    return ops.conv(*arguments)


@rule("conv_transpose1d conv_transpose2d.input conv_transpose3d.input")
def _conv_transpose(out: TensorType, *arguments: Any) -> Tensor:
    return ops.conv_transpose(*arguments)


def _pooling(rank: int) -> None:
    def kernel(size: Sequence[int]) -> list[int]:
        return list(size) * (rank // len(size))

    @rule(f"max_pool{rank}d")
    def _(out: TensorType, x: Tensor, size: list[int], stride: list[int], *rest: Any) -> Tensor:
        return ops.max_pool(x, kernel(size), stride or None, *rest)

    @rule(f"avg_pool{rank}d")
    def _(out: TensorType, x: Tensor, size: list[int], stride: list[int], *rest: Any) -> Tensor:
        padding, ceil_mode, count_include_pad, *divisor = rest
        if any(divisor):
            raise UnsupportedError("with divisor_override")
        return ops.avg_pool(x, kernel(size), stride or None, padding, ceil_mode, count_include_pad)

    @rule(f"adaptive_avg_pool{rank}d")
    def _(out: TensorType, x: Tensor, size: object) -> Tensor:
        return ops.adaptive_avg_pool(x, [int(n) for n in out.shape[-rank:]])

    @rule(f"adaptive_max_pool{rank}d")
    def _(outs: Sequence[TensorType], x: Tensor, size: object) -> list[Tensor | None]:
        return [ops.adaptive_max_pool(x, [int(n) for n in outs[0].shape[-rank:]]), None]


for _rank in (1, 2, 3):
    _pooling(_rank)


@rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _upsample_nearest(
    out: TensorType, x: Tensor, size: object, factors: Sequence[float] | None
) -> Tensor:
    for axis in range(2, x.ndim):
        old, new = int(x.shape[axis]), int(out.shape[axis])
        factor = factors[axis - 2] if factors else new / old
        if factor == new // old:
            before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
            copies = x.reshape(before, 1, after).broadcast_to((*before, new // old, *after))
            x = copies.reshape(before[:-1], new, after)
        elif factors:
            raise UnsupportedError(f"with the fractional scale_factor {factor}; give a size")
        else:
            # torch finds each source in float32, which is not always the exact quotient.
            sources = np.arange(new, dtype="float32") * (np.float32(old) / np.float32(new))
            x = ops.take(x, np.minimum(sources.astype("int64"), old - 1), axis)
    return x


@rule("batch_norm")
def _batch_norm(
    out: TensorType,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor | Mutation:
    if running_mean is None or running_var is None:
        return ops.batch_norm(x, weight, bias, eps)
    if not training:
        return ops.batch_norm(x, weight, bias, eps, (running_mean, running_var))
    mean, variance = (ops.stop_gradient(m).reshape(-1) for m in ops.moments(x, batch_axes(x)))
    count = ops.as_tensor(sizes.product(x.shape[axis] for axis in batch_axes(x)), x.dtype)
    unbiased = variance * (count / (count - 1))
    writes = {
        "running_mean": (1 - momentum) * running_mean + momentum * mean,
        "running_var": (1 - momentum) * running_var + momentum * unbiased,
    }
    return Mutation(ops.batch_norm(x, weight, bias, eps), writes)


@rule("instance_norm")
def _instance_norm(
    out: TensorType,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor:
    if running_mean is not None or running_var is not None:
        raise UnsupportedError("with track_running_stats=True")
    return ops.group_norm(x, int(x.shape[1]), weight, bias, eps)


@rule("group_norm")
def _group_norm(out: TensorType, *arguments: Any) -> Tensor:
    x, groups, weight, bias, eps, _ = arguments
    return ops.group_norm(x, groups, weight, bias, eps)


@rule("layer_norm")
def _layer_norm(out: TensorType, *arguments: Any) -> Tensor:
    x, shape, weight, bias, eps, _ = arguments
    return ops.layer_norm(x, weight, bias, eps, len(shape))
