"""A trace that depends on how its batch lies in memory holds only for batches that lie alike.

`as_strided` reads memory. And `reshape` gives a view or a copy, which a later write tells apart.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from pullback.backends.runtime import strides
from pullback.compiler.frontends.torch.metadata import layout_of
from pullback.ir.errors import UnsupportedError

if TYPE_CHECKING:
    from pullback.compiler.frontends.torch.capture import Capture

_VIEW_OR_COPY = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}


class StrideUses:
    """Of one forward pass."""

    def __init__(self) -> None:
        self._asked: list[torch.Tensor] = []
        self._versions: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def note(self, name: str, x: Any, result: Any) -> None:
        """Of a call of one of torch's functions."""
        if name in ("is_contiguous", "stride") and isinstance(x, FakeTensor):
            self._asked.append(x)
        elif name in _VIEW_OR_COPY and isinstance(x, FakeTensor) and not result.is_inference():
            self._versions += [(x, y, y._version) for y in (x, result) if not y.is_inference()]

    def deciding(self) -> list[torch.UntypedStorage]:
        """The memory of the tensors whose strides have mattered."""
        written = (x for x, y, version in self._versions if y._version != version)
        return [x.untyped_storage() for x in (*self._asked, *written)]


def closer_batch(
    captured: Capture,
    dense: Sequence[torch.Tensor],
    example: Sequence[torch.Tensor],
    is_exact: bool,
) -> list[torch.Tensor] | None:
    """To trace on in the place of `dense`, if that lacks strides of the example's that matter.

    An expanded axis has no say in a result's layout. Gaps can be kept only if the sizes are exact.
    """
    if not captured.strided:
        return None
    gapped, batch = _lacks_gaps(captured, example) if is_exact else [], list(dense)
    for i, given in enumerate(example):
        if i in gapped:
            batch[i] = dense[i].new_empty_strided(given.shape, given.stride())
        elif any(expanded := _expanded(given)):
            shape = [1 if e else n for e, n in zip(expanded, dense[i].shape, strict=True)]
            steps = strides.dense_strides(shape, layout_of(given))
            batch[i] = dense[i].new_empty_strided(shape, steps).expand_as(dense[i])
    return None if all(map(operator.is_, batch, dense)) else batch


def _lacks_gaps(captured: Capture, example: Sequence[torch.Tensor]) -> list[int]:
    """The positions of the tensors whose gaps in memory matter, and are not in the trace."""
    return [
        i
        for i, (x, given) in enumerate(zip(captured.batch, example, strict=True))
        if x.untyped_storage() in captured.strided
        and _gaps(given) not in (None, _fixed(x.stride()))
    ]


class StrideGuard:
    def __init__(self, captured: Capture, example: Sequence[torch.Tensor], copies: bool) -> None:
        """The trace was made in the layouts of `example`. A step that `copies` it has no gaps."""
        modules = captured.program.graph_module.modules()
        nodes = (x for m in modules if isinstance(m, torch.fx.GraphModule) for x in m.graph.nodes)
        read = [
            node.all_input_nodes[0].meta["val"].untyped_storage()
            for node in nodes
            if node.target is torch.ops.aten.as_strided.default
        ]
        # A result takes the layout of its operands, but not their gaps.
        self._layouts = list(map(_arrangement, example)) if read or captured.strided else []
        homes = [x.untyped_storage() for x in captured.batch]
        deciding = read if copies else [*read, *captured.strided]
        self._gaps = {i: _gaps(example[i]) for i, home in enumerate(homes) if home in deciding}
        for i, gaps in self._gaps.items():
            if gaps and (homes[i] in read or i in _lacks_gaps(captured, example)):
                user = "as_strided" if homes[i] in read else "code that depends on its strides"
                raise UnsupportedError(
                    f"batch[{i}]: for {user}, expected no gaps or overlaps in memory, got the "
                    f"strides {list(gaps)}; pass a contiguous tensor"
                )

    def holds(self, batch: Sequence[torch.Tensor]) -> bool:
        is_alike = all(_arrangement(x) == own for own, x in zip(self._layouts, batch, strict=False))
        return is_alike and all(_gaps(batch[i]) == own for i, own in self._gaps.items())


def _arrangement(x: torch.Tensor) -> object:
    return layout_of(x), _expanded(x)


def _expanded(x: torch.Tensor) -> list[bool]:
    return [n > 1 and not step for n, step in zip(x.shape, x.stride(), strict=True)]


def _gaps(x: torch.Tensor) -> tuple[int, ...] | None:
    """Its strides, unless it is dense."""
    return None if strides.is_dense(x.shape, x.stride(), layout_of(x)) else x.stride()


def _fixed(numbers: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(n if isinstance(n, int) else None for n in numbers)
