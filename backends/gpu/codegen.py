"""Spell out the program of a launch's threads in TVM's tensor IR, and on as source code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce

from pullback.backends.gpu import threads
from pullback.backends.gpu.hardware import Gpu
from pullback.backends.gpu.widths import Widths
from pullback.backends.tir import chacha20, functions
from pullback.backends.tir.builder import Pointer, Value, constant, integer
from pullback.backends.tir.gpu_builder import GpuBuilder
from pullback.ir import DType, Size, sizes
from pullback.ir.kernels import Buffer, Load, Scalar, Store, scalars
from pullback.ir.kernels.indexing import extent
from pullback.ir.types import BOOL, INT32, INT64, as_dtype


def kernel_source(
    symbol: str, program: threads.ThreadProgram, size_names: Sequence[str], widths: Widths, gpu: Gpu
) -> str:
    """`symbol(sizes…, buffers…)`, where each size is an int64."""
    b = GpuBuilder(gpu.casts)
    names = {name: b.integer_parameter() for name in size_names}
    names |= {threads.BLOCK: b.block_number, threads.THREAD: b.thread_number}
    pointers = {buffer: b.pointer_parameter(buffer.dtype) for buffer in program.parameters}
    for x in program.buffers:
        if x not in pointers:
            offset = program.shared[x].start if isinstance(x, threads.Shared) else None
            pointers[x] = b.array(x.name, x.dtype, int(x.count), offset)
    starts = {x: b.load(pointers[start], integer(0, INT32)) for x, start in program.starts}
    _Emitter(b, pointers, starts, widths, names).emit(program.body)
    return f"{gpu.prelude}\n{b.source(symbol, gpu.target, program.threads or gpu.threads)}"


class _Emitter:
    """It remembers what it has computed. Memory may change, so each statement gets a new one."""

    def __init__(
        self,
        builder: GpuBuilder,
        pointers: Mapping[Buffer, Pointer],
        starts: Mapping[Buffer, Value],
        widths: Widths,
        names: Mapping[str, Value],
    ) -> None:
        self.b, self.pointers, self.widths, self.names = builder, pointers, widths, names
        self.starts = starts
        self._known: dict[Scalar | sizes.Symbolic, Value] = {}

    def naming(self, values: Mapping[sizes.Name, Value]) -> _Emitter:
        names = {**self.names, **{name.text: value for name, value in values.items()}}
        emitter = _Emitter(self.b, self.pointers, self.starts, self.widths, names)
        # An index stays valid unless it reads memory, or one of its names has a new value.
        texts = {name.text for name in values}
        for x, value in self._known.items():
            is_pure = isinstance(x, sizes.Symbolic) and not scalars.data_in(x)
            if is_pure and texts.isdisjoint(name.text for name in x.names):
                emitter._known[x] = value
        return emitter

    def emit(self, body: threads.Body) -> None:
        b, scope = self.b, self
        for statement in body:
            defined: dict[sizes.Name, Value] = {}
            match statement:
                case threads.Define(values):
                    defined = {name: scope.size(value) for name, value in values.items()}
                case threads.Assign(stores, is_atomic):
                    scope._assign(stores, is_atomic)
                case threads.Loop(axis, inner, is_unrolled):
                    with b.loop(scope.size(extent(axis)), is_unrolled) as counter:
                        scope.naming({axis: counter}).emit(inner)
                case threads.When(conditions, inner):
                    holds = scope.mask(conditions)
                    with b.block() as then:
                        scope.naming({}).emit(inner)
                    b.only_where(holds, then)
                case threads.Barrier():
                    b.barrier()
                case threads.Instruction(function, places, values):
                    addresses = [(self.pointers[x.buffer], scope._index(x)) for x in places]
                    b.procedure(function, addresses, *map(scope.value, values))
            scope = scope.naming(defined)

    def _assign(self, stores: Sequence[Store], is_atomic: bool) -> None:
        b = self.b
        ready = [(s, self._index(s), self.value(s.value), self.mask(s.when)) for s in stores]
        for store, index, value, mask in ready:
            pointer, dtype = self.pointers[store.buffer], store.buffer.dtype
            with b.block() as writing:
                if store.combine and not is_atomic:
                    held = functions.cast(b, b.load(pointer, index), dtype)
                    value = functions.apply(b, store.combine, held, value)
                value = b.cast(value, pointer.dtype)
                if is_atomic:
                    b.procedure(
                        threads.atomic_function(store.combine, dtype), [(pointer, index)], value
                    )
                else:
                    b.store(pointer, index, value)
            b.only_where(mask, writing)

    def value(self, scalar: Scalar) -> Value:
        if scalar not in self._known:
            self._known[scalar] = self._computed(scalar)
        return self._known[scalar]

    def _computed(self, scalar: Scalar) -> Value:
        b = self.b
        match scalar:
            case scalars.Literal():
                return b.exact(constant(scalar.value, scalar.dtype))
            case scalars.IndexValue(index):
                return self.size_as(index, INT64)
            case scalars.Holds(when):
                return self.mask(when) or integer(1, BOOL)
            case scalars.Apply("cast", (x,), dtype):
                return functions.cast(b, self.value(x), dtype)
            case scalars.Apply("shuffle_down" | "shuffle_xor" as function, (x, distance), dtype):
                arguments = self.value(x), b.cast(self.value(distance), INT32)
                return b.call(function, *arguments, returns=dtype)
            case scalars.Apply("round_to_tf32" as function, (x,), dtype):
                return b.pure(function, dtype, self.value(x))
            case scalars.Apply("word", (block, _)):
                words = chacha20.words(b, block, self.value)
                self._known.update(words.items())
                return words[scalar]
            case scalars.Apply(function, arguments):
                return functions.apply(b, function, *map(self.value, arguments))
        assert isinstance(scalar, Load)
        pointer, at = self.pointers[scalar.buffer], self._index(scalar)
        return functions.cast(b, b.load(pointer, at, 1, self.mask(scalar.when)), scalar.dtype)

    def _index(self, access: Load | Store) -> Value:
        if access.buffer not in self.starts:
            return self.size(access.index)
        return self.b.operation(
            "Add", self.starts[access.buffer], self.size_as(access.index, INT64)
        )

    def mask(self, when: scalars.Conditions) -> Value | None:
        """Where the conditions hold. None if that is everywhere."""
        tests = [self.b.operation("GE", x, integer(0, x.dtype)) for x in map(self.size, when)]
        return reduce(lambda x, y: self.b.operation("And", x, y), tests) if tests else None

    def size(self, size: Size) -> Value:
        """In the narrowest type that holds it."""
        if isinstance(size, int):
            return integer(size, self.widths.dtype(size))
        if size not in self._known:
            self._known[size] = self._computed_size(size, self.widths.dtype(size))
        return self._known[size]

    def size_as(self, size: Size, dtype: DType) -> Value:
        return (
            integer(size, dtype) if isinstance(size, int) else self.b.cast(self.size(size), dtype)
        )

    def _computed_size(self, size: sizes.Symbolic, dtype: DType) -> Value:
        if (atom := sizes.as_atom(size)) is not None:
            return self.b.cast(self._atom(atom), dtype)
        parts: list[Size]
        if len(size.terms) > 1:
            # The constant comes last, so that unrolled accesses differ only by a displacement.
            node, parts = "Add", sizes.addends(size)
        else:
            ((monomial, scale),) = size.terms.items()
            node, parts = "Mul", [atom.size for atom in monomial]
            if scale != 1:
                parts.append(scale)
        values = [self.size_as(part, dtype) for part in parts]
        return reduce(lambda x, y: self.b.operation(node, x, y), values)

    def _atom(self, atom: sizes.Atom) -> Value:
        b = self.b
        match atom:
            case sizes.Name(text):
                return self.names[text]
            case sizes.Extremum(kind, left, right):
                dtype = self.widths.dtype(left, right)
                return b.operation(kind.title(), *(self.size_as(x, dtype) for x in (left, right)))
            case sizes.Quotient(dividend, divisor):
                sides, dtype = (dividend, sizes.maximum(divisor, 1)), self.widths.dtype(*atom.parts)
                if sizes.at_most(0, dividend):
                    dtype = as_dtype(f"u{dtype.itemsize}")
                return functions.floor_divide(b, *(self.size_as(x, dtype) for x in sides))
        assert isinstance(atom, scalars.Data)
        return self.value(atom.value)
