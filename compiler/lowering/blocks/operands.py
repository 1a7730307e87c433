"""On a GPU, the operands of a sweep's products are computed once, before it.

    sweep { Σ bfloat16(x[i, k] · scale[k]) · … }   ->   copy[i, k] = bfloat16(x[i, k] · scale[k])
                                                        sweep { Σ copy[i, k] · … }

Every tile reads them again, and only plain memory can be copied asynchronously.
"""

from __future__ import annotations

from dataclasses import replace

from pullback.compiler.lowering.blocks.sweeps import Sweep
from pullback.ir import sizes
from pullback.ir.kernels import (
    Contraction,
    Load,
    MapReduce,
    Operand,
    Scalar,
    Store,
    scalars,
)
from pullback.ir.kernels.axes import all_axes
from pullback.ir.kernels.indexing import dense_index, temporary
from pullback.ir.sizes import Name


def with_plain_operands(sweep: Sweep) -> tuple[list[MapReduce], Sweep]:
    at, copies = sweep.region.coordinates, dict[Scalar, MapReduce]()

    def plain(operand: Operand, kernel: Contraction) -> Operand:
        value = scalars.narrow(operand.value)
        points = [x for x in (*at.outer, at.row, at.column) if x in value.names]
        own = [x for x in all_axes(kernel) if x in value.names and x not in at.all]
        is_inner = any(map(sweep.region.is_inner, scalars.loads_in([value])))
        if is_inner or not own or {at.row, at.column} <= value.names:
            return operand
        # A head is narrow, and quickly turned. A layer's weight is read as it lies.
        if isinstance(value, Load) and (not at.outer or sizes.slope(value.index, own[-1]) == 1):
            return operand
        common = [Name(f"%own{i}", axis.extent) for i, axis in enumerate(own)]
        key = scalars.Substitution({a: b.size for a, b in zip(own, common, strict=True)}).scalar(
            value
        )
        if key not in copies:
            place = temporary(f"operand{len(copies)}", value.dtype, [*points, *common])
            store = Store(place.buffer, place.index, key)
            copies[key] = MapReduce((*points, *common), (store,), origin=kernel.origin)
        index = dense_index([*points, *own])
        return Operand(scalars.widened(Load(copies[key].writes[0], index, ())))

    members = []
    for member in sweep.members:
        if isinstance(x := member.kernel, Contraction):
            member = replace(
                member, kernel=replace(x, left=plain(x.left, x), right=plain(x.right, x))
            )
        members.append(member)
    return list(copies.values()), replace(sweep, members=tuple(members))
