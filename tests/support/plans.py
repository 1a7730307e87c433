"""Graphs and plans for tests of passes. No native code is built."""

import textwrap

import numpy as np

from pullback.compiler.driver import compile_graph
from pullback.compiler.pipeline import lower
from pullback.ir import TensorType, trace
from pullback.ir.kernels import Target
from pullback.ir.kernels.printer import format_plan

CPU = Target()


def graph_of(function, *shapes):
    """Each input is a shape of float32, or a `TensorType`."""
    types = [x if isinstance(x, TensorType) else TensorType(x, np.dtype("f")) for x in shapes]
    return trace(function, dict(zip(function.__code__.co_varnames, types, strict=False)))


def plan_of(function, *shapes, target=CPU, **options):
    graph = graph_of(function, *shapes)
    return lower(compile_graph(graph, "reference", **options).stage, target)


def assert_printed(plan, expected):
    """All but the first line and the last, which hold the arguments."""
    body = textwrap.dedent("\n".join(format_plan(plan).splitlines()[1:-1]))
    assert body == textwrap.dedent(expected).strip(), f"the plan is:\n{body}"
