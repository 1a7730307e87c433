"""Reading at positions that are data. Every index is checked, wherever torch would raise."""

from __future__ import annotations

from collections.abc import Sequence

from pullback import ops
from pullback.compiler.torch.rules.table import rule
from pullback.ir import Size, Tensor, TensorType, sizes, types
from pullback.ir.errors import OutOfRangeError, UnsupportedError


@rule("index_select")
def _index_select(out: TensorType, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return ops.take(x, index, axis).reshape(out.shape)


@rule("gather")
def _gather(out: TensorType, x: Tensor, axis: int, index: Tensor, sparse_grad: bool) -> Tensor:
    # On the other axes, the index may be shorter than the table.
    axis = types.normalize_axis(axis, x.ndim)
    reach = [slice(None if a == axis else size) for a, size in enumerate(index.shape)]
    return ops.take_along_axis(x[tuple(reach)], index, axis)


@rule("index.Tensor _unsafe_index.Tensor")
def _index(out: TensorType, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """numpy's advanced indexing, as one gather from the indexed axes merged into one."""
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if any(index.dtype in ("bool", "uint8") for index in given.values()):
        raise UnsupportedError("with a mask, which makes a size depend on data")
    flat = ops.as_tensor(0)
    for axis, index in given.items():
        index, length = index.astype("int64"), x.shape[axis]
        message = f"expected an index in [{-length}, {length}) for axis {axis} of {x.type}"
        index = ops.check(index, (index >= -length) & (index < length), message, OutOfRangeError)
        flat = flat * length + ops.where(index < 0, index + length, index)
    rest = [axis for axis in range(x.ndim) if axis not in given]
    rows = sizes.product(x.shape[axis] for axis in given)
    table = x.transpose(list(given), rest).reshape(rows, [x.shape[axis] for axis in rest])
    picked = ops.gather(table, flat)
    # Adjacent indices leave their axes in place, and scattered ones leave them in front.
    at = min(given) if max(given) - min(given) < len(given) else 0
    picks, others = range(flat.ndim), range(flat.ndim, picked.ndim)
    return picked.transpose(others[:at], picks, others[at:])


@rule("embedding")
def _embedding(
    out: TensorType, table: Tensor, index: Tensor, padding: int, by_frequency: bool, sparse: bool
) -> Tensor:
    if by_frequency or sparse:
        raise UnsupportedError("with scale_grad_by_freq=True or sparse=True")
    rows = ops.gather(table, ops.check_index(index, table.shape[0], "embedding"))
    if padding < 0:
        return rows
    return ops.where((index == padding)[..., None], ops.stop_gradient(rows), rows)


@rule("one_hot")
def _one_hot(out: TensorType, index: Tensor, classes: Size) -> Tensor:
    checked = ops.check_index(index, classes, "one_hot")
    return (checked[..., None] == ops.arange(classes)).astype(out.dtype)
