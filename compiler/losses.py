"""The losses that can be asked for by name, for a model that comes without one."""

from __future__ import annotations

from pullback import ops
from pullback.ir import Tensor, placeholder
from pullback.ir.errors import ArgumentError, ShapeError

LOSSES = ("cross_entropy", "mse")


def attach_loss(name: str, y: Tensor) -> tuple[Tensor, Tensor]:
    """A new input for the target, and the mean loss."""
    if name == "mse":
        target = placeholder("target", y.shape, y.dtype)
        return target, ops.mse_loss(y, target)
    if name != "cross_entropy":
        raise ArgumentError(f"expected a loss among {', '.join(LOSSES)}; got {name!r}")
    if not y.ndim:
        raise ShapeError(f"cross_entropy: expected an output with a class axis, got {y.type}")
    # Axis 1, as in torch and ONNX, unless that is a sequence's.
    if y.ndim > 2 and not isinstance(y.shape[1], int):
        y = ops.moveaxis(y, -1, 1)
    target = placeholder("target", y.shape[: y.ndim > 1] + y.shape[2:], "int64")
    return target, ops.cross_entropy(y, target)
