"""Slices, pads and interleaving.

The IR's slice may read outside its input, and its pad may crop and may leave gaps. ONNX's Slice
only selects and its Pad only extends, so each becomes some of both.
"""

from __future__ import annotations

from collections.abc import Sequence

from pullback.compiler.export.named_sizes import vector
from pullback.compiler.export.standard import computable, standard
from pullback.ir import Node, Shape, Size, Tensor, as_tensor, sizes
from pullback.ir import primitives as p


def lower_lattice(node: Node) -> Node:
    match node.op, [Tensor(source) for source in node.inputs]:
        case p.Slice(starts, steps, shape), [x]:
            return _slice(x, starts, steps, shape).node
        case p.Pad(starts, steps, shape, fill), [x]:
            offsets = [-start for start in starts]
            return _slice(_spread(x, steps, fill), offsets, (1,) * x.ndim, shape, fill).node
        case p.Interleave(steps, shape), pieces:
            return _interleave(pieces, steps, shape).node
    return node


def _slice(
    x: Tensor, starts: Sequence[Size], steps: Sequence[int], shape: Shape, fill: float = 0
) -> Tensor:
    """`x[starts + i * steps]`, and `fill` where that lies outside x."""
    firsts, counts, befores = [], [], []
    for start, step, wanted, length in zip(starts, steps, shape, x.shape, strict=True):
        # The points numbered from `before` to below `stop` lie inside.
        before = _clamp(sizes.ceil_divide(-start, step), 0, wanted)
        stop = _clamp(sizes.ceil_divide(length - start, step), before, wanted)
        firsts.append(start + before * step)
        counts.append(stop - before)
        befores.append(before)
    return _extend(_select(x, firsts, steps, counts), befores, shape, fill)


def _clamp(size: Size, low: Size, high: Size) -> Size:
    """For `low <= high`, which holds even where it cannot be proved."""
    return size if size in (low, high) else sizes.minimum(sizes.maximum(size, low), high)


def _select(
    x: Tensor, starts: Sequence[Size], steps: Sequence[int], shape: Sequence[Size]
) -> Tensor:
    cuts = [
        (start, start + count * step, axis, step)
        for axis, (start, step, count) in enumerate(zip(starts, steps, shape, strict=True))
        if count != x.shape[axis]
    ]
    return standard("Slice", x, *map(vector, zip(*cuts, strict=True)), shape=shape) if cuts else x


def _extend(x: Tensor, befores: Sequence[Size], shape: Shape, fill: float) -> Tensor:
    if x.shape == shape:
        return x
    afters = [new - old - before for new, old, before in zip(shape, x.shape, befores, strict=True)]
    wide = computable(x)
    value = as_tensor(fill, x.dtype).astype(wide.dtype)
    return standard("Pad", wide, vector([*befores, *afters]), value, shape=shape).astype(x.dtype)


def _spread(x: Tensor, steps: Sequence[int], fill: float) -> Tensor:
    """x with `step − 1` cells of `fill` after each element."""
    pairs = list(zip(x.shape, steps, strict=True))
    cells = tuple(size for length, step in pairs for size in [length, step][: 1 + (step > 1)])
    single = [size for length, step in pairs for size in [length, 1][: 1 + (step > 1)]]
    spaced = _extend(x.reshape(single), [0] * len(cells), cells, fill)
    return spaced.reshape(length * step for length, step in pairs)


def _interleave(pieces: Sequence[Tensor], steps: Sequence[int], shape: Shape) -> Tensor:
    """Stack the phases, each grown to the size of the first, and move each step behind its axis."""
    rank, counts = len(shape), pieces[0].shape
    first, *rest = (_extend(piece, [0] * rank, counts, 0).reshape(1, counts) for piece in pieces)
    stacked = first.apply(p.Concat(0), *rest).reshape(steps, counts)
    woven = stacked.transpose([a for axis in range(rank) for a in (rank + axis, axis)])
    whole = woven.reshape(count * step for count, step in zip(counts, steps, strict=True))
    return _select(whole, [0] * rank, [1] * rank, shape)
