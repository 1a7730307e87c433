"""vmap: turn the graph of one example into that of many, stacked along a new first axis.

    y[o] = contract(x[i], w[o, i])   ->   y[n, o] = contract(x[n, i], w[o, i])

No rule reduces or moves along that axis. So whatever the graph does, no example can affect another.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pullback import ops
from pullback.compiler.passes.stacking import Stacking
from pullback.ir import Graph, Node, Size, Tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.graph import Cotangents


class Vmap(Stacking):
    def __init__(self, count: Size, stacks: Mapping[Node, Tensor]) -> None:
        super().__init__(count, stacks)
        self._functions: dict[tuple[p.Function, tuple[bool, ...]], p.Function] = {}
        self._runs: dict[tuple[p.Loop, tuple[Node, ...]], list[Tensor]] = {}

    def _vmapped(self, node: Node) -> Tensor:
        match node.op:
            case p.Call(function, output):
                varying = tuple(map(self.varies, node.inputs))
                if (function, varying) not in self._functions:
                    self._functions[function, varying] = self._for_each(function, varying)
                first, *rest = map(self._stack_if_varying, node.inputs)
                return first.apply(p.Call(self._functions[function, varying], output), *rest)
            case p.Scan(loop, output):
                if (loop, node.inputs) not in self._runs:
                    self._runs[loop, node.inputs] = self._in_step(loop, node.inputs)
                return self._runs[loop, node.inputs][output]
        return super()._vmapped(node)

    def _in_step(self, loop: p.Loop, inputs: Sequence[Node]) -> list[Tensor]:
        """One loop for all examples, whose axis comes right behind that of the steps."""
        reached = loop.reached(list(map(self.varies, inputs)))
        differing = [x for x in loop.inputs if x in reached]
        stacks = {x: placeholder("stack", (self.count, *x.shape), x.dtype) for x in differing}
        each, (carries, xs, _) = Vmap(self.count, stacks), loop.split(loop.inputs)
        is_stacked = [x in reached for x in (*carries, *loop.outputs[loop.carries :])]
        pairs = zip(loop.outputs, is_stacked, strict=True)
        body = Graph(
            tuple(stacks.get(x, Tensor(x)).node for x in loop.inputs),
            tuple(each.stack(y).node if varies else y for y, varies in pairs),
        )
        results = loop.with_body(body).results(
            ops.moveaxis(self.stack(x), 0, int(own in xs)).node if own in reached else x
            for own, x in zip(loop.inputs, inputs, strict=True)
        )
        return [
            ops.moveaxis(y, int(i >= loop.carries), 0)
            if is_stacked[i]
            else y.broadcast_to((self.count, *y.shape))
            for i, y in enumerate(map(Tensor, results))
        ]

    def _for_each(self, function: p.Function, varying: Sequence[bool]) -> p.Function:
        """It stays a call, so that its backward rule holds for derivatives of any order."""
        count, body, rule = self.count, function.body, function.backward
        differing = [x for x, varies in zip(body.inputs, varying, strict=True) if varies]
        stacks = {x: placeholder("stack", (count, *x.shape), x.dtype) for x in differing}
        inputs = tuple(stacks.get(x, Tensor(x)).node for x in body.inputs)
        outputs = tuple(y.node for y in map(Vmap(count, stacks).stack, body.outputs))

        def backward(grads: Sequence[Tensor], arguments: Sequence[Tensor]) -> Cotangents:
            assert rule is not None
            given = [*zip(grads, [True] * len(grads), strict=True)]
            given += zip(arguments, varying, strict=True)
            ones = [placeholder("one", x.shape[1:], x.dtype) if v else x for x, v in given]
            each = Vmap(count, {one.node: x for one, (x, v) in zip(ones, given, strict=True) if v})
            found = rule(ones[: len(grads)], ones[len(grads) :])
            return [
                None if grad is None else each.stack(grad.node).sum(() if varies else 0)
                for grad, varies in zip(found, varying, strict=True)
            ]

        return p.Function(f"each_{function.name}", Graph(inputs, outputs), rule and backward)
