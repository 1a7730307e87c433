"""Matrix products."""

from __future__ import annotations

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import rule
from pullback.ir import Tensor, TensorType, sizes
from pullback.ir.errors import DTypeError, UnsupportedError
from pullback.ops.grouped import grouped_outer


def _require_one_dtype(user: str, *tensors: Tensor | None) -> None:
    """Eager torch refuses mixed dtypes in some operators whose trace lets them pass."""
    given = [x.type for x in tensors if x is not None]
    if len({x.dtype for x in given}) > 1:
        raise DTypeError(f"{user}: expected one dtype, got {', '.join(map(str, given))}")


@rule("linear")
def _linear(out: TensorType, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _require_one_dtype("linear", x, weight, bias)
    return ops.linear(x, weight, bias)


@rule("bilinear")
def _bilinear(out: TensorType, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    _require_one_dtype("bilinear", a, b, weight, bias)
    left, right = (x.reshape(sizes.product(x.shape[:-1]), x.shape[-1]) for x in (a, b))
    y = ops.einsum("ni,oij,nj->no", left, weight, right).reshape(out.shape)
    return y if bias is None else y + bias


@rule("matmul mm bmm mv dot vdot")
def _matmul(out: TensorType, a: Tensor, b: Tensor) -> Tensor:
    _require_one_dtype("matmul", a, b)
    return a @ b


@rule("addmm baddbmm addmv")
def _add_product(
    out: TensorType, x: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float
) -> Tensor:
    _require_one_dtype("addmm", x, a, b)
    # A beta of zero ignores x, NaN included.
    return ops.where(beta == 0, 0, x) * beta + (a @ b) * alpha


@rule("addr")
def _add_outer(out: TensorType, x: Tensor, a: Tensor, b: Tensor, *scales: float) -> Tensor:
    return _add_product(out, x, a[:, None], b[None], *scales)


@rule("addbmm")
def _add_products(out: TensorType, x: Tensor, a: Tensor, b: Tensor, *scales: float) -> Tensor:
    depth = b.shape[0] * b.shape[1]
    rows = a.transpose(1, 0, 2).reshape(a.shape[1], depth)
    return _add_product(out, x, rows, b.reshape(depth, b.shape[2]), *scales)


@rule("linalg_cross")
def _cross(out: TensorType, a: Tensor, b: Tensor, axis: int) -> Tensor:
    u, v = (list(ops.moveaxis(x, axis, 0)) for x in (a, b))
    return ops.stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axis)


@rule("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_matmul(
    out: TensorType,
    a: Tensor,
    b: Tensor,
    ends: Tensor | None,
    bias: Tensor | None = None,
    *_: object,
) -> Tensor:
    """The groups cut a's rows, b's columns, or if both are matrices the depth."""
    _require_one_dtype("grouped_mm", a, b)
    if bias is not None:
        raise UnsupportedError("with a bias")
    if ends is None:
        return a @ b
    if b.ndim == 3:
        return ops.grouped_matmul(a, b, ends)
    if a.ndim == 3:
        return ops.grouped_matmul(b.T, a.transpose(0, 2, 1), ends).T
    return grouped_outer(a.T, b, ends)
