"""The launches of one call, in the driver's own form: sent one by one, or replayed as a graph."""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Mapping
from ctypes import byref, c_uint64, c_void_p

from pullback.backends.cuda.driver import Device, KernelNode
from pullback.backends.gpu import Call, Code
from pullback.ir.kernels import Buffer

# With fewer launches than this, a graph saves nothing.
_SHORTEST_GRAPH = 4


class Queue:
    """Sizes that come only once are not worth a graph, so it is built at the second run."""

    def __init__(self, device: Device, call: Call, functions: Mapping[Code, int]) -> None:
        self._device = device
        # Each size and each buffer's address is one word, which all its launches point at.
        self._sizes = [c_uint64(size) for size in call.sizes]
        self._words: dict[Buffer, c_uint64] = defaultdict(c_uint64)
        self._users: dict[Buffer, list[int]] = defaultdict(list)
        self._nodes: list[KernelNode] = []
        for number, (launch, blocks) in enumerate(call.launches):
            words = [*self._sizes, *(self._words[buffer] for buffer in launch.buffers)]
            arguments = (c_void_p * len(words))(*map(ctypes.addressof, words))
            grid, block = (blocks, 1, 1), (launch.code.threads, 1, 1)
            self._nodes.append(KernelNode(functions[launch.code], grid, block, 0, arguments))
            for buffer in launch.buffers:
                self._users[buffer].append(number)
        self._has_run = False
        self._stale: set[int] = set()
        self._graph: tuple[int, list[int]] | None = None

    def place(self, addresses: Mapping[Buffer, int]) -> None:
        for buffer, address in addresses.items():
            if (word := self._words[buffer]).value != address:
                word.value = address
                self._stale.update(self._users[buffer])

    def run(self, stream: int) -> None:
        driver = self._device.driver
        if not self._has_run or len(self._nodes) < _SHORTEST_GRAPH:
            for node in self._nodes:
                grid = (*node.grid, *node.block, node.dynamic_shared_bytes)
                driver("cuLaunchKernel", node.function, *grid, stream, node.arguments, None)
            self._has_run = True
            return
        if self._graph is None:
            self._graph, self._stale = self._instantiate(), set()
        executable, handles = self._graph
        # Only the launches whose tensors have moved: in a step, those of the batch and the loss.
        for number in sorted(self._stale):
            moved = byref(self._nodes[number])
            driver("cuGraphExecKernelNodeSetParams_v2", executable, handles[number], moved)
        self._stale.clear()
        driver("cuGraphLaunch", executable, stream)

    def _instantiate(self) -> tuple[int, list[int]]:
        """A chain, since the arena's plan assumes that launches keep their order."""
        driver = self._device.driver
        graph = driver.get("cuGraphCreate", 0)
        handles: list[int] = []
        for node in self._nodes:
            after = (byref(c_void_p(handles[-1])), 1) if handles else (None, 0)
            handles.append(driver.get("cuGraphAddKernelNode_v2", graph, *after, byref(node)))
        executable = driver.get("cuGraphInstantiateWithFlags", graph, 0)
        owned = ("cuGraphExecDestroy", executable), ("cuGraphDestroy", graph)
        weakref.finalize(self, self._device.release, *owned).atexit = False
        return executable, handles
