"""Convolution of one to three axes, and its transpose, against torch."""

import random

import pytest
import torch.nn.functional as F
from against_torch import assert_matches_torch, normal

from pullback import ir, ops
from pullback.ir.errors import ArgumentError, DTypeError, ShapeError


def geometry(seed):
    """Every rank, batched or not, with a kernel that always fits."""
    draw = random.Random(seed)
    rank, groups = seed % 3 + 1, draw.choice([1, 1, 2, 3])

    def per_axis(low, high):
        return [draw.randint(low, high) for _ in range(rank)]

    taps, dilation = per_axis(1, 3), per_axis(1, 2)
    options = {"stride": per_axis(1, 3), "padding": per_axis(0, 2), "dilation": dilation}
    lengths = [(k - 1) * d + draw.randint(3, 6) for k, d in zip(taps, dilation, strict=True)]
    channels, filters = draw.randint(1, 3), draw.randint(1, 3)
    x = normal(*draw.choice([[], [1], [3]]), groups * channels, *lengths)
    return rank, x, (channels, filters, taps), options | {"groups": groups}


# The first few also run on the cpu backend: one of each rank.
SEEDS = [(seed, "reference") for seed in range(24)] + [(seed, "cpu") for seed in range(3)]


@pytest.mark.parametrize(("seed", "target"), SEEDS)
def test_conv(seed, target):
    rank, x, (channels, filters, taps), options = geometry(seed)
    weight = normal(options["groups"] * filters, channels, *taps)
    assert_matches_torch(
        lambda *tensors: ops.conv(*tensors, **options),
        lambda *tensors: getattr(F, f"conv{rank}d")(*tensors, **options),
        *(x, weight, normal(len(weight))),
        target=target,
    )


@pytest.mark.parametrize(("seed", "target"), SEEDS)
def test_conv_transpose(seed, target):
    rank, x, (channels, filters, taps), options = geometry(seed)
    options["padding"] = [min(width, 1) for width in options["padding"]]
    options["output_padding"] = [seed % stride for stride in options["stride"]]
    weight = normal(options["groups"] * channels, filters, *taps)
    assert_matches_torch(
        lambda *tensors: ops.conv_transpose(*tensors, **options),
        lambda *tensors: getattr(F, f"conv_transpose{rank}d")(*tensors, **options),
        *(x, weight, normal(options["groups"] * filters)),
        target=target,
    )


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("dilation", [1, (3, 2)])
def test_named_padding_with_an_even_kernel(padding, dilation):
    assert_matches_torch(
        lambda x, w: ops.conv2d(x, w, padding=padding, dilation=dilation),
        lambda x, w: F.conv2d(x, w, padding=padding, dilation=dilation),
        normal(2, 3, 7, 8),
        normal(4, 3, 2, 4),
    )


def test_window_and_unwindow_are_unfold_and_fold():
    options = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    assert_matches_torch(
        lambda x: ops.window(x, (3, 2), **options).transpose(0, 1, 4, 5, 2, 3).reshape(2, 18, -1),
        lambda x: F.unfold(x, (3, 2), **options),
        normal(2, 3, 6, 5),
    )
    assert_matches_torch(
        lambda taps: ops.unwindow(taps, (6, 5), **options),
        lambda taps: F.fold(
            taps.permute(0, 1, 4, 5, 2, 3).reshape(2, 18, -1), (6, 5), (3, 2), **options
        ),
        normal(2, 3, 3, 7, 3, 2),
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": normal(1, 3, 5, 5)}, ShapeError, r"expected an input \[batch, 4, \*, \*\]"),
        ({"x": normal(1, 4, 2, 5)}, ShapeError, r"at least the kernel's span \[3, 3\]"),
        ({"x": ir.placeholder("x", (1, 4, 5, 5), "float32")}, DTypeError, "one dtype"),
        ({"bias": normal(5)}, ShapeError, r"a bias of type float64\[6\]"),
        ({"groups": 4}, ArgumentError, "positive divisor"),
        ({"stride": 0}, ArgumentError, "stride to be one or 2 integers of at least 1"),
        ({"dilation": (1, 1, 1)}, ArgumentError, "dilation"),
        ({"padding": -1}, ArgumentError, "padding"),
        ({"padding": "full"}, ArgumentError, "'same', 'valid' or widths"),
        ({"padding": "same", "stride": 2}, ArgumentError, "needs a stride of 1"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"conv2d: .*{message}"):
        ops.conv2d(**{"x": normal(1, 4, 5, 5), "weight": normal(6, 4, 3, 3)} | change)
