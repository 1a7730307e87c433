"""Casts between float32 and the 16-bit floats, in integer arithmetic that every target has.

A bfloat16 is the upper half of a float32. A float16 has 5 bits of exponent, with a bias that is
less by 112, and 10 of fraction. No subnormal float32 arises on the way, since those may be flushed.
"""

from __future__ import annotations

from pullback.backends.tir.builder import UINT16, Builder, Value, constant
from pullback.ir import DType
from pullback.ir.types import BFLOAT16, FLOAT32, UINT32

# As the bits of float32.
_MAGNITUDE, _INFINITY, _NAN, _ONE_HALF = 0x7FFFFFFF, 0x7F800000, 0x7FC00000, 0x3F000000
_REBIAS = 112 << 23
_LEAST_NORMAL, _OVERFLOW = _REBIAS + (1 << 23), _REBIAS + (31 << 23)


def cast(b: Builder, x: Value, dtype: DType) -> Value:
    if dtype == FLOAT32:
        bits = b.cast(b.reinterpret(x, UINT16), UINT32)
        wide = _of(b, "LShift", bits, 16) if x.dtype == BFLOAT16 else _from_float16(b, bits)
        return b.reinterpret(wide, FLOAT32)
    narrow = _to_bfloat16(b, x) if dtype == BFLOAT16 else _to_float16(b, x)
    return b.reinterpret(b.cast(narrow, UINT16), dtype)


def _to_bfloat16(b: Builder, x: Value) -> Value:
    # Rounding could carry a NaN into an infinity, or into a zero.
    bits = _of(b, "Select", b.operation("EQ", x, x), b.reinterpret(x, UINT32), _NAN)
    return _shifted_to_even(b, bits, 16)


def _from_float16(b: Builder, bits: Value) -> Value:
    magnitude = _of(b, "BitwiseAnd", bits, 0x7FFF)
    rebias = _of(b, "Select", _of(b, "LT", magnitude, 0x7C00), _REBIAS, 2 * _REBIAS)
    normal = _of(b, "Add", _of(b, "LShift", magnitude, 13), rebias)
    # The last place of 0.5 is 2⁻²⁴, which is the step between subnormal float16.
    shifted = b.reinterpret(_of(b, "BitwiseOr", magnitude, _ONE_HALF), FLOAT32)
    subnormal = b.reinterpret(b.operation("Sub", shifted, constant(0.5, FLOAT32)), UINT32)
    unsigned = _of(b, "Select", _of(b, "LT", magnitude, 0x400), subnormal, normal)
    return _of(b, "BitwiseOr", unsigned, _of(b, "LShift", _of(b, "BitwiseAnd", bits, 0x8000), 16))


def _to_float16(b: Builder, x: Value) -> Value:
    bits = b.reinterpret(x, UINT32)
    magnitude = _of(b, "BitwiseAnd", bits, _MAGNITUDE)
    clamped = _of(b, "Max", _of(b, "Min", magnitude, _OVERFLOW), _LEAST_NORMAL)
    normal = _shifted_to_even(b, _of(b, "Sub", clamped, _REBIAS), 13)
    shifted = b.operation("Add", b.reinterpret(magnitude, FLOAT32), constant(0.5, FLOAT32))
    subnormal = _of(b, "BitwiseXor", b.reinterpret(shifted, UINT32), _ONE_HALF)
    number = _of(b, "Select", _of(b, "LT", magnitude, _LEAST_NORMAL), subnormal, normal)
    unsigned = _of(b, "Select", _of(b, "GT", magnitude, _INFINITY), 0x7E00, number)
    return _of(b, "BitwiseOr", unsigned, _of(b, "BitwiseAnd", _of(b, "RShift", bits, 16), 0x8000))


def _shifted_to_even(b: Builder, bits: Value, count: int) -> Value:
    """bits / 2^count, to the nearest. Just under a half is added, and an odd quotient adds 1."""
    is_odd = _of(b, "BitwiseAnd", _of(b, "RShift", bits, count), 1)
    return _of(b, "RShift", _of(b, "Add", _of(b, "Add", bits, (1 << count - 1) - 1), is_odd), count)


def _of(b: Builder, node: str, *operands: Value | int) -> Value:
    return b.operation(node, *(constant(x, UINT32) if isinstance(x, int) else x for x in operands))
