"""Stop a run whose sizes the graph was not made for.

A runtime checks an input's fixed sizes, but takes an axis's name for a mere label. Two axes of one
name may then differ, and if one of them is 1 it broadcasts without a word.

    x[n, 3], y[n]   ->   zero = Gather<"expected axis 0 of y …">([0], Shape(y)[0] != Shape(x)[0])
                         y = Gather([y], zero)

An input waits for the verdict, so that no other node fails first with a worse message.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pullback.compiler.export.lowering.named_sizes import length_of, size_text
from pullback.compiler.export.standard import Standard, standard, vector
from pullback.compiler.training.domain import Condition
from pullback.ir import Graph, Node, Size, Tensor, as_tensor, sizes
from pullback.ir.graph import ancestry, dependents, replace
from pullback.ir.types import INT64


@dataclass(frozen=True, eq=False)
class Precondition:
    message: str
    ok: Tensor
    subject: Node | None = None
    """The input that is unfit otherwise, or None if the whole graph is."""


def preconditions(
    inputs: Mapping[str, Node], axis_names: Mapping[str, str], condition: Condition | None
) -> list[Precondition]:
    sources: dict[Size, str] = {}
    found = []
    for name, x in inputs.items():
        for axis, size in enumerate(x.shape):
            if isinstance(sizes.as_atom(size), sizes.Name) and size not in sources:
                sources[size] = f"axis {axis} of {name}"
            elif not isinstance(size, int):
                text = size_text(size, axis_names)
                message = f"expected axis {axis} of {name} to have the size {text}"
                if size in sources:
                    message += f", like {sources[size]}"
                ok = length_of(x, axis).reshape(()) == as_tensor(size)
                found.append(Precondition(message, ok, x))
    if condition is not None:
        found.append(Precondition(condition.message, condition.ok))
    return found


def enforce(graph: Graph, required: Sequence[Precondition]) -> Graph:
    """The graph is lowered, and its last outputs are the `ok` of each. The others remain."""
    count = len(graph.outputs) - len(required)
    dynamic = [x for x in graph.inputs if not isinstance(x.type.count, int)]
    awaited: dict[Node, list[Tensor]] = defaultdict(list)
    of_the_whole = []
    for precondition, ok in zip(required, graph.outputs[count:], strict=True):
        zero = _zero_if(Tensor(ok), precondition.message)
        if precondition.subject is None:
            of_the_whole.append(zero)
        for x in dynamic if precondition.subject is None else [precondition.subject]:
            awaited[x].append(zero)
    outputs = replace(graph.outputs[:count], {x: _after(x, zs) for x, zs in awaited.items()})
    for zero in of_the_whole:
        # A counter reads no input, and may yet count otherwise at another size.
        checked = dependents(ancestry(outputs), [zero.node])
        outputs = tuple(y if y in checked else _after(y, [zero]) for y in outputs)
    return Graph(graph.inputs, outputs)


def _zero_if(ok: Tensor, message: str) -> Tensor:
    """Otherwise it fails, in a node named `message`."""
    failed = standard("Cast", standard("Not", ok), dtype=INT64, to=INT64)
    return vector([0]).apply(Standard("Gather", failed.type, title=message), failed)


def _after(x: Node, zeros: Sequence[Tensor]) -> Node:
    """A copy. A Reshape would need none, but would hide x's shape from optimisers and importers."""
    index, *others = zeros
    for other in others:
        index = standard("Add", index, other)
    stack = standard("Unsqueeze", Tensor(x), vector([0]), shape=(1, *x.shape))
    return standard("Gather", stack, index, shape=x.shape).node
