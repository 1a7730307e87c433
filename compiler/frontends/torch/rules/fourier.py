"""Fourier transforms and their windows. torch composes all of `torch.fft` from the first three."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from pullback import ops
from pullback.compiler.frontends.torch.rules.complex import complex_rule
from pullback.compiler.frontends.torch.rules.table import rule
from pullback.ir import Size, Tensor, TensorType, sizes
from pullback.ir.errors import UnsupportedError
from pullback.ops.complex import Complex
from pullback.ops.fourier import dft, real_idft, short_time_dft


def _scale(shape: Sequence[Size], axes: Sequence[int], normalization: int) -> float:
    """`normalization` numbers none, 1/√n and 1/n."""
    return float(math.prod(int(shape[axis]) for axis in axes) ** (-normalization / 2))


@complex_rule("_fft_c2c")
def _complex_to_complex(
    out: TensorType, z: Complex, axes: list[int], normalization: int, is_forward: bool
) -> Complex:
    return dft(z, axes, not is_forward) * _scale(z.shape, axes, normalization)


@complex_rule("_fft_r2c")
def _real_to_complex(
    out: TensorType, x: Tensor, axes: list[int], normalization: int, onesided: bool
) -> Complex:
    return dft(x, axes, onesided=onesided) * _scale(x.shape, axes, normalization)


@complex_rule("_fft_c2r")
def _complex_to_real(
    out: TensorType, z: Complex, axes: list[int], normalization: int, length: Size
) -> Tensor:
    return real_idft(z, axes, length) * _scale(out.shape, axes, normalization)


def _centred(window: Complex | Tensor | None, length: int, n: int, out: TensorType) -> Complex:
    window = Complex.of(ops.ones(length) if window is None else window, out.dtype)
    return window.map(lambda x: ops.pad(x, [((n - length) // 2, (n - length + 1) // 2)]))


@complex_rule("stft")
def _stft(
    out: TensorType,
    x: Complex | Tensor,
    n: int,
    hop: int | None,
    length: int | None,
    window: Complex | Tensor | None,
    normalized: bool,
    _onesided: object,
    _returns_complex: object,
    aligns_to_window: bool | None = None,
) -> Complex | Tensor:
    if aligns_to_window:
        raise UnsupportedError("with align_to_window=True")
    weights = _centred(window, length or n, n, out)
    onesided = out.shape[len(x.shape) - 1] != n
    frames = short_time_dft(
        x, weights if isinstance(window, Complex) else weights.real, hop or n // 4, onesided
    )
    spectra = (frames * (n**-0.5 if normalized else 1)).map(lambda y: ops.moveaxis(y, -1, -2))
    return spectra if out.rank == len(spectra.shape) else spectra.pairs


rule("stft")(_stft)


@complex_rule("istft")
def _istft(
    out: TensorType,
    spectra: Complex,
    n: int,
    hop: int | None,
    length: int | None,
    window: Complex | Tensor | None,
    is_centred: bool,
    normalized: bool,
    _onesided: object,
    _length: object,
    returns_complex: bool,
) -> Complex | Tensor:
    """The windowed frames, added up and divided by the sum of the window's squares."""
    if isinstance(window, Complex):
        raise UnsupportedError("with a complex window")
    hop, weights = hop or n // 4, _centred(window, length or n, n, out).real
    spectra = spectra.map(lambda x: ops.moveaxis(x, -1, -2))
    count, start = spectra.shape[-2], n // 2 if is_centred else 0
    span = n + hop * (count - 1)

    def overlapped(frames: Tensor) -> Tensor:
        return ops.pad(ops.unwindow(frames, (span,), hop), [(-start, out.shape[-1] + start - span)])

    cover = overlapped((weights**2).broadcast_to((count, n)))
    cover = ops.where(ops.arange(out.shape[-1]) < span - start, cover, 1)
    cover = ops.check(cover, ~(cover < 1e-11), "istft: expected windows that cover every sample")

    def signal(frames: Tensor) -> Tensor:
        return overlapped(frames * (weights * (n**-0.5 if normalized else 1 / n))) / cover

    if returns_complex:
        return dft(spectra, [-1], inverse=True).map(signal)
    return signal(real_idft(spectra, [-1], n))


@rule("fft_fftfreq")
def _frequencies(out: TensorType, n: Size, spacing: float, *_: object) -> Tensor:
    steps = ops.arange(n)
    return _per_period(out, ops.where(2 * steps < n, steps, steps - n), n, spacing)


def _per_period(out: TensorType, steps: Tensor, n: Size, spacing: float) -> Tensor:
    return (steps.astype("float64") / n / spacing).astype(out.dtype)


rule("fft_rfftfreq")(lambda out, n, d, *_: _per_period(out, ops.arange(out.count), n, d))


def _window(name: str, forms: Sequence[str], shape: Callable[..., Tensor]) -> None:
    """`shape` takes the way through it, from 0 to 1, and the form's further arguments."""

    @rule(" ".join(f"{name}_window{form}" for form in ("", ".periodic", *forms)))
    def _(out: TensorType, n: Size, *arguments: float) -> Tensor:
        is_periodic, *rest = arguments[:-4] or [True]  # The last four say what tensor to make.
        way = ops.arange(n, "float64") / sizes.maximum(n if is_periodic else n - 1, 1)
        return ops.where(ops.as_tensor(n) == 1, 1, shape(way, *rest)).astype(out.dtype)


def _raised_cosine(way: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha - beta * ops.cos(2 * math.pi * way)


_window("hamming", [".periodic_alpha", ".periodic_alpha_beta"], _raised_cosine)
_window("hann", [], lambda way: _raised_cosine(way, 0.5, 0.5))
_window(
    "blackman", [], lambda way: _raised_cosine(way, 0.42, 0.5) + _raised_cosine(2 * way, 0, -0.08)
)
_window("bartlett", [], lambda way: 1 - abs(2 * way - 1))
