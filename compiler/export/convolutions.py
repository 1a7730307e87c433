"""Contractions over windows as Conv and ConvTranspose, whichever operator they came from.

    contract(window(x), w)       taps are summed         ->   Conv(x, w)
    contract(window(x), dy)      positions are summed    ->   Conv(xᵀ, dyᵀ)ᵀ
    unwindow(contract(dy, w))                            ->   ConvTranspose(dy, w)

A window reads x at position·stride + tap·dilation. That is symmetric in its two terms, so the
second form is the first with strides and dilations swapped.
"""

from __future__ import annotations

from pullback.compiler.export.standard import standard
from pullback.compiler.export.windows import cells_under_taps, crop, steps_of, with_pads_attribute
from pullback.ir import Node, Size
from pullback.ir import primitives as p
from pullback.ir.contractions import Convolution, Labelled, convolution_of, merged_shape
from pullback.ir.types import FLOAT32


def recognise_convolution(node: Node) -> Node:
    # onnxruntime convolves nothing else, so other dtypes keep their plain form.
    if node.dtype != FLOAT32 or (c := convolution_of(node)) is None:
        return node
    if isinstance((c.outputs if c.result == "filters" else c.filters).tensor.size, int):
        found = _conv_transpose(c) if c.result == "images" else _conv(c)
    elif c.result == "filters":
        found = _by_columns(c)
    else:
        return node
    return found.merged(getattr(c, c.result).labels).node


def _conv(c: Convolution) -> Labelled:
    slides, groups, outer, positions, taps = c.window.slides, c.groups, c.outer, c.positions, c.taps
    strides, dilations = steps_of(slides)
    if c.result == "outputs":
        kernel, batch, inner, kept, summed = c.filters, c.batch, c.inner, positions, taps
        paddings = [slide.padding for slide in slides]
    else:
        kernel, batch, inner, kept, summed = c.outputs, c.inner, c.batch, taps, positions
        strides, dilations = dilations, strides
        # The stride's remainder would show up as extra taps, so it is cropped from the input.
        counts, lengths = (merged_shape(positions, x.extents) for x in (c.outputs, c.images))
        paddings = list(map(_exact_padding, slides, counts, lengths))
    extents = c.filters.extents | c.outputs.extents
    (group,) = merged_shape([groups], extents)
    (examples,) = merged_shape([batch], extents)
    layout, spatial = [batch, groups + outer, *kept], [*positions]
    if kept == taps and strides[-1] == 1 and isinstance(examples, int):
        # Runtimes copy a row of the result at a time, and here a row is a few taps. With the
        # examples interleaved along it, it is that many times longer, and 2 to 3 times faster.
        spatial[-1], layout[-1], layout[0] = spatial[-1] + batch, layout[-1] + batch, ""
        paddings[-1] = (paddings[-1][0] * examples, paddings[-1][1] * examples)
        dilations = (*dilations[:-1], dilations[-1] * examples)
    image = c.images.merged([layout[0], groups + inner, *spatial])
    image, pads = with_pads_attribute(image, paddings, c.window.fill, implied_fill=0)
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
    return Labelled.split(y, layout, extents)


def _by_columns(c: Convolution) -> Labelled:
    """A weight's gradient as one product. OpenVINO loads no Conv whose kernel has a dynamic shape.

    With the examples innermost, the gather copies whole rows, and the product needs no transpose.
    """
    padded, cells = cells_under_taps(c.images.tensor, c.window)
    image = Labelled(padded, c.images.labels).merged([c.groups + c.inner, c.positions, c.batch])
    order = Labelled(cells, c.positions + c.taps).merged([c.taps + c.positions])
    count, _, width = image.shape
    gathered = standard("Gather", image, order, shape=(count, order.size, width), axis=1)
    extents = c.filters.extents | c.outputs.extents
    rows, summed = c.inner + c.taps, c.positions + c.batch
    left = gathered.reshape(merged_shape([c.groups, rows, summed], extents))
    product = left @ c.outputs.merged([c.groups, summed, c.outer])
    return Labelled.split(product, [c.groups, rows, c.outer], extents)


def _conv_transpose(c: Convolution) -> Labelled:
    extents, layout = c.images.extents, [c.batch, c.groups + c.inner]
    (group,), (strides, dilations) = merged_shape([c.groups], extents), steps_of(c.window.slides)
    counts, wanted = (merged_shape(c.positions, x.extents) for x in (c.outputs, c.images))
    axes = map(_transposed_axis, c.window.slides, counts, wanted)
    befores, afters, remainders, lengths, starts = zip(*axes, strict=True)
    y = standard(
        "ConvTranspose",
        c.outputs.merged([c.batch, c.groups + c.outer, *c.positions]),
        c.filters.merged([c.groups + c.outer, c.inner, *c.taps]),
        shape=[*merged_shape(layout, extents), *lengths],
        group=int(group),
        strides=strides,
        dilations=dilations,
        pads=befores + afters,
        output_padding=remainders,
    )
    return Labelled.split(crop(y, starts, wanted), [*layout, *c.positions], extents)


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
