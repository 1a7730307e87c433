"""Stop a run whose sizes the graph was not made for.

A runtime checks an input's fixed sizes, but takes an axis's name for a mere label. Two axes of one
name may then differ, and if one of them is 1 it broadcasts without a word.

    x[n, 3], y[n]   ->   zero = check(0, Shape(y)[0] == n, "expected axis 0 of y …")
                         y = Gather([y], zero)

An input waits for its zero, so that no other node fails first with a worse message.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from pullback import ops
from pullback.compiler.export.named_sizes import length_of, size_text, vector
from pullback.compiler.export.standard import standard
from pullback.ir import Graph, Node, Size, Tensor, sizes
from pullback.ir.graph import ancestry, dependents, replace

Preconditions: TypeAlias = dict[Node | None, Tensor]
"""The checked zero that each input waits for, and under None the one that all outputs do."""


def preconditions(
    inputs: Mapping[str, Node], axis_names: Mapping[str, str], zero: Tensor | None
) -> Preconditions:
    """`zero` has any further checks of the named sizes."""
    dynamic = [x for x in inputs.values() if not isinstance(x.type.count, int)]
    found: Preconditions = {} if zero is None else dict.fromkeys([None, *dynamic], zero)
    sources: dict[Size, str] = {}
    for name, x in inputs.items():
        for axis, size in enumerate(x.shape):
            if isinstance(sizes.as_atom(size), sizes.Name) and size not in sources:
                sources[size] = f"axis {axis} of {name}"
            elif not isinstance(size, int):
                text = size_text(size, axis_names)
                message = f"expected axis {axis} of {name} to have the size {text}"
                if size in sources:
                    message += f", like {sources[size]}"
                ok = length_of(x, axis).reshape(()) == size
                found[x] = ops.check(found.get(x, 0), ok, message)
    return found


def enforce(graph: Graph, waiting: Sequence[Node | None]) -> Graph:
    """The graph is lowered, and its last outputs are the zeros for `waiting`. The others remain."""
    count = len(graph.outputs) - len(waiting)
    zeros = dict(zip(waiting, graph.outputs[count:], strict=True))
    outputs = replace(graph.outputs[:count], {x: _after(x, zero) for x, zero in zeros.items() if x})
    if None in zeros:
        # A counter reads no input, and may yet count otherwise at another size.
        checked = dependents(ancestry(outputs), [zeros[None]])
        outputs = tuple(y if y in checked else _after(y, zeros[None]) for y in outputs)
    return Graph(graph.inputs, outputs)


def _after(x: Node, zero: Node) -> Node:
    """A copy. A Reshape would need none, but would hide x's shape from optimisers and importers."""
    stack = standard("Unsqueeze", Tensor(x), vector([0]), shape=(1, *x.shape))
    return standard("Gather", stack, Tensor(zero), shape=x.shape).node
