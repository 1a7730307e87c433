"""Reductions, running sums and products, and softmax."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback import ops
from pullback.compiler.frontends.onnx.rules.pointwise import divide
from pullback.compiler.frontends.onnx.rules.site import Site
from pullback.compiler.frontends.onnx.rules.table import rule
from pullback.ir import Composite, DType, Node, Tensor, as_tensor, iota, sizes, types
from pullback.ir import primitives as p
from pullback.ir.graph import beneath, replace
from pullback.ops.movement import on_last_axis
from pullback.ops.pointwise import Unary, root
from pullback.ops.reduction import reverse_order, softmax_cotangent
from pullback.ops.running import cumprod
from pullback.ops.scan import whole_product

Axes = Sequence[int]


def norm(x: Tensor, axes: Axes, degree: int) -> Tensor:
    return root((abs(x) ** degree).sum(axes, keepdims=True), degree)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    total = x.sum(axes, keepdims=True)
    return divide(total, as_tensor(sizes.product(x.shape[axis] for axis in axes), total.dtype))


def _product(x: Tensor, axes: Axes) -> Tensor:
    for axis in axes:
        x = on_last_axis(whole_product, x, axis)
    return x


# Each keeps the reduced axes.
_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: norm(x, axes, 1),
    "ReduceL2": lambda x, axes: norm(x, axes, 2),
    "ReduceLogSum": lambda x, axes: ops.log(x.sum(axes, True)),
    "ReduceLogSumExp": lambda x, axes: ops.logsumexp(x, axes, True),
    "ReduceMax": lambda x, axes: x.max(axes, True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: ops.min(x, axes, True),
    "ReduceProd": _product,
    "ReduceSum": lambda x, axes: x.sum(axes, True),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes, True),
}


@rule(_REDUCTIONS, known="axes")
def _reduce(
    function: Callable[[Tensor, Axes], Tensor],
    x: Tensor,
    axes: Axes | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    listed = types.normalize_axes(axes or (() if noop_with_empty_axes else None), x.ndim)
    y = function(x, listed).astype(x.dtype)
    return y if keepdims else y.reshape(n for a, n in enumerate(x.shape) if a not in listed)


@rule({"ArgMax": as_tensor, "ArgMin": reverse_order})
def _arg_max(
    merit: Unary, x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0
) -> Tensor:
    if select_last_index:
        return x.shape[axis] - 1 - ops.argmax(ops.flip(merit(x), axis), axis, bool(keepdims))
    return ops.argmax(merit(x), axis, bool(keepdims))


@rule({"CumSum": (ops.cumsum, 0), "CumProd": (cumprod, 1)}, known="axis")
def _running(
    kind: tuple[Unary, int], x: Tensor, axis: Axes, *, exclusive: int, reverse: int
) -> Tensor:
    (scan, identity), (at,) = kind, types.normalize_axes(axis, x.ndim)
    rows = ops.moveaxis(ops.flip(x, at) if reverse else x, at, -1)
    totals = scan(ops.pad(rows, [(1, -1)], identity) if exclusive else rows)
    y = ops.moveaxis(totals, -1, at).astype(x.dtype)
    return ops.flip(y, at) if reverse else y


def _softmax(x: Tensor, axis: int) -> Tensor:
    return on_last_axis(_softmax_of_rows, x, axis)


@Composite
def _softmax_of_rows(x: Tensor, rounding: DType | None = None) -> Tensor:
    return ops.softmax(x)


@_softmax_of_rows.backward
def _past_masked_rows(grad: Tensor, x: Tensor, rounding: DType | None) -> Tensor:
    """Attention gives NaN for a row of −∞ and then selects it away. Its gradient must be zero."""
    y = _softmax_of_rows(x, rounding).astype(rounding or x.dtype)
    return softmax_cotangent(grad, ops.where(ops.isnan(y), 0, y))


def rounded_softmax(y: Tensor, dtype: DType) -> Tensor:
    """A Softmax's result in 16 bits, from which its slope then comes too."""
    rows = beneath(y.node, p.Reshape, p.Transpose)
    if isinstance(rows.op, p.Call):  # Otherwise it was folded.
        twin = _softmax_of_rows(Tensor(rows.inputs[0]), dtype)
        y = Tensor(*replace([y.node], {rows: twin.node}))
    return y.astype(dtype)


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - ops.stop_gradient(x.max(axis, keepdims=True))
    return shifted - _log_partition(shifted, [axis])


def _log_partition(shifted: Tensor, axes: Axes) -> Tensor:
    """log Σ exp, of numbers whose greatest is 0. That one's 1 would swallow the small terms."""
    peaks = (shifted == 0).astype(shifted.dtype)
    return ops.log1p((ops.exp(shifted) - peaks).sum(axes, True) + (peaks.sum(axes, True) - 1))


@rule("Log")
def _log(x: Tensor) -> Tensor:
    """A LogSoftmax that was written out as its definition stays as exact as the operator."""
    match x.node:
        case Node(op=p.Sum(axes), inputs=[Node(inputs=[Node(inputs=[logits, _])])]) if (
            logits.type == x.node.inputs[0].type
        ):
            shifted = Tensor(logits) - Tensor(logits).max(axes, keepdims=True)
            if x.node is ops.exp(shifted).sum(axes, keepdims=True).node:
                return _log_partition(shifted, axes)
    return ops.log(x)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    is_first = ops.argmax(x, axis)[..., None] == iota(x.shape[axis])
    return ops.moveaxis(is_first, -1, axis).astype(x.dtype)


@rule({"Softmax": _softmax, "LogSoftmax": log_softmax, "Hardmax": _hardmax})
def _along(
    function: Callable[[Tensor, int], Tensor], x: Tensor, *, axis: int, site: Site
) -> Tensor:
    if site.opset >= 13:
        return function(x, axis)
    # Earlier, it was over all axes from that one on.
    return function(x.reshape(x.shape[:axis], sizes.product(x.shape[axis:])), -1).reshape(x.shape)
