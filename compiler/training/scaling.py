"""Dynamic loss scaling, which keeps a backward pass in float16 within that type's range.

The loss's cotangent is the *scale*, and the gradients are divided by it again. The rule and its
numbers are those of `torch.amp.GradScaler`, but a skipped step is a `where` and no branch.

A NaN in the data also halves the scale, and by that rule each halving takes 2,000 steps to undo. So
after a skip, gradients that are far from overflowing raise it again at once.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pullback import ops
from pullback.backends.runtime.interface import Role
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.training.model import Model, Variable
from pullback.compiler.training.optimizers import Optimizer
from pullback.compiler.training.privacy import require_number
from pullback.compiler.transforms.autodiff import gradient_sources
from pullback.ir import Graph, Node, Operand, Tensor, as_tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.graph import dependents, replace, rewrite
from pullback.ir.loops import all_nodes
from pullback.ir.types import FLOAT16

SCALE, GROWTH_TRACKER = "optimizer/loss_scale", "optimizer/loss_scale_growth_tracker"
"""The second counts the steps since the scale has last changed. It is −1 while that recovers."""

FIRST_SCALE = 2.0**16
GROWTH_INTERVAL = 2000
_LEAST_SCALE = 2.0**-32
# Scaled gradients below this are multiplied by it, which leaves them far below float16's 65504.
_SMALL = 16


def require_scale(value: float) -> float:
    expected, largest = "a finite number above 0, within float32's range", np.finfo("float32").max
    return require_number("loss_scale", value, expected, lambda x: 0 < x <= float(largest))


def passes_through_float16(model: Model, weights: Mapping[str, Tensor]) -> bool:
    """Whether the gradient of any of them does."""
    loss = model.outputs["loss"]
    graph = Graph((), (loss.node,))
    passed = gradient_sources(loss) & dependents(graph.nodes, (x.node for x in weights.values()))
    nodes = [*passed, *(x for node in passed for x in _inside(node))]
    return any(x.dtype == FLOAT16 for x in nodes)


def scaling_state(model: Model, weights: Mapping[str, Tensor]) -> dict[str, Variable]:
    """For the model to hold, if it needs a scale. Otherwise nothing."""
    if not passes_through_float16(model, weights):
        return {}
    first = {SCALE: np.array(FIRST_SCALE, "float32"), GROWTH_TRACKER: np.array(0, "int32")}
    return {name: Variable.of(name.removeprefix("optimizer/"), x) for name, x in first.items()}


def scale_of(model: Model) -> Tensor | None:
    return model.state[SCALE].tensor if SCALE in model.state else None


def _inside(node: Node) -> Sequence[Node]:
    return list(all_nodes(inline_calls(node.op.loop.body))) if isinstance(node.op, p.Scan) else ()


def _are_below(grads: Sequence[Tensor], bound: Operand) -> Tensor:
    each = (ops.all(abs(x) < bound) for x in grads)
    return functools.reduce(operator.and_, each, as_tensor(True))


def updated_if_finite(
    model: Model,
    optimizer: Optimizer,
    grads: Sequence[Tensor],
    clipped: Sequence[Tensor],
    own: Collection[str],
) -> Model:
    """With the next scale. A skip leaves out the optimizer's step, and the layers' `own`."""
    is_taken, scale = _are_below(grads, math.inf), model.state[SCALE].tensor
    updates = _raising_only_if(is_taken, optimizer, clipped) | {x: model.updates[x] for x in own}
    state = dict(optimizer.state)
    for name, x in optimizer.state.items():
        if x.role is Role.FIRST:  # Only the graph knows whether the first step is still to come.
            state[name], updates[name] = x._replace(role=Role.STATE), as_tensor(False)
    model = model.holding(state)
    updates = {n: ops.where(is_taken, y, model.state[n].tensor) for n, y in updates.items()}
    updates |= _rescaled(model, is_taken, _are_below(grads, _SMALL / scale))
    # If no scale helps, the loss shows it, as it would once unscaled training had taken the step.
    is_stuck, loss = ~is_taken & (scale <= _LEAST_SCALE), model.outputs["loss"]
    return model.holding({}, updates).replace(outputs={"loss": ops.where(is_stuck, math.nan, loss)})


def _raising_only_if(
    is_taken: Tensor, optimizer: Optimizer, grads: Sequence[Tensor]
) -> dict[str, Tensor]:
    """The optimizer's updates. It gets stand-ins, so that the model's checks stay as they are."""
    given = {placeholder("given", x.shape, x.dtype).node: x.node for x in (is_taken, *grads)}
    flag, *stand_ins = map(Tensor, given)
    updates = optimizer.updates(stand_ins)

    def excused(node: Node) -> Node:
        if not isinstance(node.op, p.Check):
            return node
        return Node(node.op, node.inputs[0], (Tensor(node.inputs[1]) | ~flag).node)

    nodes = replace(rewrite([y.node for y in updates.values()], excused), given)
    return dict(zip(updates, map(Tensor, nodes), strict=True))


def _rescaled(model: Model, is_taken: Tensor, are_small: Tensor) -> dict[str, Tensor]:
    scale, tracker = model.state[SCALE].tensor, model.state[GROWTH_TRACKER].tensor
    count = ops.maximum(tracker, 0) + 1
    is_due = count >= GROWTH_INTERVAL
    is_recovering = (tracker < 0) & are_small & (scale < FIRST_SCALE)
    grown = ops.where(is_due & (2 * scale < math.inf), 2 * scale, scale)
    grown = ops.where(is_recovering, ops.minimum(_SMALL * scale, FIRST_SCALE), grown)
    return {
        SCALE: ops.where(is_taken, grown, ops.maximum(scale / 2, _LEAST_SCALE)),
        GROWTH_TRACKER: ops.where(is_taken & ~is_recovering, ops.where(is_due, 0, count), -1),
    }
