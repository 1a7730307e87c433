"""What `Executable.run` promises besides values: layouts, updates, checks and threads."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pullback import ops
from pullback.compiler.compiled_graph import CompiledGraph
from pullback.compiler.driver import compile_graph
from pullback.conformance.cases import Given, N, case, index
from pullback.conformance.comparing import dtypes_of, require_same
from pullback.ir import Array, Shape, Tensor
from pullback.ir.errors import OutOfRangeError, VerificationError
from pullback.ir.types import FLOAT32, FLOAT64


def layouts(target: str) -> None:
    orders = {"input_layouts": [(2, 0, 1)], "output_layouts": [(1, 2, 0)]}
    program, (x,) = _prepared(lambda x: x + 1, [(N, 18, 35)], target, **orders)
    require_same("the result", program(x)[0], x + 1)


def unaligned(target: str) -> None:
    program, (x,) = _prepared(lambda x: x * 2, [(N, 64)], target)
    for offset in (1, 2, 3):
        shifted = np.concatenate([np.zeros(offset, x.dtype), x.ravel()])[offset:].reshape(x.shape)
        require_same(f"the result at offset {offset}", program(shifted)[0], x * 2)


def shared_inputs(target: str) -> None:
    program, (x, _) = _prepared(lambda x, y: x * y.T, [(9, 9), (9, 9)], target)
    require_same("the result", program(x, x)[0], x * x.T)


def updates(target: str) -> None:
    """Each new state is computed from the old one, even if it moves it."""

    def step(a: Tensor, b: Tensor, square: Tensor) -> list[Tensor]:
        return [b, a, square @ square.T + square, a.sum()]

    inputs: list[Given | Shape] = [(N, 3), (N, 3), (20, 20)]
    program, state = _prepared(step, inputs, target, updates={0: 0, 1: 1, 2: 2})
    for _ in range(3):
        a, b, square = (x.copy() for x in state)
        got, expected = [*state, *program(*state)], [b, a, square @ square.T + square, a.sum()]
        for number, pair in enumerate(zip(got, map(np.asarray, expected), strict=True)):
            require_same(f"output {number}", *pair, least_scale=1)


def update_by_rows(target: str) -> None:
    """Few rows of a large table change, which takes scatters that overwrite."""

    def step(table: Tensor, values: Tensor, rows: Tensor) -> Tensor:
        return table + ops.scatter_add(values, rows, table.shape[0])

    inputs = [(20000, 3), (N, 4, 3), index(N, 4)]
    program, (table, values, rows) = _prepared(step, inputs, target, updates={0: 0})
    expected = table.copy()
    np.add.at(expected, rows[rows >= 0], values[rows >= 0])
    program(table, values, rows)
    require_same("the table", table, expected, least_scale=1)


def failed_check(target: str) -> None:
    """It leaves the state as it was, and the next call is not affected."""

    def step(table: Tensor, rows: Tensor, more: Tensor) -> Tensor:
        both = ops.concat([ops.check_index(x, 5, "step") for x in (rows, more)])
        return table + ops.gather(table, both).sum(0)

    inputs = [Given((5, 7)), *[index(N, between=(0, 4))] * 2]
    program, (table, *indices) = _prepared(step, inputs, target, updates={0: 0})
    for bad in indices:
        before, bad[3] = table.copy(), 5
        try:
            program(table, *indices)
        except OutOfRangeError:
            require_same("the state after a failed check", table, before)
        else:
            raise VerificationError("expected an index out of range to raise, got a result")
        bad[3] = 4
        program(table, *indices)
        require_same("the state", table, before + before[np.concatenate(indices)].sum(0), 1)


def threads(target: str) -> None:
    program, (x,) = _prepared(
        lambda x: x / x.sum(1)[:, None], [Given((N, 99), None, (1, 2))], target
    )
    batches = [x[: 1 + i % 5] + i for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        for batch, (result,) in zip(batches, pool.map(program, batches), strict=True):
            require_same("a thread's result", result, batch / batch.sum(1, keepdims=True))


def _prepared(
    function: Callable[..., Any], inputs: list[Any], target: str, **options: Any
) -> tuple[CompiledGraph, list[Array]]:
    subject = case(function.__name__, function, *inputs)
    dtype = FLOAT64 if FLOAT64 in dtypes_of(target) else FLOAT32
    return compile_graph(subject.graph(dtype), target, **options), subject.draw(dtype, 5)


def settings(target: str) -> None:
    """Python's numbers are float64 scalars, which a backend without that type gets as pairs."""

    def step(x: Tensor, beta: Tensor, count: Tensor) -> list[Tensor]:
        return [count + 1, x / (1 - beta ** (count + 1)).astype(x.dtype)]

    subject = case("settings", step, (N, 3), *[Given((), "float64")] * 2)
    program = compile_graph(subject.graph(FLOAT32), target, updates={0: 2})
    x, beta, count = subject.draw(FLOAT32, 5)[0], np.array(0.9999), np.array(0.0)
    for done in (1, 2, 3):
        require_same("the result", program(x, beta, count)[0], x / (1 - 0.9999**done))
        require_same("the count", count, np.array(float(done)))


CALL_CHECKS = (
    settings,
    layouts,
    unaligned,
    shared_inputs,
    updates,
    update_by_rows,
    failed_check,
    threads,
)
