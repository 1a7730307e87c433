"""From the IR's primitives to ONNX's operators, by rewriting one family after another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from pullback.compiler.export.lowering.calls import lower_calls
from pullback.compiler.export.lowering.convolutions import recognise_convolution
from pullback.compiler.export.lowering.indexed import lower_indexed
from pullback.compiler.export.lowering.lattices import lower_lattice
from pullback.compiler.export.lowering.movement import lower_movement
from pullback.compiler.export.lowering.named_sizes import compute_sizes
from pullback.compiler.export.lowering.opsets import in_older_form
from pullback.compiler.export.lowering.pointwise import (
    expand_function,
    lower_pointwise,
    spell_out_random,
)
from pullback.compiler.export.lowering.pooling import recognise_pooling, recognise_pooling_gradient
from pullback.compiler.export.lowering.preconditions import Precondition, enforce
from pullback.compiler.export.lowering.products import absorb_transposes, lower_product
from pullback.compiler.export.lowering.reductions import lower_reduction
from pullback.compiler.export.lowering.tidy import drop_empty, shorten_chain
from pullback.compiler.export.lowering.windows import lower_window
from pullback.compiler.passes.simplify import simplify
from pullback.compiler.passes.tallies import spell_out_tally
from pullback.ir import Graph, Node


def lower(graph: Graph, opset: int, required: Sequence[Precondition]) -> Graph:
    """The same function, made of inputs, constants and `Standard` operators alone."""
    # A rule may build any primitive that a later rule lowers. Structure is recognised first, while
    # the windows are still there to be seen.
    rules: list[Callable[[Node], Node]] = [
        spell_out_tally,
        drop_empty,
        recognise_convolution,
        recognise_pooling_gradient,
        partial(recognise_pooling, opset=opset),
        partial(lower_window, opset=opset),
        spell_out_random,
        lower_indexed,
        expand_function,
        lower_reduction,
        lower_product,
        lower_lattice,
        shorten_chain,
        lower_pointwise,
        shorten_chain,
        lower_movement,
    ]
    verdicts = (precondition.ok.node for precondition in required)
    graph = Graph(graph.inputs, (*graph.outputs, *verdicts))
    graph = absorb_transposes(simplify(lower_calls(graph, opset)))
    for rule in rules:
        graph = graph.rewrite(rule)
    graph = enforce(compute_sizes(graph), required)
    return graph.rewrite(partial(in_older_form, opset=opset))
