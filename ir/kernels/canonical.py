"""A kernel with its buffers and axes renamed by position, so that equal kernels compile once."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from pullback.ir.kernels import Buffer, Kernel, Load, Scalar, Scatter, scalars
from pullback.ir.sizes import Name


@dataclass(frozen=True)
class Canonical:
    kernel: Kernel
    originals: dict[Buffer, Buffer]
    """The buffer that each renamed one stands for."""
    signature: str
    """Equal exactly when the kernels are, in any process. It holds none of the user's labels."""


def canonicalize(kernel: Kernel) -> Canonical:
    buffers = {old: Buffer(f"b{i}", old.dtype, old.count) for i, old in enumerate(kernel.buffers)}

    def renamed(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Load):
            return Load(buffers[scalar.buffer], scalar.index, scalar.when)
        return scalar

    kernel = kernel.rewritten(scalars.Rewriter(on_scalar=renamed))
    stores = tuple(dataclasses.replace(s, buffer=buffers[s.buffer]) for s in kernel.stores)
    axes = {old: Name(f"%a{i}", old.extent) for i, old in enumerate(kernel.axes)}
    kernel = dataclasses.replace(kernel, stores=stores).reindexed(
        list(axes.values()), {old: new.size for old, new in axes.items()}
    )
    if isinstance(kernel, Scatter):
        kernel = dataclasses.replace(
            kernel, colliding=tuple(map(axes.__getitem__, kernel.colliding))
        )
    types = [(str(buffer.dtype), buffer.count) for buffer in buffers.values()]
    return Canonical(kernel, {new: old for old, new in buffers.items()}, repr((kernel, types)))
