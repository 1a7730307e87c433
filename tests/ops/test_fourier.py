"""Fourier transforms against numpy's."""

import numpy as np
import pytest
from against_torch import normal
from differences import run

from pullback import ir
from pullback.ir import primitives as p
from pullback.ir import sizes
from pullback.ops.complex import Complex
from pullback.ops.fourier import dft, real_idft

# One matrix, two and three steps, a prime that is a matrix, and Bluestein alone and as a last step.
LENGTHS = [1, 2, 15, 32, 66, 127, 131, 1200, 786]


def transforms(x, y):
    z, n = Complex(x, y), x.shape[1]
    results = dft(z, [1]), dft(z, [1], inverse=True), dft(x, [1]), dft(x, [1], onesided=True)
    return [*(z.pairs for z in results), real_idft(z, [1], n)]


def assert_like_numpy(x, y, tolerance, target="reference"):
    z, n = x.astype(float) + 1j * y, x.shape[1]
    expected = [np.fft.fft(z, axis=1), np.fft.ifft(z, axis=1) * n, np.fft.fft(z.real, axis=1)]
    expected += [np.fft.rfft(z.real, axis=1), np.fft.irfft(z, n, axis=1) * n]
    for got, wanted in zip(run(transforms, x, y, target=target), expected, strict=True):
        assert got.dtype == x.dtype
        got = got[..., 0] + 1j * got[..., 1] if wanted.dtype == complex else got
        assert got.shape == wanted.shape
        assert np.linalg.norm(got - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("n", LENGTHS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 2e-15)])
def test_any_length_is_accurate(n, dtype, tolerance):
    assert_like_numpy(*normal(2, 2, n, 3).astype(dtype), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("n", [96, 131])
def test_on_native_kernels(n):
    assert_like_numpy(*normal(2, 5, n).astype("float32"), 1e-6, "cpu")


@pytest.mark.parametrize("n", [2**16, 3**10, 65537, 2 * 30011])
def test_the_work_is_n_log_n(n):
    signal = ir.TensorType((n,), np.dtype("float32"))
    graph = ir.trace(lambda x, y: dft(Complex(x, y), [0]).pairs, {"x": signal, "y": signal})
    products = [x for x in graph.nodes if isinstance(x.op, p.Contract)]
    work = sum(sizes.product(x.op.extents([y.type for y in x.inputs]).values()) for x in products)
    assert work < 100 * n * np.log2(n)


@pytest.mark.parametrize("n", [8, 66, 262])
def test_a_real_signal_has_exactly_real_ends(n):
    (imag,) = run(lambda x: [dft(x, [1, 2], onesided=True).imag], -abs(normal(3, 4, n)))
    assert not imag[:, ::2, :: n // 2].tobytes().strip(b"\0")


def test_the_length_cannot_be_named():
    signal = ir.TensorType((ir.named("n"),), np.dtype("float32"))
    with pytest.raises(ir.errors.TracingError, match="needs a fixed length, and n is not"):
        ir.trace(lambda x: dft(x, [0]).pairs, {"x": signal})
