"""A training step as phases: the gradients, then the update.

Each phase is a function of its own. They are chained into one native call when nothing has to
come between them. Micro-batches and other processes do, and cut the step in two:

    gradients → [clipping] → update
    gradients → accumulation  |  averaging → [clipping] → update

In a private step the gradients are sums of clipped ones, and noising precedes the rest.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pullback import ops
from pullback.compiler.training.privacy import Privacy
from pullback.compiler.transforms.autodiff import gradients
from pullback.ir import Graph, Node, Tensor, full, placeholder
from pullback.ir.graph import replace


@dataclass(frozen=True)
class Phase:
    inputs: Sequence[Node]
    results: Sequence[Node]
    writes: Mapping[Node, Node]
    """The new value of each input that is state."""

    @property
    def graph(self) -> Graph:
        return Graph(tuple(self.inputs), (*self.results, *self.writes.values()))

    @property
    def updates(self) -> dict[int, int]:
        """`writes` by position in `graph`, as `compile_graph` takes them."""
        position = {node: i for i, node in enumerate(self.inputs)}
        return {len(self.results) + i: position[state] for i, state in enumerate(self.writes)}


def with_gradients(forward: Phase, parameters: Sequence[Tensor]) -> Phase:
    """From a phase whose result is a loss, to one whose results are the loss and its gradients."""
    (loss,) = map(Tensor, forward.results)
    grads = gradients([loss], [full((), 1, loss.dtype)], parameters)
    return Phase(forward.inputs, [loss.node, *(grad.node for grad in grads)], forward.writes)


def clipping(parameters: Sequence[Tensor], limit: float) -> Phase:
    """From the parameters' gradients to the same, limited to a global norm."""
    grads = _one_each("grad", parameters)
    return Phase(_nodes(grads), _nodes(ops.clip_by_global_norm(grads, limit)), {})


def noising(parameters: Sequence[Tensor], privacy: Privacy) -> Phase:
    """Takes sums of clipped gradients, a key and the count of steps. Returns the gradients."""
    sums = _one_each("clipped_sum", parameters)
    key, steps = placeholder("noise_key", (), "int64"), placeholder("private_steps", (), "int64")
    grads = privacy.noisy_means(sums, ops.derive_key(key, steps))
    return Phase(_nodes([*sums, key, steps]), _nodes(grads), {steps.node: (steps + 1).node})


def accumulation(parameters: Sequence[Tensor]) -> Phase:
    """Takes a weight, the gradients, their running sums and `is_first`. Returns the weight."""
    weight, is_first = placeholder("weight", (), "float64"), placeholder("is_first", (), bool)
    grads, sums = _one_each("grad", parameters), _one_each("sum", parameters)
    # A mean over nothing has no weight, and may have a gradient of NaN.
    terms = [ops.where(weight == 0, 0, weight.astype(g.dtype) * g) for g in grads]
    writes = {
        s.node: (ops.where(is_first, 0, s) + t).node for s, t in zip(sums, terms, strict=True)
    }
    return Phase(_nodes([weight, *grads, *sums, is_first]), [weight.node], writes)


def averaging(parameters: Sequence[Tensor]) -> Phase:
    """Takes the running sums and their total weight. Returns the gradients."""
    sums, total = _one_each("sum", parameters), placeholder("total_weight", (), "float64")
    scale = ops.where(total == 0, 0, 1 / total)
    return Phase(_nodes([*sums, total]), _nodes([s * scale.astype(s.dtype) for s in sums]), {})


def chain(first: Phase, second: Phase, count: int) -> Phase:
    """Feed the last `count` results of `first` to the first inputs of `second`.

    An input that both have is shared. `second` must not read what `first` writes.
    """
    kept = len(first.results) - count
    fed = dict(zip(second.inputs[:count], first.results[kept:], strict=True))
    return Phase(
        list(dict.fromkeys([*first.inputs, *second.inputs[count:]])),
        [*first.results[:kept], *replace(second.results, fed)],
        {
            **first.writes,
            **dict(zip(second.writes, replace([*second.writes.values()], fed), strict=True)),
        },
    )


def _one_each(role: str, parameters: Sequence[Tensor]) -> list[Tensor]:
    return [placeholder(f"{role}_{i}", x.shape, x.dtype) for i, x in enumerate(parameters)]


def _nodes(tensors: Sequence[Tensor]) -> list[Node]:
    return [x.node for x in tensors]
