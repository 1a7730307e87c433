"""Gathers whose rows have a few elements, which are loaded whole and transposed in registers."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
from pullback import ops


@pytest.mark.slow
@pytest.mark.parametrize(
    ("channels", "dtype", "memory", "mode"),
    [
        (2, torch.float64, torch.contiguous_format, "bilinear"),
        (3, torch.float32, torch.contiguous_format, "bilinear"),
        (3, torch.float32, torch.channels_last, "bicubic"),
        (4, torch.float32, torch.channels_last, "nearest"),
    ],
)
def test_sampling_few_channels(fenced, channels, dtype, memory, mode):
    torch.manual_seed(0)
    x = torch.randn(2, channels, 7, 5, dtype=dtype).contiguous(memory_format=memory)
    grid = 2.6 * torch.rand(2, 9, 11, 2, dtype=dtype) - 1.3
    inputs = x.requires_grad_(), grid.requires_grad_()
    seed = torch.randn(2, channels, 9, 11, dtype=dtype)
    ours = fenced(lambda x, grid: ops.grid_sample(x, grid, mode))(*inputs)
    theirs = F.grid_sample(*inputs, mode, align_corners=False)
    got, expected = ([y, *torch.autograd.grad(y, inputs, seed)] for y in (ours, theirs))
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("dtype", ["bool", "int64", "float32"])
def test_an_index_outside_reads_zeros_and_no_memory(fenced, dtype):
    def columns(table, index):
        rows = ops.gather(table, index)
        return rows.transpose([1, 0]), rows.max(1)

    function = fenced(columns, dynamic_axes={"table": {0: "rows"}, "index": {0: "count"}})
    index = np.tile([0, 5, -1, 6, 1 << 32, -(1 << 62), 3], 5)
    for rows in (6, 0):
        table = (np.arange(rows * 3).reshape(rows, 3) % 5).astype(dtype)
        if dtype == "float32":
            table[:1] = np.nan  # what a masked lane loads
        padded = np.concatenate([table, np.zeros((1, 3), dtype)])
        expected = padded[np.where((index >= 0) & (index < rows), index, rows)]
        transposed, largest = function(table, index)
        np.testing.assert_array_equal(transposed, expected.T)
        np.testing.assert_array_equal(largest, expected.max(1))


def test_sampling_three_colours_copies_only_the_image():
    function = pb.compile(ops.grid_sample)
    report = function.explain(torch.zeros(1, 3, 32, 32), torch.zeros(1, 32, 32, 2))
    assert "\n2 kernels" in report
