"""torch's fake tensors and symbolic numbers, as IR types and sizes."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from pullback import ops
from pullback.compiler.training.domain import Condition
from pullback.compiler.transforms.data_sizes import as_number, data_in, resized
from pullback.ir import Shape, Size, Tensor, TensorType, as_tensor, sizes, types
from pullback.ir.errors import UnsupportedError
from pullback.ops.pointwise import trunc

Symbols = Mapping[Any, Any]
"""What each of torch's sympy symbols stands for: a size, a float, or a float64 scalar from data."""

_DTYPES = {getattr(torch, dtype.name): dtype for dtype in types.DTYPES}


def _quotient(a: Size, b: Size) -> Size:
    """Python's, but for a divisor of zero, which another guard then rules out."""
    if data_in(b):
        return as_number(as_tensor(a) // _divisor(as_tensor(b)))
    # torch's symbols are at least 2. The IR divides only by what is not negative.
    least = sizes.substitute(b, {name: name.size + 2 for name in sizes.names_in(b)})
    if isinstance(b, int) or sizes.at_most(0, least):
        return sizes.floor_divide(a, b)
    sign = 1 - 2 * sizes.minimum(sizes.maximum(-b, 0), 1)
    return sizes.floor_divide(a * sign, sizes.maximum(b, -b))


def _divisor(x: Tensor) -> Tensor:
    return ops.check(x, x != 0, "expected to divide a Python number by anything but zero")


def _remainder(a: Size, b: Size) -> Size:
    return a - _quotient(a, b) * b


_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": _quotient,
    "CleanDiv": _quotient,
    "Mod": _remainder,
    "PythonMod": _remainder,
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
_ON_DATA: dict[str, Callable[..., Tensor]] = {
    "IntTrueDiv": lambda a, b: a / _divisor(b),
    "FloatTrueDiv": lambda a, b: a / _divisor(b),
    "PowByNatural": lambda a, b: ops.round(a**b),
    "Abs": abs,
    "Min": lambda *x: functools.reduce(ops.minimum, x),
    "Max": lambda *x: functools.reduce(ops.maximum, x),
    "TruncToInt": lambda x: x.astype("int64"),
    "TruncToFloat": trunc,
    "FloorToInt": lambda x: x.map("floor"),
    "CeilToInt": lambda x: x.map("ceil"),
    "RoundToInt": lambda x: x.map("round"),
    **{
        f"OpaqueUnaryFn_{name}": getattr(ops, name) for name in ("sqrt", "exp", "log", "sin", "cos")
    },
}
"""For what depends on data. Of the batch's sizes alone, these are left to the trace's guards."""
_PREDICATES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
}


def type_of(fake: torch.Tensor, symbols: Symbols) -> TensorType:
    """A complex tensor's is that of its pairs."""
    if fake.dtype.to_real() not in _DTYPES or fake.layout != torch.strided:
        raise UnsupportedError(f"with a result of {fake.dtype} in the layout {fake.layout}")
    shape = (n if isinstance(n, int) else size_of(n.node.expr, symbols) for n in fake.shape)
    return TensorType((*shape, *[2] * fake.is_complex()), _DTYPES[fake.dtype.to_real()])


def as_inferred(y: Tensor, shape: Shape) -> Tensor:
    """y, with torch's n for a length of max(0, n). Its guards keep a length from being negative."""
    if y.shape == shape or y.ndim != len(shape):
        return y
    if any(own not in (n, sizes.maximum(n, 0)) for own, n in zip(y.shape, shape, strict=True)):
        return y
    return resized(y, shape)


def number_of(number: torch.SymInt | torch.SymFloat | torch.SymBool, symbols: Symbols) -> Any:
    """A size, a float, or a scalar."""
    if isinstance(number, torch.SymBool):
        if not _is_data(number.node.expr, symbols):
            raise UnsupportedError("on a comparison of sizes")
        return scalar_of(number.node.expr, symbols)
    if isinstance(number, torch.SymInt):
        return size_of(number.node.expr, symbols)
    floats = {symbol: x for symbol, x in symbols.items() if isinstance(x, float)}
    if (known := number.node.expr.subs(floats)).is_Number:
        return float(known)
    return scalar_of(number.node.expr, symbols).astype("float64")


def size_of(expr: Any, symbols: Symbols) -> Size:
    if expr.is_Integer:
        return int(expr)
    if expr in symbols:
        return types.as_size(symbols[expr])
    if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
        return sizes.product([size_of(expr.base, symbols)] * int(expr.exp))
    if type(expr).__name__ == "Abs":
        return sizes.maximum(size := size_of(expr.args[0], symbols), -size)
    if type(expr).__name__ not in _ON_SIZES and _is_data(expr, symbols):
        return as_number(_from_data(expr, symbols))
    combine = _lookup(_ON_SIZES, expr)
    return functools.reduce(combine, (size_of(term, symbols) for term in expr.args))


def condition_of(expr: Any, symbols: Symbols) -> Condition:
    text = text_of(expr, symbols)
    try:
        return Condition(text, names_in(expr, symbols), scalar_of(expr, symbols))
    except UnsupportedError:
        raise UnsupportedError(
            f"cannot check the guard {text} at run time; fix the sizes"
        ) from None


def names_in(expr: Any, symbols: Symbols) -> frozenset[str]:
    found = (symbols[symbol] for symbol in expr.free_symbols if symbol in symbols)
    return frozenset(name.text for size in found for name in sizes.names_in(size))


def text_of(condition: Any, symbols: Symbols) -> str:
    """As Python would spell it."""
    texts = {
        str(symbol): str(size) if isinstance(size, int) or sizes.as_atom(size) else f"({size})"
        for symbol, size in symbols.items()
        if symbol in condition.free_symbols
    }
    code = PythonPrinter().doprint(condition)
    text = re.sub(r"\w+", lambda word: texts.get(word[0], word[0]), code)
    return text if condition.is_Relational else f"({text})"


def scalar_of(expr: Any, symbols: Symbols) -> Tensor:
    """A bool, an int64 or a float64."""
    # Where there is no bound, torch may assert a multiple of the largest int64.
    if expr.is_integer and not (expr.is_Float or (expr.is_Integer and abs(expr) >= 2**63)):
        return as_tensor(size_of(expr, symbols))
    if isinstance(item := symbols.get(expr), Tensor):
        return item
    if expr.is_Boolean and expr.is_Atom:
        return as_tensor(bool(expr))
    if (type(expr).__name__ in _ON_DATA or expr.is_Piecewise) and _is_data(expr, symbols):
        return _from_data(expr, symbols)
    if expr.is_Number or isinstance(symbols.get(expr), float):
        return as_tensor(float(symbols.get(expr, expr)), "float64")
    if expr.is_Not:
        return ~scalar_of(expr.args[0], symbols)
    combine = _lookup(_PREDICATES | _ON_FLOATS, expr)
    dtype = "float64" if type(expr).__name__ in _ON_FLOATS else None
    return functools.reduce(combine, (as_tensor(scalar_of(x, symbols), dtype) for x in expr.args))


def _is_data(expr: Any, symbols: Symbols) -> bool:
    found = (symbols[symbol] for symbol in expr.free_symbols if symbol in symbols)
    return any(isinstance(x, Tensor) or data_in(x) for x in found)


def _from_data(expr: Any, symbols: Symbols) -> Tensor:
    dtype = "int64" if expr.is_integer else "float64"
    if expr.is_Piecewise:
        result = as_tensor(0, dtype)
        for value, condition in reversed(expr.args):
            result = ops.where(scalar_of(condition, symbols), scalar_of(value, symbols), result)
        return result.astype(dtype)
    operands = (scalar_of(x, symbols).astype("float64") for x in expr.args)
    return as_tensor(_lookup(_ON_DATA, expr)(*operands), dtype)


def _lookup(table: Mapping[str, Any], expr: Any) -> Any:
    if expr.is_Symbol:
        raise UnsupportedError("whose size or value depends on data")
    if type(expr).__name__ not in table:
        raise UnsupportedError(f"with the size expression {expr}")
    return table[type(expr).__name__]
