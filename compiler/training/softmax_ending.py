"""Find the softmax that a model ends in, behind whatever only moves its results.

    transpose(softmax(z, 2))   ->   transpose(log_softmax(z, 2)), with the classes on axis 1

The search is by structure, so it does not matter which importer or which operators wrote it.
"""

from __future__ import annotations

from dataclasses import dataclass

from pullback import ops
from pullback.ir import Node, Shape, Size, Tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry, beneath, postorder

_EXP, _LOG, _LOG1P, _SELECT = map(p.Elementwise, ("exp", "log", "log1p", "select"))


@dataclass(frozen=True)
class Ending:
    log_probabilities: Tensor
    """Shaped like the output."""
    axis: int | None
    """None if the softmax's axis was split, or merged with another."""


@dataclass(frozen=True)
class _Place:
    """Where the classes lie in row-major order, which no reshape changes."""

    count: Size
    stride: Size

    @classmethod
    def of(cls, shape: Shape, axis: int) -> _Place:
        return cls(shape[axis], sizes.product(shape[axis + 1 :]))

    def axis_in(self, shape: Shape) -> int | None:
        return max((a for a in range(len(shape)) if _Place.of(shape, a) == self), default=None)


def softmax_ending(y: Tensor) -> Ending | None:
    steps, node = [], _opened(y.node)
    while (source := _source(node)) is not None:
        steps.append(node)
        node = _opened(source)
    if softmax := _as_softmax(node):
        (logits, axes), is_log = softmax, False
    elif log_softmax := _as_log_softmax(node):
        (logits, axes), is_log = log_softmax, True
    else:
        return None
    if len(axes) != 1:
        return None
    scores = Tensor(node) if is_log else ops.log_softmax(logits, axes[0])
    place: _Place | None = _Place.of(scores.shape, axes[0])
    for step in reversed(steps):
        if step.op in (_EXP, _LOG):
            if is_log != (step.op == _EXP):
                return None
            is_log = not is_log
            continue
        place = place and _place_after(step, scores.shape, place)
        inputs = list(step.inputs)
        inputs[1 if step.op == _SELECT else 0] = scores.node
        scores = Tensor(Node(step.op, *inputs))
    return Ending(scores, None if place is None else place.axis_in(scores.shape))


def is_made_of_probabilities(y: Tensor) -> bool:
    """Whether y is computed from softmaxes alone, such as their mean, and so is no logit."""

    def is_other(node: Node) -> bool:
        return isinstance(node.op, p.Input | p.Contract) or node.op in (_LOG, _LOG1P)

    def sources(node: Node) -> list[Node]:
        if is_other(node) or _as_softmax(node):
            return []
        return [_opened(x) for x in node.inputs if x.type.is_float]

    reached = postorder([_opened(y.node)], sources)
    return any(map(_as_softmax, reached)) and not any(map(is_other, reached))


def _opened(node: Node) -> Node:
    while isinstance(node.op, p.Call):
        node = node.op.function.body.apply(node.inputs)[node.op.output]
    return node


def _source(node: Node) -> Node | None:
    """The tensor whose elements the node passes on, at most as their logarithm or exponential."""
    match node.op:
        case p.Reshape() | p.Transpose() | p.Flip() | p.Slice() | p.Gather():
            return node.inputs[0]
        case p.Elementwise("exp" | "log"):
            return node.inputs[0]
        case p.Cast() if node.inputs[0].type.is_float and node.type.is_float:
            return node.inputs[0]
        case p.Elementwise("select") if _is_checked_size(node.inputs[0]):
            return node.inputs[1]
    return None


def _is_checked_size(condition: Node) -> bool:
    """As the importer writes it where it cannot prove two sizes equal. It is true in any run."""
    test = beneath(condition, p.Broadcast, p.Reshape)
    return test.op == p.Elementwise("equal") and isinstance(test.inputs[0].op, p.Check)


def _place_after(step: Node, shape: Shape, place: _Place) -> _Place | None:
    """`shape` is that of the step's source."""
    axis = place.axis_in(shape)
    match step.op:
        case p.Reshape() | p.Cast() | p.Elementwise():
            return place
        case p.Slice((0,), (1,)) if axis is None:
            return place
        case _ if axis is None:
            return None
        case p.Transpose(order):
            axis = order.index(axis)
        case p.Gather(batch) if axis >= batch:
            added = step.type.rank - len(shape)
            if axis == batch and added:
                return None
            axis += added
    return _Place.of(step.shape, axis)


def _as_softmax(node: Node) -> tuple[Tensor, tuple[int, ...]] | None:
    """The logits and the axes, if the node is exp(z) / Σ exp(z)."""
    if node.op != p.Elementwise("divide") or (weights := node.inputs[0]).op != _EXP:
        return None
    divisor = beneath(node.inputs[1], p.Broadcast)
    total = beneath(divisor, p.Reshape)
    if not isinstance(total.op, p.Sum) or (total.inputs, total.type) != ((weights,), divisor.type):
        return None
    logits, axes = Tensor(weights.inputs[0]), total.op.axes
    if logits.node.op == p.Elementwise("subtract"):
        # Left in, the shift would be differentiated, to no effect.
        plain = Tensor(logits.node.inputs[0])
        if logits.node is (plain - plain.max(axes, keepdims=True)).node:
            return plain, axes
    return logits, axes


def _as_log_softmax(node: Node) -> tuple[Tensor, tuple[int, ...]] | None:
    """The same for z − log Σ exp(z), where a log1p may take the sum less its greatest term."""
    if node.op != p.Elementwise("subtract"):
        return None
    logits, partition = Tensor(node.inputs[0]), beneath(node.inputs[1], p.Broadcast)
    if partition.op not in (_LOG, _LOG1P):
        return None
    inside = set(ancestry([partition])) - set(ancestry([logits.node]))
    axes = {x.op.axes for x in inside if isinstance(x.op, p.Sum)}
    return (logits, axes.pop()) if len(axes) == 1 and ops.exp(logits).node in inside else None
