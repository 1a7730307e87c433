"""Functions on vectors, for TVM's LLVM code generator, and their object code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import tvm
from tvm import tirx

from pullback.backends.tir.builder import (
    BYTE,
    Builder,
    Pointer,
    Value,
    Variable,
    carrier,
    constant,
    integer,
    sequence,
    vector_type,
)
from pullback.ir import DType
from pullback.ir.types import BOOL, FLOAT16, FLOAT32, INT32, INT64

Processor: TypeAlias = tuple[str, str, tuple[str, ...]]
"""LLVM's triple, its name for the instruction set, and the extensions beyond that."""

# LLVM merges the copies of an expression in less time than it takes to remove a variable.
_LARGEST_TREE = 24
# For a literal index, TVM would describe each access by a dozen nodes of aliasing metadata.
_FIRST = tvm.runtime.convert([tirx.Add(integer(0).expr, integer(0).expr)])
# TVM adds conversions of float16 to each module. No kernel uses them, and they take longer to
# compile than a small one does. Common symbols displace them, but WebAssembly has none.
_NO_HALF_PRECISION = "@__truncsfhf2 = common global i8 0\n@__extendhfsf2 = common global i8 0\n"


class LlvmBuilder(Builder):
    def __init__(
        self, has_gathers: bool, converts_float16: bool = False, is_avx2: bool = False
    ) -> None:
        super().__init__()
        self.has_gathers, self._converts_float16 = has_gathers, converts_float16
        self._is_avx2 = is_avx2
        self._helpers: dict[tuple[str, str], str] = {}
        """The symbol for each result type and definition."""

    def pointer_parameter(self, dtype: DType) -> Pointer:
        self._parameters.append(tirx.Var("p", _pointer_type(BYTE if dtype == BOOL else dtype)))
        return self._declare(self._parameters[-1], dtype)

    def bind(self, expr: Any, dtype: DType, width: int = 1) -> Value:
        # Not `tirx.Bind`: the code generator analyses what is bound, and fails on vectors of bools.
        # Nor can it store those, so they pass through bytes. LLVM removes both detours.
        if dtype != BOOL:
            return self.variable(Value(expr, dtype, width)).current
        stored = self.bind(tirx.Cast(vector_type(BYTE, width), expr), BYTE, width)
        return self.operation("NE", stored, integer(0, BYTE))

    def derived(self, expr: Any, dtype: DType, width: int, operands: Sequence[Value]) -> Value:
        nodes = 1 + sum([operand.nodes for operand in operands])
        if nodes > _LARGEST_TREE:
            return self.bind(expr, dtype, width)
        return Value(expr, dtype, width, nodes)

    def evaluated(self, x: Value) -> Value:
        """Out of the reach of TVM's analyses of indices, which are slow, and not made for data."""
        return x if x.nodes == 1 else self.bind(x.expr, x.dtype, x.width)

    def variable(self, initial: Value) -> Variable:
        variable = self._slot(initial.dtype, initial.width)
        self.assign(variable, initial)
        return variable

    def _slot(self, dtype: DType, width: int) -> Variable:
        buffer = tirx.Var("v", _slot_type(dtype, width))
        self._statements.append(tirx.AllocBuffer(buffer))
        return Variable(buffer, Value(tirx.BufferLoad(buffer, _FIRST), dtype, width))

    def read(self, variable: Variable) -> Value:
        """What it holds now, whatever is assigned later."""
        return self.variable(variable.current).current

    def assign(self, variable: Variable, value: Value) -> None:
        wide = self.widened(value, variable.current.width)
        self._statements.append(tirx.BufferStore(variable.buffer, wide.expr, _FIRST))

    @contextmanager
    def loop(self, count: Value) -> Iterator[Value]:
        count, counter = self.evaluated(count), tirx.Var("i", vector_type(INT64))
        with self.block() as body:
            yield Value(counter, INT64)
        loop = tirx.For(counter, integer(0).expr, count.expr, tirx.ForKind.SERIAL, sequence(body))
        self._statements.append(loop)

    def _inlined(
        self, body: str, dtype: DType, width: int, place: Any = None, **values: Value
    ) -> Value:
        """What TIR cannot say, in LLVM's language: %result, from the values and a pointer."""
        parameters = [f"{_spelled(x.dtype, x.width)} %{name}" for name, x in values.items()]
        arguments, type = [x.expr for x in values.values()], _spelled(dtype, width)
        if place is not None:
            parameters, arguments = ["ptr %place", *parameters], [place, *arguments]
        text = f"({', '.join(parameters)}) {{\n{body}\nret {type} %result\n}}\n"
        symbol = self._helpers.setdefault((type, text), f"pullback_helper_{len(self._helpers)}")
        call = tirx.call_extern(vector_type(dtype, width), symbol, *arguments)
        return self.bind(call, dtype, width)

    def wrapping(self, node: str, x: Value, y: Value) -> Value:
        x, y = (self.widened(operand, max(x.width, y.width)) for operand in (x, y))
        body = f"%result = {node.lower()} {_spelled(x.dtype, x.width)} %x, %y"
        return self._inlined(body, x.dtype, x.width, x=x, y=y)

    def rounded(self, product: Value) -> Value:
        return self.intrinsic("arithmetic.fence", product)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        width, dtype = max([operand.width for operand in operands]), operands[0].dtype
        arguments = [self.widened(operand, width).expr for operand in operands]
        call = _intrinsic(name, vector_type(dtype, width), *arguments)
        return self.derived(call, dtype, width, operands)

    def library_function(self, name: str, *operands: Value) -> Value:
        """It is called once for each lane."""
        width, dtype = max(operand.width for operand in operands), operands[0].dtype
        symbol = f"{name}f" if dtype.itemsize == 4 else name
        lanes = ([self.lane(operand, lane) for operand in operands] for lane in range(width))
        return self.shuffle([self.call(symbol, *x, returns=dtype) for x in lanes], range(width))

    def converted(self, value: Value, dtype: DType) -> Value | None:
        if not self._converts_float16 or FLOAT16 not in (value.dtype, dtype):
            return None
        bits, wide = (_spelled(x, value.width) for x in (FLOAT16, FLOAT32))
        half = bits.replace("i16", "half")
        if dtype == FLOAT32:
            body = f"%h = bitcast {bits} %x to {half}\n%result = fpext {half} %h to {wide}"
            # Fenced, or LLVM would merge it with its neighbours into calls of libgcc's helpers.
            return self.rounded(self._inlined(body, dtype, value.width, x=value))
        body = f"%h = fptrunc {wide} %x to {half}\n%result = bitcast {half} %h to {bits}"
        return self._inlined(body, dtype, value.width, x=self.rounded(value))

    def any_lane(self, mask: Value) -> Value:
        flags = self.cast(mask, BYTE)
        if mask.width > 1:
            flags = self.bind(_intrinsic("vector.reduce.or", vector_type(BYTE), flags.expr), BYTE)
        return self.operation("NE", flags, integer(0, BYTE))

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
        dtype, width = integers.dtype, integers.width
        scalar, vector = _spelled(dtype), _spelled(dtype, width)
        slot = tirx.address_of(self._slot(dtype, width).current.expr)
        # Volatile, or LLVM would see through the detour.
        put = f"store volatile {vector} %x, ptr %place, align 4\n%result = add i32 0, 0"
        take = (
            f"%at = getelementptr {scalar}, ptr %place, i64 %lane\n"
            f"%result = load volatile {scalar}, ptr %at"
        )
        self._inlined(put, INT32, 1, slot, x=integers)
        return lambda lane: self._inlined(take, dtype, 1, slot, lane=integer(lane))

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
        if mask is None or mask.width == 1:
            return super().load(pointer, index, width, mask)
        zero = self.widened(constant(0, pointer.dtype), width)
        arguments = _address(pointer, index), mask.expr, zero.expr
        call = _intrinsic("masked.load", vector_type(pointer.dtype, width), *arguments)
        return self.bind(call, pointer.dtype, width)

    def partly_constant(self, mask: Value) -> Value:
        """The same mask, for a load, where only some of its lanes are known.

        For AVX2, LLVM 22 may find late that a register's worth is all false, and then load it all.
        So it must not know that any is.
        """
        if not self._is_avx2:
            return mask
        return self.operation("Or", mask, self.operation("NE", self.opaque(integer(0)), integer(0)))

    def gather(self, pointer: Pointer, start: Value, offsets: Value, mask: Value) -> Value:
        """An element for each lane of `offsets`. Masked lanes are zero, and touch no memory."""
        n, dtype = offsets.width, carrier(pointer.dtype)
        type, name = _spelled(dtype, n), f"v{n}{dtype.kind.replace('u', 'i')}{8 * dtype.itemsize}"
        body = (
            f"%places = getelementptr {_spelled(dtype)}, ptr %place, <{n} x i64> %offsets\n"
            f"%mask = icmp ne <{n} x i8> %flags, zeroinitializer\n"
            f"%result = call {type} @llvm.masked.gather.{name}.v{n}p0(<{n} x ptr> "
            f"align {dtype.itemsize} %places, <{n} x i1> %mask, {type} zeroinitializer)"
        )
        flags = self.cast(self.widened(mask, n), BYTE)
        place = _address(pointer, start)
        return self._inlined(body, pointer.dtype, n, place, offsets=offsets, flags=flags)

    def prefetch(self, pointer: Pointer, index: Value) -> None:
        """A hint to read into the nearest cache, which is harmless at any address."""
        call = _intrinsic("prefetch", "void", _address(pointer, index), 0, 3, 1)
        self._statements.append(tirx.Evaluate(call))

    def store(
        self, pointer: Pointer, index: Value, value: Value, mask: Value | None = None
    ) -> None:
        if mask is None or mask.width == 1:
            super().store(pointer, index, value, mask)
            return
        if carrier(pointer.dtype).kind != "f" and pointer.dtype.itemsize < INT64.itemsize:
            # For AVX-512, LLVM turns a narrowing store that it knows to have one lane into a
            # scalar store of the wide type. So it must not know.
            is_true = self.operation("NE", self.opaque(integer(1)), integer(0))
            mask = self.operation("And", mask, is_true)
        call = _intrinsic("masked.store", "void", value.expr, _address(pointer, index), mask.expr)
        self._statements.append(tirx.Evaluate(call))

    def opaque(self, x: Value) -> Value:
        """The same int64, of which LLVM knows nothing."""
        body = '%result = call i64 asm "", "=r,0"(i64 %x) nounwind memory(none)'
        return self._inlined(body, INT64, 1, x=x)

    def module(self, symbol: str, processor: Processor) -> Module:
        """The finished function, for that processor."""
        body = sequence([*self._statements, tirx.Return(integer(0, INT32).expr)])
        helpers = (f"define {type} @{name}{text}" for (type, text), name in self._helpers.items())
        displacing = "" if processor[0].startswith("wasm") else _NO_HALF_PRECISION
        body = tirx.AttrStmt(0, "pragma_import_llvm", f"{displacing}\n{''.join(helpers)}", body)
        function = tirx.PrimFunc(self._parameters, body, vector_type(INT32))
        function = function.with_attr({"global_symbol": symbol, "tirx.noalias": True})
        return Module(tvm.IRModule({symbol: function}), _target(processor))


class Module(NamedTuple):
    """LLVM runs in these methods, and without the interpreter's lock."""

    functions: Any
    target: Any

    def write_object(self, path: Path) -> Path:
        tvm.target.codegen.build_module(*self).write_to_file(str(path))
        return path

    def listings(self) -> dict[str, str]:
        """The optimised IR and the assembly, by their suffixes."""
        built = tvm.target.codegen.build_module(*self)
        return {form: built.inspect_source(form) for form in ("ll", "s")}


def assemble(source: str, processor: Processor, path: Path) -> Path:
    """Write the object code of a source in LLVM's language, which is not optimised."""
    (text := path.with_suffix(".ll")).write_text(f"{_preamble(processor)}\n{source}", "utf-8")
    tvm.runtime.load_module(str(text)).write_to_file(str(path))
    return path


@functools.cache
def _target(processor: Processor) -> Any:
    triple, model, extensions = processor
    options = {"kind": "llvm", "mtriple": triple, "mcpu": model, "mattr": [*extensions]}
    # TVM knows the width of the other architectures' vectors, and would warn about this one's.
    width = {"vector-width": 128} if triple.startswith("wasm") else {}
    return tvm.target.Target({**options, **width, "opt-level": 2})


@functools.cache
def _preamble(processor: Processor) -> str:
    """The triple, and LLVM's own data layout for it: the size of pointers, and names' prefixes."""
    empty = LlvmBuilder(has_gathers=False).module("empty", processor)
    lines = tvm.target.codegen.build_module(*empty).inspect_source("ll").splitlines()
    return "\n".join(line for line in lines if line.startswith("target "))


@functools.cache
def _slot_type(dtype: DType, width: int) -> Any:
    return tirx.decl_buffer((1,), vector_type(dtype, width), scope="local", layout=None).ty


def _intrinsic(name: str, type: Any, *arguments: Any) -> Any:
    call, number = _intrinsic_named(name)
    return tvm.ir.Call(call, [number, *arguments], ret_ty=type)


@functools.cache
def _intrinsic_named(name: str) -> tuple[Any, Any]:
    number = tvm.target.codegen.llvm_lookup_intrinsic_id(f"llvm.{name}")
    return tvm.ir.Op.get("tirx.call_llvm_intrin"), tirx.const(number, "uint32")


def _spelled(dtype: DType, width: int = 1) -> str:
    """The type in LLVM's language."""
    bits = 8 * dtype.itemsize
    scalar = {32: "float", 64: "double"}[bits] if carrier(dtype).kind == "f" else f"i{bits}"
    return f"<{width} x {scalar}>" if width > 1 else scalar


def _address(pointer: Pointer, index: Value) -> Any:
    element = tirx.BufferLoad(pointer.buffer, [index.expr])
    return tvm.ir.Call("tirx.address_of", [element], ret_ty=_pointer_type(pointer.dtype))


@functools.cache
def _pointer_type(dtype: DType) -> Any:
    return tvm.ir.PointerType(vector_type(dtype))
