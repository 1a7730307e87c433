"""What a .pt2 file assumes of its sizes, beyond their ranges: its guards, and its assertions.

A guard is stored as Python text, such as `L['x'].size()[0] % 7 != 0`. It is parsed, and never run.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from pullback.ir.errors import UnsupportedError

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": abs,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.trunc": math.trunc,
    "max": lambda *operands: functools.reduce(torch.sym_max, operands),
    "min": lambda *operands: functools.reduce(torch.sym_min, operands),
    "float": torch.sym_float,
    "int": torch.sym_int,
}


def relations_of(program: ExportedProgram, inputs: Sequence[Any]) -> list[Any]:
    """As sympy conditions on the symbols of the fake `inputs`."""
    asserting = torch.ops.aten._assert_scalar.default
    asserted = (node.args[0] for node in program.graph.nodes if node.target is asserting)
    verdicts = [x.meta["val"] for x in asserted if isinstance(x, torch.fx.Node)]
    for code in program._guards_code:
        try:
            verdicts.append(_value(ast.parse(code, mode="eval").body, _arguments(program, inputs)))
        except (SyntaxError, LookupError, TypeError, AttributeError):
            raise UnsupportedError(f"cannot check the model's guard {code}") from None
    return [x.node.expr for x in verdicts if isinstance(x, torch.SymBool)]


def _arguments(program: ExportedProgram, inputs: Sequence[Any]) -> dict[str, Any]:
    """The guards' `L`. Where the model takes `*args`, the file calls them `args_0` and so on."""
    signature = program.module_call_graph[0].signature
    assert signature is not None
    args, kwargs = pytree.tree_unflatten(inputs, signature.in_spec)
    found = dict(zip(signature.forward_arg_names or (), args, strict=False))
    starred: dict[str, dict[int, Any]] = {}
    for name, x in found.items():
        base, _, number = name.rpartition("_")
        if number.isdecimal():
            starred.setdefault(base, {})[int(number)] = x
    return {"flat_args": inputs, "args": args, "kwargs": kwargs, **starred, **found, **kwargs}


def _value(tree: ast.expr, arguments: Mapping[str, Any]) -> Any:
    value = functools.partial(_value, arguments=arguments)
    match tree:
        case ast.Constant(constant):
            return constant
        case ast.Name("L"):
            return arguments
        case ast.Subscript(container, key):
            return value(container)[value(key)]
        case ast.Attribute(owner, name) if not name.startswith("_"):
            return getattr(value(owner), name)
        case ast.Call(ast.Attribute(tensor, "size" | "stride" | "storage_offset" as method), []):
            return getattr(value(tensor), method)()
        case ast.Call(function, operands):
            return _FUNCTIONS[ast.unparse(function).removeprefix("torch.sym_")](
                *map(value, operands)
            )
        case ast.UnaryOp(sign, operand):
            return _OPERATORS[type(sign)](value(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.BoolOp(connective, terms):
            return functools.reduce(_OPERATORS[type(connective)], map(value, terms))
    raise SyntaxError
