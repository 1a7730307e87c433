"""The three kinds of object file that a stage is linked from: kernels, its entry, the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources
from typing import Any

from pullback.backends.cpu import launches
from pullback.backends.cpu.codegen.builder import Builder, Value, assemble, integer, object_code
from pullback.backends.cpu.codegen.nests import emit_nest
from pullback.backends.cpu.codegen.vectors import Scope, Vectorizer
from pullback.backends.cpu.loops import Nest, Routine, Statement
from pullback.backends.cpu.machine import Machine
from pullback.ir import Size
from pullback.ir.kernels import Buffer
from pullback.ir.kernels.indexing import extent, unflatten
from pullback.ir.sizes import Name
from pullback.ir.types import INT32, INT64


def kernel_object(code: launches.KernelCode, size_names: Sequence[str], machine: Machine) -> bytes:
    functions = [
        _routine_function(symbol, routine, size_names)
        for symbol, routine in zip(code.symbols, code.routines, strict=True)
    ]
    return object_code(functions, machine, optimization=2)


def _routine_function(symbol: str, routine: Routine, size_names: Sequence[str]) -> Any:
    """`symbol(task, sizes…, buffers…, scratch…)` runs one task."""
    b = Builder()
    task = Name("%task", routine.tasks)
    names = {name: b.integer_parameter() for name in (task.text, *size_names)}
    pointers = {x: b.pointer_parameter(x.dtype) for x in (*routine.buffers, *routine.scratch)}
    digits = unflatten(task.size, list(map(extent, routine.grid)))
    _emit(
        _defining(Scope(b, pointers, names), dict(zip(routine.grid, digits, strict=True))),
        routine.body,
    )
    return b.finish(symbol)


def _defining(scope: Scope, values: dict[Name, Size]) -> Scope:
    v = Vectorizer(scope)
    return scope.naming({name: v.size(value) for name, value in values.items()})


def _emit(scope: Scope, body: Sequence[Statement]) -> None:
    for statement in body:
        if isinstance(statement, Nest):
            emit_nest(scope, statement)
            continue
        with scope.builder.loop(Vectorizer(scope).size(extent(statement.axis))) as counter:
            inner = scope.naming({statement.axis: counter})
            _emit(_defining(inner, dict(statement.derived)), statement.body)


def entry_object(sequence: launches.Launches, machine: Machine) -> bytes:
    """`pullback_stage(frame)`, which every thread runs from top to bottom. See `runtime.ll`."""
    b = Builder()
    frame = b.pointer_parameter(INT64)

    def word(position: int) -> Value:
        return b.load(frame, integer(position))

    def beyond(base: Value, offset: Value) -> Value:
        return b.operation("Add", base, offset)

    counters, scratch, arena = map(word, range(launches.FRAME_HEADER))
    sizes = [word(launches.FRAME_HEADER + i) for i in range(len(sequence.size_names))]
    v = Vectorizer(Scope(b, {}, dict(zip(sequence.size_names, sizes, strict=True))))
    thread = b.call("pullback_join", counters)
    scratch = beyond(scratch, b.operation("Mul", thread, integer(sequence.scratch_bytes)))
    first = launches.FRAME_HEADER + len(sizes)
    slots = {buffer: first + i for i, buffer in enumerate(sequence.external)}

    def address(buffer: Buffer) -> Value:
        if buffer not in slots:
            return beyond(arena, v.size(sequence.arena.offsets[buffer]))
        # An empty tensor may have no address, and a masked load needs one.
        is_empty = b.operation("EQ", v.size(buffer.count), integer(0))
        return b.operation("Select", is_empty, arena, word(slots[buffer]))

    for number, step in enumerate(sequence.steps, start=1):
        if not isinstance(step, launches.Launch):
            for buffer in step.reads:
                verdict = b.load(b.pointer_at(address(buffer), INT64), integer(0))
                with b.block() as stop:
                    b.leave()
                b.branch(b.operation("GE", verdict, integer(0)), stop)
            continue
        private = [
            beyond(scratch, integer(at)) for at in launches.scratch_offsets(step.routine)[:-1]
        ]
        arguments = [*sizes, *map(address, step.buffers), *private]
        queue = (
            beyond(counters, integer(number * launches.COUNTER_BYTES)),
            v.size(step.routine.tasks),
        )
        task = b.variable(b.call("pullback_claim", *queue))
        with b.while_not_negative(task):
            b.call(step.symbol, b.read(task), *arguments, returns=INT32)
            b.assign(task, b.call("pullback_finish", *queue))
    return object_code([b.finish("pullback_stage")], machine, optimization=1)


def runtime_object(machine: Machine) -> bytes:
    source = resources.files("pullback.backends.cpu").joinpath("runtime.ll").read_text()
    pause = {"x86_64": "llvm.x86.sse2.pause()", "aarch64": "llvm.aarch64.hint(i32 1)"}
    return assemble(source.replace("SPIN_HINT", pause[machine.architecture]), machine)
