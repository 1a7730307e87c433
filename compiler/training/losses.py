"""The losses that can be asked for by name, for a model that comes without one."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from pullback import ops
from pullback.compiler.training.softmax_ending import is_made_of_probabilities, softmax_ending
from pullback.ir import Tensor, placeholder, types
from pullback.ir.errors import ArgumentError, PullbackError, ShapeError

LOSSES = ("cross_entropy", "mse")

OutputAt: TypeAlias = Callable[[Mapping[str, int]], Tensor]
"""The model's output, with those of its dynamic axes fixed."""


@dataclass(frozen=True)
class Loss:
    name: str
    class_axis: int | None = None
    """By default the model tells."""

    def __post_init__(self) -> None:
        if self.name not in LOSSES:
            raise ArgumentError(f"expected a loss among {', '.join(LOSSES)}; got {self.name!r}")

    def attach(
        self, y: Tensor, sizes: Mapping[str, int], output_at: OutputAt
    ) -> tuple[Tensor, Tensor]:
        """A new input for the target, and the mean loss. y is `output_at(sizes)`."""
        if self.name == "mse":
            target = placeholder("target", y.shape, y.dtype)
            return target, ops.mse_loss(y, target)
        if not y.ndim:
            raise ShapeError(f"cross_entropy: expected an output with a class axis, got {y.type}")
        ending = softmax_ending(y)
        if ending is None and is_made_of_probabilities(y):
            raise ArgumentError(
                "cross_entropy: expected an output of logits or of one softmax, got one that is "
                "computed from a softmax's results; end the model earlier, or in a logarithm"
            )
        if self.class_axis is not None:
            axis = types.normalize_axis(self.class_axis, y.ndim)
        elif ending is None:
            axis = _axis_of_logits(y, sizes, output_at)
        elif ending.axis is None or ending.axis == 0 < y.ndim - 1:
            raise _in_doubt(y, "its softmax is over the batch's axis, or over no whole axis")
        else:
            axis = ending.axis
        target = placeholder("target", y.shape[:axis] + y.shape[axis + 1 :], "int64")
        second = min(1, y.ndim - 1)
        if ending is None or ending.axis not in (axis, None):
            return target, ops.cross_entropy(ops.moveaxis(y, axis, second), target)
        return target, ops.nll_loss(ops.moveaxis(ending.log_probabilities, axis, second), target)


def _axis_of_logits(y: Tensor, sizes: Mapping[str, int], output_at: OutputAt) -> int:
    """Axis 1, as in torch and ONNX, unless that is a sequence's. Then it is the last."""
    if y.ndim <= 2:
        return y.ndim - 1
    _, *lengths = _own_lengths(y, sizes, output_at)
    if lengths[0] is None and lengths[-1] is None:
        raise _in_doubt(y, "axis 1 and the last are both dynamic")
    if len(set(lengths)) == 1:
        # Otherwise the target's shape shows a user who meant the last axis that it was not taken.
        raise _in_doubt(y, "one target would suit axis 1 and the last alike")
    return y.ndim - 1 if lengths[0] is None else 1


def _own_lengths(y: Tensor, sizes: Mapping[str, int], output_at: OutputAt) -> list[int | None]:
    """None for each axis that is dynamic in the model, even if `sizes` has fixed it."""
    other = y
    if sizes:
        try:
            other = output_at({})
        except PullbackError:
            # A loop needs some length. What changes with that length is dynamic.
            try:
                other = output_at({name: 2 * size + 1 for name, size in sizes.items()})
            except PullbackError:
                raise _in_doubt(y, "it is not known which of its axes --size has fixed") from None
    if other.ndim != y.ndim:
        raise _in_doubt(y, "its rank depends on --size")
    pairs = zip(y.shape, other.shape, strict=True)
    return [size if isinstance(size, int) and size == twin else None for size, twin in pairs]


def _in_doubt(y: Tensor, reason: str) -> ArgumentError:
    return ArgumentError(f"cross_entropy: expected --class-axis for the output {y.type}: {reason}")
