"""Views, copies, padding and new tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import RULES, rule
from pullback.ir import Operand, Shape, Size, Tensor, TensorType, as_tensor, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.primitives.movement import put


@rule("view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims alias")
def _reshape(out: TensorType, x: Tensor, *_: object) -> Tensor:
    return x.reshape(out.shape)


@rule("expand")
def _expand(out: TensorType, x: Tensor, *_: object) -> Tensor:
    return x.broadcast_to(out.shape)


@rule("clone _to_copy lift_fresh_copy")
def _convert(out: TensorType, x: Tensor, *_: object) -> Tensor:
    return x.astype(out.dtype)


@rule("copy fill.Scalar fill.Tensor")
def _overwrite(out: TensorType, x: Tensor, source: Operand, *_: object) -> Tensor:
    return ops.full(out.shape, source, out.dtype)


@rule("detach")
def _detach(out: TensorType, x: Tensor) -> Tensor:
    return ops.stop_gradient(x)


@rule("permute")
def _permute(out: TensorType, x: Tensor, order: Sequence[int]) -> Tensor:
    return x.transpose(order)


@rule("t transpose transpose.int")
def _swap(out: TensorType, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(order)


@rule("flip")
def _flip(out: TensorType, x: Tensor, axes: Sequence[int]) -> Tensor:
    return ops.flip(x, axes) if x.ndim else x


@rule("slice.Tensor")
def _slice(
    out: TensorType, x: Tensor, axis: int, start: Size | None, stop: Size | None, step: int
) -> Tensor:
    first = sizes.maximum(sizes.from_start(0 if start is None else start, x.shape[axis]), 0)
    return _cut(x, axis, first, out.shape[axis], step)


@rule("select.int")
def _select(out: TensorType, x: Tensor, axis: int, index: Size) -> Tensor:
    position = sizes.from_start(index, x.shape[axis])
    if not isinstance(index, int):
        position = sizes.maximum(position, 0)  # as torch's guards ensure
    return _cut(x, axis, position, 1).reshape(out.shape)


@rule("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def _split(outs: Sequence[TensorType], x: Tensor, _: object, axis: int) -> list[Tensor]:
    counts = [out.shape[axis] for out in outs]
    starts = accumulate(counts[:-1], initial=0)
    return [_cut(x, axis, start, count) for start, count in zip(starts, counts, strict=True)]


@rule("unbind.int")
def _unbind(outs: Sequence[TensorType], x: Tensor, axis: int) -> list[Tensor]:
    return [_select(out, x, axis, index) for index, out in enumerate(outs)]


@rule("unfold")
def _unfold(out: TensorType, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    if not x.ndim or not size:
        return x.reshape(x.size)[: out.count].reshape(out.shape)
    windows = ops.window(ops.moveaxis(x, axis, -1), [size], step)
    return ops.moveaxis(windows, -2, types.normalize_axis(axis, x.ndim))


@rule("diagonal")
def _diagonal(out: TensorType, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    plane = types.normalize_axes([first, second], x.ndim)
    matrices = x.transpose([a for a in range(x.ndim) if a not in plane], plane)
    *lead, rows, columns = matrices.shape
    start = offset if offset >= 0 else -offset * columns
    return _cut(matrices.reshape(lead, rows * columns), -1, start, out.shape[-1], int(columns) + 1)


@rule("diag_embed")
def _diag_embed(out: TensorType, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    column = ops.pad(x, [(max(-offset, 0), max(offset, 0))])[..., None]
    matrices = ops.where(_diagonal_numbers(column.shape[-2:-1] * 2) == offset, column, 0)
    plane = types.normalize_axes([first, second], out.rank)
    order = (*(a for a in range(out.rank) if a not in plane), *plane)
    return matrices.astype(x.dtype).transpose(p.Transpose(order).inverse)


@rule("tril")
def _tril(out: TensorType, x: Tensor, offset: Size) -> Tensor:
    return ops.where(_diagonal_numbers(x.shape) <= offset, x, ops.zeros_like(x))


@rule("triu")
def _triu(out: TensorType, x: Tensor, offset: Size) -> Tensor:
    return ops.where(_diagonal_numbers(x.shape) >= offset, x, ops.zeros_like(x))


@rule("trace")
def _trace(out: TensorType, x: Tensor) -> Tensor:
    return ops.where(_diagonal_numbers(x.shape) == 0, x, 0).sum()


@rule("rot90")
def _rot90(out: TensorType, x: Tensor, turns: int, plane: Sequence[int]) -> Tensor:
    for _ in range(turns % 4):
        x = _swap(out, ops.flip(x, plane[1]), *plane)
    return x


@rule("cat")
def _cat(out: TensorType, tensors: Sequence[Tensor], axis: int) -> Tensor:
    # torch skips an empty vector, whatever the rank of the others.
    return ops.concat([x.astype(out.dtype) for x in tensors if x.ndim == out.rank], axis)


@rule("stack")
def _stack(out: TensorType, tensors: Sequence[Tensor], axis: int) -> Tensor:
    return ops.stack([x.astype(out.dtype) for x in tensors], axis)


@rule("repeat")
def _repeat(out: TensorType, x: Tensor, times: Sequence[Size]) -> Tensor:
    shape = (1,) * (out.rank - x.ndim) + x.shape
    tiled = [size for pair in zip(times, shape, strict=True) for size in pair]
    return x.reshape(*((1, size) for size in shape)).broadcast_to(tiled).reshape(out.shape)


@rule("roll")
def _roll(out: TensorType, x: Tensor, shifts: Sequence[int], axes: Sequence[int]) -> Tensor:
    if x.size == 0:
        return x
    x = x if axes else x.reshape(x.size)
    for shift, axis in zip(shifts, axes or [0], strict=True):
        wrapped = shift % x.shape[axis]
        kept = x.shape[axis] - wrapped
        x = ops.concat([_cut(x, axis, kept, wrapped), _cut(x, axis, 0, kept)], axis)
    return x.reshape(out.shape)


@rule("pad constant_pad_nd")
def _pad(out: TensorType, x: Tensor, widths: Sequence[int], *options: str | float | None) -> Tensor:
    """`widths` lists (before, after) from the last axis backwards."""
    mode, fill = options if len(options) == 2 else ("constant", *options)
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    if mode == "constant":
        return ops.pad(x, pairs[::-1], float(fill or 0))
    if min(widths) < 0:
        grown = [max(width, 0) for width in widths]
        cropped = [(min(before, 0), min(after, 0)) for before, after in reversed(pairs)]
        if mode == "circular":
            return _pad(out, ops.pad(x, cropped), grown, *options)
        return ops.pad(_pad(out, x, grown, *options), cropped)
    for later, (before, after) in enumerate(pairs):
        axis = x.ndim - 1 - later
        length = x.shape[axis]
        if mode == "circular":
            head, tail = _cut(x, axis, length - before, before), _cut(x, axis, 0, after)
        elif mode == "reflect":
            head = ops.flip(_cut(x, axis, 1, before), axis)
            tail = ops.flip(_cut(x, axis, length - 1 - after, after), axis)
        else:
            head = _cut(x, axis, 0, 1).broadcast_to(put(x.shape, axis, before))
            tail = _cut(x, axis, length - 1, 1).broadcast_to(put(x.shape, axis, after))
        x = ops.concat([part for part in (head, x, tail) if part.shape[axis] != 0], axis)
    return x


@rule("reflection_pad1d reflection_pad2d reflection_pad3d")
def _reflect(out: TensorType, x: Tensor, widths: Sequence[int]) -> Tensor:
    return _pad(out, x, widths, "reflect", None)


@rule("replication_pad1d replication_pad2d replication_pad3d")
def _replicate(out: TensorType, x: Tensor, widths: Sequence[int]) -> Tensor:
    return _pad(out, x, widths, "replicate", None)


@rule("pixel_shuffle")
def _pixel_shuffle(out: TensorType, x: Tensor, factor: int) -> Tensor:
    *lead, channels, height, width = x.shape
    planes = sizes.product(lead) * (channels // factor**2)
    blocks = x.reshape(planes, factor, factor, height, width)
    return blocks.transpose(0, 3, 1, 4, 2).reshape(out.shape)


@rule("pixel_unshuffle")
def _pixel_unshuffle(out: TensorType, x: Tensor, factor: int) -> Tensor:
    blocks = x.reshape(sizes.product(x.shape[:-2]), out.shape[-2], factor, out.shape[-1], factor)
    return blocks.transpose(0, 2, 4, 1, 3).reshape(out.shape)


@rule("channel_shuffle")
def _channel_shuffle(out: TensorType, x: Tensor, groups: int) -> Tensor:
    grouped = x.reshape(x.shape[0], groups, x.shape[1] // groups, x.shape[2:])
    return _swap(out, grouped, 1, 2).reshape(out.shape)


@rule("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty")
def _zeros(out: TensorType, *_: object) -> Tensor:
    return ops.zeros(out.shape, out.dtype)


@rule("ones ones_like new_ones")
def _ones(out: TensorType, *_: object) -> Tensor:
    return ops.ones(out.shape, out.dtype)


@rule("full full_like")
def _full(out: TensorType, shape: object, value: Operand, *_: object) -> Tensor:
    return ops.full(out.shape, value, out.dtype)


@rule("new_full")
def _new_full(out: TensorType, x: Tensor, shape: object, value: Operand, *_: object) -> Tensor:
    return _full(out, shape, value)


@rule("eye eye.m")
def _eye(out: TensorType, *_: object) -> Tensor:
    return (_diagonal_numbers(out.shape) == 0).astype(out.dtype)


@rule("linspace")
def _linspace(out: TensorType, start: float, stop: float, *_: object) -> Tensor:
    if not out.is_float:
        raise UnsupportedError(f"of {out.dtype}")
    fractions = ops.arange(out.count, "float64") / sizes.maximum(out.count - 1, 1)
    return (start + (stop - start) * fractions).astype(out.dtype)


@rule("scalar_tensor")
def _scalar(out: TensorType, value: Operand, *_: object) -> Tensor:
    return as_tensor(value, out.dtype)


@rule("arange")
def _count(out: TensorType, *_: object) -> Tensor:
    return ops.arange(out.count, out.dtype)


@rule("arange.start")
def _count_from(out: TensorType, start: Operand, *_: object) -> Tensor:
    return _count_by(out, start, None, 1)


@rule("arange.start_step")
def _count_by(out: TensorType, start: Operand, stop: object, step: Operand, *_: object) -> Tensor:
    wide = "float64" if out.is_float else "int64"
    return (ops.arange(out.count, wide) * step + start).astype(out.dtype)


# Each of these has a twin that copies.
_VIEWS = (
    "alias diagonal expand permute select.int slice.Tensor split.Tensor split_with_sizes squeeze "
    "squeeze.dim squeeze.dims t transpose.int unbind.int unfold unsqueeze view"
)
for _view in _VIEWS.split():
    _name, _dot, _overload = _view.partition(".")
    rule(f"{_name}_copy{_dot}{_overload}")(RULES[f"aten::{_view}"])


def _diagonal_numbers(shape: Shape) -> Tensor:
    """For the last two axes: 0 on the main diagonal, and positive above it."""
    return ops.arange(shape[-1]) - ops.arange(shape[-2])[:, None]


def _cut(x: Tensor, axis: int, start: Size, count: Size, step: int = 1) -> Tensor:
    """`count` cells of an axis. It is torch's count, simplified by what its trace assumes."""
    axis = types.normalize_axis(axis, x.ndim)
    if count == x.shape[axis]:
        return x
    if not sizes.at_most(0, start + 2):
        raise UnsupportedError(f"from the position {start}, which may be negative")
    starts = put((0,) * x.ndim, axis, 0 if count == 0 else start)
    steps = tuple(step if a == axis else 1 for a in range(x.ndim))
    return x.apply(p.Slice(starts, steps, put(x.shape, axis, count)))
