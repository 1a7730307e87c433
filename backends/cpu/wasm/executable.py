"""A stage for WebAssembly, run in this process by wasmtime.

It serves to check the code that a browser will run, and is not quick: each call copies all its
arguments in and out, and prepares its weights again.
"""

from __future__ import annotations

import ctypes
import importlib.util
import itertools
import threading
from collections.abc import Sequence
from typing import Any

from pullback.backends.cpu.executable import NativeStage, frame_layout
from pullback.backends.cpu.wasm.linking import link
from pullback.backends.runtime.workspace import CACHE_LINE, round_up
from pullback.ir import limits
from pullback.ir.errors import UnsupportedError
from pullback.ir.lazy import cached_property
from pullback.ir.sizes import evaluate

_PAGE = 1 << 16
# wasmtime's objects belong to one thread at a time.
_LOCK = threading.Lock()


class WasmStage(NativeStage):
    def run(self, addresses: Sequence[int], sizes: Sequence[int]) -> None:
        packing, header, frame_bytes = frame_layout(self.linkable.frame, *sizes, 1)
        named = dict(zip(self.linkable.frame.size_names, [*sizes, 1], strict=True))
        lengths = [evaluate(x.nbytes, named) for x in self.launches.external]
        # Kernels may read a line beyond a buffer's end.
        rooms = (round_up(length, CACHE_LINE) + CACHE_LINE for length in (frame_bytes, *lengths))
        with _LOCK:
            store, stage, memory, start = self._instance
            frame, *places, end = itertools.accumulate(rooms, initial=start)
            limits.WASM_BYTES.require(end, "a call's tensors and working memory")
            memory.grow(store, max(-(-end // _PAGE) - memory.size(store), 0))
            base = ctypes.addressof(memory.data_ptr(store).contents)
            memory.write(store, packing.pack(*header, *places), frame)
            for host, place, length in zip([*addresses, *self._own], places, lengths, strict=True):
                ctypes.memmove(base + place, host, length)
            stage(store, frame)
            for host, place, length in zip(addresses, places, lengths, strict=False):
                # What the stage only reads may lie in read-only memory.
                if ctypes.string_at(base + place, length) != ctypes.string_at(host, length):
                    ctypes.memmove(host, base + place, length)

    @cached_property
    def _instance(self) -> tuple[Any, Any, Any, int]:
        """wasmtime's store, the stage's function, the memory, and where that is free."""
        if importlib.util.find_spec("wasmtime") is None:
            raise UnsupportedError(
                "code for cpu:wasm32 can be emitted here, but to run it install wasmtime"
            )
        import wasmtime

        files = {f"{i}.o": code for i, code in enumerate(self.linkable.objects)}
        store = wasmtime.Store()
        module = wasmtime.Module(store.engine, link(files, [self.linkable.symbol]))
        exports: Any = wasmtime.Instance(store, module, []).exports(store)
        memory = exports["memory"]
        return store, exports[self.linkable.symbol], memory, memory.data_len(store)
