"""Choosing and checking the shapes of the cores."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from numbers import Integral

from pullback.ir.errors import ArgumentError, ShapeError
from pullback.ops.tensor_train import TensorTrain


def tensor_train(
    tables: int,
    rows: int,
    columns: int,
    ranks: Sequence[int],
    p: Sequence[int] | None,
    q: Sequence[int] | None,
) -> TensorTrain:
    counts = {"num_tables": tables, "num_embeddings": rows, "embedding_dim": columns}
    tables, rows, columns = (_positive(name, [count])[0] for name, count in counts.items())
    inner = _positive("tt_ranks", ranks)
    if not 1 <= len(inner) <= 3:
        raise ArgumentError(f"tt_ranks: expected 1 to 3 ranks, for 2 to 4 cores, got {list(inner)}")
    cores = len(inner) + 1
    p = _covering(rows, cores) if p is None else _positive("tt_p_shapes", p)
    q = min(factorisations(columns, cores), key=sum) if q is None else _positive("tt_q_shapes", q)
    if len(p) != cores or math.prod(p) < rows:
        raise ShapeError(
            f"tt_p_shapes: expected {cores} factors whose product reaches {rows}, got {list(p)}"
        )
    if len(q) != cores or math.prod(q) != columns:
        raise ShapeError(
            f"tt_q_shapes: expected {cores} factors with the product {columns}, got {list(q)}"
        )
    return TensorTrain(tables, rows, p, q, (1, *inner, 1))


def factorisations(number: int, count: int, least: int = 1) -> Iterator[tuple[int, ...]]:
    """Every way to write `number` as `count` factors, ascending."""
    if count == 1:
        yield (number,)
        return
    factor = least
    while factor**count <= number:
        if number % factor == 0:
            yield from ((factor, *r) for r in factorisations(number // factor, count - 1, factor))
        factor += 1


def _covering(rows: int, count: int) -> tuple[int, ...]:
    """Factors that differ by at most one, with the least product that is at least `rows`."""
    factors = [max(int(rows ** (1 / count)) - 1, 1)] * count
    while math.prod(factors) < rows:
        factors = sorted([factors[0] + 1, *factors[1:]])
    return tuple(factors)


def _positive(name: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        if all(isinstance(value, Integral) and int(value) > 0 for value in values):
            return tuple(map(int, values))
    except TypeError:
        pass
    raise ArgumentError(f"{name}: expected positive integers, got {values!r}")
