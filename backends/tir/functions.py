"""The IR's scalar functions on vectors, with the reference backend's answers for NaN and zero."""

from __future__ import annotations

import numpy as np

from pullback.backends.tir import halves
from pullback.backends.tir.builder import BYTE, Builder, Value, constant
from pullback.backends.tir.elementary import inlined
from pullback.ir import DType
from pullback.ir.errors import UnsupportedError
from pullback.ir.types import BOOL, is_half

_NODES = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "logical_and": "And",
    "logical_or": "Or",
    "logical_not": "Not",
    "bitwise_and": "BitwiseAnd",
    "bitwise_or": "BitwiseOr",
    "bitwise_xor": "BitwiseXor",
    "select": "Select",
}
_COMPARISONS = {"less": "LT", "less_equal": "LE", "equal": "EQ"}
_INTRINSICS = {
    "fma": "fmuladd",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "round": "nearbyint",
    "exp": "exp",
    "log": "log",
    "sin": "sin",
    "cos": "cos",
    "arctan": "atan",
    "tanh": "tanh",
    "power": "pow",
}
_LIBRARY = {"erf", "expm1", "fmod", "log1p"}


def apply(b: Builder, function: str, *arguments: Value) -> Value:
    def of(function: str, *arguments: Value) -> Value:
        return apply(b, function, *arguments)

    x = arguments[0]
    is_float = x.dtype.kind == "f"
    if function in ("add", "subtract", "multiply") and not is_float:
        return b.wrapping(_NODES[function], *arguments)
    if function == "multiply":
        return b.rounded(b.operation("Mul", *arguments))
    if function in _NODES:
        return b.operation(_NODES[function], *arguments)
    if function in _COMPARISONS:
        ordered = [b.cast(a, BYTE) if a.dtype == BOOL else a for a in arguments]
        return b.operation(_COMPARISONS[function], *ordered)
    if (polynomial := inlined(b, function, x)) is not None:
        return polynomial
    if function in _INTRINSICS:
        return b.intrinsic(_INTRINSICS[function], *arguments)
    if function in _LIBRARY:
        return b.library_function(function, *arguments)
    zero, one = constant(0, x.dtype), constant(1, x.dtype)
    match function:
        case "not_equal":
            # TVM's own comparison is false for NaN.
            return of("logical_not", of("equal", *arguments))
        case "isnan":
            return of("not_equal", x, x)
        case "maximum" | "minimum":
            y = arguments[1]
            wins = of("less", y, x) if function == "maximum" else of("less", x, y)
            return of("select", of("logical_or", wins, of("isnan", x)) if is_float else wins, x, y)
        case "negative":
            return of("subtract", constant(-0.0, x.dtype), x)
        case "abs" if is_float:
            return b.intrinsic("fabs", x)
        case "abs":
            return of("select", of("less", x, zero), of("negative", x), x)
        case "relu":
            return of("select", of("less_equal", x, zero), zero, x)
        case "sign":
            negative = of("select", of("less", x, zero), of("negative", one), x)
            return of("select", of("less", zero, x), one, negative)
        case "sigmoid":
            return of("divide", one, of("add", one, of("exp", of("negative", x))))
        case "left_shift" | "right_shift":
            return _checked_shift(b, function == "left_shift", *arguments)
        case "floor_divide":
            return _checked_floor_divide(b, *arguments)
    raise UnsupportedError(f"cpu: no code for the scalar function {function}")


def cast(b: Builder, x: Value, dtype: DType) -> Value:
    if x.dtype != dtype and (is_half(x.dtype) or is_half(dtype)):
        return b.converted(x, dtype) or halves.cast(b, x, dtype)
    if dtype == BOOL and x.dtype != BOOL:
        return apply(b, "not_equal", x, constant(0, x.dtype))
    if x.dtype.kind == "f" and dtype.kind in "iu":
        # LLVM may assume that the float fits, and then drop the bounds check of an index.
        limits = np.iinfo(dtype)
        highest = np.nextafter(x.dtype.type(limits.max + 1), 0)
        for node, limit in ("GT", limits.min), ("LT", highest):
            bound = constant(float(limit), x.dtype)
            x = b.operation("Select", b.operation(node, x, bound), x, bound)
    return b.cast(x, dtype)


def floor_divide(b: Builder, x: Value, y: Value) -> Value:
    """For a divisor that cannot trap."""
    zero = constant(0, x.dtype)
    quotient = b.operation("Div", x, y)
    if x.dtype.kind == "u":
        return quotient
    rest = b.operation("Mod", x, y)
    signs_differ = b.operation("LT", b.operation("BitwiseXor", rest, y), zero)
    rounded_up = b.operation("And", b.operation("NE", rest, zero), signs_differ)
    return b.operation("Sub", quotient, b.cast(rounded_up, x.dtype))


def _checked_floor_divide(b: Builder, x: Value, y: Value) -> Value:
    """The processor traps on x / 0, and on the lowest integer / −1."""
    zero, one = constant(0, x.dtype), constant(1, x.dtype)
    traps = b.operation("EQ", y, zero)
    if x.dtype.kind == "i":
        traps = b.operation("Or", traps, b.operation("EQ", y, constant(-1, x.dtype)))
    quotient = floor_divide(b, x, b.operation("Select", traps, one, y))
    return b.operation("Select", traps, b.operation("Mul", x, y), quotient)


def _checked_shift(b: Builder, is_left: bool, x: Value, count: Value) -> Value:
    """LLVM leaves a shift by the whole width undefined."""
    zero, last = constant(0, x.dtype), constant(8 * x.dtype.itemsize - 1, x.dtype)
    fits = b.operation("EQ", b.operation("BitwiseAnd", count, last), count)
    shifted = b.operation(
        "LShift" if is_left else "RShift", x, b.operation("Select", fits, count, last)
    )
    keeps_sign = x.dtype.kind == "i" and not is_left
    return shifted if keeps_sign else b.operation("Select", fits, shifted, zero)
