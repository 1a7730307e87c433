"""The text form of the program that a launch's threads run, for `PULLBACK_DUMP`."""

from __future__ import annotations

from collections.abc import Mapping

from pullback.backends.gpu import threads
from pullback.ir.kernels import Buffer, scalars
from pullback.ir.kernels.printer import (
    format_axes,
    format_block,
    format_conditions,
    format_size,
    format_stores,
)


def format_program(program: threads.ThreadProgram, arguments: Mapping[Buffer, Buffer]) -> str:
    bound = ", ".join(f"{x}={arguments[x]}" for x in program.parameters)
    own = (x for x in program.buffers if x not in program.parameters)
    arrays = [f"{type(x).__name__.lower()} {x}: {x.dtype}[{x.count}]" for x in own]
    header = f"{program.family}({bound}) block < {program.blocks}"
    return format_block(header, [f"// {program.summary}", *arrays, *_lines(program.body)])


def _lines(body: threads.Body) -> list[str]:
    lines = []
    for statement in body:
        match statement:
            case threads.Define(values):
                lines += [f"{format_size(x.size)} = {format_size(at)}" for x, at in values.items()]
            case threads.Assign(stores, is_atomic):
                text = format_stores(stores)
                lines.append(format_block("atomic", [text]) if is_atomic else text)
            case threads.Loop(axis, inner, is_unrolled):
                word = "unroll" if is_unrolled else "for"
                lines.append(format_block(f"{word} {format_axes([axis])}", _lines(inner)))
            case threads.When((), inner):
                lines += _lines(inner)
            case threads.When(conditions, inner):
                lines.append(format_block(f"if {format_conditions(conditions)}", _lines(inner)))
            case threads.Barrier():
                lines.append("barrier")
            case threads.Instruction(function, places, values):
                addresses = (f"&{x.buffer}[{format_size(x.index)}]" for x in places)
                texts = (format_size(scalars.as_index(x)) for x in values)
                lines.append(f"{function}({', '.join([*addresses, *texts])})")
    return lines
