"""A stage's launches in the driver's own form: sent one by one, or replayed as a graph."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_void_p
from typing import Any

import numpy as np

from pullback.backends.cuda.driver import Device, KernelNode
from pullback.backends.gpu import Call, Code, Launch, LaunchList
from pullback.ir import Array

# With fewer launches than this, a graph saves nothing.
SHORTEST_GRAPH = 4
# A loop can have so many that their nodes would take too much memory.
LONGEST_GRAPH = 1 << 15
MOST_GRAPHS = 16


class Queue:
    """Each size and each buffer's address is one word, at which all its launches point.

    A graph serves one set of sizes, and costs several runs to build. Sizes get one when they come
    a second time. Once there are `MOST_GRAPHS`, they must come three times in a row to replace the
    least recently used. So sizes that are drawn at random, as Poisson batches' are, rebuild none.
    """

    def __init__(self, device: Device, launches: LaunchList, functions: Mapping[Code, int]) -> None:
        self._device, self._functions = device, functions
        count = len(launches.size_names)
        position = {buffer: count + i for i, buffer in enumerate(launches.buffers)}
        self._words = np.zeros(count + len(position), np.uint64)
        start, itemsize = self._words.ctypes.data, self._words.itemsize
        self._arguments: dict[Launch, Any] = {}
        self._users: list[list[Launch]] = [[] for _ in self._words]
        for launch in launches.launches:
            used = [*range(count), *(position[buffer] for buffer in launch.buffers)]
            self._arguments[launch] = (c_void_p * len(used))(*(start + i * itemsize for i in used))
            for i in used:
                self._users[i].append(launch)
        self._seen: weakref.WeakSet[Call] = weakref.WeakSet()
        self._latest: Sequence[Call] = ()
        self._graphs: dict[Call, _Graph] = {}
        """The least recently used first."""

    def run(self, call: Call, addresses: Sequence[int], arena: int, stream: int) -> None:
        """`addresses` are those of the arguments, and then of the constants."""
        self._words[:] = [*call.sizes, *addresses, *call.offsets.values()]
        self._words[len(call.sizes) + len(addresses) :] += arena
        graph = self._graphs.pop(call, None)
        if graph is None and self._deserves_a_graph(call):
            if len(self._graphs) == MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            nodes = {x: self._node(x, blocks) for x, blocks in dict(call.launches).items()}
            graph = _Graph(self._device, nodes, [x for x, _ in call.launches], self._words)
        self._seen.add(call)
        self._latest = [call, *self._latest[:1]]
        if graph is None:
            self._launch_each(call, stream)
        else:
            self._graphs[call] = graph
            self._replay(graph, stream)

    def _deserves_a_graph(self, call: Call) -> bool:
        if not SHORTEST_GRAPH <= len(call.launches) <= LONGEST_GRAPH:
            return False
        if len(self._graphs) < MOST_GRAPHS:
            return call in self._seen
        return self._latest == [call, call]

    def _node(self, launch: Launch, blocks: int) -> KernelNode:
        code = launch.code
        shape = (blocks, 1, 1), (code.threads, 1, 1), code.shared_bytes
        return KernelNode(self._functions[code], *shape, self._arguments[launch])

    def _launch_each(self, call: Call, stream: int) -> None:
        driver = self._device.driver
        for launch, blocks in call.launches:
            code, arguments = launch.code, self._arguments[launch]
            shape = blocks, 1, 1, code.threads, 1, 1, code.shared_bytes
            driver("cuLaunchKernel", self._functions[code], *shape, stream, arguments, None)

    def _replay(self, graph: _Graph, stream: int) -> None:
        driver = self._device.driver
        # Only the launches whose tensors have moved: in a step, those of the batch and the loss.
        moved = np.flatnonzero(self._words != graph.words).tolist()
        for launch in {launch for i in moved for launch in self._users[i]} & graph.handles.keys():
            for handle in graph.handles[launch]:
                node = byref(graph.nodes[launch])
                driver("cuGraphExecKernelNodeSetParams_v2", graph.executable, handle, node)
        graph.words[:] = self._words
        driver("cuGraphLaunch", graph.executable, stream)


class _Graph:
    """A chain, since the arena's plan assumes that launches keep their order."""

    def __init__(
        self,
        device: Device,
        nodes: Mapping[Launch, KernelNode],
        order: Sequence[Launch],
        words: Array,
    ) -> None:
        driver = device.driver
        self.nodes = nodes
        self.words = words.copy()
        """The arguments, as the driver has copied them."""
        graph = driver.get("cuGraphCreate", 0)
        # An executable's nodes are named by those of its graph, which must therefore stay.
        weakref.finalize(self, device.release, "cuGraphDestroy", graph).atexit = False
        self.handles: dict[Launch, list[int]] = {launch: [] for launch in nodes}
        after: tuple[object, int] = None, 0
        for launch in order:
            handle = driver.get("cuGraphAddKernelNode_v2", graph, *after, byref(nodes[launch]))
            self.handles[launch].append(handle)
            after = byref(c_void_p(handle)), 1
        self.executable = driver.get("cuGraphInstantiateWithFlags", graph, 0)
        # One that is still running is freed when it ends, so nothing need wait.
        weakref.finalize(self, device.release, "cuGraphExecDestroy", self.executable).atexit = False
