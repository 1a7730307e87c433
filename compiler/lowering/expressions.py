"""The scalar expression for one element of a node, found by pushing its index back to buffers.

transpose(pad(x) * 2)[i, j]   ->   x[(j − 1)·W + i, when 0 ≤ j − 1 < H] * 2
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from pullback.compiler.lowering.materialization import (
    Materialization,
    term_shape,
)
from pullback.ir import Layout, Node, Shape, Size, Tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.kernels import Buffer, Scalar, scalars
from pullback.ir.kernels.indexing import axes_in, flat_index, unflatten
from pullback.ir.kernels.scalars import NEVER, Conditions, apply, in_range, literal

Index: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True)
class Home:
    """Where a stored tensor lives."""

    buffer: Buffer
    shape: Shape
    layout: Layout

    def address(self, index: Sequence[Size]) -> Size:
        return flat_index([index[a] for a in self.layout], [self.shape[a] for a in self.layout])


class Expressions:
    """`when` says where an index is valid. Elsewhere an expression is harmless, but arbitrary."""

    def __init__(self, materialization: Materialization) -> None:
        self._unrolled = materialization.unrolled
        self.homes: dict[Node, Home] = {}
        self._done: dict[tuple[Node, Index, Conditions], Scalar] = {}

    def element(self, node: Node, index: Sequence[Size], when: Conditions = ()) -> Scalar:
        if when == NEVER or node.type.count == 0:
            return literal(0, node.dtype)
        if node in self.homes:
            return read(self.homes[node], index, when)
        key = (node, tuple(index), when)
        if key not in self._done:
            self._done[key] = self._computed(*key)
        return self._done[key]

    def padded(
        self,
        node: Node,
        index: Sequence[Size],
        when: Conditions,
        inside: Sequence[Size],
        fill: float,
    ) -> Scalar:
        """The element where `inside` holds, and `fill` elsewhere."""
        inside = scalars.conditions(inside)
        value = self.element(node, index, scalars.conditions([*when, *inside]))
        filler = literal(fill, node.dtype)
        if scalars.is_masked(value, inside) and filler is literal(0, node.dtype):
            return value
        return apply("select", scalars.holds(inside), value, filler)

    def under_window(self, window: Node, index: Sequence[Size], when: Conditions = ()) -> Scalar:
        """The element of a window's padded image. `index` is relative to the unpadded one."""
        assert isinstance(window.op, p.Window)
        (image,) = window.inputs
        sliding = range(len(index) - len(window.op.slides), len(index))
        inside = [c for axis in sliding for c in in_range(index[axis], image.shape[axis])]
        return self.padded(image, index, when, inside, window.op.fill)

    def term(self, node: Node, index: Index, inner: Index, when: Conditions = ()) -> Scalar:
        """One term of a sum, maximum, contraction or overlap-add. See `term_shape` for `inner`."""
        x = node.inputs[0]
        match node.op:
            case p.Reduction(axes):
                chosen = dict(zip(axes, inner, strict=True))
                return self.element(x, [chosen.get(a, i) for a, i in enumerate(index)], when)
            case p.Contract(left, right, result) as op:
                at = dict(zip(result + op.summed, index + inner, strict=True))
                a, b = (
                    self.element(operand, [at[label] for label in labels], when)
                    for operand, labels in zip(node.inputs, (left, right), strict=True)
                )
                return apply("multiply", a, b)
        assert isinstance(node.op, p.Unwindow)
        lead = len(index) - len(node.op.slides)
        positions, taps, inside = [], [], []
        for axis, slide in enumerate(node.op.slides, start=lead):
            reach, attempt = index[axis] + slide.padding[0], inner[axis - lead]
            if slide.dilation == 1:
                taps.append(reach % slide.stride + attempt * slide.stride)
                positions.append(reach // slide.stride - attempt)
                if slide.size % slide.stride:
                    inside.append(slide.size - 1 - taps[-1])
            else:
                taps.append(attempt)
                positions.append((reach - attempt * slide.dilation) // slide.stride)
                inside.append(positions[-1] * slide.stride + attempt * slide.dilation - reach)
            inside += in_range(positions[-1], x.shape[axis])
        return self.padded(x, (*index[:lead], *positions, *taps), when, inside, 0)

    def _computed(self, node: Node, index: Index, when: Conditions) -> Scalar:
        def source(at: Sequence[Size] = index, which: int = 0) -> Scalar:
            return self.element(node.inputs[which], at, when)

        shape = node.inputs[0].shape if node.inputs else ()
        match node.op:
            case p.Const() as const:
                return literal(const.value.item(), node.dtype)
            case p.SizeValue(size):
                return scalars.index_value(size)
            case p.Iota():
                return scalars.index_value(index[0])
            case p.Cast(dtype):
                return apply("cast", source(), dtype=dtype)
            case p.Elementwise("stop_gradient"):
                return source()
            case p.Elementwise("add"):
                return scalars.combined("add", source(), source(which=1))
            case p.Elementwise(function):
                arguments = [source(which=which) for which in range(len(node.inputs))]
                return apply(function, *arguments, dtype=node.dtype)
            case p.Random() as op:
                return self.element(op.spelled_out(*map(Tensor, node.inputs)).node, index, when)
            case p.Reshape():
                return source(_before_reshape(index, node.shape, shape))
            case p.Transpose() as op:
                return source([index[axis] for axis in op.inverse])
            case p.Flip(axes):
                return source([shape[a] - 1 - i if a in axes else i for a, i in enumerate(index)])
            case p.Broadcast():
                return source([0 if n == 1 else i for i, n in zip(index, shape, strict=True)])
            case p.Slice(starts, steps):
                at = [start + i * step for start, i, step in zip(starts, index, steps, strict=True)]
                inside = [
                    condition
                    for axis, count in enumerate(node.shape)
                    if not _lies_within(starts[axis], steps[axis], count, shape[axis])
                    for condition in in_range(at[axis], shape[axis])
                ]
                return self.padded(node.inputs[0], at, when, inside, 0)
            case p.Pad(starts, steps, _, fill):
                at, inside = [], []
                for axis, (start, step) in enumerate(zip(starts, steps, strict=True)):
                    at.append((index[axis] - start) // step)
                    if (start, step, node.shape[axis]) != (0, 1, shape[axis]):
                        on_lattice = start + at[-1] * step - index[axis]
                        inside += [on_lattice, *in_range(at[-1], shape[axis])]
                return self.padded(node.inputs[0], at, when, inside, fill)
            case p.Window(slides):
                lead = len(shape) - len(slides)
                under = map(p.Slide.source, slides, index[lead : len(shape)], index[len(shape) :])
                return self.under_window(node, (*index[:lead], *under), when)
            case p.Gather(batch):
                picks = node.inputs[1].type.rank
                row = scalars.as_index(source(index[:picks], which=1))
                at = [*index[:batch], row, *index[picks:]]
                return self.padded(node.inputs[0], at, when, in_range(row, shape[batch]), 0)
        assert node in self._unrolled
        terms = (self.term(node, index, inner, when) for inner in _points(term_shape(node)))
        total: Scalar = next(terms, scalars.identity(combine_of(node), node.dtype))
        for term in terms:
            total = scalars.combined(combine_of(node), total, term)
        return total


def read(home: Home, index: Sequence[Size], when: Conditions = ()) -> Scalar:
    """A load. It keeps only the conditions that bear on its address, so it can leave more loops."""
    address = home.address(index)
    axes = axes_in(address)
    guards = [c for c in when if not axes_in(c) or not axes.isdisjoint(axes_in(c))]
    return scalars.load(home.buffer, address, tuple(guards))


def combine_of(node: Node) -> str:
    """The function that joins the terms of a reduction, a contraction or a scatter."""
    return "maximum" if isinstance(node.op, p.Max | p.ScatterMax) else "add"


def loop_index(stem: str, shape: Shape) -> Index:
    """A loop axis for each size. The `%` keeps them apart from the names of sizes."""
    return tuple(0 if n == 1 else sizes.Name(f"%{stem}{a}", n).size for a, n in enumerate(shape))


def _before_reshape(index: Index, new: Shape, old: Shape) -> Index:
    """Runs of axes with equal products are reshaped apart, which keeps indices simple."""
    result: list[Size] = []
    start = 0
    for stop in range(1, len(new) + 1):
        count = sizes.product(new[start:stop])
        for end in range(len(result), len(old) + 1):
            if sizes.product(old[len(result) : end]) == count:
                flat = flat_index(index[start:stop], new[start:stop])
                result += unflatten(flat, old[len(result) : end])
                start = stop
                break
    return (*result, *unflatten(flat_index(index[start:], new[start:]), old[len(result) :]))


def _lies_within(start: Size, step: int, count: Size, length: Size) -> bool:
    return sizes.at_most(0, start) and sizes.at_most(start + (count - 1) * step, length - 1)


def _points(shape: Shape) -> Iterator[Index]:
    """The lengths are numbers, unless one of them is zero."""
    return iter(()) if 0 in shape else itertools.product(*(range(length) for length in shape))
