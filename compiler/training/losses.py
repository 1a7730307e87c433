"""The losses that can be asked for by name, for a model that comes without one."""

from __future__ import annotations

from dataclasses import dataclass

from pullback import ops
from pullback.compiler.training.model import Model
from pullback.compiler.training.softmax_ending import is_made_of_probabilities, softmax_ending
from pullback.compiler.training.step import per_example, require_independent_examples
from pullback.compiler.transforms.per_example import PROOF_SIZE
from pullback.ir import Tensor, placeholder, types
from pullback.ir.errors import (
    ArgumentError,
    DTypeError,
    PullbackError,
    ShapeError,
    UnsupportedError,
)

LOSSES = ("cross_entropy", "mse")


@dataclass(frozen=True)
class Loss:
    name: str
    class_axis: int | None = None
    """By default the model tells."""

    def __post_init__(self) -> None:
        if self.name not in LOSSES:
            raise ArgumentError(f"expected a loss among {', '.join(LOSSES)}; got {self.name!r}")

    def attach(self, model: Model) -> tuple[Tensor, Tensor]:
        """A new input for the target, and the mean loss of the model's first float output."""
        name, y = next(iter(float_outputs(model).items()))
        if self.name == "mse":
            target = placeholder("target", y.shape, y.dtype)
            return target, ops.mse_loss(y.widened(), target.widened())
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
            axis = _axis_of_logits(model, name)
        elif ending.axis is None or ending.axis == 0 < y.ndim - 1:
            raise _in_doubt(y, "its softmax is over the batch's axis, or over no whole axis")
        else:
            axis = ending.axis
        target = placeholder("target", y.shape[:axis] + y.shape[axis + 1 :], "int64")
        second = min(1, y.ndim - 1)
        if ending is None or ending.axis not in (axis, None):
            return target, ops.cross_entropy(ops.moveaxis(y.widened(), axis, second), target)
        scores = ending.log_probabilities.widened()
        return target, ops.nll_loss(ops.moveaxis(scores, axis, second), target)


def with_loss(model: Model, loss: Loss) -> Model:
    """It also takes `target`, and returns only `loss`."""
    if "target" in model.inputs:
        raise ArgumentError("expected to add the input 'target', got a model that has it already")
    target, value = loss.attach(model)
    return model.replace(inputs={**model.inputs, "target": target}, outputs={"loss": value})


def with_loss_by_example(model: Model, loss: Loss) -> Model:
    """The same, where each example is a batch of its own."""
    firsts = {x.shape[0] if x.ndim else 1 for x in model.inputs.values()}
    if len(firsts) != 1 or isinstance(size := next(iter(firsts)), int) or model.at is None:
        raise UnsupportedError(
            f"privacy: expected the same dynamic first axis on all inputs, got {list(firsts)}"
        )
    axis = model.axis_names[str(size)]
    require_independent_examples(model.at({**model.sizes, axis: PROOF_SIZE}))
    one = with_loss(model.at({**model.sizes, axis: 1}), loss)
    if (target := one.inputs["target"]).shape[:1] != (1,):
        raise ShapeError(f"privacy: expected a target for each example, got {target.type} for one")
    return per_example(one, size)


def float_outputs(model: Model) -> dict[str, Tensor]:
    floats = {name: y for name, y in model.outputs.items() if y.type.is_float}
    if not floats:
        raise DTypeError(f"expected a float output, got only {', '.join(model.outputs)}")
    return floats


def _axis_of_logits(model: Model, name: str) -> int:
    """Axis 1, as in torch and ONNX, unless that is a sequence's. Then it is the last."""
    y = model.outputs[name]
    if y.ndim <= 2:
        return y.ndim - 1
    _, *lengths = _own_lengths(model, name)
    if lengths[0] is None and lengths[-1] is None:
        raise _in_doubt(y, "axis 1 and the last are both dynamic")
    if len(set(lengths)) == 1:
        # Otherwise the target's shape shows a user who meant the last axis that it was not taken.
        raise _in_doubt(y, "one target would suit axis 1 and the last alike")
    return y.ndim - 1 if lengths[0] is None else 1


def _own_lengths(model: Model, name: str) -> list[int | None]:
    """None for each axis of that output that is dynamic in the file, even if now it is fixed."""
    other = y = model.outputs[name]
    if model.sizes and model.at is not None:
        try:
            other = model.at({}).outputs[name]
        except PullbackError:
            # A loop needs some length. What changes with that length is dynamic.
            try:
                other = model.at({axis: 2 * n + 1 for axis, n in model.sizes.items()}).outputs[name]
            except PullbackError:
                raise _in_doubt(y, "it is not known which of its axes --size has fixed") from None
    if other.ndim != y.ndim:
        raise _in_doubt(y, "its rank depends on --size")
    pairs = zip(y.shape, other.shape, strict=True)
    return [size if isinstance(size, int) and size == twin else None for size, twin in pairs]


def _in_doubt(y: Tensor, reason: str) -> ArgumentError:
    return ArgumentError(f"cross_entropy: expected --class-axis for the output {y.type}: {reason}")
