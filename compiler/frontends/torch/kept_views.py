"""A view of a weight or a buffer that the code leaves in Python stays a view, as in eager torch.

self.row = self.weight[0].detach()   ->   it follows every update of the weight
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from pullback.compiler.frontends.torch.capture import Capture
from pullback.compiler.frontends.torch.sparse import is_sparse


class _View(NamedTuple):
    source: int
    """Its position among the state, and then the buffers that are assigned."""
    source_strides: tuple[int, ...]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class KeptViews:
    def __init__(self, captured: Capture) -> None:
        self._captured = captured
        self._views: dict[int, _View] = {}
        if not (count := len(captured.python.kept_by)):
            return
        outputs: Any = captured.program.graph.output_node().args[0]
        nodes = [*captured.placeholders[: len(captured.state)], *outputs[1:][: len(captured.homes)]]
        sources = {}
        for position, x in reversed(list(enumerate(node.meta["val"] for node in nodes))):
            if self._is_source(position, x):
                sources[x.untyped_storage(), x.dtype, x.is_conj()] = position, x
        for i, y in enumerate(captured.results[-count:]):
            if found := sources.get((y.untyped_storage(), y.dtype, y.is_conj())):
                position, x = found
                offset = y.storage_offset() - x.storage_offset()
                if all(type(n) is int for n in (*x.stride(), *y.shape, *y.stride(), offset)):
                    self._views[i] = _View(position, x.stride(), y.shape, y.stride(), offset)

    def restored(self, kept: list[torch.Tensor]) -> list[torch.Tensor]:
        """With views in the place of a call's copies."""
        for i, view in self._views.items():
            if (x := self._live(view.source)).stride() == view.source_strides:
                start = x.storage_offset() + view.offset
                kept[i] = x.detach().as_strided(view.shape, view.strides, start)
        return kept

    def _live(self, position: int) -> torch.Tensor:
        state, homes = self._captured.state, self._captured.homes
        return state[position][1] if position < len(state) else homes[position - len(state)].read()

    def _is_source(self, position: int, x: torch.Tensor) -> bool:
        if is_sparse(x):
            return False
        if position >= len(self._captured.state):
            return not x._is_view()
        return id(self._live(position)) not in self._captured.replaced  # by assigning to `.data`
