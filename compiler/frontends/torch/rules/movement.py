"""Views, copies, padding and new tensors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import accumulate

from pullback import ops
from pullback.compiler.frontends.torch.rules.table import RULES, direct, rule
from pullback.ir import Operand, Size, Tensor, TensorType, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.primitives.movement import put
from pullback.ops.movement import diagonal_numbers, tile

rule("view _unsafe_view alias")(lambda out, x, *_: x.reshape(out.shape))
rule("unsqueeze squeeze squeeze.dim squeeze.dims")(RULES["aten::view"])
rule("expand")(lambda out, x, *_: x.broadcast_to(out.shape))
rule("clone _to_copy lift_fresh_copy")(lambda out, x, *_: _converted(x, out))
rule("copy")(lambda out, _, x, *__: ops.full(out.shape, _converted(x, out), out.dtype))
direct("detach", ops.stop_gradient)
direct("permute", Tensor.transpose)
direct("flip", lambda x, axes: ops.flip(x, axes) if x.ndim else x)
direct("repeat", tile)
direct("tril", lambda x, k: ops.where(diagonal_numbers(x.shape) <= k, x, ops.zeros_like(x)))
direct("triu", lambda x, k: ops.where(diagonal_numbers(x.shape) >= k, x, ops.zeros_like(x)))
direct("trace", lambda x: ops.where(diagonal_numbers(x.shape) == 0, x, 0).sum())


@rule("t transpose transpose.int")
def _swap(out: TensorType, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    order = list(range(x.ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.transpose(order)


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


@rule("narrow_copy")
def _narrow(out: TensorType, x: Tensor, axis: int, start: Size, count: Size) -> Tensor:
    return _slice(out, x, axis, start, None, 1)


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
    flat = matrices.reshape(lead, rows * columns)
    if isinstance(columns, int):
        return _cut(flat, -1, start, out.shape[-1], columns + 1)
    # A slice's step must be a number.
    places = ops.arange(out.shape[-1]) * (columns + 1) + start
    return ops.moveaxis(ops.gather(ops.moveaxis(flat, -1, 0), places), 0, -1)


@rule("diag_embed")
def _diag_embed(out: TensorType, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    column = ops.pad(x, [(max(-offset, 0), max(offset, 0))])[..., None]
    matrices = ops.where(diagonal_numbers(column.shape[-2:-1] * 2) == offset, column, 0)
    plane = types.normalize_axes([first, second], out.rank)
    order = (*(a for a in range(out.rank) if a not in plane), *plane)
    return matrices.astype(x.dtype).transpose(p.Transpose(order).inverse)


@rule("fill_diagonal")
def _fill_diagonal(out: TensorType, x: Tensor, value: Operand, wraps: bool) -> Tensor:
    """If it `wraps`, a tall matrix's diagonal starts again after a gap of one row."""
    first, *others = _positions(x.shape)
    first = first % (x.shape[1] + 1) if wraps else first
    is_on = functools.reduce(operator.and_, (first == other for other in others))
    return ops.where(is_on, ops.as_tensor(value, x.dtype), x)


@rule("block_diag")
def _block_diag(out: TensorType, tensors: Sequence[Tensor]) -> Tensor:
    bands = []
    left: Size = 0
    for x in tensors:
        block = x.astype(out.dtype).reshape([1] * (2 - x.ndim), x.shape)
        bands.append(ops.pad(block, [(left, out.shape[1] - left - block.shape[1])]))
        left += block.shape[1]
    return ops.concat(bands)


def _triangle(name: str, is_inside: Callable[[Tensor, int], Tensor]) -> None:
    @rule(f"{name}_indices")
    def _(out: TensorType, rows: Size, columns: Size, offset: int, *_: object) -> Tensor:
        marks = is_inside(diagonal_numbers((rows, columns)), offset).reshape(rows * columns)
        places = ops.where(marks, ops.cumsum(marks) - 1, -1)
        cells = ops.scatter_add(ops.arange(rows * columns), places, out.shape[1])
        return ops.stack([cells // columns, cells % columns]).astype(out.dtype)


_triangle("tril", operator.le)
_triangle("triu", operator.ge)


@rule("as_strided")
def _as_strided(
    out: TensorType,
    x: Tensor,
    shape: object,
    strides: Sequence[Size],
    offset: Size | None,
    own_strides: Sequence[Size],
    own_offset: Size,
) -> Tensor:
    """It reads memory, so the translator adds to the arguments how x lies there."""
    axes = [a for a in range(x.ndim) if x.shape[a] == 1]
    while len(axes) < x.ndim:
        span = sizes.product(x.shape[a] for a in axes)
        outer = [a for a in range(x.ndim) if a not in axes and own_strides[a] == span]
        if not outer:
            raise UnsupportedError("of a tensor with gaps or overlaps in memory")
        axes.insert(0, outer[0])
    first = last = 0 if offset is None else offset - own_offset
    cells = ops.as_tensor(first)
    for position, stride in zip(_positions(out.shape), strides, strict=True):
        cells, last = cells + position * stride, last + (position.size - 1) * stride
    if sizes.at_most(first, -1) or sizes.at_most(x.size, last):
        raise UnsupportedError("that reads beyond its input")
    return ops.gather(
        x.transpose(axes).reshape(x.size), ops.check_index(cells, x.size, "as_strided")
    )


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
            tail = _cut(ops.flip(x, axis), axis, 1, after)
        else:
            head = _cut(x, axis, 0, 1).broadcast_to(put(x.shape, axis, before))
            tail = _cut(x, axis, length - 1, 1).broadcast_to(put(x.shape, axis, after))
        x = ops.concat([part for part in (head, x, tail) if part.shape[axis] != 0], axis)
    return x


for _rank in (1, 2, 3):
    rule(f"reflection_pad{_rank}d")(lambda out, x, widths: _pad(out, x, widths, "reflect", None))
    rule(f"replication_pad{_rank}d")(lambda out, x, widths: _pad(out, x, widths, "replicate", None))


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


def _filling(overloads: str, value: Callable[..., Operand]) -> None:
    rule(overloads)(lambda out, *arguments: ops.full(out.shape, value(*arguments), out.dtype))


_filling("zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty", lambda *_: 0)
_filling("ones ones_like new_ones", lambda *_: 1)
_filling("scalar_tensor", lambda value, *_: value)
# `torch.tensor` records this for a list of symbolic numbers, and nothing reads its result.
direct("promote_types", lambda *_: None)
_filling("full full_like fill.Scalar fill.Tensor", lambda like, value, *_: value)
_filling("new_full", lambda like, shape, value, *_: value)
rule("eye eye.m")(lambda out, *_: (diagonal_numbers(out.shape) == 0).astype(out.dtype))
rule("arange")(lambda out, *_: ops.arange(out.count, out.dtype))


_ENDS = ("", ".Tensor_Tensor", ".Tensor_Scalar", ".Scalar_Tensor")


@rule(" ".join(f"linspace{form}" for form in _ENDS))
def _linspace(out: TensorType, start: Operand, stop: Operand, *_: object) -> Tensor:
    if not out.is_float:
        raise UnsupportedError(f"of {out.dtype}")
    first, last = (ops.stop_gradient(ops.as_tensor(x, "float64")) for x in (start, stop))
    fractions = ops.arange(out.count, "float64") / sizes.maximum(out.count - 1, 1)
    return (first + (last - first) * fractions).astype(out.dtype)


@rule(" ".join(f"logspace{form}" for form in _ENDS))
def _logspace(
    out: TensorType, start: Operand, stop: Operand, _: int, base: float, *__: object
) -> Tensor:
    if not out.is_float:
        raise UnsupportedError(f"of {out.dtype}")
    return (base ** _linspace(TensorType(out.shape, types.FLOAT64), start, stop)).astype(out.dtype)


@rule("arange.start_step")
def _count_by(out: TensorType, start: Operand, stop: object, step: Operand, *_: object) -> Tensor:
    wide = "float64" if out.is_float else "int64"
    return (ops.arange(out.count, wide) * step + start).astype(out.dtype)


rule("arange.start")(lambda out, start, *_: _count_by(out, start, None, 1))

# Each of these has a twin that copies.
VIEWS = (
    "alias diagonal expand permute select.int slice.Tensor split.Tensor split_with_sizes squeeze "
    "squeeze.dim squeeze.dims t transpose.int unbind.int unfold unsqueeze view"
)
for _view in VIEWS.split():
    _name, _dot, _overload = _view.partition(".")
    rule(f"{_name}_copy{_dot}{_overload}")(RULES[f"aten::{_view}"])


def _converted(x: Operand, out: TensorType) -> Tensor:
    """In torch a float wraps around a short integer's range, where a backend may saturate."""
    is_short = types.kind(out.dtype) in "iu" and out.dtype.itemsize < 4
    wraps = is_short and isinstance(x, Tensor) and x.type.is_float
    return ops.as_tensor(ops.as_tensor(x, "int64") if wraps else x, out.dtype)


def _positions(shape: Sequence[Size]) -> list[Tensor]:
    """Each cell's position along each axis, ready to broadcast."""
    return [ops.arange(n).reshape(n, [1] * (len(shape) - 1 - a)) for a, n in enumerate(shape)]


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
