"""RoiAlign against torchvision."""

import numpy as np
import pytest
import torch
import torchvision
from against_torch import assert_matches_torch, normal
from differences import check_derivatives, run

import pullback as pb
from pullback import ops


def rois(count):
    """Some are tiny, inverted, on whole pixels, partly outside, or far larger than the image."""
    rng = np.random.default_rng(count)
    starts = rng.uniform(-8, 24, (count, 2))
    boxes = np.hstack([starts, starts + rng.normal(1, 1, (count, 2)) ** 3 * 4])
    boxes[::3] = boxes[::3].round()
    boxes[:1] = -70, -90, 130, 60
    return np.hstack([rng.integers(2, size=(count, 1)), boxes])


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(
    ("ratio", "size", "target"),
    [
        (2, (2, 3), "reference"),
        (-1, (3, 2), "reference"),
        (0, (1, 14), "reference"),
        pytest.param(-1, (3, 2), "cpu", marks=pytest.mark.slow),
    ],
)
def test_any_box(aligned, ratio, size, target):
    given = rois(60)
    if aligned and ratio < 1:  # There torchvision fails on an inverted box.
        given[:, 3:] = np.maximum(given[:, 1:3], given[:, 3:])
    boxes, images = given[:, 1:], given[:, 0].astype(int)
    assert_matches_torch(
        lambda x: ops.roi_align(x, boxes, images, size, 0.5, ratio, aligned),
        lambda x: torchvision.ops.roi_align(x, torch.tensor(given), size, 0.5, ratio, aligned),
        normal(2, 3, 9, 11),
        target=target,
    )


@pytest.mark.parametrize("ratio", [0, 2])
def test_the_boxes_have_a_gradient(ratio):
    x, boxes = normal(1, 2, 6, 7), np.array([[0.37, 1.21, 5.83, 4.49], [4.13, 3.9, 2.2, 1.3]])
    check_derivatives(
        lambda boxes: ops.roi_align(x, boxes, [0, 0], (2, 2), 1, ratio, True), [boxes], order=1
    )


@pytest.mark.parametrize("ratio", [0, 2])
def test_a_nan_stays_in_its_bin(ratio):
    x, box = np.ones((1, 1, 8, 8)), np.array([[0.0, 0, 8, 8]])
    x[..., 1, 1] = x[..., 0, 0] = np.nan
    (y,) = run(lambda x: ops.roi_align(x, box, [0], (2, 2), 1, ratio, True), x)
    np.testing.assert_allclose(y[0, 0], [[np.nan, 1], [1, 1]])


@pytest.mark.parametrize(
    ("corner", "image", "message"), [(1.0, 2, "a box's image"), (np.inf, 0, "finite boxes")]
)
def test_bad_boxes_are_named(corner, image, message):
    arguments = normal(2, 1, 4, 4), np.full((1, 4), corner), np.array([image])
    with pytest.raises(pb.PullbackError, match=message):
        run(lambda *given: ops.roi_align(*given, (2, 2)), *arguments)
