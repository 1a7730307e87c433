"""The builder of TVM's low-level IR, for one GPU kernel in a language of the C family."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm
import tvm.backend.cuda.codegen  # The CUDA generator calls these hooks.
from tvm import tirx

from pullback.backends.tir.builder import (
    BYTE,
    Builder,
    Pointer,
    Value,
    Variable,
    carrier,
    integer,
    sequence,
    vector_type,
)
from pullback.ir import DType
from pullback.ir.types import BOOL, INT32, as_dtype

# CUDA C and OpenCL C both overload the maths library for either precision.
_C_NAMES = {"fmuladd": "fma", "nearbyint": "rint"}
_KERNEL_CALLING_CONVENTION = 2
_WIDEST_ACCESS = 16
# All that kernels use of TVM's own preamble, which includes headers of CUDA's toolkit.
_CUDA_TYPES = """\
typedef signed char int8_t; typedef unsigned char uint8_t, uchar;
typedef short int16_t; typedef unsigned short uint16_t, ushort;
typedef int int32_t; typedef unsigned int uint32_t, uint;
typedef long long int64_t; typedef unsigned long long uint64_t;
"""
_SHARED_ARRAY = re.compile(r"__shared__ (?:alignas\(\d+\) )?([\w ]+) (\w+)(\[\d+\]);")
_environment = threading.Lock()


class GpuBuilder(Builder):
    def __init__(self, casts: Collection[str] = ()) -> None:
        """`casts` are the functions, such as `float16_from_float32`, that the source may call."""
        super().__init__()
        self._casts = casts
        self._shared_offsets: list[int] = []
        self.block_number, self.thread_number = (_variable(x, INT32) for x in ("block", "thread"))

    def pointer_parameter(self, dtype: DType) -> Pointer:
        element = vector_type(BYTE if dtype == BOOL else dtype)
        name = f"p{len(self._parameters)}"
        self._parameters.append(tirx.Var(name, tvm.ir.PointerType(element, "global")))
        return self._declare(self._parameters[-1], dtype)

    def array(self, name: str, dtype: DType, count: int, offset: int | None = None) -> Pointer:
        """In registers, or at that offset in shared memory. Only CUDA heeds the number."""
        scope = "local" if offset is None else "shared"
        self._shared_offsets += [] if offset is None else [offset]
        stored = BYTE if dtype == BOOL else dtype
        element = vector_type(stored)
        buffer = tirx.decl_buffer(
            (count,), element, name, scope=scope, data_alignment=_WIDEST_ACCESS, layout=None
        )
        self._statements.append(tirx.AllocBuffer(buffer))
        return Pointer(buffer, stored)

    def bind(self, expr: Any, dtype: DType, width: int = 1) -> Value:
        value = _variable("v", dtype)
        self._statements.append(tirx.Bind(value.expr, expr))
        return value

    def variable(self, initial: Value) -> Variable:
        buffer, dtype = self.array("variable", initial.dtype, 1)
        variable = Variable(buffer, Value(tirx.BufferLoad(buffer, [integer(0).expr]), dtype))
        self.assign(variable, initial)
        return variable

    def assign(self, variable: Variable, value: Value) -> None:
        self.store(Pointer(variable.buffer, value.dtype), integer(0), value)

    def exact(self, x: Value) -> Value:
        """TVM prints floats with too few digits, 1e-20 as 0.000000000000000. Bits lose nothing."""
        if isinstance(x.expr, tirx.IntImm) and x.dtype == INT32 and x.expr.value == -(1 << 31):
            # As TVM prints it, C takes this for an int64.
            return self.bind(x.expr, INT32)
        if not isinstance(x.expr, tirx.FloatImm):
            return x
        if abs(x.expr.value) < 1000 and x.expr.value % 0.125 == 0:
            return x
        bits = np.array(x.expr.value, x.dtype).view(f"i{x.dtype.itemsize}")
        return self.pure(f"{x.dtype}_from_bits", x.dtype, integer(int(bits), as_dtype(bits.dtype)))

    def operation(self, node: str, *operands: Value) -> Value:
        operands = tuple(map(self.exact, operands))
        if node == "Select" and operands[-1].dtype == BOOL:
            # OpenCL's `select` takes no bools.
            return self.bind(tirx.if_then_else(*(x.expr for x in operands)), BOOL)
        if node == "LShift":
            return self.wrapping(node, *operands)
        return super().operation(node, *operands)

    def rounded(self, product: Value) -> Value:
        """The source is compiled without contraction."""
        return product

    def wrapping(self, node: str, x: Value, y: Value) -> Value:
        """In C, only unsigned arithmetic may overflow."""
        unsigned = as_dtype(f"u{max(x.dtype.itemsize, 4)}")
        result = super().operation(node, self.cast(x, unsigned), self.cast(y, unsigned))
        return self.cast(result, x.dtype)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        return self.pure(_C_NAMES.get(name, name), operands[0].dtype, *operands)

    library_function = intrinsic

    def pure(self, symbol: str, dtype: DType, *arguments: Value) -> Value:
        call = tirx.call_pure_extern(str(dtype), symbol, *(x.expr for x in arguments))
        return self.bind(call, dtype)

    def converted(self, value: Value, dtype: DType) -> Value | None:
        if (symbol := f"{dtype}_from_{value.dtype}") not in self._casts:
            return None
        return self.pure(symbol, carrier(dtype), self.exact(value))._replace(dtype=dtype)

    def procedure(
        self, symbol: str, places: Sequence[tuple[Pointer, Value]], *values: Value
    ) -> None:
        """Call a function with the addresses of some elements, and then with the values."""
        addresses = (tirx.address_of(tirx.BufferLoad(x.buffer, [at.expr])) for x, at in places)
        call = tirx.call_extern("void", symbol, *addresses, *(value.expr for value in values))
        self._statements.append(tirx.Evaluate(call))

    def only_where(self, condition: Value | None, statements: list[Any]) -> None:
        if condition is None:
            self._statements += statements
        else:
            self.branch(condition, statements)

    def barrier(self) -> None:
        self._statements.append(tirx.Evaluate(tirx.op.tvm_storage_sync("shared")))

    @contextmanager
    def loop(self, count: Value, is_unrolled: bool = False) -> Iterator[Value]:
        counter = _variable("i", count.dtype)
        with self.block() as body:
            yield counter
        kind = tirx.ForKind.UNROLLED if is_unrolled else tirx.ForKind.SERIAL
        start = integer(0, count.dtype).expr
        self._statements.append(tirx.For(counter.expr, start, count.expr, kind, sequence(body)))

    def source(self, symbol: str, language: Mapping[str, str], threads: int) -> str:
        """The finished kernel, which takes the parameters in the order they were made."""
        body, most_blocks = sequence(self._statements), np.iinfo(INT32).max
        indices = {
            "threadIdx.x": (self.thread_number, threads),
            "blockIdx.x": (self.block_number, most_blocks),
        }
        for tag, (number, count) in indices.items():
            axis = tirx.IterVar(tvm.ir.Range(0, count), number.expr, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", integer(count, INT32).expr, body)
        target = tvm.target.Target(dict(language))
        function = tirx.PrimFunc(self._parameters, body).with_attr(
            {
                "global_symbol": symbol,
                "target": target,
                "calling_conv": _KERNEL_CALLING_CONVENTION,
                "tirx.is_global_func": True,
                "tirx.kernel_launch_params": list(indices),
                # Aiming for more resident blocks, the assembler would spill registers.
                "tirx.launch_bounds_min_blocks_per_sm": 1,
                "tirx.noalias": True,
            }
        )
        with _source_only():
            module = tvm.target.codegen.build_module(tvm.IRModule({symbol: function}), target)
        source = str(module.inspect_source())
        if language["kind"] == "cuda":
            return _CUDA_TYPES + self._pooled(source[source.rindex('extern "C" __global__') :])
        return source

    def _pooled(self, source: str) -> str:
        """Only the one array that a launch sizes may exceed 48 KB, so all others lie within it."""
        for offset in self._shared_offsets:
            reference = rf"\1 (&\2)\3 = *(\1 (*)\3)(shared_memory + {offset});"
            source, count = _SHARED_ARRAY.subn(reference, source, count=1)
            assert count == 1
        return source


@contextmanager
def _source_only() -> Iterator[None]:
    """Where it finds a driver, TVM would go on to compile the source itself."""
    switch = "TVM_COMPILE_FORCE_FALLBACK"
    with _environment:
        before = os.environ.get(switch)
        os.environ[switch] = "1"
        try:
            yield
        finally:
            del os.environ[switch]
            if before is not None:
                os.environ[switch] = before


def _variable(name: str, dtype: DType) -> Value:
    return Value(tirx.Var(name, vector_type(dtype)), dtype)
