"""How the losses of several batches give the loss of all their examples together.

Repeating a batch k times multiplies some values by a power of k, their *degree*: 0 for a mean over
the examples, 1 for a sum. Sums add up. Means are weighted by what they divide by, which under
class weights or an ignored class is not the number of examples.
"""

from __future__ import annotations

from collections.abc import Iterable

from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.simplify import splat_value
from pullback.compiler.training.domain import BATCH
from pullback.compiler.training.model import Model
from pullback.ir import Graph, Node, Size, Tensor, as_tensor, named, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import ancestry
from pullback.ir.types import FLOAT64

# These give k·y when all their numeric inputs are k times as large.
_HOMOGENEOUS = {"add", "subtract", "negative", "abs", "maximum", "minimum", "stop_gradient"}


def batch_size(model: Model) -> Size:
    """A first input that is longer than the target holds parts of examples."""
    batch = list(model.inputs.values())
    if any(x.shape[:1] == (named(BATCH),) for x in batch):
        return named(BATCH)
    ends = [x.shape[0] for x in (batch[0], batch[-1]) if x.ndim]
    return min((n for n in ends if isinstance(n, int)), default=ends[0])


def weight_of(model: Model, parameters: Iterable[Tensor]) -> tuple[Tensor, bool]:
    """A batch's weight, and whether the joined loss is Σ weight · loss, or that over Σ weight.

    A loss that is neither a mean nor a sum is averaged, with the examples as its weight.
    """
    loss, batch, examples = model.outputs["loss"], model.inputs.values(), batch_size(model)
    graph = inline_calls(Graph((), (loss.node,)))
    degrees: dict[Node, int | None] = {}
    for node in graph.nodes:
        degrees[node] = _degree(node, degrees, examples)
    (root,) = graph.outputs
    while isinstance(root.op, p.Reshape | p.Cast):
        (root,) = root.inputs
    # At a fixed size nothing has a degree, and only the last operation tells.
    is_fixed = isinstance(examples, int)
    if degrees[root] == 1 or (is_fixed and isinstance(root.op, p.Sum)):
        return as_tensor(1, FLOAT64), True
    if root.op == p.Elementwise("divide") and (is_fixed or degrees[root.inputs[1]] == 1):
        count = root.inputs[1]
        read = set(ancestry([count]))
        if any(x.node in read for x in batch) and not any(x.node in read for x in parameters):
            return Tensor(count).reshape().astype(FLOAT64), False
    return as_tensor(examples, FLOAT64), False


def _degree(node: Node, known: dict[Node, int | None], examples: Size) -> int | None:
    """None if the value follows no power of k."""
    inputs = [degree for source in node.inputs if (degree := known[source]) is not None]
    if len(inputs) < len(node.inputs):
        return None
    match node.op:
        case p.SizeValue(size):
            return _grown(0, size, examples)
        case p.Sum(axes):
            return _grown(inputs[0], sizes.product(node.inputs[0].shape[a] for a in axes), examples)
        case p.Contract() as op:
            extents = op.extents([source.type for source in node.inputs])
            return _grown(sum(inputs), sizes.product(map(extents.__getitem__, op.summed)), examples)
        case p.Elementwise("multiply"):
            return sum(inputs)
        case p.Elementwise("divide"):
            return inputs[0] - inputs[1]
        case p.Elementwise(function) if function not in _HOMOGENEOUS:
            return None if any(inputs) else 0
    # Zero has every degree.
    found = {known[source] for source in node.inputs if splat_value(source) != 0}
    return None if len(found) > 1 else next(iter(found), 0)


def _grown(degree: int, factor: Size, examples: Size) -> int | None:
    """The degree after multiplying by a size."""
    growing = sizes.names_in(examples)
    found = {sum(bool(atom.names & growing) for atom in term) for term in sizes.terms_of(factor)}
    return None if len(found) > 1 else degree + next(iter(found), 0)
