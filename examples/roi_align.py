"""Write your own operator: RoIAlign, as if `ops.roi_align` did not exist.

    python examples/roi_align.py

The forward pass below is all there is. Its gradient, its kernels and its ONNX graph are derived.
The rest of this file checks them against torchvision, and times them.
"""

import argparse
import statistics
import time

import onnxruntime
import torch
import torchvision

import pullback as pb
from pullback import ops


@pb.op(dynamic_axes={"boxes": {0: "boxes"}})
def roi_align(x, boxes, size, scale, ratio):
    """x `[N, C, H, W]` and boxes `[K, (image, left, top, right, bottom)]` to `[K, C, size, size]`.

    Each cell of a box is the mean of ratio × ratio bilinear samples.
    """
    _, channels, height, width = x.shape
    image, left, top, right, bottom = (boxes[:, column, None] for column in range(5))

    def taps(start, stop, length):
        """Along one axis, the pixels under each cell and their weights: `[K, size, 2·ratio]`."""
        steps = (ops.arange(size * ratio, x.dtype) + 0.5) / (size * ratio)
        at = (start + steps * (stop - start)) * scale - 0.5
        share = ops.where((at >= -1) & (at <= length), ops.ones((), x.dtype) / ratio, 0)
        at = ops.clip(at, 0, length - 1)
        low = ops.floor(at)
        pixels = ops.stack([low, ops.minimum(low + 1, length - 1)], -1).astype("int32")
        weights = ops.stack([(low + 1 - at) * share, (at - low) * share], -1)
        return pixels.reshape(-1, size, 2 * ratio), weights.reshape(-1, size, 2 * ratio)

    rows, row_weights = taps(top, bottom, height)
    columns, column_weights = taps(left, right, width)
    rows = rows + image.astype("int32")[..., None] * height
    index = rows[:, :, None, :, None] * width + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    table = x.transpose(0, 2, 3, 1).reshape(-1, channels)
    return ops.einsum("kyxabc,kyxab->kcyx", ops.gather(table, index), weights)


def torchvisions(x, boxes, size, scale, ratio):
    return torchvision.ops.roi_align(x, boxes, size, scale, ratio, aligned=True)


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--boxes", type=int, default=512)
    parser.add_argument("--channels", type=int, default=256)
    parser.add_argument("--output", default="roi_align_grad.onnx")
    options = parser.parse_args()

    torch.manual_seed(0)
    x = torch.randn(2, options.channels, 50, 68, requires_grad=True)
    corners = torch.rand(options.boxes, 2) * 700
    images, extents = torch.randint(2, (options.boxes, 1)), 16 + torch.rand(options.boxes, 2) * 300
    boxes = torch.cat([images, corners, corners + extents], 1)
    geometry, grad = (7, 1 / 16, 2), torch.randn(options.boxes, options.channels, 7, 7)

    def both_passes(operator):
        y, forward = timed(lambda: operator(x, boxes, *geometry))
        (dx,), backward = timed(lambda: torch.autograd.grad(y, x, grad))
        return y, dx, forward, backward

    rounds = [[both_passes(operator) for operator in (roi_align, torchvisions)] for _ in range(7)]
    ours, theirs = rounds[-1]
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-4, atol=1e-4)
    for position, name in (2, "forward"), (3, "backward"):
        mine, rival = (statistics.median(r[side][position] for r in rounds) for side in (0, 1))
        print(f"{name:9} {1e3 * mine:6.1f} ms, torchvision {1e3 * rival:6.1f} ms")

    @pb.compile
    def gradient(x, boxes, grad):
        _, pullback = pb.vjp(lambda x: roi_align(x, boxes, *geometry), x)
        return pullback(grad)[0]

    feed = {"x": x.detach().numpy(), "boxes": boxes.numpy(), "grad": grad.numpy()}
    gradient.export_onnx(options.output, *feed.values())
    (exported,) = onnxruntime.InferenceSession(options.output).run(None, feed)
    torch.testing.assert_close(torch.from_numpy(exported), theirs[1], rtol=1e-4, atol=1e-4)
    print(f"{options.output} holds the backward pass, and matches torchvision in onnxruntime")


if __name__ == "__main__":
    main()
