"""A loop for a backend that has none: Python runs the body's stage once for each step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pullback.backends import Backend, Executable
from pullback.ir import Graph, Node, Size, sizes
from pullback.ir import primitives as p


class SteppedLoop(Executable):
    """It takes the loop's inputs and then all of its results, each of them row-major."""

    def __init__(
        self,
        loop: p.Loop,
        names: Sequence[str],
        backend: Backend,
        compile: Callable[[Graph], Executable],
    ) -> None:
        self._loop, self._names, self._backend = loop, names, backend
        self._step = compile(loop.body)
        carries = loop.inputs[: loop.carries]
        may_be_empty = carries and not sizes.at_most(1, loop.length)
        self._copy = compile(Graph(carries, carries)) if may_be_empty else None

    def run(self, addresses: Sequence[int], values: Sequence[int]) -> None:
        loop, bound = self._loop, dict(zip(self._names, values, strict=True))
        length, results = sizes.evaluate(loop.length, bound), addresses[len(loop.inputs) :]
        carries, xs, invariants = loop.split(addresses[: len(loop.inputs)])
        last, ys = results[: loop.carries], results[loop.carries :]
        if length == 0 and self._copy is not None:
            self._copy.run([*carries, *last], values)
        carry_bytes, x_bytes, y_bytes = (
            [sizes.evaluate(_bytes(x), bound) for x in nodes]
            for nodes in (*loop.split(loop.inputs)[:2], loop.outputs[loop.carries :])
        )
        spare = list(map(self._backend.allocate, carry_bytes))
        for done in range(length):
            at = length - 1 - done if loop.reverse else done
            slices = [start + at * n for start, n in zip(xs, x_bytes, strict=True)]
            rows = [start + at * n for start, n in zip(ys, y_bytes, strict=True)]
            # Two places take turns, in such a way that the last step writes the results.
            nexts = last if (length - done) % 2 else [address for address, _ in spare]
            self._step.run([*carries, *slices, *invariants, *nexts, *rows], values)
            carries = nexts

    def explain(self) -> str:
        return f"{self._loop.length} times, from Python:\n{self._step.explain()}"


def _bytes(node: Node) -> Size:
    return node.type.count * node.dtype.itemsize
