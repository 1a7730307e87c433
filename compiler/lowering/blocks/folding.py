"""Arithmetic on positions as indices, and their comparisons as conditions.

    less(int64(i) - int64(j), 256)   ->   255 - i + j >= 0

A range can be solved from a condition, and a backend tests one once for a whole tile.
"""

from __future__ import annotations

from pullback.ir import Size
from pullback.ir.kernels import Scalar, scalars
from pullback.ir.kernels.scalars import Apply, Holds, IndexValue, Literal, apply, literal
from pullback.ir.types import BOOL, INT64

# Arithmetic with larger numbers may be meant to wrap, as a hash's is.
_LARGEST = 1 << 20


def folded(x: Scalar) -> Scalar:
    """For a `Rewriter`, which has folded the operands."""
    if not isinstance(x, Apply):
        return x
    if all(map(_is_index, x.arguments)):
        return _on_indices(x, *map(scalars.as_index, x.arguments))
    match x:
        case Apply("less" | "less_equal", (Apply("abs", (IndexValue(index),)), limit)):
            signed = (scalars.index_value(index * sign) for sign in (1, -1))
            sides = (folded(apply(x.function, side, limit, dtype=BOOL)) for side in signed)
            return folded(apply("logical_and", *sides))
        case Apply("logical_not", (Holds((condition,)),)):
            return _holds(-1 - condition)
        case Apply("logical_and", (Holds(first), Holds(second))):
            return _holds(*first, *second)
        case Apply("logical_and", (Literal() as known, other)):
            return other if known.value else known
        case Apply("select", (test, Literal() as a, Literal() as b)) if x.dtype == BOOL:
            return a if a is b else test if a.value else folded(apply("logical_not", test))
        case Apply("select", (Apply("logical_not", (test,)), if_true, if_false)):
            return apply("select", test, if_false, if_true)
        case Apply("equal", (Apply("select", (test, Literal(p), Literal(q))), Literal(r))):
            outcomes = (literal(side.value.item() == r.value.item(), BOOL) for side in (p, q))
            return folded(apply("select", test, *outcomes))
    return x


def _is_index(x: Scalar) -> bool:
    is_small = isinstance(x, Literal) and x.dtype == INT64 and abs(x.value) <= _LARGEST
    return is_small or isinstance(x, IndexValue)


def _on_indices(x: Apply, a: Size, b: Size = 0, *_: Size) -> Scalar:
    match x.function:
        case "add":
            return scalars.index_value(a + b)
        case "subtract":
            return scalars.index_value(a - b)
        case "negative":
            return scalars.index_value(-a)
        case "less":
            return _holds(b - a - 1)
        case "less_equal":
            return _holds(b - a)
    return x


def _holds(*conditions: Size) -> Scalar:
    return scalars.holds(scalars.conditions(conditions))
