"""Recognise products and convolutions among contractions, whichever operator they came from.

    outputs = contract(window(images), filters)
    filters = contract(window(images), outputs)       the gradient of the filters
    images = unwindow(contract(outputs, filters))     that of the images

The derivatives of these three forms are these three forms again.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pullback.ir import primitives as p
from pullback.ir import sizes
from pullback.ir.graph import Node
from pullback.ir.sizes import Size
from pullback.ir.tensor import Tensor


@dataclass(frozen=True)
class Labelled:
    """A tensor with one letter an axis."""

    tensor: Tensor
    labels: str

    @classmethod
    def beneath_transposes(cls, node: Node, labels: str) -> Labelled:
        while isinstance(node.op, p.Transpose):
            labels = "".join(labels[axis] for axis in node.op.inverse)
            (node,) = node.inputs
        return cls(Tensor(node), labels)

    @classmethod
    def split(cls, x: Tensor, groups: Sequence[str], extents: Mapping[str, Size]) -> Labelled:
        """The inverse of `merged`."""
        labels = "".join(groups)
        return cls(x.reshape(extents[label] for label in labels), labels)

    @property
    def extents(self) -> dict[str, Size]:
        return dict(zip(self.labels, self.tensor.shape, strict=True))

    def merged(self, groups: Sequence[str]) -> Tensor:
        """One axis for each group of labels. An empty group is an axis of size 1."""
        order = [self.labels.index(label) for label in "".join(groups)]
        return self.tensor.transpose(order).reshape(merged_shape(groups, self.extents))


def merged_shape(groups: Sequence[str], extents: Mapping[str, Size]) -> list[Size]:
    return [sizes.product(extents[label] for label in group) for group in groups]


def factors(contraction: Node) -> tuple[Labelled, Labelled]:
    assert isinstance(contraction.op, p.Contract)
    left, right = contraction.inputs
    return (
        Labelled.beneath_transposes(left, contraction.op.left),
        Labelled.beneath_transposes(right, contraction.op.right),
    )


def among(labels: str, *present: str, absent: str = "") -> str:
    """Those of `labels` that are in each of `present`, and not in `absent`."""
    return "".join(x for x in labels if x not in absent and all(x in group for group in present))


@dataclass(frozen=True)
class Convolution:
    """Three tensors, one of which is computed from the others. A role has any number of labels.

    The images have `batch`, `groups`, `inner` and `positions`; the filters have `groups`, `outer`,
    `inner` and `taps`; the outputs have `batch`, `groups`, `outer` and `positions`.
    """

    result: Literal["images", "filters", "outputs"]
    images: Labelled
    filters: Labelled
    outputs: Labelled
    window: p.Window
    taps: str
    """In the order of the positions."""

    @property
    def positions(self) -> str:
        return self.images.labels[-len(self.taps) :]

    @property
    def batch(self) -> str:
        return among(self.images.labels, absent=self.filters.labels + self.positions)

    @property
    def groups(self) -> str:
        return among(self.images.labels, self.filters.labels, self.outputs.labels)

    @property
    def inner(self) -> str:
        return among(self.images.labels, absent=self.outputs.labels)

    @property
    def outer(self) -> str:
        return among(self.filters.labels, absent=self.images.labels + self.taps)


def convolution_of(node: Node) -> Convolution | None:
    """Over one to three axes."""
    forms = []
    match node.op, node.inputs:
        case p.Contract(result=labels), _:
            own, pair = Labelled(Tensor(node), labels), factors(node)
            for windows, other in (pair, pair[::-1]):
                if isinstance(op := windows.tensor.node.op, p.Window):
                    images, taps = _under(windows.tensor.node.inputs[0], windows.labels)
                    forms.append(Convolution("outputs", images, other, own, op, taps))
                    forms.append(Convolution("filters", images, own, other, op, taps))
        case p.Unwindow(slides), [Node(op=p.Contract(result=labels)) as product]:
            (images, taps), pair = _under(node, labels), factors(product)
            forms = [
                Convolution("images", images, *x, p.Window(slides), taps)
                for x in (pair, pair[::-1])
            ]
    return next(filter(_is_convolution, forms), None)


def _under(images: Node, windows: str) -> tuple[Labelled, str]:
    """The images with their labels, and the taps."""
    rank = images.type.rank
    return Labelled(Tensor(images), windows[:rank]), windows[rank:]


def _is_convolution(x: Convolution) -> bool:
    is_apart = not (among(x.positions, x.filters.labels) or among(x.taps, x.outputs.labels))
    return is_apart and 1 <= len(x.taps) <= 3
