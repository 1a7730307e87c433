"""Random numbers against published vectors, and against their distributions."""

import numpy as np
import pytest
from differences import run
from scipy import stats

from pullback import ops
from pullback.ir import primitives as p
from pullback.ir.errors import ArgumentError, DTypeError

KEY = np.array(-7)
COUNT = 200_000


@pytest.mark.parametrize("target", ["reference", "cpu"])
def test_the_known_answers_of_random123(target):
    key, counter, expected = np.array(
        [
            [0, 2**64 - 1, 0x03707344_13198A2E],
            [0, 2**64 - 1, 0x85A308D3_243F6A88],
            [0x99BA4EFE_6B200159, 0xBB002BE7_1CB996FC, 0x483DF7A0_C4923A9C],
        ],
        np.uint64,
    )
    (bits,) = run(lambda key, counter: key.apply(p.Random(), counter), key, counter, target=target)
    np.testing.assert_array_equal(bits, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("draw", "law"), [(ops.random_uniform, "uniform"), (ops.random_normal, "norm")]
)
def test_distributions(draw, law, dtype):
    def streams(key):
        return [draw(k, COUNT, dtype) for k in (key, key + 1, ops.derive_key(key, 1))]

    samples = run(streams, KEY)
    for x in samples:
        assert x.dtype == dtype and stats.kstest(x, law).pvalue > 1e-3
    correlations = np.corrcoef([*samples, np.roll(samples[0], 1), np.roll(samples[0], 2) ** 2])
    assert abs(correlations - np.eye(5)).max() < 4 / COUNT**0.5


def test_backends_draw_the_same_numbers():
    def draws(key):
        return ops.random_uniform(key, (7, 33)), ops.random_normal(ops.derive_key(key, 3), 99)

    ours, expected = (run(draws, KEY, target=target) for target in ("cpu", "reference"))
    np.testing.assert_array_equal(ours[0], expected[0])
    np.testing.assert_allclose(ours[1], expected[1], atol=1e-5)


@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_dropout(rate):
    (y,) = run(lambda x, key: ops.dropout(x, key, rate), np.ones(COUNT), KEY)
    assert (y == 0).mean() == pytest.approx(rate, abs=0.005)
    np.testing.assert_allclose(y[y != 0] * (1 - rate), 1)


def test_bad_arguments():
    with pytest.raises(DTypeError, match="integer scalar as the random key, got float32"):
        ops.random_uniform(0.5, 3)
    with pytest.raises(DTypeError, match="float dtype"):
        ops.random_normal(1, 3, "int32")
    with pytest.raises(ArgumentError, match=r"rate in \[0, 1\], got 2"):
        ops.dropout(np.ones(3), 1, 2)
