"""Operators with their gradients, which is where kernels are fused, tiled and split."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from pullback import ir, ops
from pullback.compiler.transforms.autodiff import gradients
from pullback.conformance.cases import Case, Given, N, case, index
from pullback.ir import Shape, Tensor
from pullback.ir.types import is_float

BOTH = "float32 float64"


def differentiated(
    name: str, function: Callable[..., Tensor], *inputs: Given | Shape, **options: Any
) -> Case:
    """The result and the gradient of each float input, for a cotangent with no symmetry."""

    def both_passes(*tensors: Tensor) -> list[Tensor]:
        y = function(*tensors)
        cotangent = ops.cos((ir.iota(y.size) % 97).astype(y.dtype)).reshape(y.shape)
        return [y, *gradients([y], [cotangent], [x for x in tensors if is_float(x.dtype)])]

    return case(name, both_passes, *inputs, **options)


def _block(x: Tensor, weight: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    normalized = ops.batch_norm(ops.conv(x, weight, padding=1), scale, shift)
    return ops.max_pool(ops.relu(normalized), (2, 2))


def _deformable(x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    return ops.deform_conv2d(x, offset, weight, bias, padding=1, mask=mask)


def _points(*shape: ir.Size) -> Given:
    """Some fall outside the image."""
    return Given(shape, between=(-1.3, 1.3))


def _recurrent(x: Tensor, h: Tensor, u: Tensor, w: Tensor) -> Tensor:
    last, hs = ops.scan(lambda h, x: (ops.tanh(x @ u + h @ w * 0.1),) * 2, h, x, reverse=True)
    return ops.add(hs, last)


def _selective(x: Tensor, decay: Tensor) -> Tensor:
    """Its state is so much larger than its x and y that the gradient is a loop of loops."""

    def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = h * ops.sigmoid(x[..., None] * decay) + x[..., None]
        return h, h.sum(-1)

    return ir.as_tensor(ops.scan(step, ops.zeros((x.shape[1], *decay.shape), x.dtype), x)[1])


OPERATOR_CASES = [
    differentiated("scan", _recurrent, (N, 17, 9), (17, 20), (9, 20), (20, 20), dtypes="float64"),
    differentiated("scan-long", _selective, (67, N, 5), (5, 9), dtypes="float64"),
    differentiated("linear", ops.linear, (N, 37), (150, 37), (150,), dtypes=BOTH, typical=1 << 14),
    differentiated("linear-deep", ops.linear, (N, 2500), (9, 2500), (9,)),
    differentiated(
        "conv",
        partial(ops.conv, padding=1),
        (N, 19, 9, 7),
        (21, 19, 3, 3),
        (21,),
        dtypes=BOTH,
        typical=1 << 10,
    ),
    differentiated(
        "conv-strided",
        partial(ops.conv, stride=(2, 3), padding=(2, 0), dilation=(1, 2), groups=2),
        (N, 18, 8, 11),
        (20, 9, 3, 2),
    ),
    differentiated("conv-depthwise", partial(ops.conv, groups=35), (N, 35, 6, 7), (35, 1, 3, 3)),
    differentiated("conv-block", _block, (N, 3, 6, 6), (9, 3, 3, 3), (9,), (9,), dtypes="float64"),
    differentiated("grid-sample", ops.grid_sample, (N, 19, 5, 6), _points(N, 4, 7, 2), dtypes=BOTH),
    differentiated(
        "grid-sample-bicubic",
        partial(ops.grid_sample, mode="bicubic", padding_mode="reflection"),
        (N, 3, 5, 6),
        _points(N, 4, 3, 2),
        dtypes="float64",
    ),
    differentiated(
        "deform-conv",
        _deformable,
        (N, 8, 5, 4),
        (N, 36, 5, 4),
        (18, 4, 3, 3),
        (18,),
        (N, 18, 5, 4),
        dtypes="float64",
    ),
    differentiated("embedding", lambda x, i: ops.gather(x, i).sum(1), (5, 41), index(N, 300)),
    differentiated("attention", ops.attention, *[(N, 2, 19, 9)] * 3, dtypes="float64"),
    differentiated("softmax-long", lambda x: ops.log_softmax(x, 1), (N, 20011), typical=2),
    differentiated("softmax-down", lambda x: ops.log_softmax(x, 1), (N, 1301, 3), typical=1),
    differentiated(
        "transpose",
        lambda x, y: x.transpose(0, 2, 1) * y,
        (N, 45, 33),
        (N, 33, 45),
        typical=1 << 10,
    ),
    differentiated("tiny-constant", lambda x: x * 1.2345678901234e-30, (N, 3), dtypes=BOTH),
]
