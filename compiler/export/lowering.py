"""From the IR's primitives to ONNX's operators, by rewriting one family after another."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce

from pullback.compiler.export.calls import lower_calls
from pullback.compiler.export.convolutions import recognise_convolution
from pullback.compiler.export.halves import carry_in_float32
from pullback.compiler.export.indexed import lower_indexed
from pullback.compiler.export.lattices import lower_lattice
from pullback.compiler.export.loops import lower_loops
from pullback.compiler.export.movement import lower_movement
from pullback.compiler.export.named_sizes import measure_inputs
from pullback.compiler.export.pointwise import (
    expand_function,
    lower_pointwise,
    spell_out_random,
)
from pullback.compiler.export.pooling import recognise_pooling, recognise_pooling_gradient
from pullback.compiler.export.preconditions import Preconditions, enforce
from pullback.compiler.export.products import absorb_transposes, lower_product
from pullback.compiler.export.reductions import lower_reduction
from pullback.compiler.export.square_weights import copy_square_weights
from pullback.compiler.export.tidy import drop_empty, shorten_chain
from pullback.compiler.export.windows import lower_window
from pullback.compiler.export.words import draw_in_words, require_64_bits
from pullback.compiler.passes.chacha20 import spell_out_chacha20
from pullback.compiler.passes.hoisting import hoist_from_loops
from pullback.compiler.passes.loops import merge_loops, prune_loops
from pullback.compiler.passes.simplify import simplify, without_barriers
from pullback.compiler.passes.tallies import spell_out_tally
from pullback.ir import Graph, Node
from pullback.ir.loops import everywhere


def lower(graph: Graph, opset: int, required: Preconditions) -> Graph:
    """The same function, made of inputs, constants, `Standard` operators and `Looped` alone."""
    graph = Graph(graph.inputs, (*graph.outputs, *(zero.node for zero in required.values())))
    graph = simplify(carry_in_float32(without_barriers(lower_calls(graph, opset))))
    graph = draw_in_words(hoist_from_loops(prune_loops(merge_loops(graph))))
    graph = simplify(spell_out_chacha20(graph.rewrite(everywhere(require_64_bits))))
    return enforce(measure_inputs(_lower_primitives(graph, opset)), list(required))


def _lower_primitives(graph: Graph, opset: int) -> Graph:
    # Each line is one walk over the graph. A rule may build any primitive that a later line lowers.
    # Structure is recognised first, while the windows are still there to be seen.
    walks: list[list[Callable[[Node], Node]]] = [
        [spell_out_tally],
        [drop_empty, recognise_convolution, recognise_pooling_gradient],
        [partial(recognise_pooling, opset=opset)],
        [partial(lower_window, opset=opset), spell_out_random, lower_indexed],
        [expand_function, partial(lower_reduction, opset=opset)],
        [lower_product, lower_lattice],
        [shorten_chain],
        [lower_pointwise],
        [shorten_chain],
        [lower_movement],
    ]
    graph = absorb_transposes(lower_loops(graph, partial(_lower_primitives, opset=opset)))
    for rules in walks:
        graph = graph.rewrite(partial(reduce, lambda node, rule: rule(node), rules))
    return copy_square_weights(graph)
