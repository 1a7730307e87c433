"""Trim the passes over a block. It is in the cache, so storing costs less than lowering assumed."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from pullback.ir import Size, sizes
from pullback.ir.graph import postorder
from pullback.ir.kernels import (
    Buffer,
    Contraction,
    Kernel,
    Load,
    MapReduce,
    Operand,
    Scalar,
    Store,
    scalars,
)
from pullback.ir.kernels.axes import accesses, redirected, replaced
from pullback.ir.kernels.indexing import axes_in, extent
from pullback.ir.primitives.pointwise import SCALAR_FUNCTIONS
from pullback.ir.sizes import Name
from pullback.ir.types import is_half

# Fewer operations than this are cheaper than a store and a load.
_WORTH_STORING = 5


def computed_once(kernels: Sequence[Kernel], index: Size, count: Size) -> list[Kernel]:
    """The first kernel that computes a costly value of the square stores it for the others."""
    axes = axes_in(index)
    owners: dict[Scalar, int] = {}
    stored: dict[Scalar, Load] = {}

    def below(x: Scalar) -> Sequence[Scalar]:
        return () if x in stored else x.children

    def unless_shared(x: Scalar) -> Sequence[Scalar]:
        if x in owners and x not in stored and _work(postorder([x], below), stored):
            stored[x] = Load(Buffer(f"shared{len(stored)}", x.dtype, count), index, ())
        return below(x)

    for position, kernel in enumerate(kernels):
        visited = postorder(kernel.roots, unless_shared)
        if isinstance(kernel, MapReduce) and set(kernel.axes) == axes:
            owners = {x: position for x in visited if x.names >= axes} | owners

    result = []
    for position, kernel in enumerate(kernels):
        reader = scalars.Replacement(
            {x: load for x, load in stored.items() if owners[x] < position}
        )
        own = (Store(y.buffer, index, x) for x, y in stored.items() if owners[x] == position)
        result.append(dataclasses.replace(kernel, stores=(*kernel.stores, *own)).rewritten(reader))
    return result


def _work(parts: Sequence[Scalar], free: Collection[Scalar]) -> bool:
    functions = [x.function for x in parts if isinstance(x, scalars.Apply) and x not in free]
    definitions = filter(None, map(SCALAR_FUNCTIONS.get, functions))
    return len(functions) >= _WORTH_STORING or any(x.is_costly for x in definitions)


def in_place(kernels: Sequence[Kernel], index: Size) -> list[Kernel]:
    """A map overwrites a block that it is the last to read."""
    last = {buffer: position for position, x in enumerate(kernels) for buffer in x.buffers}
    written: set[Buffer] = set()
    homes: dict[Buffer, Buffer] = {}
    result = []
    for position, kernel in enumerate(kernels):
        if isinstance(kernel, MapReduce) and set(kernel.axes) == axes_in(index):
            blocks = [x.buffer for x in kernel.loads if x.index == index and x.buffer in written]
            free = [x for x in dict.fromkeys(blocks) if last[x] == position]
            for store in (x for x in kernel.stores if x.index == index):
                if old := next((x for x in free if x.dtype == store.buffer.dtype), None):
                    free.remove(old)
                    homes[store.buffer] = homes.get(old, old)
        written.update(kernel.writes)
        moved = {x: (homes[x.buffer], x.index) for x in accesses(kernel) if x.buffer in homes}
        result.append(redirected(kernel, moved))
    return result


def with_whole_chunks(
    kernels: Sequence[Kernel], index: Size, column: Name, chunk: int
) -> list[Kernel]:
    """Products read a 16-bit block to the end of its last chunk, which is cleared first.

    A GPU can copy only whole chunks asynchronously, and would otherwise pack the block again.
    """
    width = extent(column)
    if width % chunk == 0:
        return list(kernels)
    wide, spare = Name("%wide", sizes.ceil_divide(width, chunk) * chunk), Name("%spare", chunk - 1)
    is_real = scalars.conditions([width - 1 - wide.size])
    masking = scalars.MaskedSubstitution({column: wide.size}, {column: is_real})
    blocks: dict[Buffer, None] = {}

    def is_block(side: Operand) -> bool:
        value = scalars.narrow(side.value)
        return isinstance(value, Load) and value.index == index and is_half(value.dtype)

    def widened(kernel: Kernel) -> Kernel:
        if not isinstance(kernel, Contraction):
            return kernel
        block, other = sorted((kernel.left, kernel.right), key=is_block, reverse=True)
        if not is_block(block) or not isinstance(scalars.narrow(other.value), Load):
            return kernel
        blocks.update((x.buffer, None) for x in scalars.loads_in([block.value]))
        stores = [store.rewritten(masking) for store in kernel.stores]
        if column in kernel.axes:
            stores = [dataclasses.replace(x, when=(*x.when, *is_real)) for x in stores]
        other = other.rewritten(masking)
        kernel = dataclasses.replace(kernel, left=block, right=other, stores=tuple(stores))
        return replaced(kernel, column, [wide], wide.size)

    result = list(map(widened, kernels))
    place = sizes.substitute(index, {column: width + spare.size})
    is_spare = scalars.conditions([extent(wide) - 1 - width - spare.size])
    zeros = tuple(Store(x, place, scalars.literal(0, x.dtype), None, is_spare) for x in blocks)
    return [MapReduce(tuple(sorted(axes_in(place), key=str)), zeros), *result] if zeros else result
