"""What each primitive computes, in numpy. This is the definition that other backends must meet."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.ir import Array, Node, Size, sizes, types
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.primitives import random

Concrete = Callable[[Sequence[Size]], tuple[int, ...]]

# Any other scalar function has numpy's name.
_SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "erf": np.vectorize(math.erf, otypes=[float]),
    "relu": lambda x: np.maximum(x, 0),
    "select": np.where,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "stop_gradient": lambda x: x,
}


def evaluate(node: Node, inputs: Sequence[Array], bound: Mapping[str, int]) -> Array:
    def concrete(symbolic: Sequence[Size]) -> tuple[int, ...]:
        return tuple(sizes.evaluate(size, bound) for size in symbolic)

    return np.asarray(_compute(node, inputs, concrete)).astype(node.dtype, copy=False)


def _compute(node: Node, inputs: Sequence[Array], concrete: Concrete) -> Any:
    shape = concrete(node.shape)
    match node.op, inputs:
        case p.Const() as const, _:
            return const.value
        case p.SizeValue(size), _:
            return concrete([size])[0]
        case p.Iota(), _:
            return np.arange(*shape)
        case p.Elementwise(function), _:
            return (_SCALAR_FUNCTIONS.get(function) or getattr(np, function))(*inputs)
        case p.Random(), [key, counter]:
            return _threefry(key, counter)
        case p.ChaCha20() as op, _:
            return _chacha20(op, inputs)
        case p.Cast(dtype), [x]:
            return x.astype(types.widened(dtype), copy=False)
        case p.Reshape(), [x]:
            return x.reshape(shape)
        case p.Transpose(order), [x]:
            return x.transpose(order)
        case p.Flip(axes), [x]:
            return np.flip(x, axes)
        case p.Broadcast(), [x]:
            return np.broadcast_to(x, shape)
        case p.Slice(starts, steps), [x]:
            result = np.zeros(shape, x.dtype)
            sparse, dense = _overlap(concrete(starts), steps, shape, x.shape)
            result[dense] = x[sparse]
            return result
        case p.Pad(starts, steps, _, fill), [x]:
            result = np.full(shape, fill, x.dtype)
            sparse, dense = _overlap(concrete(starts), steps, x.shape, shape)
            result[sparse] = x[dense]
            return result
        case p.Concat(axis), _:
            return np.concatenate(inputs, axis)
        case p.Interleave() as weave, _:
            result = np.empty(shape, node.dtype)
            for phase, piece in zip(weave.phases, inputs, strict=True):
                result[_overlap(concrete(phase.starts), phase.steps, piece.shape, shape)[0]] = piece
            return result
        case p.Sum(axes), [x]:
            # numpy sums pairwise only along the innermost axis.
            return x.sum(axes, np.float64 if node.type.is_float else x.dtype, keepdims=True)
        case p.Max(axes), [x]:
            return x.max(axes, keepdims=True, initial=types.lowest(x.dtype))
        case p.Window(slides, fill), [x]:
            result = np.full(shape, fill, x.dtype)
            for image, windows in _taps(slides, x.shape, shape, concrete):
                result[windows] = x[image]
            return result
        case p.Unwindow(slides), [x]:
            result = np.zeros(shape, x.dtype)
            for image, windows in _taps(slides, shape, x.shape, concrete):
                result[image] += x[windows]
            return result
        case p.Gather(batch), [table, index]:
            result = np.zeros(shape, table.dtype)
            valid, rows = _rows(index, batch, table.shape[batch])
            result[valid] = table[rows]
            return result
        case p.Scatter(batch) as scatter, [values, index]:
            adds = isinstance(scatter, p.ScatterAdd)
            result = np.full(shape, 0 if adds else types.lowest(values.dtype), values.dtype)
            valid, rows = _rows(index, batch, shape[batch])
            (np.add if adds else np.maximum).at(result, rows, values[valid])
            return result
        case p.Tally(rows), [values, index]:
            return _tally(values, index, rows)
        case p.Contract() as contract, _:
            return np.einsum(str(contract), *inputs, optimize=True)
    raise UnsupportedError(f"reference: no rule for the primitive {node.op.name}")


def _tally(values: Array, index: Array, rows: int) -> Array:
    result = np.zeros_like(values)
    for row in np.unique(index[(index >= 0) & (index < rows)]):
        own = np.where(index == row, values, 0)
        np.copyto(result, own.cumsum(-1, values.dtype) - own, where=index == row)
    return result


def _threefry(key: Array, counter: Array) -> Array:
    def words(x: Array) -> Array:
        return np.array(x, "<u8").reshape(-1).view("<u4").reshape(-1, 2).T

    (low, high), state = words(key), words(counter)
    schedule = np.stack([low, high, low ^ high ^ np.uint32(random.KEY_PARITY)])
    for step in range(random.ROUNDS + 1):
        if step % 4 == 0:
            state += np.roll(schedule, -(step // 4), axis=0)[:2]
            state[1] += step // 4
        if step < random.ROUNDS:
            turn = random.ROTATIONS[step % 8]
            state[0] += state[1]
            state[1] = (state[1] << turn | state[1] >> 32 - turn) ^ state[0]
    return state.T.view("<u8").reshape(counter.shape)


def _chacha20(op: p.ChaCha20, inputs: Sequence[Array]) -> Array:
    given = np.stack(inputs, -1).astype("<u8", order="C").view("<u4").reshape(-1, 12).T
    constants = np.array(op.CONSTANTS, "uint32")[:, None].repeat(given.shape[1], 1)
    start = rows = np.concatenate([constants, given]).reshape(4, 4, given.shape[1])
    for turn in (1, -1) * op.DOUBLE_ROUNDS:
        rows = np.stack([np.roll(x, -turn * i, 0) for i, x in enumerate(op.quarter_round(*rows))])
    words: Array = (start + rows).reshape(op.WORDS, *inputs[0].shape)
    return np.moveaxis(words, 0, -1)


def _overlap(
    starts: Sequence[int], steps: Sequence[int], counts: Sequence[int], lengths: Sequence[int]
) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """The points of a lattice that lie within `lengths`: their positions, and their numbers."""
    sparse, dense = [], []
    for start, step, count, length in zip(starts, steps, counts, lengths, strict=True):
        first = max(-(start // step), 0)
        stop = max(min(count, -((start - length) // step)), first)
        sparse.append(slice(start + first * step, start + stop * step, step))
        dense.append(slice(first, stop))
    return tuple(sparse), tuple(dense)


def _taps(
    slides: Sequence[p.Slide], image: Sequence[int], windows: Sequence[int], concrete: Concrete
) -> Iterator[tuple[Any, Any]]:
    """For each tap, matching subscripts of the image and of its windows."""
    lead = len(image) - len(slides)
    steps = [slide.stride for slide in slides]
    for tap in np.ndindex(*(slide.size for slide in slides)):
        starts = concrete([slide.source(0, k) for slide, k in zip(slides, tap, strict=True)])
        sparse, dense = _overlap(starts, steps, windows[lead : len(image)], image[lead:])
        yield (..., *sparse), (..., *dense, *tap)


def _rows(index: Array, batch: int, count: int) -> tuple[Array, tuple[Array, ...]]:
    """Which indices are in range, and the subscripts of the table rows that those name."""
    valid = np.asarray((index >= 0) & (index < count))
    leading = [axis[valid] for axis in np.indices(index.shape)[:batch]]
    return valid, (*leading, index[valid].astype(np.int64))
