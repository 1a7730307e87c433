"""Discrete Fourier transforms of any length, in n log n time, as products with small matrices.

With n = r·s, j = j₁·s + j₂, k = k₂·r + k₁ and ωₙ = exp(−2πi/n), Cooley and Tukey's step is

    X[k₂, k₁] = Σⱼ₂ ωₛ^(j₂·k₂) · ωₙ^(j₂·k₁) · Σⱼ₁ ωᵣ^(j₁·k₁) · x[j₁, j₂]

The inner sum is a matrix product, the middle factor is pointwise, and the outer sum is a transform
of length s. Meanwhile the real and imaginary parts lie along an axis of their own, `at`, and the
axis after it is the one that is transformed. A real signal has one part there, which halves the
first product, and results that nobody wants are left out of the last.

The factors decide the graph, so a transform's length cannot be a named size.
"""

from __future__ import annotations

import itertools
import math
import string
from collections.abc import Sequence

import numpy as np

from pullback.ir import Array, Size, Tensor, as_tensor, types
from pullback.ir import primitives as p
from pullback.ir.errors import TracingError
from pullback.ops.complex import Complex
from pullback.ops.movement import arange, expand_dims, flip, moveaxis, stack, with_length
from pullback.ops.pointwise import where
from pullback.ops.sliding import window

LARGEST_RADIX = 32
"""Beyond it, a further pass over the data costs less than the larger matrix."""
LARGEST_PRIME = 127
"""Beyond it, Bluestein's two longer transforms cost less than one matrix."""


def dft(
    x: Complex | Tensor, axes: Sequence[int], inverse: bool = False, onesided: bool = False
) -> Complex:
    """Without any scaling. If `onesided`, the last of the axes keeps n // 2 + 1 frequencies."""
    axes = types.normalize_axes(axes, len(x.shape))
    lengths = [_known(x.shape[axis]) for axis in axes]
    counts = [*lengths[:-1], *(n // 2 + 1 if onesided else n for n in lengths[-1:])]
    at, is_real = min(axes, default=0), as_tensor(True)
    y = stack([x.real, x.imag], at) if isinstance(x, Complex) else expand_dims(x, at)
    for axis, n, count in reversed(list(zip(axes, lengths, counts, strict=True))):
        y = moveaxis(_dft(moveaxis(y, at, axis), axis, n, 1 if inverse else -1, count), axis, at)
        is_real &= _along(2 * arange(count) % n == 0, axis, len(x.shape))
    real, imag = moveaxis(with_length(y, at, 2), at, 0)
    # Where a real signal's spectrum is its own conjugate, rounding must not turn π into −π.
    return Complex(real, imag if isinstance(x, Complex) else where(is_real, 0, imag))


def real_idft(z: Complex, axes: Sequence[int], length: Size) -> Tensor:
    """The real signal of that length, from one side of its spectrum along the last of the axes."""
    *others, at = types.normalize_axes(axes, len(z.shape))
    z, n = dft(z, others, inverse=True) if others else z, _known(length)
    # A frequency stands for its conjugate too, unless it is its own, and so has no imaginary part.
    is_own = 2 * np.arange(n // 2 + 1) % n == 0
    y = with_length(stack([z.real, z.imag], at), at + 1, n // 2 + 1)
    y = y * _along(as_tensor(np.where(is_own, [[1], [0]], 2), y.dtype), at, y.ndim)
    return _dft(y, at, n, 1, n, parts=1).reshape(z.shape[:at], n, z.shape[at + 1 :])


def short_time_dft(
    x: Complex | Tensor, weights: Complex | Tensor, hop: int, onesided: bool
) -> Complex:
    """From `[…, time]` to `[…, frames, frequencies]`. A frame is as long as its weights."""

    def framed(signal: Tensor) -> Tensor:
        return window(signal, [_known(weights.shape[0])], hop)

    if isinstance(x, Complex):
        return dft(x.map(framed) * weights, [-1], onesided=onesided)
    return dft(weights * framed(x), [-1], onesided=onesided)


def _dft(x: Tensor, at: int, n: int, sign: int, count: int, parts: int = 2) -> Tensor:
    """The first `count` results, and so many of their parts. x may lack zeros at its end."""
    lead, (given, length), trail = x.shape[:at], x.shape[at : at + 2], x.shape[at + 2 :]
    if (radix := _radix(n)) is None:
        return _bluestein(x, at, n, sign, count, parts)
    if radix == n:
        return _by_matrix(x, at, _roots(int(length), count, sign, n), parts, at + 1)
    rest = n // radix
    blocks = math.ceil(int(length) / rest)
    y = with_length(x, at + 1, blocks * rest).reshape(lead, given, blocks, rest, trail)
    y = _by_matrix(y, at, _roots(blocks, radix, sign, radix), 2, at + 2)
    y = _times(y, at, _roots(rest, radix, sign, n))
    y = _dft(y, at, rest, sign, rows := math.ceil(count / radix), parts)
    return with_length(y.reshape(lead, parts, rows * radix, trail), at + 1, count)


def _bluestein(x: Tensor, at: int, n: int, sign: int, count: int, parts: int) -> Tensor:
    """2jk = j² + k² − (k − j)² makes it a convolution, for which any greater length serves."""
    length = int(x.shape[at + 1])
    chirp = _turned(sign * np.arange(n) ** 2, 2 * n)
    span = next(m for m in itertools.count(length + count - 1) if 30 ** m.bit_length() % m == 0)
    lags = np.arange(1 - length, count)
    kernel = np.zeros(span, complex)
    kernel[lags] = chirp[abs(lags)].conj()
    spectrum = _dft(_times(x, at, chirp[:length]), at, span, -1, span)
    y = _dft(_times(spectrum, at, np.fft.fft(kernel) / span), at, span, 1, count)
    return with_length(_times(y, at, chirp[:count]), at, parts)


def _radix(n: int) -> int | None:
    """The factor that makes the steps most even. None if all are too large."""
    if n <= LARGEST_RADIX:
        return n
    even = n ** (1 / math.ceil(math.log2(n) / math.log2(LARGEST_RADIX)))
    factors = (r for r in range(2, LARGEST_PRIME + 1) if n % r == 0)
    return min(factors, key=lambda r: max(r / even, even / r), default=None)


def _by_matrix(x: Tensor, at: int, matrix: Array, parts: int, destination: int) -> Tensor:
    """Σⱼ x[j]·matrix[j, k] as one real product, with k for the result's axis `destination`."""
    blocks = np.array([[matrix.real, matrix.imag], [-matrix.imag, matrix.real]])
    factor = as_tensor(blocks[: int(x.shape[at]), :parts].transpose(0, 2, 1, 3), x.dtype)
    own = string.ascii_lowercase[: x.ndim]
    kept = f"{own[:at]}P{own[at + 2 : destination + 1]}K{own[destination + 1 :]}"
    return x.apply(p.Contract(own, f"{own[at : at + 2]}PK", kept), factor)


def _times(x: Tensor, at: int, table: Array) -> Tensor:
    """The complex product with a table of the axes that follow `at`."""

    def factor(*parts: Array) -> Tensor:
        return _along(as_tensor(np.array(parts), x.dtype), at, x.ndim)

    if x.shape[at] == 1:
        return x * factor(table.real, table.imag)
    return x * factor(table.real) + flip(x, at) * factor(-table.imag, table.imag)


def _roots(rows: int, columns: int, sign: int, n: int) -> Array:
    return _turned(sign * np.outer(np.arange(rows), np.arange(columns)), n)


def _turned(steps: Array, n: int) -> Array:
    """exp(2πi·steps/n), which is exact at each quarter of a turn."""
    quarters, rest = np.divmod(4 * (steps % n), n)
    turned: Array = np.array([1, 1j, -1, -1j])[quarters] * np.exp(0.5j * np.pi * rest / n)
    return turned


def _along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Ready to broadcast, with its first axis there."""
    return x.reshape(x.shape, [1] * (rank - axis - x.ndim))


def _known(length: Size) -> int:
    if not isinstance(length, int):
        raise TracingError(f"a Fourier transform needs a fixed length, and {length} is not")
    return length
