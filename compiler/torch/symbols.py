"""torch's fake tensors and symbolic numbers, as IR types and sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pullback import ops
from pullback.ir import Size, Tensor, TensorType, as_tensor, sizes, types
from pullback.ir.errors import UnsupportedError

Symbols = Mapping[Any, Any]
"""What each of torch's sympy symbols stands for: a size, or a float."""

_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}
_ON_FLOATS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": ops.add,
    "Mul": ops.multiply,
    "IntTrueDiv": ops.divide,
    "FloatTrueDiv": ops.divide,
    "Pow": ops.power,
    "FloatPow": ops.power,
    "ToFloat": lambda x, _: x,
}


def type_of(fake: torch.Tensor, symbols: Symbols) -> TensorType:
    name = str(fake.dtype).removeprefix("torch.")
    if name not in map(str, types.DTYPES) or fake.layout != torch.strided:
        raise UnsupportedError(f"with a result of {fake.dtype} in the layout {fake.layout}")
    shape = (n if isinstance(n, int) else size_of(n.node.expr, symbols) for n in fake.shape)
    return TensorType(tuple(shape), types.as_dtype(name))


def number_of(number: torch.SymInt | torch.SymFloat, symbols: Symbols) -> Any:
    """A size, a float, or a float64 scalar."""
    if isinstance(number, torch.SymFloat):
        floats = {symbol: x for symbol, x in symbols.items() if isinstance(x, float)}
        if (known := number.node.expr.subs(floats)).is_Number:
            return float(known)
    convert = size_of if isinstance(number, torch.SymInt) else _float
    return convert(number.node.expr, symbols)


def size_of(expr: Any, symbols: Symbols) -> Size:
    if expr.is_Integer:
        return int(expr)
    if expr in symbols:
        return types.as_size(symbols[expr])
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return sizes.product([size_of(expr.base, symbols)] * int(expr.exp))
    if type(expr).__name__ == "Abs":
        return sizes.maximum(size := size_of(expr.args[0], symbols), -size)
    combine = _lookup(_ON_SIZES, expr)
    return functools.reduce(combine, (size_of(term, symbols) for term in expr.args))


def _float(expr: Any, symbols: Symbols) -> Tensor:
    if expr.is_Number:
        return as_tensor(float(expr), "float64")
    if isinstance(symbols.get(expr), float):
        return as_tensor(symbols[expr], "float64")
    if expr.is_integer:
        return as_tensor(size_of(expr, symbols), "float64")
    combine = _lookup(_ON_FLOATS, expr)
    return functools.reduce(combine, (_float(term, symbols) for term in expr.args))


def _lookup(table: Mapping[str, Any], expr: Any) -> Any:
    if expr.is_Symbol:
        raise UnsupportedError("whose size or value depends on data")
    if type(expr).__name__ not in table:
        raise UnsupportedError(f"with the size expression {expr}")
    return table[type(expr).__name__]
