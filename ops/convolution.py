"""Convolution of any rank. Its gradients are derived:

y = contract(window(x), w)      dw = contract(window(x), dy)      dx = unwindow(contract(dy, w))
"""

from __future__ import annotations

from pullback.ir import Operand, Size, Tensor, as_tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError
from pullback.ops.halves import in_float32
from pullback.ops.sliding import Padding, PerAxis, per_axis, require_room, slides_of

__all__ = ["conv", "conv1d", "conv2d", "conv3d", "conv_transpose"]


@in_float32
def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The convolution of any rank, as torch's: a cross-correlation.

    x is `[N, C, *lengths]` or `[C, *lengths]`, weight `[O, C / groups, *taps]`, and bias `[O]`.
    `padding` is "valid", "same", a width, a width per axis, or (before, after) per axis.
    """
    x, weight = as_tensor(x), as_tensor(weight)
    name = _check_operands("conv", x, weight, groups, transposed=False)
    slides = slides_of(name, [int(n) for n in weight.shape[2:]], stride, padding, dilation)
    require_room(name, x, slides)
    windows, filters, outputs = _labels(len(slides))
    images = _split_channels(x, weight, groups)
    y = images.apply(p.Window(slides)).apply(
        p.Contract(windows, filters, outputs), _split_filters(weight, groups)
    )
    return _add_bias(name, _join_channels(y, batched=x.ndim == weight.ndim), bias, len(slides))


@in_float32
def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The adjoint of `conv` in its input. weight is `[C, O / groups, *taps]`."""
    x, weight = as_tensor(x), as_tensor(weight)
    name = _check_operands("conv_transpose", x, weight, groups, transposed=True)
    slides = slides_of(name, [int(n) for n in weight.shape[2:]], stride, padding, dilation)
    extras = per_axis(name, "output_padding", output_padding, len(slides), least=0)
    lengths = []
    adjusted = []
    for slide, extra, count in zip(slides, extras, x.shape[-len(slides) :], strict=True):
        # Cells that no window reaches are negative padding, which keeps the count of windows.
        before, after = slide.padding[0], slide.padding[1] - extra
        adjusted.append(p.Slide(slide.size, slide.stride, slide.dilation, (before, after)))
        lengths.append((count - 1) * slide.stride + slide.span - before - after)
    if any(sizes.at_most(length, 0) for length in lengths):
        raise ShapeError(f"{name}: expected a non-empty result, got {lengths} from {x.type}")
    windows, filters, outputs = _labels(len(slides))
    spread = _split_channels(x, weight, groups).apply(
        p.Contract(outputs, filters, windows), _split_filters(weight, groups)
    )
    y = spread.apply(p.Unwindow(tuple(adjusted), tuple(lengths)))
    return _add_bias(name, _join_channels(y, batched=x.ndim == weight.ndim), bias, len(slides))


conv1d = conv2d = conv3d = conv


def _labels(rank: int) -> tuple[str, str, str]:
    """n example, g group, i input channel, o output channel; then positions and taps."""
    positions, taps = "xyzuvw"[:rank], "abcdef"[:rank]
    return f"ngi{positions}{taps}", f"goi{taps}", f"ngo{positions}"


def _split_channels(x: Tensor, weight: Tensor, groups: int) -> Tensor:
    batch, channels, *lengths = x.shape if x.ndim == weight.ndim else (1, *x.shape)
    return x.reshape(batch, groups, channels // groups, lengths)


def _split_filters(weight: Tensor, groups: int) -> Tensor:
    return weight.reshape(groups, weight.shape[0] // groups, weight.shape[1:])


def _join_channels(y: Tensor, batched: bool) -> Tensor:
    batch, groups, channels, *lengths = y.shape
    return y.reshape([batch] if batched else [], groups * channels, lengths)


def _add_bias(name: str, y: Tensor, bias: Operand | None, rank: int) -> Tensor:
    if bias is None:
        return y
    bias = as_tensor(bias)
    if bias.type != (expected := y.type.with_shape([y.shape[-rank - 1]])):
        error = ShapeError if bias.dtype == y.dtype else DTypeError
        raise error(f"{name}: expected a bias of type {expected}, got {bias.type}")
    return y + bias.reshape(bias.shape, (1,) * rank)


def _check_operands(stem: str, x: Tensor, weight: Tensor, groups: int, transposed: bool) -> str:
    """Returns the operator's name for errors, such as conv2d."""
    if not 3 <= weight.ndim <= 8:
        raise ShapeError(f"{stem}: expected a weight with 1 to 6 kernel axes, got {weight.type}")
    name = f"{stem}{weight.ndim - 2}d"
    if not isinstance(groups, int) or groups < 1 or weight.shape[0] % groups != 0:
        raise ArgumentError(
            f"{name}: expected groups to be a positive divisor of the first axis of the weight "
            f"{weight.type}, got {groups!r}"
        )
    channels: Size = weight.shape[0] if transposed else weight.shape[1] * groups
    if weight.ndim - x.ndim not in (0, 1) or x.shape[1 - weight.ndim] != channels:
        spatial = ", ".join(["*"] * (weight.ndim - 2))
        raise ShapeError(
            f"{name}: expected an input [batch, {channels}, {spatial}] or [{channels}, {spatial}] "
            f"for the weight {weight.type} and groups={groups}, got {x.type}"
        )
    if x.dtype != weight.dtype:
        raise DTypeError(f"{name}: expected one dtype, got input {x.type} and weight {weight.type}")
    return name
