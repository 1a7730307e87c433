"""The class that the entry point names, and what it claims."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pullback.backends import Claim, Executable, GraphBackend
from pullback.backends.cpu import CpuBackend, Machine
from pullback.ir import Layout, Node, Stage, Tensor
from pullback.ir import primitives as p
from pullback.ir.contractions import Labelled, among, convolution_of, factors, merged_shape
from pullback.ir.stage import row_major, strides
from pullback.ir.types import FLOAT32
from pullback_onednn import dnnl
from pullback_onednn.stage import OneDnnStage, Operation


class OneDnnBackend(CpuBackend):
    def __init__(self, machine: Machine | None = None) -> None:
        super().__init__(machine)
        dnnl.library()

    def claim(self, node: Node) -> Claim | None:
        return (_convolution(node) or _product(node)) if node.dtype == FLOAT32 else None


@dataclass(frozen=True)
class _Library(GraphBackend):
    """It is told what the subgraph is, and so need not read it."""

    operation: Operation

    def compile(self, stage: Stage) -> Executable:
        return OneDnnStage(self.operation, list(stage.typical_sizes))


class _Role(NamedTuple):
    """A tensor as oneDNN sees it: the labels that make up each axis, and the axes' layout."""

    tensor: Labelled
    axes: Sequence[str]
    layout: Layout


def _convolution(node: Node) -> Claim | None:
    if (c := convolution_of(node)) is None or c.window.fill != 0:
        return None
    slides = c.window.slides
    if not all(isinstance(width, int) and width >= 0 for x in slides for width in x.padding):
        return None
    # The cpu backend's own kernels follow that, so only a network's input is converted.
    channels_last = (0, *range(2, 2 + len(slides)), 1)
    roles = {
        "images": _Role(c.images, [c.batch, c.groups + c.inner, *c.positions], channels_last),
        "filters": _Role(
            c.filters, [c.groups, c.outer, c.inner, *c.taps], row_major(3 + len(slides))
        ),
        "outputs": _Role(c.outputs, [c.batch, c.groups + c.outer, *c.positions], channels_last),
    }
    roles[c.result] = roles.pop(c.result)
    # oneDNN counts the gaps between taps, and so has 0 for no dilation.
    window = zip(*((x.stride, x.dilation - 1, *x.padding) for x in slides), strict=True)
    return _claim(roles, list(window))


def _product(node: Node) -> Claim | None:
    """Of two matrices. Batches of them are mostly attention, which pullback runs in blocks."""
    # A linear layer's weight gradient is transposed, and had better be written so.
    order = node.op.order if isinstance(node.op, p.Transpose) else range(node.type.rank)
    product = node.inputs[0] if isinstance(node.op, p.Transpose) else node
    if not isinstance(op := product.op, p.Contract) or not op.result:
        return None
    result = Labelled(Tensor(node), "".join(op.result[axis] for axis in order))
    left, right = sorted(factors(product), key=lambda x: result.labels[0] not in x.labels)
    rows, columns = among(result.labels, left.labels), among(result.labels, right.labels)
    is_windowed = any(isinstance(x.tensor.node.op, p.Window) for x in (left, right))
    if is_windowed or among(rows, columns) or not (columns and op.summed):
        return None

    def matrix(x: Labelled, *axes: str) -> _Role:
        return _Role(x, axes, (0, 1) if x.labels[0] in axes[0] else (1, 0))

    roles = {
        "left": matrix(left, rows, op.summed),
        "right": matrix(right, op.summed, columns),
        "product": matrix(result, rows, columns),
    }
    return _claim(roles, [])


def _claim(roles: Mapping[str, _Role], window: Sequence[Sequence[int]]) -> Claim:
    """The last role is the result's."""
    tensors, layouts = {}, []
    for name, (x, axes, layout) in roles.items():
        shape = tuple(merged_shape(axes, x.extents))
        tensors[name] = shape, strides(shape, layout)
        layouts.append(tuple(x.labels.index(label) for i in layout for label in axes[i]))
    *operands, _ = (role.tensor.tensor.node for role in roles.values())
    return Claim(tuple(operands), _Library(Operation(tensors, window)), layouts)
