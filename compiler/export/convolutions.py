"""Contractions over windows as Conv and ConvTranspose, whichever operator they came from.

    contract(window(x), w)       taps are summed         ->   Conv(x, w)
    contract(window(x), dy)      positions are summed    ->   Conv(xᵀ, dyᵀ)ᵀ
    unwindow(contract(dy, w))                            ->   ConvTranspose(dy, w)

A window reads x at position·stride + tap·dilation. That is symmetric in its two terms, so the
second form is the first with strides and dilations swapped. The derivatives of these three forms
are these three forms again, so gradients of any order are covered.
"""

from __future__ import annotations

from collections.abc import Sequence

from pullback.compiler.export.products import Labelled, among, factors, merged_shape
from pullback.compiler.export.standard import standard
from pullback.compiler.export.windows import cells_under_taps, crop, steps_of, with_pads_attribute
from pullback.ir import Node, Size, Tensor
from pullback.ir import primitives as p
from pullback.ir.types import FLOAT32


def recognise_convolution(node: Node) -> Node:
    # onnxruntime convolves nothing else, so other dtypes keep their plain form.
    if node.dtype != FLOAT32:
        return node
    match node.op, node.inputs:
        case p.Contract(result=result), _:
            left, right = factors(node)
            return _conv(left, right, result) or _conv(right, left, result) or node
        case p.Unwindow(slides) as op, [Node(op=p.Contract(result=windows)) as product] if (
            1 <= len(slides) <= 3
        ):
            left, right = factors(product)
            found = _conv_transpose(op, left, right, windows)
            return found or _conv_transpose(op, right, left, windows) or node
    return node


def _conv(windows: Labelled, kernel: Labelled, result: str) -> Node | None:
    window = windows.tensor.node.op
    if not isinstance(window, p.Window) or not 1 <= (rank := len(window.slides)) <= 3:
        return None
    lead, positions, taps = _split(windows.labels, rank)
    x = Tensor(windows.tensor.node.inputs[0])
    strides, dilations = steps_of(window.slides)
    kept = among(positions + taps, result)
    summed = among(positions + taps, kernel.labels)
    if (kept, summed) == (positions, taps):
        paddings = [slide.padding for slide in window.slides]
    elif (kept, summed) == (taps, positions):
        strides, dilations = dilations, strides
        # The stride's remainder would show up as extra taps, so it is cropped from the input.
        counts = merged_shape(positions, windows.extents)
        paddings = list(map(_exact_padding, window.slides, counts, x.shape[-rank:]))
    else:
        return None
    batch, groups, inner, outer = _channel_roles(lead, kernel.labels, result, summed)
    extents = windows.extents | kernel.extents
    (group,) = merged_shape([groups], extents)
    if not isinstance(kernel.tensor.size, int):
        roles = groups, batch + kept, summed, inner, outer
        return _by_columns(x, windows, kernel, roles).merged(result).node if kept == taps else None
    (examples,) = merged_shape([batch], extents)
    layout, spatial = [batch, groups + outer, *kept], [*positions]
    if kept == taps and strides[-1] == 1 and isinstance(examples, int):
        # Runtimes copy a row of the result at a time, and here a row is a few taps. With the
        # examples interleaved along it, it is that many times longer, and 2 to 3 times faster.
        spatial[-1], layout[-1], layout[0] = spatial[-1] + batch, layout[-1] + batch, ""
        paddings[-1] = (paddings[-1][0] * examples, paddings[-1][1] * examples)
        dilations = (*dilations[:-1], dilations[-1] * examples)
    image = Labelled(x, lead + positions).merged([layout[0], groups + inner, *spatial])
    image, pads = with_pads_attribute(image, paddings, window.fill, implied_fill=0)
    y = standard(
        "Conv",
        image,
        kernel.merged([groups + outer, inner, *summed]),
        shape=merged_shape(layout, extents),
        group=int(group),
        strides=strides,
        dilations=dilations,
        pads=pads,
    )
    return Labelled.split(y, layout, extents).merged(result).node


def _by_columns(x: Tensor, windows: Labelled, kernel: Labelled, roles: Sequence[str]) -> Labelled:
    """A weight's gradient as one product. OpenVINO loads no Conv whose kernel has a dynamic shape.

    With the examples innermost, the gather copies whole rows, and the product needs no transpose.
    """
    groups, rows, positions, examples, columns = roles
    window = windows.tensor.node.op
    assert isinstance(window, p.Window)
    channels, (lead, _, _) = rows[: -len(positions)], _split(windows.labels, len(positions))
    padded, cells = cells_under_taps(x, window)
    image = Labelled(padded, lead + positions).merged([groups + channels, positions, examples])
    order = Labelled(cells, windows.labels[len(lead) :]).merged([rows[len(channels) :] + positions])
    count, _, width = image.shape
    gathered = standard("Gather", image, order, shape=(count, order.size, width), axis=1)
    extents, summed = windows.extents | kernel.extents, positions + examples
    left = gathered.reshape(merged_shape([groups, rows, summed], extents))
    product = left @ kernel.merged([groups, summed, columns])
    return Labelled.split(product, [groups, rows, columns], extents)


def _conv_transpose(
    unwindow: p.Unwindow, image: Labelled, kernel: Labelled, windows: str
) -> Node | None:
    lead, positions, taps = _split(windows, len(unwindow.slides))
    if among(positions, kernel.labels) or among(taps, image.labels):
        return None
    channels = among(image.labels, absent=positions)
    batch, groups, inner, outer = _channel_roles(channels, kernel.labels, lead, taps)
    extents = image.extents | kernel.extents
    (group,) = merged_shape([groups], extents)
    if not isinstance(kernel.tensor.size, int):
        return None
    axes = map(
        _transposed_axis, unwindow.slides, merged_shape(positions, extents), unwindow.lengths
    )
    befores, afters, remainders, lengths, starts = zip(*axes, strict=True)
    layout, (strides, dilations) = [batch, groups + outer], steps_of(unwindow.slides)
    y = standard(
        "ConvTranspose",
        image.merged([batch, groups + inner, *positions]),
        kernel.merged([groups + inner, outer, *taps]),
        shape=[*merged_shape(layout, extents), *lengths],
        group=int(group),
        strides=strides,
        dilations=dilations,
        pads=befores + afters,
        output_padding=remainders,
    )
    extents |= dict(zip(positions, unwindow.lengths, strict=True))
    y = crop(y, starts, unwindow.lengths)
    return Labelled.split(y, [*layout, *positions], extents).merged(lead + positions).node


def _transposed_axis(slide: p.Slide, count: Size, length: Size) -> tuple[int, int, int, Size, Size]:
    """Both pads, the output padding, the length that they give, and the wanted part's start."""
    before, after = _exact_padding(slide, count, length)
    # Cells that no window reaches are `output_padding`, which must stay below the stride.
    if isinstance(before, int) and isinstance(after, int) and before >= 0 and -after < slide.stride:
        return before, max(after, 0), max(-after, 0), length, 0
    return 0, 0, 0, before + length + after, before


def _exact_padding(slide: p.Slide, count: Size, length: Size) -> tuple[Size, Size]:
    """The padding with which the last of `count` windows ends on the last cell."""
    return slide.padding[0], slide.source(count - 1, slide.size - 1) + 1 - length


def _channel_roles(image: str, kernel: str, result: str, spatial: str) -> tuple[str, str, str, str]:
    """The labels that act as examples, as groups, as input channels and as output channels."""
    return (
        among(image, absent=kernel),
        among(image, kernel, result),
        among(image, absent=result),
        among(kernel, absent=image + spatial),
    )


def _split(labels: str, rank: int) -> tuple[str, str, str]:
    """The labels of windows: leading axes, positions and taps."""
    return labels[: -2 * rank], labels[-2 * rank : -rank], labels[-rank:]
