"""Deformable convolution: an ordinary one, with the sampler in place of the window."""

from __future__ import annotations

from pullback.ir import Composite, Operand, Shape, Tensor, as_tensor
from pullback.ir import primitives as p
from pullback.ir.errors import DTypeError, ShapeError
from pullback.ops.halves import in_float32
from pullback.ops.movement import arange
from pullback.ops.sampling import Taps, linear_taps, near, weighted_gather
from pullback.ops.sliding import Padding, PerAxis, require_room, slides_of

__all__ = ["deform_conv2d"]


@in_float32
def deform_conv2d(
    x: Operand,
    offset: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    mask: Operand | None = None,
) -> Tensor:
    """A convolution whose taps are moved by `offset` and scaled by `mask`, as torchvision's.

    With G offset groups, and H and W those of the result: x is `[N, C, *, *]`, offset
    `[N, G·KH·KW·2, H, W]` with dy before dx, mask `[N, G·KH·KW, H, W]`, weight
    `[O, C / groups, KH, KW]`, and bias `[O]`.
    """
    x, offset, weight = map(as_tensor, (x, offset, weight))
    bias, mask = (None if given is None else as_tensor(given) for given in (bias, mask))
    if x.ndim != 4 or weight.ndim != 4:
        raise ShapeError(
            "deform_conv2d: expected an input [N, C, H, W] and a weight [O, C / groups, KH, KW], "
            f"got {x.type} and {weight.type}"
        )
    slides = slides_of("deform_conv2d", list(map(int, weight.shape[2:])), stride, padding, dilation)
    require_room("deform_conv2d", x, slides)
    batch, channels, filters, width = x.shape[0], *map(int, (x.shape[1], *weight.shape[:2]))
    if 0 in (channels, filters, width) or channels % width or filters % (channels // width):
        raise ShapeError(
            f"deform_conv2d: expected a weight [O, {channels} / groups, KH, KW] for the input "
            f"{x.type}, with groups dividing O, got {weight.type}"
        )
    taps = slides[0].size * slides[1].size
    height, breadth = map(p.Slide.positions, slides, x.shape[2:])
    fields = int(offset.shape[1]) // (2 * taps) if offset.ndim == 4 else 0
    if (
        not fields
        or channels % fields
        or offset.shape != (batch, fields * 2 * taps, height, breadth)
    ):
        raise ShapeError(
            f"deform_conv2d: expected an offset [{batch}, G·{2 * taps}, {height}, {breadth}], "
            f"where G divides the {channels} input channels, got {offset.type}"
        )
    optional: list[tuple[str, Tensor | None, Shape]] = [
        ("mask", mask, (batch, fields * taps, height, breadth)),
        ("bias", bias, (filters,)),
    ]
    for name, given, shape in optional:
        if given is not None and given.shape != shape:
            raise ShapeError(f"deform_conv2d: expected a {name} {list(shape)}, got {given.type}")
    types = [given.type for given in (x, offset, weight, bias, mask) if given is not None]
    if {type.dtype for type in types} != {x.dtype} or not x.type.is_float:
        raise DTypeError(
            f"deform_conv2d: expected floats of one dtype, got {', '.join(map(str, types))}"
        )
    return _deform_conv2d(x, offset, weight, bias, mask, slides)


@Composite
def _deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    slides: tuple[p.Slide, ...],
) -> Tensor:
    batch, channels, *lengths = x.shape
    filters, width, *taps = weight.shape
    places = offset.shape[2:]
    fields, groups = offset.shape[1] // (2 * taps[0] * taps[1]), channels // width

    def by_point(planes: Tensor) -> Tensor:
        return planes.reshape(batch, fields, taps, places)

    axes = []
    for axis, slide in enumerate(slides):
        tap = arange(slide.size, x.dtype).reshape(-1, [1] * (3 - axis))
        place = arange(places[axis], x.dtype).reshape(-1, [1] * (1 - axis))
        regular = place * slide.stride + tap * slide.dilation - slide.padding[0]
        axes.append(linear_taps(near(regular + by_point(offset[:, axis::2]), lengths[axis])))
    if mask is not None:
        axes[0] = Taps(axes[0].cells, axes[0].weights * by_point(mask))
    columns = weighted_gather(x.reshape(batch, fields, channels // fields, lengths), axes)
    columns = columns.transpose(0, 5, 6, 3, 4, 1, 2).reshape(batch, places, taps, groups, width)
    y = columns.apply(
        p.Contract("nyxabgi", "goiab", "ngoyx"), weight.reshape(groups, -1, width, taps)
    )
    y = y.reshape(batch, filters, places)
    return y if bias is None else y + bias.reshape(filters, 1, 1)
