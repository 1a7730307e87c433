"""The optimizers that a bag applies to itself, as functions of the IR."""

from __future__ import annotations

import enum

from pullback import ops
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.simplify import addends
from pullback.ir import Graph, Tensor
from pullback.ir import primitives as p
from pullback.ir.graph import postorder
from pullback.ops.row_cache import adagrad_by_hit


class OptimType(enum.Enum):
    """The optimizer of a bag with `sparse=True`, by FBTT-Embedding's names."""

    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    # These exist so that programs can name them. A bag refuses them.
    ADAM = "adam"
    LAMB = "lamb"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"

    def __str__(self) -> str:
        return self.value


SGD_TYPES = OptimType.SGD, OptimType.EXACT_SGD
ADAGRAD_TYPES = OptimType.EXACT_ADAGRAD, OptimType.EXACT_ROWWISE_ADAGRAD


def stepped(state: list[Tensor], grad: Tensor, settings: Tensor) -> list[Tensor]:
    """The new state: a parameter, and under Adagrad its sums of squares. `settings` is (lr, eps).

    The cache has one sum for each row, and takes its hits in turn.
    """
    weights, *squares = state
    lr, eps = settings.astype(weights.dtype)
    if not squares:
        return [weights - lr * grad]
    if squares[0].ndim < weights.ndim:
        return list(adagrad_by_hit(weights, squares[0], *_hits_in(grad), lr, eps))
    total = squares[0] + grad * grad
    # An untouched slice stays as it is, also where eps is zero.
    return [weights - ops.where(grad == 0, 0, lr * grad / (ops.sqrt(total) + eps)), total]


def _hits_in(grad: Tensor) -> tuple[Tensor, Tensor]:
    """The rows that a table's gradient is a sum of, and where each goes."""
    rows, slots = [], []
    (root,) = inline_calls(Graph((), (grad.node,))).outputs
    for term in (node for node in postorder([root], addends) if not addends(node)):
        is_scatter = isinstance(term.op, p.ScatterAdd) and term.op.batch == 0
        values, index = (
            map(Tensor, term.inputs) if is_scatter else (Tensor(term), ops.arange(term.shape[0]))
        )
        rows.append(values.reshape(index.size, grad.shape[1]))
        slots.append(index.reshape(index.size).astype("int64"))
    return ops.concat(rows), ops.concat(slots)
