"""Every pass between a differentiated graph and a backend, in order.

A CPU then goes on with `winograd`, `strips` and `schedule`, in backends/cpu/launches.py, and a GPU
with `strips` and `schedule`. `PULLBACK_DUMP=folder` shows the result of each;
docs/architecture.md follows a model through them.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from pullback.backends import Backend
from pullback.compiler.lowering.blocks import in_blocks
from pullback.compiler.lowering.blocks.exposing import expose_squares
from pullback.compiler.lowering.fusion import fuse
from pullback.compiler.lowering.kernels import write_kernels
from pullback.compiler.lowering.memory import rematerialize, reorder
from pullback.compiler.lowering.narrowing import narrow_stores
from pullback.compiler.passes.chacha20 import spell_out_chacha20
from pullback.compiler.passes.checks import lift_checks
from pullback.compiler.passes.halves import narrow_loops, widen_arithmetic
from pullback.compiler.passes.hoisting import hoist_from_loops
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.loops import merge_loops, prune_loops
from pullback.compiler.passes.overlap_add import gather_overlap_adds
from pullback.compiler.passes.pieces import join_pieces
from pullback.compiler.passes.simplify import simplify
from pullback.compiler.passes.tallies import spell_out_tallies
from pullback.ir import Graph, Stage, dump, verify
from pullback.ir.calls import Assertion
from pullback.ir.errors import VerificationError
from pullback.ir.kernels import Plan, Target
from pullback.ir.kernels.printer import format_plan
from pullback.ir.kernels.verify import verify_plan
from pullback.ir.loops import runs_in


def legalize(graph: Graph, backend: Backend) -> tuple[Graph, list[Assertion]]:
    """What every backend can rely on. These run at each compilation, before the cache is asked."""
    verify(graph)
    graph = _graph_pass(inline_calls, graph)
    graph = _graph_pass(widen_arithmetic, graph)
    if not backend.runs_tallies:
        graph = _graph_pass(spell_out_tallies, graph)
    if not backend.runs_chacha20:
        graph = _graph_pass(spell_out_chacha20, graph)
    return dump.run_pass("lift_checks", lift_checks, graph, show=lambda lifted: str(lifted[0]))


def optimize_loops(graph: Graph) -> Graph:
    if not runs_in(graph.nodes):
        return graph
    graph = _graph_pass(merge_loops, graph)
    graph = _graph_pass(prune_loops, graph)
    graph = _graph_pass(join_pieces, graph)
    graph = _graph_pass(hoist_from_loops, graph)
    return _graph_pass(narrow_loops, graph)


def optimize(graph: Graph) -> Graph:
    """For backends that take kernels."""
    result = _graph_pass(simplify, optimize_loops(graph))
    result = _graph_pass(join_pieces, result)
    result = _graph_pass(gather_overlap_adds, result)
    verify(result, graph)
    return result


def lower(stage: Stage, target: Target) -> Plan:
    """From a legal graph to fused kernels."""
    graph = optimize(stage.graph)
    if target.takes_strips:
        graph = _graph_pass(expose_squares, graph)
    stage = dataclasses.replace(stage, graph=graph)
    plan = _plan_pass(write_kernels, stage, target, lambda body: lower(body, target))
    plan = _plan_pass(in_blocks, plan, target)
    plan = _plan_pass(narrow_stores, plan)
    plan = _plan_pass(fuse, plan)
    plan = _plan_pass(reorder, plan)
    plan = _plan_pass(rematerialize, plan, target)
    verify_plan(plan)
    return dataclasses.replace(plan, frozen=tuple(plan.arguments[i] for i in stage.frozen))


def _graph_pass(function: Callable[[Graph], Graph], graph: Graph) -> Graph:
    result = dump.run_pass(function.__name__, function, graph)
    for old, new in zip(graph.outputs, result.outputs, strict=True):
        if new.type != old.type:
            raise VerificationError(
                f"the pass {function.__name__}: expected an output of {old.type}, got {new.type}"
            )
    if dump.is_on():  # Then a fault shows after the very pass that made it.
        verify(result, graph)
    return result


def _plan_pass(function: Callable[..., Plan], *arguments: object) -> Plan:
    plan = dump.run_pass(function.__name__, function, *arguments, show=format_plan)
    if dump.is_on():
        verify_plan(plan)
    return plan
