"""One claimed operation. This is all that loading needs, so it imports no part of the compiler."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pullback import LibraryError, UnsupportedError
from pullback.backends import Executable, NativeCall, StoredCode
from pullback.backends.runtime.encoding import decode_size, encode_size
from pullback.ir import Size
from pullback.ir.sizes import evaluate
from pullback_onednn import dnnl, primitives

_FORMAT = 1


@dataclass(frozen=True)
class Operation:
    tensors: Mapping[str, Sequence[Sequence[Size]]]
    """Each role's shape and strides, in the order of the addresses. The last is written."""
    window: Sequence[Sequence[int]]
    """A convolution's strides, gaps, and paddings before and after."""


class OneDnnStage(Executable):
    def __init__(self, operation: Operation, size_names: Sequence[str]) -> None:
        self._operation, self._names = operation, size_names

    def native(self, sizes: Sequence[int], threads: int) -> NativeCall | None:
        tensors = self._tensors(sizes)
        if any(0 in shape for shape, _ in tensors.values()):
            return None
        return primitives.prepared(tensors, self._operation.window, threads)

    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        """`cpu` comes here only if a tensor is empty, and the result with it or all zeros."""
        if call := self.native(sizes, 1):
            scratch = ctypes.create_string_buffer(call.scratch_bytes + 64)
            start = -(-ctypes.addressof(scratch) // 64) * 64
            if message := primitives.execute(call.context, (dnnl.Handle * 3)(*addresses), start):
                raise LibraryError(f"{self.explain()}: {message.decode()}")
        else:
            *_, (shape, _) = self._tensors(sizes).values()
            ctypes.memset(addresses[-1], 0, 4 * math.prod(shape))

    def explain(self) -> str:
        *operands, result = (f"{k} {list(x)}" for k, (x, _) in self._operation.tensors.items())
        return f"oneDNN: {result} from {' and '.join(operands)}"

    def stored(self) -> StoredCode:
        """Primitives depend on the processor, so they are made anew after loading."""
        tensors = [
            [role, [list(map(encode_size, row)) for row in rows]]
            for role, rows in self._operation.tensors.items()
        ]
        details = {"tensors": tensors, "window": self._operation.window, "sizes": self._names}
        return StoredCode("onednn", {"format": _FORMAT, **details}, b"")

    def _tensors(self, sizes: Sequence[int]) -> dict[str, list[list[int]]]:
        bound = dict(zip(self._names, sizes, strict=True))
        return {
            role: [[evaluate(size, bound) for size in row] for row in rows]
            for role, rows in self._operation.tensors.items()
        }


def restore(code: StoredCode) -> OneDnnStage:
    if (found := code.details["format"]) != _FORMAT:
        raise UnsupportedError(f"onednn: expected code of format {_FORMAT}, got format {found}")
    dnnl.library()
    tensors = {
        role: [list(map(decode_size, row)) for row in rows]
        for role, rows in code.details["tensors"]
    }
    return OneDnnStage(Operation(tensors, code.details["window"]), code.details["sizes"])
