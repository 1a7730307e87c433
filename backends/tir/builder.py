"""A small builder for TVM's low-level IR. Every value is bound to a variable, in SSA style.

The IR that we build is already flat and vectorised, so it goes straight to TVM's code generator.
TVM's simplifier never sees it: it rewrites floats unsafely, as in `NaN * 0 → 0`.
"""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from pullback.ir import DType
from pullback.ir.types import BOOL, INT32, INT64, as_dtype

BYTE = as_dtype("uint8")
_COMPARISONS = {"EQ", "NE", "LT", "LE", "GT", "GE"}


@dataclass(frozen=True)
class Value:
    expr: Any
    dtype: DType
    width: int = 1


@dataclass(frozen=True)
class Pointer:
    """Elements in memory, where a bool takes a byte."""

    buffer: Any
    dtype: DType


@functools.cache
def _type(dtype: DType | str, width: int = 1) -> Any:
    return tvm.ir.PrimType(f"{dtype}x{width}" if width > 1 else str(dtype))


@functools.cache
def integer(value: int, dtype: DType = INT64) -> Value:
    return Value(tirx.const(bool(value) if dtype == BOOL else value, str(dtype)), dtype)


def constant(value: float, dtype: DType) -> Value:
    if dtype.kind != "f":
        return integer(int(value), dtype)
    return Value(tirx.FloatImm(str(dtype), value), dtype)


def pointer_type(dtype: DType) -> Any:
    return tvm.ir.PointerType(_type(BYTE if dtype == BOOL else dtype))


class Builder:
    """Builds one function."""

    inlines_maths = True
    """Whether polynomials stand in for the target's own exp and its kin."""

    def __init__(self, has_gathers: bool = False) -> None:
        self.has_gathers = has_gathers
        self._parameters: list[Any] = []
        self._statements: list[Any] = []
        self._helpers: dict[str, str] = {}
        """Functions in LLVM's own language, for what TIR cannot say. They are inlined."""

    def integer_parameter(self) -> Value:
        self._parameters.append(tirx.Var("n", _type(INT64)))
        return Value(self._parameters[-1], INT64)

    def pointer_parameter(self, dtype: DType) -> Pointer:
        self._parameters.append(tirx.Var("p", pointer_type(dtype)))
        return self._declare(self._parameters[-1], dtype)

    def pointer_at(self, address: Value, dtype: DType) -> Pointer:
        return self._declare(tirx.reinterpret(pointer_type(dtype), address.expr), dtype)

    def _declare(self, data: Any, dtype: DType) -> Pointer:
        # TVM would assume 64-byte alignment, which callers' memory need not have.
        stored = BYTE if dtype == BOOL else dtype
        buffer = tirx.decl_buffer(
            (integer(1 << 60).expr,), str(stored), data_alignment=stored.itemsize, layout=None
        )
        self._statements.append(tirx.DeclBuffer(buffer, data=data))
        return Pointer(buffer, stored)

    def bind(self, expr: Any, dtype: DType, width: int = 1) -> Value:
        # Not `tirx.Bind`: the code generator analyses what is bound, and fails on vectors of bools.
        # Nor can it store those, so they pass through bytes. LLVM removes both detours.
        if dtype == BOOL:
            stored = self.bind(tirx.Cast(_type(BYTE, width), expr), BYTE, width)
            return Value(
                tirx.NE(stored.expr, self.widened(integer(0, BYTE), width).expr), BOOL, width
            )
        return Value(self.variable(Value(expr, dtype, width)).expr, dtype, width)

    def widened(self, value: Value, width: int) -> Value:
        if value.width == width:
            return value
        return Value(tirx.Broadcast(value.expr, width), value.dtype, width)

    def operation(self, node: str, *operands: Value) -> Value:
        """The TIR node of that name. Scalars are broadcast to meet vectors."""
        width = max(operand.width for operand in operands)
        expr = getattr(tirx, node)(*(self.widened(operand, width).expr for operand in operands))
        return self.bind(expr, BOOL if node in _COMPARISONS else operands[-1].dtype, width)

    def wrapping(self, node: str, x: Value, y: Value) -> Value:
        """Integer arithmetic that may overflow, which TVM's own nodes tell LLVM never happens."""
        width, scalar = max(x.width, y.width), f"i{8 * x.dtype.itemsize}"
        type = f"<{width} x {scalar}>" if width > 1 else scalar
        symbol = f"pullback_{node.lower()}_{scalar}x{width}"
        self._helpers[symbol] = (
            f"define {type} @{symbol}({type} %x, {type} %y) {{\n"
            f"  %result = {node.lower()} {type} %x, %y\n  ret {type} %result\n}}\n"
        )
        operands = (self.widened(operand, width).expr for operand in (x, y))
        call = tirx.call_pure_extern(_type(x.dtype, width), symbol, *operands)
        return self.bind(call, x.dtype, width)

    def rounded(self, product: Value) -> Value:
        """Keep a product from being fused into a sum, which TVM lets LLVM do at will.

        A value must have the same bits in each kernel that computes it, or else `x == max(x)`
        may hold nowhere, and `exp(x - max(x))` may overflow.
        """
        return self.intrinsic("arithmetic.fence", product)

    def cast(self, value: Value, dtype: DType) -> Value:
        if value.dtype == dtype:
            return value
        return self.bind(tirx.Cast(_type(dtype, value.width), value.expr), dtype, value.width)

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        return self.bind(
            tirx.reinterpret(_type(dtype, value.width), value.expr), dtype, value.width
        )

    def any_lane(self, mask: Value) -> Value:
        flags = self.cast(mask, BYTE)
        if mask.width > 1:
            call = tirx.call_llvm_pure_intrin(_type(BYTE), "llvm.vector.reduce.or", flags.expr)
            flags = self.bind(call, BYTE)
        return self.operation("NE", flags, integer(0, BYTE))

    def intrinsic(self, name: str, *operands: Value) -> Value:
        width, dtype = max(operand.width for operand in operands), operands[0].dtype
        arguments = [self.widened(operand, width).expr for operand in operands]
        call = tirx.call_llvm_pure_intrin(_type(dtype, width), f"llvm.{name}", *arguments)
        return self.bind(call, dtype, width)

    def library_function(self, name: str, *operands: Value) -> Value:
        """A function of the C maths library, called once for each lane."""
        width, dtype = max(operand.width for operand in operands), operands[0].dtype
        symbol = name + "f" * (dtype.itemsize == 4)
        results = []
        for lane in range(width):
            arguments = [self.lane(operand, lane).expr for operand in operands]
            results.append(self.bind(tirx.call_pure_extern(str(dtype), symbol, *arguments), dtype))
        return self.shuffle(results, range(width))

    def call(self, symbol: str, *arguments: Value, returns: DType = INT64) -> Value:
        """Pointers travel as int64, as both calling conventions allow."""
        call = tirx.call_extern(str(returns), symbol, *(argument.expr for argument in arguments))
        return self.bind(call, returns)

    def shuffle(self, vectors: Sequence[Value], picks: Sequence[int]) -> Value:
        """Pick lanes from the concatenation of `vectors`."""
        if len(vectors) == 1 and list(picks) == list(range(vectors[0].width)):
            return vectors[0]
        lanes = [integer(pick, INT32).expr for pick in picks]
        # TVM refuses a result that is longer than its sources.
        copies = -(-len(picks) // sum(vector.width for vector in vectors))
        expr = tirx.Shuffle([vector.expr for vector in vectors] * copies, lanes)
        return self.bind(expr, vectors[0].dtype, len(picks))

    def lane(self, value: Value, lane: int) -> Value:
        return value if value.width == 1 else self.shuffle([value], [lane])

    def spilled(self, integers: Value) -> Callable[[int], Value]:
        """The lanes of a vector, through the stack, which spares the ports that shuffle."""
        n, dtype, scalar = integers.width, integers.dtype, f"i{8 * integers.dtype.itemsize}"
        put, take = f"pullback_put_{scalar}x{n}", f"pullback_take_{scalar}"
        # Volatile, or LLVM would see through the detour.
        self._helpers[put] = (
            f"define i32 @{put}(ptr %slot, <{n} x {scalar}> %x) {{\n"
            f"  store volatile <{n} x {scalar}> %x, ptr %slot, align 4\n  ret i32 0\n}}\n"
        )
        self._helpers[take] = (
            f"define {scalar} @{take}(ptr %slot, i64 %lane) {{\n"
            f"  %place = getelementptr {scalar}, ptr %slot, i64 %lane\n"
            f"  %x = load volatile {scalar}, ptr %place\n  ret {scalar} %x\n}}\n"
        )
        slot = tirx.address_of(self._slot(dtype, n).expr)
        self.bind(tirx.call_extern(str(INT32), put, slot, integers.expr), INT32)
        return lambda i: self.bind(tirx.call_extern(str(dtype), take, slot, integer(i).expr), dtype)

    def integers(self, values: Sequence[int], dtype: DType) -> Value:
        """A constant vector."""
        distinct = list(dict.fromkeys(values))
        if len(distinct) == 1:
            return self.widened(integer(distinct[0], dtype), len(values))
        return self.shuffle(
            [integer(v, dtype) for v in distinct], list(map(distinct.index, values))
        )

    def load(
        self, pointer: Pointer, index: Value, width: int = 1, mask: Value | None = None
    ) -> Value:
        """`width` neighbours, or one element for each lane of `index`. Masked lanes are zero."""
        width = max(width, index.width)
        zero = self.widened(constant(0, pointer.dtype), width).expr
        if mask is not None and mask.width > 1:
            expr = tirx.call_llvm_intrin(
                _type(pointer.dtype, width),
                "llvm.masked.load",
                _address(pointer, index),
                mask.expr,
                zero,
            )
        else:
            expr = tirx.BufferLoad(pointer.buffer, [_run(index, width)])
            if mask is not None:
                expr = tirx.if_then_else(mask.expr, expr, zero)
        return self.bind(expr, pointer.dtype, width)

    def gather(self, pointer: Pointer, start: Value, offsets: Value, mask: Value) -> Value:
        """An element for each lane of `offsets`. Masked lanes are zero, and touch no memory."""
        n, dtype = offsets.width, pointer.dtype
        bits = 8 * dtype.itemsize
        scalar = {32: "float", 64: "double"}[bits] if dtype.kind == "f" else f"i{bits}"
        type, name = f"<{n} x {scalar}>", f"v{n}{'f' if dtype.kind == 'f' else 'i'}{bits}"
        symbol, intrinsic = f"pullback_gather_{name}", f"@llvm.masked.gather.{name}.v{n}p0"
        self._helpers[symbol] = (
            f"declare {type} {intrinsic}(<{n} x ptr>, i32, <{n} x i1>, {type})\n"
            f"define {type} @{symbol}(ptr %start, <{n} x i64> %offsets, <{n} x i8> %flags) {{\n"
            f"  %places = getelementptr {scalar}, ptr %start, <{n} x i64> %offsets\n"
            f"  %mask = icmp ne <{n} x i8> %flags, zeroinitializer\n"
            f"  %result = call {type} {intrinsic}(<{n} x ptr> %places, i32 {dtype.itemsize}, "
            f"<{n} x i1> %mask, {type} zeroinitializer)\n  ret {type} %result\n}}\n"
        )
        flags = self.cast(self.widened(mask, n), BYTE)
        arguments = _address(pointer, start), offsets.expr, flags.expr
        return self.bind(tirx.call_extern(_type(dtype, n), symbol, *arguments), dtype, n)

    def prefetch(self, pointer: Pointer, index: Value) -> None:
        """A hint to read into the nearest cache, which is harmless at any address."""
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", _address(pointer, index), 0, 3, 1)
        self._statements.append(tirx.Evaluate(call))

    def store(
        self, pointer: Pointer, index: Value, value: Value, mask: Value | None = None
    ) -> None:
        """Store to neighbouring elements."""
        if mask is not None and mask.width > 1:
            if pointer.dtype.kind != "f" and pointer.dtype.itemsize < INT64.itemsize:
                # For AVX-512, LLVM turns a narrowing store that it knows to have one lane into a
                # scalar store of the wide type. So it must not know.
                mask = self.operation("And", mask, self._secretly_true())
            address = _address(pointer, index)
            call = tirx.call_llvm_intrin(
                "void", "llvm.masked.store", value.expr, address, mask.expr
            )
            self._statements.append(tirx.Evaluate(call))
            return
        store = tirx.BufferStore(pointer.buffer, value.expr, [_run(index, value.width)])
        self._statements.append(store if mask is None else tirx.IfThenElse(mask.expr, store, None))

    def _secretly_true(self) -> Value:
        self._helpers["pullback_one"] = (
            "define i32 @pullback_one() {\n"
            '  %one = call i32 asm "", "=r,0"(i32 1) nounwind memory(none)\n  ret i32 %one\n}\n'
        )
        return self.operation("NE", self.call("pullback_one", returns=INT32), integer(0, INT32))

    def variable(self, initial: Value) -> Variable:
        variable = self._slot(initial.dtype, initial.width)
        self.assign(variable, initial)
        return variable

    def _slot(self, dtype: DType, width: int) -> Variable:
        buffer = tirx.decl_buffer((1,), _type(dtype, width), scope="local", layout=None)
        self._statements.append(tirx.AllocBuffer(buffer))
        return Variable(buffer, dtype, width)

    def read(self, variable: Variable) -> Value:
        return self.bind(variable.expr, variable.dtype, variable.width)

    def assign(self, variable: Variable, value: Value) -> None:
        wide = self.widened(value, variable.width)
        self._statements.append(tirx.BufferStore(variable.buffer, wide.expr, [0]))

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        counter = tirx.Var("i", _type(INT64))
        with self.block() as body:
            yield Value(counter, INT64)
        loop = tirx.For(counter, integer(0).expr, count.expr, tirx.ForKind.SERIAL, _sequence(body))
        self._statements.append(loop)

    @contextmanager
    def while_not_negative(self, variable: Variable) -> Iterator[None]:
        with self.block() as body:
            yield
        self._statements.append(
            tirx.While(tirx.GE(variable.expr, integer(0).expr), _sequence(body))
        )

    @contextmanager
    def block(self) -> Iterator[list[Any]]:
        """Collect statements instead of emitting them. Their values are valid only inside."""
        outer, self._statements = self._statements, []
        yield self._statements
        self._statements = outer

    def branch(self, condition: Value, then: list[Any], otherwise: list[Any] | None = None) -> None:
        other = _sequence(otherwise) if otherwise else None
        self._statements.append(tirx.IfThenElse(condition.expr, _sequence(then), other))

    def leave(self) -> None:
        self._statements.append(tirx.Return(integer(0, INT32).expr))

    def finish(self, symbol: str) -> Any:
        self.leave()
        body = _sequence(self._statements)
        if self._helpers:
            text = "".join(self._helpers.values())
            body = tirx.AttrStmt(0, "pragma_import_llvm", text, body)
        function = tirx.PrimFunc(self._parameters, body, _type(INT32))
        return function.with_attr({"global_symbol": symbol, "tirx.noalias": True})


@dataclass(frozen=True)
class Variable:
    """A value that can be assigned to. LLVM keeps it in a register."""

    buffer: Any
    dtype: DType
    width: int

    @property
    def expr(self) -> Any:
        return tirx.BufferLoad(self.buffer, [0])


def llvm_module(functions: Sequence[Any], options: Mapping[str, object]) -> Any:
    target = tvm.target.Target({"kind": "llvm", **options})
    module = tvm.IRModule(
        {f.attrs["global_symbol"]: f.with_attr("target", target) for f in functions}
    )
    return tvm.target.codegen.build_module(module, target)


def assemble(llvm_ir: str, triple: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source.ll")
        source.write_text(f'target triple = "{triple}"\n{llvm_ir}')
        return object_code(tvm.runtime.load_module(str(source)))


def object_code(module: Any) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "code.o")
        module.write_to_file(str(path))
        return path.read_bytes()


def _address(pointer: Pointer, index: Value) -> Any:
    return tirx.address_of(tirx.BufferLoad(pointer.buffer, [index.expr]))


def _run(index: Value, width: int) -> Any:
    return index.expr if index.width == width else tirx.Ramp(index.expr, integer(1).expr, width)


def _sequence(statements: Sequence[Any]) -> Any:
    if len(statements) == 1:
        return statements[0]
    return tirx.SeqStmt(statements) if statements else tirx.Evaluate(integer(0).expr)
