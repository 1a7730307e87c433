"""A step's graph, compiled, and run on the memory of the user's own tensors."""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch

from pullback.backends.runtime import strides
from pullback.backends.runtime.calls import Memo, read_sizes
from pullback.compiler import driver
from pullback.compiler.compiled_graph import labels_of
from pullback.compiler.frontends.torch.metadata import layout_of
from pullback.ir import Graph
from pullback.ir.errors import ArgumentError, PullbackError, UnsupportedError
from pullback.ir.stage import Options
from pullback.torch.tensors import (
    TensorCall,
    accelerator_of,
    address_of,
    dense_copy,
    is_plain,
    meets,
    metadata_of,
)


class InPlace:
    """The graph takes a batch, then state, then scalars.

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
            if x.data_ptr() % x.itemsize:
                # Weights that are mapped from a safetensors file can start at any byte.
                x.data = x.detach().clone()
        self._names = labels_of(graph)[len(batch) :]
        labels = [*(f"batch[{i}]" for i in range(len(batch))), *self._names]
        self._device = accelerator_of(zip(labels, [*batch, *state], strict=False))
        self.target = driver.target_for(target, self._device.type)
        positions = (position - len(batch) for position in updates.values())
        self._written = [i for i in positions if i < len(state)]
        self._copied = {i: layout_of(x) for i, x in enumerate(state) if not _is_dense(x)}
        for i in self._written:
            if i in self._copied:
                raise UnsupportedError(
                    f"{self._names[i]} is updated in place: expected a dense tensor, "
                    f"got shape {list(state[i].shape)} with strides {state[i].stride()}"
                )
        self._addresses: list[int] = []
        self._edges: list[int] = []
        self._calls: Memo[TensorCall] = Memo()
        self._latest: TensorCall | None = None
        types = [x.type for x in graph.inputs[: len(batch)]]
        self.compiled = driver.compile_graph(
            graph,
            self.target,
            updates=updates,
            input_layouts=[(*layout_of(x), *[x.ndim] * x.is_complex()) for x in (*batch, *state)],
            typical_sizes=read_sizes(types, [x.shape for x in batch]),
            options=options,
        )
        self.is_atomic = self.compiled.executable.is_atomic
        """Whether a signal finds a call wholly done or not begun, without `Uninterrupted`."""

    def __call__(
        self, batch: Sequence[torch.Tensor], state: list[torch.Tensor], scalars: Sequence[int]
    ) -> list[torch.Tensor]:
        """`scalars` holds their addresses."""
        if (call := self._latest) is None or not call.takes(batch):
            if (call := self._calls.get(key := metadata_of(batch))) is None:
                if len(batch) != (count := len(self.compiled.inputs) - len(self._names)):
                    raise ArgumentError(f"expected a batch of {count} tensors, got {len(batch)}")
                call = TensorCall(self.compiled, batch, self._device, held=len(self._names))
            self._latest = self._calls.remember(key, call)
        for i, layout in self._copied.items():
            state[i] = dense_copy(state[i], layout)
        addresses = list(map(address_of, state))
        if addresses != self._addresses:
            self._edges = self.written_extents(state)
            self._addresses = addresses
        # Until its block ends, autocast would give eager code its casts of the old weights.
        torch.clear_autocast_cache()
        # Autograd must notice if it has saved any of these for a backward pass of its own.
        written = list(map(state.__getitem__, self._written))
        try:
            results = call(batch, [*addresses, *scalars], self._edges)
            torch._C._increment_version(written)
        except PullbackError:
            raise
        except BaseException:  # A signal's handler may have raised it after the writes.
            torch._C._increment_version(written)
            raise
        return results

    def written_extents(self, state: Sequence[torch.Tensor]) -> list[int]:
        """The start and the end of each written tensor, ascending. Raises if one is shared."""
        written = set(self._written)
        owned = sorted((state[i].data_ptr(), i) for i in written if state[i].numel())
        clashes = [(i, j) for (at, i), (then, j) in pairwise(owned) if then < at + state[i].nbytes]
        edges = [edge for start, i in owned for edge in (start, start + state[i].nbytes)]
        for i, x in enumerate(state):
            if (
                not clashes
                and i not in written
                and x.numel()
                and meets(edges, x.data_ptr(), x.nbytes)
            ):
                clashes.append((owned[bisect.bisect_right(edges, x.data_ptr()) // 2][1], i))
        if clashes:
            first, second = (self._names[i] for i in clashes[0])
            raise UnsupportedError(
                f"{first} is updated in place, but shares memory with {second}; "
                "to tie two parameters, assign the same Parameter to both"
            )
        return edges


def _is_dense(x: torch.Tensor) -> bool:
    return not x.numel() or (is_plain(x) and strides.is_dense(x.shape, x.stride(), layout_of(x)))
