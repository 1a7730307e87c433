"""Spell out a scheduled kernel as a function, statement by statement."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pullback.backends.cpu.codegen.nests import emit_nest
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer
from pullback.backends.cpu.loops import Branch, Nest, Runs, ScheduledKernel, Statement
from pullback.backends.cpu.machine import Machine
from pullback.backends.tir.llvm import LlvmBuilder, Module
from pullback.ir import Size, sizes
from pullback.ir.kernels import scalars
from pullback.ir.kernels.indexing import extent, unflatten
from pullback.ir.kernels.scalars import Substitution
from pullback.ir.sizes import Name
from pullback.ir.types import BOOL


def kernel_module(
    symbol: str, scheduled: ScheduledKernel, size_names: Sequence[str], machine: Machine
) -> Module:
    """`symbol(task, sizes…, buffers…, scratch…)` runs one task."""
    b = LlvmBuilder(machine.has_gathers, machine.converts_float16, machine.level == 3)
    task = Name("%task", scheduled.tasks)
    names = {name: b.integer_parameter() for name in (task.text, *size_names)}
    pointers = {x: b.pointer_parameter(x.dtype) for x in (*scheduled.buffers, *scheduled.scratch)}
    digits = unflatten(task.size, list(map(extent, scheduled.grid)))
    grid = dict(zip(scheduled.grid, digits, strict=True))
    _emit(_defining(Scope(b, pointers, names), grid), scheduled.body)
    return b.module(symbol, machine.for_llvm)


def _defining(scope: Scope, values: Mapping[Name, Size]) -> Scope:
    """Here and now, since LLVM takes no division out of a loop."""
    v = Vectorizer(scope)
    return scope.naming({name: v.b.evaluated(v.size(at)) for name, at in values.items()})


def _emit(scope: Scope, body: Sequence[Statement]) -> None:
    for statement in body:
        if isinstance(statement, Nest):
            emit_nest(scope, statement)
        elif isinstance(statement, Runs):
            _emit_runs(scope, statement)
        elif isinstance(statement, Branch):
            with scope.builder.block() as taken:
                _emit(scope, statement.body)
            scope.builder.branch(Vectorizer(scope).value(scalars.holds(statement.when)), taken)
        else:
            with scope.builder.loop(Vectorizer(scope).size(extent(statement.axis))) as counter:
                inner = scope.naming({statement.axis: counter})
                _emit(inner.hiding(statement.derived), statement.body)


def _emit_runs(scope: Scope, runs: Runs) -> None:
    b, v, position = scope.builder, Vectorizer(scope), Name("%position")
    # The last position stands in for the one after it, which may not be read.
    following = sizes.minimum(position.size + 1, runs.stop - 1)
    keys = (Substitution({runs.first: at}).scalar(runs.key) for at in (position.size, following))
    is_last = scalars.holds(scalars.conditions([position.size + 1 - runs.stop]))
    ends = scalars.apply("logical_or", scalars.apply("not_equal", *keys, dtype=BOOL), is_last)
    first = b.variable(start := v.size(runs.start))
    with b.loop(v.size(runs.stop - runs.start)) as counter:
        here = Vectorizer(scope.naming({position: b.operation("Add", start, counter)}))
        is_end, after = here.value(ends), here.size(position.size + 1)
        with b.block() as finished:
            length = b.operation("Sub", after, begun := b.read(first))
            inner = scope.naming({runs.first: begun, runs.length: length})
            _emit(inner, [Branch(runs.when, runs.body)])
            b.assign(first, after)
        b.branch(is_end, finished)
