"""A kernel with its buffers and axes renamed by position, so that equal kernels compile once."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pullback.ir.interning import memoized
from pullback.ir.kernels import Buffer, Load, Loops, Scalar, Scatter, scalars
from pullback.ir.sizes import Name, Size
from pullback.ir.types import DType

K = TypeVar("K", bound=Loops)


@dataclass(frozen=True)
class Canonical(Generic[K]):
    kernel: K
    originals: dict[Buffer, Buffer]
    """The buffer that each renamed one stands for."""
    signature: str
    """Equal exactly when the kernels are, in any process. It holds none of the user's labels."""

    def places(self, first: Canonical[K], used: Iterable[Buffer]) -> dict[Buffer, Buffer]:
        """What the buffers in a schedule of an equal kernel stand for here.

        Each use of a schedule gets temporaries of its own.
        """
        fresh = {buffer: dataclasses.replace(buffer) for buffer in used}
        return fresh | dict(zip(first.originals, self.originals.values(), strict=True))


def canonicalize(kernel: K) -> Canonical[K]:
    buffers = {old: _numbered(i, old.dtype, old.count) for i, old in enumerate(kernel.buffers)}
    axes = {old: Name(f"%a{i}", old.extent) for i, old in enumerate(kernel.axes)}
    kernel = kernel.rewritten(_Renaming({old: new.size for old, new in axes.items()}, buffers))
    stores = tuple(dataclasses.replace(s, buffer=buffers[s.buffer]) for s in kernel.stores)
    changes: dict[str, Any] = {"axes": tuple(axes.values()), "stores": stores}
    if isinstance(kernel, Scatter):
        changes["colliding"] = tuple(axes[x] for x in kernel.colliding)
    kernel = dataclasses.replace(kernel, **changes)
    types = [(buffer.dtype.name, buffer.count) for buffer in buffers.values()]
    return Canonical(kernel, {new: old for old, new in buffers.items()}, repr((kernel, types)))


@memoized
def _numbered(number: int, dtype: DType, count: Size) -> Buffer:
    """Shared, so that equal kernels get the same interned expressions, with their digests."""
    return Buffer(f"b{number}", dtype, count)


class _Renaming(scalars.Substitution):
    def __init__(self, axes: Mapping[Name, Size], buffers: Mapping[Buffer, Buffer]) -> None:
        super().__init__(axes)
        self._buffers = buffers

    def may_change(self, names: frozenset[Name]) -> bool:
        return True

    def rebuilt(self, old: Scalar) -> Scalar:
        if isinstance(old, Load):
            return Load(self._buffers[old.buffer], self.size(old.index), self.conditions(old.when))
        return super().rebuilt(old)
