"""Convolution, pooling and normalisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import Mutation, require_one_dtype, rule
from pullback.ir import Tensor, TensorType, sizes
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


@rule("convolution")
def _convolution(out: TensorType, *arguments: Any) -> Tensor:
    *first, dilation, is_transposed, output_padding, groups = arguments
    if is_transposed:
        return _conv_transpose(out, *first, output_padding, groups, dilation)
    return _conv(out, *first, dilation, groups)


@rule("im2col")
def _unfold(out: TensorType, x: Tensor, size: list[int], *geometry: list[int]) -> Tensor:
    dilation, padding, stride = geometry
    windows = ops.window(x, size, stride, padding, dilation)
    return windows.transpose(range(x.ndim - 2), -2, -1, -4, -3).reshape(out.shape)


@rule("col2im")
def _fold(out: TensorType, x: Tensor, _: object, size: list[int], *geometry: list[int]) -> Tensor:
    dilation, padding, stride = geometry
    *lead, rows, columns, _, _ = ops.window(
        ops.zeros(out.shape), size, stride, padding, dilation
    ).shape
    windows = x.reshape(lead, size, rows, columns).transpose(range(len(lead)), -2, -1, -4, -3)
    return ops.unwindow(windows, out.shape[-2:], stride, padding, dilation)


def _pooling(rank: int) -> None:
    def kernel(size: Sequence[int]) -> list[int]:
        return list(size) * (rank // len(size))

    @rule(f"max_pool{rank}d")
    def _(out: TensorType, x: Tensor, size: list[int], stride: list[int], *rest: Any) -> Tensor:
        return ops.max_pool(x, kernel(size), stride or None, *rest)

    @rule(f"max_pool{rank}d_with_indices")
    def _(outs: object, x: Tensor, size: list[int], stride: list[int], *rest: Any) -> list[Tensor]:
        arguments: Any = x, kernel(size), stride or None, *rest
        return [ops.max_pool(*arguments), ops.max_pool(*arguments, positions=True)]

    @rule(f"avg_pool{rank}d")
    def _(out: TensorType, x: Tensor, size: list[int], stride: list[int], *rest: Any) -> Tensor:
        padding, ceil_mode, count_include_pad, *divisor = rest
        return ops.avg_pool(
            x, kernel(size), stride or None, padding, ceil_mode, count_include_pad, *divisor
        )

    @rule(f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d")
    def _(out: TensorType, x: Tensor, size: object) -> Tensor:
        return ops.adaptive_avg_pool(x, [int(n) for n in out.shape[-rank:]])

    @rule(f"adaptive_max_pool{rank}d")
    def _(outs: Sequence[TensorType], x: Tensor, size: object) -> list[Tensor | None]:
        return [ops.adaptive_max_pool(x, [int(n) for n in outs[0].shape[-rank:]]), None]


for _rank in (1, 2, 3):
    _pooling(_rank)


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
    writes = _running_statistics(x, batch_axes(x), running_mean, running_var, momentum)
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
) -> Tensor | Mutation:
    if running_mean is None or running_var is None:
        return ops.group_norm(x, int(x.shape[1]), weight, bias, eps)
    if not use_input_stats:
        return ops.batch_norm(x, weight, bias, eps, (running_mean, running_var))
    writes = _running_statistics(x, range(2, x.ndim), running_mean, running_var, momentum)
    return Mutation(ops.group_norm(x, int(x.shape[1]), weight, bias, eps), writes)


def _running_statistics(
    x: Tensor, axes: Sequence[int], running_mean: Tensor, running_var: Tensor, momentum: float
) -> dict[str, Tensor]:
    """Moments that are taken for each example are averaged over the batch."""
    mean, variance = (ops.stop_gradient(m).mean(0).reshape(-1) for m in ops.moments(x, axes))
    count = ops.as_tensor(sizes.product(x.shape[axis] for axis in axes), x.dtype)
    unbiased = variance * (count / (count - 1))
    return {
        "running_mean": (1 - momentum) * running_mean + momentum * mean,
        "running_var": (1 - momentum) * running_var + momentum * unbiased,
    }


@rule("group_norm")
def _group_norm(out: TensorType, *arguments: Any) -> Tensor:
    x, groups, weight, bias, eps, _ = arguments
    return ops.group_norm(x, groups, weight, bias, eps)


@rule("layer_norm")
def _layer_norm(out: TensorType, *arguments: Any) -> Tensor:
    x, shape, weight, bias, eps, _ = arguments
    return ops.layer_norm(x, weight, bias, eps, len(shape))


@rule("rms_norm")
def _rms_norm(out: TensorType, x: Tensor, shape: Sequence[int], *options: Any) -> Tensor:
    weight, eps = options
    return ops.rms_norm(x, weight, eps, len(shape))


@rule("bilinear")
def _bilinear(out: TensorType, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    require_one_dtype("bilinear", a, b, weight, bias)
    left, right = (x.reshape(sizes.product(x.shape[:-1]), x.shape[-1]) for x in (a, b))
    y = ops.einsum("ni,oij,nj->no", left, weight, right).reshape(out.shape)
    return y if bias is None else y + bias
