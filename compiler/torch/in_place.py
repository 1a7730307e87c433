"""A phase of a step, compiled, and run on the memory of the user's own tensors."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from pullback.compiler import driver, strides
from pullback.compiler.routine import bind_names
from pullback.compiler.torch.tensors import TORCH_DTYPES, device_of, dtype_of, layout_of
from pullback.compiler.training import Phase
from pullback.ir import Graph, Layout
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError, UnsupportedError
from pullback.ir.stage import Options, row_major

MOST_REMEMBERED_BATCHES = 1024


class InPlace:
    """The phase takes a batch, then state, then scalars. Its results are scalars.

    It is compiled for the layouts of the given batch and state. Later state must have the same.
    """

    def __init__(
        self,
        phase: Phase,
        batch: Sequence[torch.Tensor],
        state: Sequence[torch.Tensor],
        target: str,
        options: Options,
    ) -> None:
        for x in state:
            if x.data_ptr() % x.element_size():
                # Weights that are mapped from a safetensors file can start at any byte.
                x.data = x.detach().clone()
        self._batch = phase.inputs[: len(batch)]
        self._names = [x.op.label for x in phase.inputs[len(batch) :] if isinstance(x.op, p.Input)]
        self._device = device_of([*_labelled(batch), *zip(self._names, state, strict=False)])
        self._layouts = list(map(layout_of, [*batch, *state]))
        self.written = [position - len(batch) for position in phase.updates.values()]
        """The positions in the state that a run overwrites."""
        self._copied = [i for i, x in enumerate(state) if not _is_dense(x, layout_of(x))]
        for i in set(self._copied).intersection(self.written):
            raise UnsupportedError(
                f"{self._names[i]} is updated in place: expected a dense tensor, "
                f"got shape {list(state[i].shape)} with strides {state[i].stride()}"
            )
        self._addresses: list[int] = []
        self._edges: list[int] = []
        self._bound: dict[tuple[Any, ...], dict[str, int]] = {}
        self._result_dtypes = [TORCH_DTYPES[y.dtype] for y in phase.results]
        self.program = driver.compile_graph(
            phase.graph,
            driver.target_for(target, self._device.type),
            updates=phase.updates,
            input_layouts=self._layouts,
            typical_sizes=bind_names(Graph(tuple(self._batch), ()), [x.shape for x in batch]),
            options=options,
        )

    def __call__(
        self, batch: Sequence[torch.Tensor], state: list[torch.Tensor], scalars: Sequence[int]
    ) -> list[torch.Tensor]:
        """`scalars` holds their addresses."""
        bound = self._bind(batch)
        for i in self._copied:
            state[i] = _copy(state[i], self._layouts[len(batch) + i])
        addresses = list(map(torch.Tensor.data_ptr, state))
        if addresses != self._addresses:
            self._edges = self.written_extents(state)
            self._addresses = addresses
        inputs = list(map(self._readable, batch, self._layouts))
        results = [torch.empty((), dtype=t, device=self._device) for t in self._result_dtypes]
        self.program.launch(
            [
                *map(torch.Tensor.data_ptr, inputs),
                *addresses,
                *scalars,
                *map(torch.Tensor.data_ptr, results),
            ],
            bound,
        )
        # Autograd must notice if it has saved any of these for a backward pass of its own.
        torch.autograd.graph.increment_version([state[i] for i in self.written])
        return results

    def _bind(self, batch: Sequence[torch.Tensor]) -> dict[str, int]:
        key = tuple([(x.shape, x.dtype, x.device) for x in batch])
        if key not in self._bound:
            if len(batch) != len(self._batch):
                raise ArgumentError(
                    f"expected a batch of {len(self._batch)} tensors, got {len(batch)}"
                )
            for position, (x, traced) in enumerate(zip(batch, self._batch, strict=True)):
                if dtype_of(x, label := f"batch[{position}]") != traced.dtype:
                    raise DTypeError(f"{label}: expected dtype {traced.dtype}, got {x.dtype}")
            device_of([("the model", torch.empty(0, device=self._device)), *_labelled(batch)])
            others = self.program.graph.inputs[len(batch) :]
            shapes = [*(x.shape for x in batch), *(list(map(int, x.shape)) for x in others)]
            if len(self._bound) >= MOST_REMEMBERED_BATCHES:
                self._bound.clear()
            self._bound[key] = self.program.bind(shapes)
        return self._bound[key]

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

    def _readable(self, x: torch.Tensor, layout: Layout) -> torch.Tensor:
        """x, or a copy if the program cannot read it where it lies or would overwrite it."""
        if _is_dense(x, layout) and not _meets(self._edges, x.data_ptr(), x.data_ptr() + x.nbytes):
            return x
        return _copy(x, layout)


def _labelled(batch: Sequence[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
    return [(f"batch[{position}]", x) for position, x in enumerate(batch)]


def _meets(edges: Sequence[int], start: int, stop: int) -> bool:
    """Whether [start, stop) touches any of the ranges whose ends `edges` lists."""
    passed = bisect.bisect_right(edges, start)
    return passed % 2 == 1 or (passed < len(edges) and edges[passed] < stop)


def _is_dense(x: torch.Tensor, layout: Layout) -> bool:
    is_plain = not x.is_neg() and x.data_ptr() != 0 and x.data_ptr() % x.element_size() == 0
    if is_plain and layout == row_major(x.ndim):
        return x.is_contiguous()
    return not x.numel() or (is_plain and strides.is_dense(x.shape, x.stride(), layout))


def _copy(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    return torch.empty_permuted(x.shape, layout, dtype=x.dtype, device=x.device).copy_(x.detach())
