"""Losses, with torch's semantics. `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

from pullback.ir import Composite, Operand, Tensor, as_tensor, iota
from pullback.ir.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from pullback.ops.halves import in_float32
from pullback.ops.indexing import check, gather
from pullback.ops.pointwise import abs, exp, log, log1p, maximum, minimum, where
from pullback.ops.reduction import log_softmax

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "l1_loss",
    "log_sigmoid",
    "mse_loss",
    "nll_loss",
]


@in_float32
def mse_loss(x: Operand, target: Operand, reduction: str = "mean") -> Tensor:
    """The squared difference."""
    return reduce_losses((as_tensor(x) - target) ** 2, reduction)


@in_float32
def l1_loss(x: Operand, target: Operand, reduction: str = "mean") -> Tensor:
    """The absolute difference."""
    return reduce_losses(abs(as_tensor(x) - target), reduction)


@in_float32
def huber_loss(x: Operand, target: Operand, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared difference up to `delta`, and growing linearly from there."""
    error = as_tensor(x) - target
    is_far = abs(error) >= delta
    # The square is of a masked error, since an infinite one would spoil the gradient.
    losses = where(is_far, delta * (abs(error) - 0.5 * delta), 0.5 * where(is_far, 0, error) ** 2)
    return reduce_losses(losses, reduction)


@in_float32
def cross_entropy(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the `log_softmax` of logits `[N, C, …]` or `[C]`.

    The target holds classes, or probabilities shaped like the logits.
    """
    logits, target = as_tensor(logits), as_tensor(target)
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(
            f"cross_entropy: expected label_smoothing in [0, 1], got {label_smoothing}"
        )
    axis = _class_axis(logits)
    scores = log_softmax(logits, axis)
    if target.shape != logits.shape or not target.type.is_float:
        return _class_loss(
            "cross_entropy", scores, target, weight, reduction, ignore_index, label_smoothing
        )
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / int(logits.shape[axis])
    return reduce_losses(-(_weigh_classes(scores, weight) * target).sum(axis), reduction)


@in_float32
def nll_loss(
    log_probabilities: Operand,
    target: Operand,
    weight: Operand | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
) -> Tensor:
    """Minus the target class's log-probability. A class out of range raises, unless ignored."""
    scores, target = as_tensor(log_probabilities), as_tensor(target)
    return _class_loss("nll_loss", scores, target, weight, reduction, ignore_index, 0.0)


@in_float32
def binary_cross_entropy(
    x: Operand, target: Operand, weight: Operand | None = None, reduction: str = "mean"
) -> Tensor:
    """−t·log(x) − (1 − t)·log(1 − x). An input or a target outside [0, 1] raises when run."""
    losses = _bernoulli_loss(_probability(x, "an input"), _probability(target, "a target"))
    return reduce_losses(losses if weight is None else losses * weight, reduction)


@Composite
def _bernoulli_loss(x: Tensor, target: Tensor) -> Tensor:
    return (target - 1) * maximum(log1p(-x), -100) - target * maximum(log(x), -100)


@_bernoulli_loss.backward
def _finite_at_certainty(grad: Tensor, x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The derived rule gives 0/0 where x is 0 or 1. torch's floor is a float32 in every dtype."""
    spread = maximum(x * (1 - x), as_tensor(1e-12).astype(x.dtype))
    return grad * (x - target) / spread, grad * (log1p(-x) - log(x))


@in_float32
def binary_cross_entropy_with_logits(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(logits)`. `pos_weight` scales the positives' term."""
    logits, target = as_tensor(logits), as_tensor(target)
    positive = target if pos_weight is None else target * pos_weight
    # −log σ(−x) and −log σ(x), apart, so that nothing cancels for a confident and right logit.
    bend = log1p(exp(-abs(logits)))
    losses = (1 - target) * (bend + maximum(logits, 0)) + positive * (bend - minimum(logits, 0))
    return reduce_losses(losses if weight is None else losses * weight, reduction)


@in_float32
def log_sigmoid(x: Operand) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return minimum(x, 0) - log1p(exp(-abs(x)))


def _class_loss(
    user: str,
    scores: Tensor,
    target: Tensor,
    weight: Operand | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
) -> Tensor:
    axis = _class_axis(scores)
    before, (classes, *after) = scores.shape[:axis], scores.shape[axis:]
    if target.dtype.kind not in "iu":
        raise DTypeError(f"{user}: expected integer classes, got {target.type}")
    if target.shape != (*before, *after):
        raise ShapeError(
            f"{user}: expected a target of shape {[*before, *after]} for {scores.type}, "
            f"got {target.type}"
        )
    target = target.astype("int64")
    target = check(
        target,
        ((target >= 0) & (target < classes)) | (target == ignore_index),
        f"{user}: expected a target class in [0, {classes})",
        OutOfRangeError,
    )
    counts = target != ignore_index
    weighted = _weigh_classes(scores, weight)
    # A mask rather than a gather: its gradient is pointwise, and fuses with the softmax's.
    is_target = target.reshape(before, 1, after) == iota(classes).reshape(-1, [1] * len(after))
    losses = where(is_target, weighted, 0).sum(axis)
    if smoothing:
        losses = (1 - smoothing) * losses + smoothing * weighted.mean(axis)
    losses = where(counts, -losses, 0)
    if reduction != "mean":
        return reduce_losses(losses, reduction)
    shares = where(counts, 1 if weight is None else gather(weight, target), 0)
    return losses.sum() / shares.sum()


def _class_axis(scores: Tensor) -> int:
    if not scores.ndim:
        raise ShapeError(f"expected scores [N, C, …] or [C], got {scores.type}")
    return min(scores.ndim - 1, 1)


def _weigh_classes(scores: Tensor, weight: Operand | None) -> Tensor:
    if weight is None:
        return scores
    weight, axis = as_tensor(weight), _class_axis(scores)
    if weight.shape != (scores.shape[axis],):
        raise ShapeError(f"expected one weight per class of {scores.type}, got {weight.type}")
    return scores * weight.reshape(weight.shape, [1] * (scores.ndim - axis - 1))


def _probability(x: Operand, what: str) -> Tensor:
    x = as_tensor(x)
    return check(x, (x >= 0) & (x <= 1), f"binary_cross_entropy: expected {what} in [0, 1]")


def reduce_losses(losses: Tensor, reduction: str) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"expected the reduction 'mean', 'sum' or 'none', got {reduction!r}")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
