"""Make the primitives of one operation at given sizes, and lay them out for execute.c."""

from __future__ import annotations

import ctypes
import importlib.util
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_size_t
from typing import Any

from pullback.backends import NativeCall
from pullback_onednn import dnnl
from pullback_onednn.dnnl import DESTINATION, DIFF, SCRATCHPAD, SOURCE, WEIGHTS, Handle

_NUMBERS = {"images": SOURCE, "filters": WEIGHTS, "outputs": DESTINATION}
_NUMBERS |= {"left": SOURCE, "right": WEIGHTS, "product": DESTINATION}
_FUNCTIONS = ["dnnl_memory_set_data_handle", "dnnl_primitive_execute", "dnnl_status2str"]
_FUNCTIONS += ["omp_get_max_threads", "omp_set_num_threads"]


def _struct(**fields: Any) -> Any:
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


_Argument = _struct(number=c_int, memory=Handle)
_Call = _struct(
    functions=Handle * len(_FUNCTIONS),
    stream=Handle,
    threads=c_int,
    memories=_struct(handle=Handle, offset=c_size_t) * 10,
    primitives=_struct(handle=Handle, count=c_int, arguments=ctypes.POINTER(_Argument)) * 4,
)
_built: Any = importlib.util.find_spec("pullback_onednn._execute")
execute = ctypes.CFUNCTYPE(c_char_p, *[Handle] * 3)(("execute", ctypes.CDLL(_built.origin)))


def prepared(
    tensors: Mapping[str, Sequence[Sequence[int]]], window: Sequence[Sequence[int]], threads: int
) -> NativeCall:
    library = dnnl.library()
    before = library.omp_get_max_threads()
    library.omp_set_num_threads(threads)  # A primitive is made for that many.
    try:
        made = _Primitives(tensors, window)
    finally:
        library.omp_set_num_threads(before)
    functions, stream = (
        map(dnnl.address, _FUNCTIONS),
        made.create("stream", made.engine, dnnl.IN_ORDER),
    )
    call = _Call(tuple(functions), stream, threads, tuple(made.memories), tuple(made.primitives))
    return NativeCall(
        function=ctypes.cast(execute, Handle).value or 0,
        context=ctypes.addressof(call),
        owner=(call, made),
        scratch_bytes=made.scratch_bytes,
        parallel=dnnl.address("GOMP_parallel"),
    )


class _Primitives(dnnl.Objects):
    """The operation itself, between reorders for each tensor that it wants in another format."""

    def __init__(
        self, tensors: Mapping[str, Sequence[Sequence[int]]], window: Sequence[Sequence[int]]
    ) -> None:
        super().__init__()
        self.engine, self.scratch_bytes = dnnl.engine(), 0
        self.memories: list[tuple[Handle, int]] = []
        self.primitives: list[tuple[Handle, int, object]] = []
        # oneDNN would otherwise keep working memory of its own.
        self._attributes = self.create("primitive_attr")
        dnnl.call("primitive_attr_set_scratchpad_mode", self._attributes, dnnl.USER_SCRATCHPAD)

        plain = {role: self._format(*x) for role, x in tensors.items()}
        given = {role: self._memory(plain[role], is_scratch=False) for role in tensors}
        *_, result = tensors
        if window:
            formats = plain | {"filters": self._format(tensors["filters"][0])}
            operation = self._convolution(result, formats, window)
        else:
            operation = self._described(
                "matmul", self.engine, plain["left"], plain["right"], None, plain[result]
            )
        arguments, last = {}, []
        for role in tensors:
            is_gradient = result in ("images", "filters") and role in (result, "outputs")
            wanted = _format_of(operation, number := _NUMBERS[role] + DIFF * is_gradient)
            arguments[number] = given[role]
            if not dnnl.library().dnnl_memory_desc_equal(wanted, plain[role]):
                arguments[number] = self._memory(wanted)
                ends = [(plain[role], given[role]), (wanted, arguments[number])]
                if role == result:
                    last = ends[::-1]
                else:
                    self._reorder(*ends)
        self._add(operation, arguments)
        if last:
            self._reorder(*last)

    def _format(self, shape: Sequence[int], strides: Sequence[int] | None = None) -> Handle:
        """Without strides, oneDNN chooses."""
        by, layout = ("strides", dnnl.dims(strides)) if strides else ("tag", dnnl.ANY_FORMAT)
        arguments = len(shape), dnnl.dims(shape), dnnl.F32, layout
        return self.create("memory_desc", *arguments, by=f"memory_desc_create_with_{by}")

    def _convolution(
        self, result: str, formats: Mapping[str, Handle], window: Sequence[Sequence[int]]
    ) -> Handle:
        x, w, y = (formats[role] for role in ("images", "filters", "outputs"))
        rest = y, *map(dnnl.dims, window)
        forward = self._described(
            "convolution_forward",
            self.engine,
            dnnl.FORWARD_TRAINING,
            dnnl.DIRECT,
            x,
            w,
            None,
            *rest,
        )
        if result == "outputs":
            return forward
        name, bias = ("data", []) if result == "images" else ("weights", [None])
        arguments = self.engine, dnnl.DIRECT, x, w, *bias, *rest, forward
        return self._described(f"convolution_backward_{name}", *arguments)

    def _described(self, name: str, *arguments: object) -> Handle:
        by = f"{name}_primitive_desc_create"
        return self.create("primitive_desc", *arguments, self._attributes, by=by)

    def _reorder(self, source: tuple[Handle, Handle], destination: tuple[Handle, Handle]) -> None:
        """Each is a format and its memory."""
        reorder = self._described("reorder", source[0], self.engine, destination[0], self.engine)
        self._add(reorder, {SOURCE: source[1], DESTINATION: destination[1]})

    def _add(self, description: Handle, arguments: dict[int, Handle]) -> None:
        scratchpad = _format_of(description, SCRATCHPAD)
        if dnnl.library().dnnl_memory_desc_get_size(scratchpad):
            arguments[SCRATCHPAD] = self._memory(scratchpad)
        listed = (_Argument * len(arguments))(*arguments.items())
        self.primitives.append((self.create("primitive", description), len(listed), listed))

    def _memory(self, format: Handle, is_scratch: bool = True) -> Handle:
        """It gets its address at each call."""
        self.memories.append(
            (memory := self.create("memory", format, self.engine, None), self.scratch_bytes)
        )
        if is_scratch:
            self.scratch_bytes += -(-dnnl.library().dnnl_memory_desc_get_size(format) // 64) * 64
        return memory


def _format_of(description: Handle, argument: int) -> Handle:
    query = dnnl.library().dnnl_primitive_desc_query_md
    return Handle(query(description, dnnl.QUERY_ARGUMENT, argument))
