"""Convolution, pooling and normalisation, and pullback's own layers, which are IR already."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import Mutation, direct, rule
from pullback.compiler.frontends.torch.symbols import as_inferred
from pullback.compiler.jit.names import dispatcher_named
from pullback.ir import Tensor, TensorType, sizes
from pullback.ir import primitives as p
from pullback.ops.normalization import batch_axes
from pullback.ops.sliding import slides_of

direct("pullback::call", lambda name, inputs, _: dispatcher_named(name).inline(inputs))
direct("conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding", ops.conv)
direct("conv_transpose1d conv_transpose2d.input conv_transpose3d.input", ops.conv_transpose)
direct("group_norm", lambda x, groups, w, b, eps, _: ops.group_norm(x, groups, w, b, eps))
direct("layer_norm", lambda x, shape, w, b, eps, _: ops.layer_norm(x, w, b, eps, len(shape)))
direct("rms_norm", lambda x, shape, w, eps: ops.rms_norm(x, w, eps, len(shape)))


@rule("_weight_norm_interface")
def _weight_norm(outs: Sequence[TensorType], v: Tensor, g: Tensor, axis: int) -> list[Tensor]:
    others = [a for a in range(v.ndim) if a != axis]
    norm = ops.sqrt((v * v).sum(others, keepdims=True)).reshape(g.shape)
    return [v * (g / norm), ops.stop_gradient(norm)]


@rule("convolution")
def _convolution(out: TensorType, *arguments: Any) -> Tensor:
    x, weight, bias, stride, padding, dilation, is_transposed, extra, groups = arguments
    if is_transposed:
        return ops.conv_transpose(x, weight, bias, stride, padding, extra, groups, dilation)
    return ops.conv(x, weight, bias, stride, padding, dilation, groups)


@rule("im2col")
def _unfold(out: TensorType, x: Tensor, size: list[int], *geometry: list[int]) -> Tensor:
    dilation, padding, stride = geometry
    slides = slides_of("unfold", size, stride, padding, dilation)
    counts = map(p.Slide.count, slides, x.shape[-2:])  # torch's guards ensure that some fit.
    windows = as_inferred(x.apply(p.Window(slides)), (*x.shape[:-2], *counts, *size))
    return windows.transpose(range(x.ndim - 2), -2, -1, -4, -3).reshape(out.shape)


@rule("col2im")
def _fold(out: TensorType, x: Tensor, _: object, size: list[int], *geometry: list[int]) -> Tensor:
    dilation, padding, stride = geometry
    blank = ops.window(ops.zeros(out.shape), size, stride, padding, dilation)
    *lead, rows, columns, _, _ = blank.shape
    windows = x.reshape(lead, size, rows, columns).transpose(range(len(lead)), -2, -1, -4, -3)
    return ops.unwindow(windows, out.shape[-2:], stride, padding, dilation)


def _pooling(rank: int) -> None:
    def max_pool(x: Tensor, size: list[int], stride: list[int], *rest: Any, **how: bool) -> Tensor:
        return ops.max_pool(x, size * (rank // len(size)), stride or None, *rest, **how)

    def avg_pool(x: Tensor, size: list[int], stride: list[int], *rest: Any) -> Tensor:
        return ops.avg_pool(x, size * (rank // len(size)), stride or None, *rest)

    direct(f"max_pool{rank}d", max_pool)
    direct(f"max_pool{rank}d_with_indices", lambda *x: [max_pool(*x), max_pool(*x, positions=True)])
    direct(f"avg_pool{rank}d", avg_pool)

    @rule(f"adaptive_avg_pool{rank}d _adaptive_avg_pool{rank}d")
    def _(out: TensorType, x: Tensor, size: object) -> Tensor:
        return ops.adaptive_avg_pool(x, [int(n) for n in out.shape[-rank:]])

    @rule(f"adaptive_max_pool{rank}d")
    def _(outs: Sequence[TensorType], x: Tensor, size: object) -> list[Tensor | None]:
        return [ops.adaptive_max_pool(x, [int(n) for n in outs[0].shape[-rank:]]), None]


for _rank in (1, 2, 3):
    _pooling(_rank)


def _normalize(
    per_example: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    uses_own_moments: bool,
    momentum: float,
    eps: float,
    cudnn: bool,
) -> Tensor | Mutation:
    if running_mean is not None and running_var is not None and not uses_own_moments:
        return ops.batch_norm(x, weight, bias, eps, (running_mean, running_var))
    if per_example:
        y, axes = ops.group_norm(x, int(x.shape[1]), weight, bias, eps), batch_axes(x)[1:]
    else:
        y, axes = ops.batch_norm(x, weight, bias, eps), batch_axes(x)
    if running_mean is None or running_var is None or x.size == 0:
        return y
    # Moments that are taken for each example are averaged over the batch.
    mean, variance = (ops.stop_gradient(m).mean(0).reshape(-1) for m in ops.moments(x, axes))
    count = ops.as_tensor(sizes.product(x.shape[axis] for axis in axes), x.dtype)
    writes = {
        "running_mean": (1 - momentum) * running_mean + momentum * mean,
        "running_var": (1 - momentum) * running_var + momentum * (variance * (count / (count - 1))),
    }
    return Mutation(y, writes)


direct("batch_norm", functools.partial(_normalize, False))
direct("instance_norm", functools.partial(_normalize, True))
