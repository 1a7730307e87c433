"""Padding a loop.

Where its length comes from data, a hole among the steps repeats the latest real one and drops the
result. It thus fails no check that the real steps pass, and its zero cotangents meet no NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from pullback import ops
from pullback.compiler.transforms.padding.scope import Padded, Scope
from pullback.ir import Node, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.loops import Tensors, scan


def padded_loop(scope: Scope, loop: p.Loop, inputs: Sequence[Padded]) -> list[Padded]:
    own = [placeholder("step", x.shape, x.dtype).node for x in loop.inputs]
    outputs, pattern = loop.body.apply(own), scope.pattern(loop.length)
    init, xs, invariants = loop.split([scope.laid(x, scope.usual(x.shape)).cells for x in inputs])

    def step(carries: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        scope.assume(dict(zip(own, [*carries, *slices, *invariants], strict=True)))
        found = [scope.laid(scope.visit(y), scope.usual(y.shape)).cells for y in outputs]
        return found[: loop.carries], found[loop.carries :]

    def step_or_hole(carries: Tensors, slices: Tensors) -> tuple[Tensors, Tensors]:
        """It also carries what the latest real step started from."""
        (is_real, *given), current, earlier = slices, carries[: len(init)], carries[len(init) :]
        start = list(map(is_real.select, current, earlier))
        nexts, ys = step(start, given)
        return [*map(is_real.select, nexts, current), *start], ys

    if pattern is None:
        last, ys = scan(step, init, xs, loop.length, loop.reverse)
    else:
        is_real, repeated = Tensor(pattern), _repeated_steps(scope, loop, pattern)
        # With no real step at all, the holes must pass no gradient to anything.
        spare, invariants = (
            [is_real.max().select(x, ops.zeros((), x.dtype)) for x in side]
            for side in (init, invariants)
        )
        xs = [is_real, *(ops.gather(x, repeated) for x in xs)]
        last, ys = scan(step_or_hole, [*init, *spare], xs, pattern.shape[0], loop.reverse)
    shapes = [y.shape for y in outputs[: loop.carries]]
    shapes += [(loop.length, *y.shape) for y in outputs[loop.carries :]]
    pairs = zip([*last[: loop.carries], *ys], shapes, strict=True)
    return [Padded(cells, shape, scope.usual(shape)).entered() for cells, shape in pairs]


def _repeated_steps(scope: Scope, loop: p.Loop, pattern: Node) -> Tensor:
    """For each cell, the latest real one in the loop's order, or else the first."""
    rank = scope.ranks_in(pattern, loop.length)
    if loop.reverse:
        rank = ops.minimum(Tensor(pattern).select(rank, rank + 1), scope.value(loop.length) - 1)
    return scope.cells_at(pattern, ops.maximum(rank, 0))
