"""A phase of a step, compiled, and run on the memory of the user's own tensors."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch

from pullback.backends.runtime import strides
from pullback.compiler import driver
from pullback.compiler.jit.dispatcher import bind_names
from pullback.ir import Graph, Layout
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError, UnsupportedError
from pullback.ir.stage import Options
from pullback.torch.tensors import (
    Look,
    accelerator_of,
    address_of,
    allocator,
    dtype_of,
    layout_of,
    look_of,
)

MOST_REMEMBERED_BATCHES = 1024


class _Input(NamedTuple):
    layout: Layout
    is_laid_out: bool
    itemsize: int
    length: int


class _Batch(NamedTuple):
    """What follows from the look of a batch."""

    bound: dict[str, int]
    inputs: Sequence[_Input]


class InPlace:
    """The graph takes a batch, then state, then scalars. Its results are scalars.

    It is compiled for the layouts of the given batch and state. Later state must have the same,
    and every tensor must stay on its device.
    """

    def __init__(
        self,
        graph: Graph,
        updates: Mapping[int, int],
        batch: Sequence[torch.Tensor],
        state: Sequence[torch.Tensor],
        target: str | None,
        options: Options,
    ) -> None:
        for x in state:
            if x.data_ptr() % x.element_size():
                # Weights that are mapped from a safetensors file can start at any byte.
                x.data = x.detach().clone()
        self._batch = graph.inputs[: len(batch)]
        self._names = [x.op.label for x in graph.inputs[len(batch) :] if isinstance(x.op, p.Input)]
        self._device = accelerator_of([*_labelled(batch), *zip(self._names, state, strict=False)])
        self.target = driver.target_for(target, self._device.type)
        self._layouts = list(map(layout_of, [*batch, *state]))
        self.written = [position - len(batch) for position in updates.values()]
        """The positions in the state that a run overwrites."""
        self._copied = [i for i, x in enumerate(state) if not _is_dense(x)]
        for i in set(self._copied).intersection(self.written):
            raise UnsupportedError(
                f"{self._names[i]} is updated in place: expected a dense tensor, "
                f"got shape {list(state[i].shape)} with strides {state[i].stride()}"
            )
        self._addresses: list[int] = []
        self._edges: list[int] = []
        self._batches: dict[Look | None, _Batch] = {}
        results = graph.outputs[: len(graph.outputs) - len(updates)]
        self._allocators = [allocator(((), (), y.dtype), self._device) for y in results]
        self.program = driver.compile_graph(
            graph,
            self.target,
            updates=updates,
            input_layouts=self._layouts,
            typical_sizes=bind_names(Graph(tuple(self._batch), ()), [x.shape for x in batch]),
            options=options,
        )

    def __call__(
        self, batch: Sequence[torch.Tensor], state: list[torch.Tensor], scalars: Sequence[int]
    ) -> list[torch.Tensor]:
        """`scalars` holds their addresses."""
        known = self._batches.get(look := look_of(batch)) or self._learn(look, batch)
        for i in self._copied:
            state[i] = _copy(state[i], self._layouts[len(batch) + i])
        addresses = list(map(address_of, state))
        if addresses != self._addresses:
            self._edges = self.written_extents(state)
            self._addresses = addresses
        inputs = list(map(self._readable, batch, known.inputs))
        results = list(map(operator.call, self._allocators))
        self.program.launch(
            [*map(address_of, inputs), *addresses, *scalars, *map(address_of, results)], known.bound
        )
        # Autograd must notice if it has saved any of these for a backward pass of its own.
        torch._C._increment_version(map(state.__getitem__, self.written))
        return results

    def _learn(self, look: Look | None, batch: Sequence[torch.Tensor]) -> _Batch:
        if len(batch) != len(self._batch):
            raise ArgumentError(f"expected a batch of {len(self._batch)} tensors, got {len(batch)}")
        for position, (x, traced) in enumerate(zip(batch, self._batch, strict=True)):
            if dtype_of(x, label := f"batch[{position}]") != traced.dtype:
                raise DTypeError(f"{label}: expected dtype {traced.dtype}, got {x.dtype}")
        others = self.program.graph.inputs[len(batch) :]
        shapes = [*(x.shape for x in batch), *(list(map(int, x.shape)) for x in others)]
        bound = self.program.bind(shapes)
        inputs = [
            _Input(layout, _is_laid_out(x, layout), x.itemsize, x.nbytes)
            for x, layout in zip(batch, self._layouts, strict=False)
        ]
        if len(self._batches) >= MOST_REMEMBERED_BATCHES:
            self._batches.clear()
        known = self._batches[look] = _Batch(bound, inputs)
        return known

    def written_extents(self, state: Sequence[torch.Tensor]) -> list[int]:
        """The start and the end of each written tensor, ascending. Raises if one is shared."""
        written = set(self.written)
        extents = sorted(
            (x.data_ptr(), x.data_ptr() + x.nbytes, i) for i, x in enumerate(state) if x.numel()
        )
        owned = [extent for extent in extents if extent[2] in written]
        clashes = [(a[2], b[2]) for a, b in pairwise(owned) if b[0] < a[1]]
        edges = [edge for start, stop, _ in owned for edge in (start, stop)]
        for start, stop, i in extents:
            if i not in written and _meets(edges, start, stop):
                clashes.append((owned[bisect.bisect_right(edges, start) // 2][2], i))
        for a, b in clashes:
            raise UnsupportedError(
                f"{self._names[a]} is updated in place, but shares memory with {self._names[b]}; "
                "to tie two parameters, assign the same Parameter to both"
            )
        return edges

    def _readable(self, x: torch.Tensor, known: _Input) -> torch.Tensor:
        """x, or a copy if the program cannot read it where it lies or would overwrite it."""
        layout, is_laid_out, itemsize, length = known
        start = address_of(x)
        is_readable = is_laid_out and start and not start % itemsize
        if is_readable and not _meets(self._edges, start, start + length):
            return x
        return _copy(x, layout)


def _labelled(batch: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    return [(f"batch[{position}]", x) for position, x in enumerate(batch)]


def _meets(edges: Sequence[int], start: int, stop: int) -> bool:
    """Whether [start, stop) touches any of the ranges whose ends `edges` lists."""
    passed = bisect.bisect_right(edges, start)
    return passed % 2 == 1 or (passed < len(edges) and edges[passed] < stop)


def _is_laid_out(x: torch.Tensor, layout: Layout) -> bool:
    return not x.is_neg() and strides.is_dense(x.shape, x.stride(), layout)


def _is_dense(x: torch.Tensor) -> bool:
    return not x.numel() or (x.data_ptr() != 0 and _is_laid_out(x, layout_of(x)))


def _copy(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    return torch.empty_permuted(x.shape, layout, dtype=x.dtype, device=x.device).copy_(x.detach())
