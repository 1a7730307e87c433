"""A convolution's gradients, written or added straight into the caller's buffers."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from pullback import ops
from pullback.backends.runtime import strides
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import Tensor, placeholder
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError
from pullback.ir.primitives import Slide
from pullback.ir.stage import Options, Precision
from pullback.nn.convolution import check_operands
from pullback.ops.sliding import Padding, PerAxis, slides_of
from pullback.torch import tensors
from pullback.torch.function import UpdatingFunction

Request: TypeAlias = Literal["write", "add", "null"]

_USER = "conv2d_backward"
_GRADIENTS = ("dx", "dw", "db")


def conv2d_backward(
    grad_output: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    out: Sequence[torch.Tensor | None],
    req: Request | Sequence[Request] = "write",
    precision: Precision = "fast",
    tune: bool = False,
) -> None:
    """Fill `out = (dx, dw, db)` with the gradients of `conv2d`, in one native call.

    `req` says for each whether to "write" the gradient, "add" it to the buffer, or skip it:
    a "null" gradient is not computed, and its buffer may be None. Autograd records nothing.
    """
    geometry = stride, padding, dilation, groups
    # Only real memory tells whether buffers overlap, so a torch.compile graph ends here.
    outside_graph: Any = torch.compiler.disable
    run = outside_graph(_run) if torch.compiler.is_dynamo_compiling() else _run
    run(grad_output, input, weight, geometry, out, req, Options(precision, tune))


def _run(
    grad_output: torch.Tensor,
    input: torch.Tensor,
    weight: torch.Tensor,
    geometry: tuple[PerAxis, Padding, PerAxis, int],
    out: Sequence[torch.Tensor | None],
    req: Request | Sequence[Request],
    options: Options,
) -> None:
    stride, padding, dilation, groups = geometry
    check_operands(_USER, input, weight)
    requests = _requests(req, out)
    buffers = {name: x for name, x in zip(_GRADIENTS, out, strict=True) if name in requests}
    given = _of_one_dtype({"input": input, "weight": weight, "grad_output": grad_output, **buffers})
    slides = slides_of(_USER, weight.shape[2:], stride, padding, dilation)
    positions = map(int, map(Slide.positions, slides, input.shape[-2:]))
    _require_shapes(
        given,
        grad_output=(*input.shape[:-3], weight.shape[0], *positions),
        dx=input.shape,
        dw=weight.shape,
        db=weight.shape[:1],
    )
    _require_writable(given, list(buffers))
    dx, dw, db = map(buffers.get, _GRADIENTS)
    if input.ndim == 3:
        dx, input, grad_output = None if dx is None else dx[None], input[None], grad_output[None]
    if buffers:
        _compiled(options)(dx, dw, db, grad_output, input, weight, slides, groups, requests)


@functools.cache
def _compiled(options: Options) -> UpdatingFunction:
    batched = {name: {0: "batch"} for name in ("dx", "grad_output", "input")}
    return UpdatingFunction(_filled, None, batched, options)


def _filled(
    dx: Tensor | None,
    dw: Tensor | None,
    db: Tensor | None,
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    slides: Sequence[Slide],
    groups: int,
    requests: Mapping[str, Request],
) -> tuple[list[Tensor], None]:
    """The new content of each buffer that is given."""
    stride, dilation = [s.stride for s in slides], [s.dilation for s in slides]
    padding = [(int(s.padding[0]), int(s.padding[1])) for s in slides]
    bias = placeholder("bias", weight.shape[:1], weight.dtype)
    y = ops.conv(input, weight, bias, stride, padding, dilation, groups)
    grads = gradients([y], [grad_output], [input, weight, bias])
    return [
        old + grad if requests[name] == "add" else grad
        for name, old, grad in zip(_GRADIENTS, (dx, dw, db), grads, strict=True)
        if old is not None
    ], None


def _requests(req: Request | Sequence[Request], out: object) -> dict[str, Request]:
    """What to do for each gradient that is wanted."""
    listed: Sequence[Request] = [req] * 3 if isinstance(req, str) else req
    is_triple = isinstance(listed, tuple | list) and len(listed) == 3
    if not is_triple or any(request not in ("write", "add", "null") for request in listed):
        raise ArgumentError(
            f"{_USER}: expected req to be 'write', 'add' or 'null' for each of dx, dw and db, "
            f"got {req!r}"
        )
    if not isinstance(out, tuple | list) or len(out) != 3:
        got = f"{len(out)} items" if isinstance(out, tuple | list) else type(out).__name__
        raise ArgumentError(f"{_USER}: expected out to be (dx, dw, db), got {got}")
    for name, request, buffer in zip(_GRADIENTS, listed, out, strict=True):
        if request != "null" and buffer is None:
            raise ArgumentError(f"{_USER}: expected a buffer to {request} {name} to, got None")
    return {name: r for name, r in zip(_GRADIENTS, listed, strict=True) if r != "null"}


def _of_one_dtype(given: Mapping[str, object]) -> dict[str, torch.Tensor]:
    checked: dict[str, torch.Tensor] = {}
    for name, x in given.items():
        if not isinstance(x, torch.Tensor):
            raise DTypeError(f"{_USER}: expected {name} to be a tensor, got {type(x).__name__}")
        checked[name] = x
        expected = checked["input"].dtype
        if not x.is_floating_point() or x.dtype != expected:
            raise DTypeError(
                f"{_USER}: expected floats of one dtype throughout, got {expected} for the input "
                f"and {x.dtype} for {name}"
            )
    return checked


def _require_shapes(given: Mapping[str, torch.Tensor], **shapes: tuple[int, ...]) -> None:
    for name, shape in shapes.items():
        if name in given and given[name].shape != shape:
            raise ShapeError(
                f"{_USER}: expected {name} of shape {list(shape)}, got {list(given[name].shape)}"
            )


def _require_writable(given: Mapping[str, torch.Tensor], written: Sequence[str]) -> None:
    footprints = {name: tensors.footprint(x) for name, x in given.items()}
    for name in written:
        buffer = given[name]
        if buffer.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                f"{_USER}: expected a buffer that autograd does not track, got {name} with "
                "requires_grad=True; detach it, or call this under torch.no_grad()"
            )
        if strides.may_repeat(buffer.shape, buffer.stride()):
            raise ArgumentError(
                f"{_USER}: expected each element of {name} to have memory of its own, got the "
                f"strides {list(buffer.stride())} for the shape {list(buffer.shape)}"
            )
        for other, x in footprints.items():
            if other != name and np.shares_memory(footprints[name], x):
                raise ArgumentError(
                    f"{_USER}: expected {name} to have memory of its own, but it overlaps {other}"
                )
