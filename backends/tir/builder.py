"""A small builder for TVM's low-level IR, which each kind of target completes.

The IR that we build is already flat and vectorised, so it goes straight to TVM's code generator.
TVM's simplifier never sees it: it rewrites floats unsafely, as in `NaN * 0 → 0`.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import numpy as np
import tvm
from tvm import tirx

from pullback.ir import DType
from pullback.ir.types import BOOL, INT32, INT64, as_dtype, is_half

BYTE, UINT16 = as_dtype("uint8"), as_dtype("uint16")
_COMPARISONS = {"EQ", "NE", "LT", "LE", "GT", "GE"}


class Value(NamedTuple):
    expr: Any
    dtype: DType
    width: int = 1
    nodes: int = 1
    """The size of `expr` as a tree, which each use spells out again."""


class Variable(NamedTuple):
    """A value that can be assigned to. The compiler keeps it in a register."""

    buffer: Any
    current: Value


class Pointer(NamedTuple):
    """Elements in memory, where a bool takes a byte."""

    buffer: Any
    dtype: DType


def carrier(dtype: DType) -> DType:
    """The type that TVM sees. A 16-bit float travels as its bits, which every target can move."""
    return UINT16 if is_half(dtype) else dtype


@functools.cache
def vector_type(dtype: DType, width: int = 1) -> Any:
    dtype = carrier(dtype)
    return tvm.ir.PrimType(f"{dtype}x{width}" if width > 1 else str(dtype))


@functools.cache
def integer(value: int, dtype: DType = INT64) -> Value:
    if dtype == INT64:
        # The address of a row far out of range wraps, as if the row were data. It is masked anyway.
        value = (value + (1 << 63)) % (1 << 64) - (1 << 63)
    return Value(tirx.const(bool(value) if dtype == BOOL else value, str(dtype)), dtype)


def constant(value: float, dtype: DType) -> Value:
    if is_half(dtype):
        return integer(int(np.array(value, dtype).view(UINT16)), UINT16)._replace(dtype=dtype)
    if dtype.kind != "f":
        return integer(int(value), dtype)
    return Value(tirx.FloatImm(vector_type(dtype), value), dtype)


def sequence(statements: Sequence[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(integer(0).expr)


class Builder(ABC):
    """Builds one function."""

    def __init__(self) -> None:
        self._parameters: list[Any] = []
        self._statements: list[Any] = []

    @abstractmethod
    def bind(self, expr: Any, dtype: DType, width: int = 1) -> Value:
        """Evaluate the expression here, once."""

    @abstractmethod
    def variable(self, initial: Value) -> Variable: ...

    @abstractmethod
    def assign(self, variable: Variable, value: Value) -> None: ...

    @abstractmethod
    def loop(self, count: Value) -> AbstractContextManager[Value]:
        """Repeat what is emitted within, which gets the counter."""

    @abstractmethod
    def wrapping(self, node: str, x: Value, y: Value) -> Value:
        """Integer arithmetic that may overflow, which TVM's own nodes must not."""

    @abstractmethod
    def rounded(self, product: Value) -> Value:
        """Keep a product from being fused into a sum.

        A value must have the same bits in each kernel that computes it, or else `x == max(x)`
        may hold nowhere, and `exp(x - max(x))` may overflow.
        """

    @abstractmethod
    def intrinsic(self, name: str, *operands: Value) -> Value:
        """What LLVM calls by that name."""

    @abstractmethod
    def library_function(self, name: str, *operands: Value) -> Value:
        """A function of the C maths library."""

    def derived(self, expr: Any, dtype: DType, width: int, operands: Sequence[Value]) -> Value:
        """An expression that depends on nothing but the operands, and so may be evaluated later."""
        return self.bind(expr, dtype, width)

    def integer_parameter(self) -> Value:
        self._parameters.append(tirx.Var("n", vector_type(INT64)))
        return Value(self._parameters[-1], INT64)

    def _declare(self, data: Any, dtype: DType) -> Pointer:
        # TVM would assume 64-byte alignment, which callers' memory need not have.
        stored = BYTE if dtype == BOOL else dtype
        shape, element = (integer(1 << 60).expr,), vector_type(stored)
        buffer = tirx.decl_buffer(shape, element, data_alignment=stored.itemsize, layout=None)
        self._statements.append(tirx.DeclBuffer(buffer, data=data))
        return Pointer(buffer, stored)

    def widened(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        expr = tirx.Broadcast(value.expr, integer(width, INT32).expr)
        return Value(expr, value.dtype, width, value.nodes + 1)

    def operation(self, node: str, *operands: Value) -> Value:
        """The TIR node of that name. Scalars are broadcast to meet vectors."""
        width = max([operand.width for operand in operands])
        expr = getattr(tirx, node)(*[self.widened(operand, width).expr for operand in operands])
        dtype = BOOL if node in _COMPARISONS else operands[-1].dtype
        return self.derived(expr, dtype, width, operands)

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype == dtype:
            return value
        expr = tirx.Cast(vector_type(dtype, value.width), value.expr)
        return self.derived(expr, dtype, value.width, [value])

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        if carrier(value.dtype) == carrier(dtype):
            return value._replace(dtype=dtype)
        expr = tirx.reinterpret(vector_type(dtype, value.width), value.expr)
        return self.derived(expr, dtype, value.width, [value])

    def converted(self, value: Value, dtype: DType) -> Value | None:
        """A cast between float32 and a 16-bit float, if the hardware has an instruction for it."""
        return None

    def call(self, symbol: str, *arguments: Value, returns: DType) -> Value:
        call = tirx.call_extern(str(returns), symbol, *(argument.expr for argument in arguments))
        return self.bind(call, returns)

    def load(
        self, pointer: Pointer, index: Value, width: int = 1, mask: Value | None = None
    ) -> Value:
        """`width` neighbours, or one element for each lane of `index`. Masked lanes are zero."""
        width = max(width, index.width)
        expr = tirx.BufferLoad(pointer.buffer, [_run(index, width)])
        if mask is not None:
            zero = self.widened(constant(0, pointer.dtype), width)
            expr = tirx.if_then_else(mask.expr, expr, zero.expr)
        return self.bind(expr, pointer.dtype, width)

    def store(
        self, pointer: Pointer, index: Value, value: Value, mask: Value | None = None
    ) -> None:
        """Store to neighbouring elements."""
        store = tirx.BufferStore(pointer.buffer, value.expr, [_run(index, value.width)])
        self._statements.append(store if mask is None else tirx.IfThenElse(mask.expr, store, None))

    @contextmanager
    def block(self) -> Iterator[list[Any]]:
        """Collect statements instead of emitting them. Their values are valid only inside."""
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    def branch(self, condition: Value, then: list[Any], otherwise: list[Any] | None = None) -> None:
        other = sequence(otherwise) if otherwise else None
        self._statements.append(tirx.IfThenElse(condition.expr, sequence(then), other))


def _run(index: Value, width: int) -> Any:
    if index.width == width:
        return index.expr
    return tirx.Ramp(index.expr, integer(1).expr, integer(width, INT32).expr)
