"""Fourier transforms. A signal's last axis holds its real part, or both of its parts."""

from __future__ import annotations

from pullback import ops
from pullback.compiler.frontends.onnx.reading import dtype_of
from pullback.compiler.frontends.onnx.rules.table import only, rule
from pullback.ir import Size, Tensor, types
from pullback.ir.errors import ArgumentError, ShapeError
from pullback.ops.complex import Complex
from pullback.ops.fourier import dft, real_idft, short_time_dft
from pullback.ops.movement import with_length


def _signal(x: Tensor) -> Complex | Tensor:
    if (parts := int(x.shape[-1])) not in (1, 2):
        raise ShapeError(f"expected a last axis of 1 or 2, got {x.type}")
    return Complex.from_pairs(x) if parts == 2 else x[..., 0]


def _positive(name: str, value: Size) -> Size:
    if isinstance(value, int) and value < 1:
        raise ArgumentError(f"expected {name} to be at least 1, got {value}")
    return value


@rule("DFT", known="length axis")
def _dft(
    x: Tensor, length: Size | None = None, axis: int = -2, *, inverse: int, onesided: int
) -> Tensor:
    axis = types.normalize_axis(types.normalize_axis(only(axis), x.ndim), x.ndim - 1)
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    n = _positive("dft_length", usual if length is None else only(length))
    if inverse and onesided:
        return real_idft(Complex.of(_signal(x), x.dtype), [axis], n)[..., None] / n
    spectrum = dft(_signal(with_length(x, axis, n)), [axis], bool(inverse), bool(onesided))
    return (spectrum / n if inverse else spectrum).pairs


@rule("STFT", known="step length", settings="window")
def _stft(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: Size | None = None,
    *,
    onesided: int,
) -> Tensor:
    usual = (x.shape[-2:-1] if window is None else window.shape)[0]
    n = _positive("frame_length", usual if length is None else only(length))
    if window is not None and window.shape != (n,):
        raise ShapeError(f"expected a window of the frame's length, {n}, got {window.type}")
    weights = ops.ones(n, x.dtype) if window is None else window
    hop = int(_positive("frame_step", only(step)))
    return short_time_dft(_signal(x), weights, hop, bool(onesided)).pairs


@rule("MelWeightMatrix", known="count length", settings="low high")
def _mel_weights(
    count: Size, length: Size, rate: Tensor, low: Tensor, high: Tensor, *, output_datatype: int
) -> Tensor:
    """Triangles, whose corners are bins that lie evenly on the scale log(1 + hertz / 700)."""
    count, length = only(count), only(length)
    low, high = (ops.log1p(x.astype("float64") / 700) for x in (low, high))
    hertz = 700 * ops.expm1(low + ops.arange(count + 2) * (high - low) / (count + 2))
    corners = ops.floor(hertz * (length + 1) / rate)
    left, centre, right = corners[:count], corners[1 : count + 1], corners[2:]
    bins = ops.arange(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / (centre - left), (right - bins) / (right - centre)
    height = ops.where(bins < centre, rising, ops.where(bins == centre, 1, falling))
    return ops.relu(height).astype(dtype_of(output_datatype))
