"""The secret random numbers of a private step. All come from ChaCha20, under a key of 256 bits.

The plain `x + σ·z` in floating point gives x away. A sampler reaches only some floats, so a result
can rule out an x (Mironov, 2012; Jin et al., 2022), and so can the last bits of a sum that cancels
(Haney et al., 2022). So both terms are whole numbers of one tiny unit, σ / 2²⁷:

    result = unit · (round(x / unit) + n)

The sum is exact, and all that follows sees only the sum. And n, a Gaussian plus a uniform number
far wider than the gaps between floats, takes every whole value out to 9σ, with smooth chances.
Nothing is drawn twice or rejected, so the time does not depend on the noise.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Sequence

import numpy as np

from pullback import ops
from pullback.compiler.passes.float_pairs import exact_sum
from pullback.ir import Array, Composite, DType, Operand, Size, Tensor, as_tensor, iota, sizes
from pullback.ir import primitives as p
from pullback.ir.types import FLOAT32, FLOAT64, INT32, INT64, UINT64

KEY_WORDS = 4
"""Of int64. A shorter key, such as a seed, is filled up with zeros."""

# σ is 2²⁷ units, so that an int32 holds 16σ. The uniform part spans σ / 64.
_UNIT_BITS, _DITHER_BITS = 27, 21
_SAMPLES_PER_BLOCK = 8
# The nonce is the step, followed by this many bits for the stream.
_STREAM_BITS = 24
_EXAMPLE_KEYS, _SUBKEY, _FIRST_NOISE = range(3)
# Tensors with fewer elements share one draw, and so one kernel.
_LARGE = 1 << 18
_SHORTEST_ROW = 16


def fresh_key() -> Array:
    """From the operating system."""
    return np.frombuffer(secrets.token_bytes(8 * KEY_WORDS), INT64).copy()


def subkey(key: Tensor, step: Operand) -> Tensor:
    """A whole key for that step, which tells nothing of `key` or of its noise."""
    return _joined(_blocks(key, step, _SUBKEY, (1,))[0, : 2 * KEY_WORDS].reshape(KEY_WORDS, 2))


def example_keys(key: Tensor, count: Size) -> Tensor:
    """For dropout and the like. Independent, so that no example's place in the batch matters."""
    return _joined(_blocks(key, 0, _EXAMPLE_KEYS, (count,))[:, :2])


def with_noise(
    tensors: Sequence[Tensor], key: Tensor, step: Operand, deviation: float
) -> list[Tensor]:
    """Each with Gaussian noise. No two calls may share both `key` and `step`."""
    noisy = list(tensors)
    if not deviation:
        return noisy
    draws: dict[object, list[int]] = {}
    for i, x in enumerate(tensors):
        draws.setdefault(x.dtype if int(x.size) < _LARGE else i, []).append(i)
    for number, members in enumerate(draws.values()):
        first, counts = tensors[members[0]], [int(tensors[i].size) for i in members]
        # Drawn row by row, the noise of a matrix need never exist as a whole.
        has_rows = len(members) == 1 and math.prod(first.shape[1:]) >= _SHORTEST_ROW
        rows = int(first.shape[0]) if has_rows and counts[0] else 1
        shape, stream = (rows, sum(counts) // rows), _FIRST_NOISE + 2 * number
        noise = _gaussian_units(key, step, stream, shape, first.dtype).reshape(-1)
        for i, end, count in zip(members, np.cumsum(counts).tolist(), counts, strict=True):
            own = noise[end - count : end].reshape(tensors[i].shape)
            noisy[i] = _plus_units(tensors[i], own, deviation)
    return noisy


@Composite
def _plus_units(x: Tensor, noise: Tensor, deviation: float) -> Tensor:
    unit = deviation * 2.0 ** -(_UNIT_BITS + (_DITHER_BITS if x.dtype == FLOAT64 else 0))
    if x.dtype != FLOAT32 or not 2.0**-80 < unit < 2.0**80:
        return ((ops.round(x.astype(FLOAT64) * (1 / unit)) + noise) * unit).astype(x.dtype)
    # Not every device has float64. n is cut into two parts that float32 holds, and Knuth's two-sum
    # finds what the first addition loses. Up to 2⁴⁷ units, only the last one then rounds.
    total = exact_sum(ops.round(x * (1 / unit)), (noise & -256).astype(FLOAT32))
    return (total.high + (total.low + (noise & 255).astype(FLOAT32))) * unit


@_plus_units.backward
def _(grad: Tensor, x: Tensor, noise: Tensor, deviation: float) -> tuple[Tensor, None]:
    return grad, None


def _gaussian_units(
    key: Tensor, step: Operand, stream: int, shape: tuple[int, int], dtype: DType
) -> Tensor:
    """It takes two streams, for float64's unit is finer by a second uniform number."""
    rows, length = shape
    blocks = rows, -(-length // _SAMPLES_PER_BLOCK)
    block = _blocks(key, step, stream, blocks)
    words = [block[..., i].astype(INT32) for i in range(p.ChaCha20.WORDS)]
    samples = [n for i in range(0, len(words), 4) for n in _pair(words[i : i + 4], dtype)]
    if dtype != FLOAT32:
        more = _blocks(key, step, stream + 1, blocks) >> 32 - _DITHER_BITS
        samples = [
            n.astype(INT64) << _DITHER_BITS | more[..., i].astype(INT64)
            for i, n in enumerate(samples)
        ]
    return ops.concat(samples, 1)[:, :length]


def _pair(words: Sequence[Tensor], dtype: DType) -> list[Tensor]:
    """Two samples from four int32, by Box and Muller's method within one quadrant.

    a and b each give a sign, and 31 bits of the radius, which so reaches √(2·63·log 2) = 9.3.
    c and d each give a uniform part, and 11 bits of the angle.
    """
    a, b, c, d = words
    high, low = ((x & 2**31 - 1).astype(dtype) for x in (a, b))
    radius = ops.sqrt(-2 * ops.log((high + (low + 0.5) * 2.0**-31) * 2.0**-31)) * 2.0**_UNIT_BITS
    spare = 32 - _DITHER_BITS
    mask = (1 << spare) - 1
    turn = ((c & mask) << spare | d & mask).astype(dtype) + 0.5
    share = turn * 2.0 ** (-2 * spare)
    sides = (radius * _sine(1 - share), a, c), (radius * _sine(share), b, d)
    return [ops.where(sign < 0, -z, z).astype(INT32) + (own >> spare) for z, sign, own in sides]


def _sine(share: Tensor) -> Tensor:
    """Of that share of a right angle, to 1e-9. `sin` spends more on finding the quadrant."""
    *others, last = (
        (-1) ** k * (math.pi / 2) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(7)
    )
    square, total = share * share, as_tensor(last, share.dtype)
    for coefficient in reversed(others):
        total = total * square + coefficient
    return total * share


def _blocks(key: Tensor, step: Operand, stream: int, shape: tuple[Size, ...]) -> Tensor:
    """`[*shape, 16]` random words."""
    given = [key.reshape(-1)[i] for i in range(int(key.size))]
    counter = iota(sizes.product(shape)).reshape(shape)
    nonce = as_tensor(step).astype(UINT64) << _STREAM_BITS | stream
    state = [*given, *[as_tensor(0)] * (KEY_WORDS - len(given)), counter, nonce]
    first, *rest = (x.astype(UINT64).broadcast_to(shape) for x in state)
    return first.apply(p.ChaCha20(), *rest)


def _joined(halves: Tensor) -> Tensor:
    return halves[..., 1].astype(INT64) << 32 | halves[..., 0].astype(INT64)
