"""A NaN spoils only the results and gradients that depend on it, here and in an exported graph."""

import numpy as np
import pytest
from differences import run
from onnx_running import exported, random_array, traced

from pullback import ops
from pullback.compiler.transforms.autodiff import gradients

WEIGHT = random_array(2, 2, 3, 3)
GRID = 1.5 * np.sin(random_array(1, 5, 4, 2))

LINEAR_MAPS = {
    "strided convolution": lambda x: ops.conv2d(x, WEIGHT, stride=(2, 4), padding=1),
    "dilated convolution": lambda x: ops.conv2d(x, WEIGHT, stride=2, dilation=2),
    "transposed convolution": lambda x: ops.conv_transpose(x, WEIGHT, stride=(2, 4)),
    "average pooling": lambda x: ops.avg_pool(x, (3, 2), 2, 1, ceil_mode=True),
    "adaptive pooling": lambda x: ops.adaptive_avg_pool(x, (4, 3)),
    "running sum": lambda x: ops.cumsum(x.reshape(-1), 0),
    "linear resizing": lambda x: ops.interpolate(x, (7, 5)),
    "cubic resizing": lambda x: ops.interpolate(x, (7, 12), "cubic"),
    "antialiasing": lambda x: ops.interpolate(x, (5, 7), antialias=True),
    "sampling": lambda x: ops.grid_sample(x, GRID),
}


@pytest.mark.parametrize("name", LINEAR_MAPS)
def test_a_nan_goes_as_far_as_a_number_would(name):
    def with_gradient(x, dy):
        y = LINEAR_MAPS[name](x)
        return [y, *gradients([y], [dy], [x])]

    x = np.zeros((1, 2, 7, 9), "float32")
    dy = np.zeros(traced(LINEAR_MAPS[name], x).outputs[0].shape, "float32")
    file = exported(traced(with_gradient, x, dy))
    for place in (0, 11, 31, -1):
        ones = [np.zeros_like(x), np.zeros_like(dy)]
        for array in ones:
            array.flat[place % array.size] = 1
        reached = [y != 0 for y in run(with_gradient, *ones)]
        odd = [np.where(array == 1, np.float32("nan"), array) for array in ones]
        for found in (run(with_gradient, *odd), file(*odd).values()):
            for y, wanted in zip(found, reached, strict=True):
                np.testing.assert_array_equal(np.isnan(y), wanted)
