"""The gradient of a scan: a scan the other way, over what the first one saved.

    h, hs, zs = scan(h -> tanh(z), h, z  where z = h @ w)
    dh, dzs = reversed scan(dh -> dz @ wᵀ, dz  where dz = dh * tanh'(z))
    dw = contract(hs, dzs)

The carries, the products and the costly functions are saved. Where that is far more than the xs and
ys, only the carries are; or only every √n-th of them, and the steps between run a second time.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from pullback import ops
from pullback.compiler.lowering.phases import barrier_of
from pullback.compiler.passes.halves import is_rounding, is_widening, unrounded
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.stacking import unused_labels
from pullback.ir import Graph, Node, Size, Tensor, full, placeholder, sizes
from pullback.ir import primitives as p
from pullback.ir.graph import Cotangents, ancestry, dependents, postorder, replace
from pullback.ir.loops import OpenLoop, Tensors, all_nodes, runs_in, usual, volume

Vjp: TypeAlias = Callable[[Tensors, Cotangents, Tensors], Cotangents]

# A product's operands are stacked if they are at most this many times a step's carry, x and y.
_STACKED = 8
# In elements, the most to save for cheap steps, which is what a cache holds, and for steps with
# matrix products.
_MOST_IF_CHEAP = 1 << 16
_MOST_IF_COSTLY = 1 << 26
_SHORTEST_BLOCKED = 16
# For a length that is a named size.
_USUAL_LENGTH = 1024
_USUAL_BLOCK = 32


class LoopGradient:
    """From the cotangents of the results in `given` to those of the `wanted` inputs.

    Among these must be every carry that a cotangent passes through on its way to another.
    """

    def __init__(
        self, loop: p.Loop, given: Collection[int], wanted: Sequence[int], vjp: Vjp
    ) -> None:
        self._inputs = [placeholder("step", x.shape, x.dtype).node for x in loop.inputs]
        outputs = loop.body.apply(self._inputs)
        positions = [i for i in wanted if loop.inputs[i].type.is_float]
        self._carried = [i for i in positions if i < loop.carries]
        seeded = [*self._carried, *(i for i in given if i >= loop.carries)]
        self._seeds = {i: placeholder("grad", outputs[i].shape, outputs[i].dtype) for i in seeded}
        found = vjp(
            list(map(Tensor, outputs)),
            [self._seeds.get(i) for i in range(len(outputs))],
            [Tensor(self._inputs[i]) for i in positions],
        )
        self._grads = {i: g.node for i, g in zip(positions, found, strict=True) if g is not None}
        self._sliced = [i for i in self._grads if 0 <= i - loop.carries < loop.slices]
        self._summed = [i for i in self._grads if i >= loop.carries + loop.slices]
        self._grads |= {i: unrounded(Tensor(self._grads[i])).node for i in self._summed}
        self._loop = loop
        self._saved, self._block = self._choose_memory(outputs)
        self._saving = loop.with_body(Graph(tuple(self._inputs), (*outputs, *self._saved)))
        """With the same inputs and carries, so that it later merges with the loop itself."""

    def cotangents(self, inputs: Tensors, grads: Mapping[int, Tensor]) -> Cotangents:
        loop = self._loop
        last = {i: full(inputs[i].shape, 0, inputs[i].dtype) for i in self._carried}
        grads = last | {i: grad for i, grad in grads.items() if i in self._seeds}
        if (block := self._block) is None:
            found = self._sweep(self._saving, inputs, grads)
        elif loop.reverse:
            xs = range(loop.carries, loop.carries + loop.slices)
            inputs = [ops.flip(x, 0) if i in xs else x for i, x in enumerate(inputs)]
            grads = {i: g if i < loop.carries else ops.flip(g, 0) for i, g in grads.items()}
            found = self._in_blocks(block, inputs, grads)
            found |= {i: ops.flip(found[i], 0) for i in self._sliced}
        else:
            found = self._in_blocks(block, inputs, grads)
        return [found.get(i) for i in range(len(inputs))]

    def _worth_saving(self, outputs: Sequence[Node], is_frugal: bool) -> list[Node]:
        """The carries that the gradient reads, and unless it is frugal, all that is costly."""
        step, (carries, xs, _) = Graph((), (*self._grads.values(),)), self._loop.split(self._inputs)
        seeds = (seed.node for seed in self._seeds.values())
        late = dependents(step.nodes, [*seeds, *filter(barrier_of, step.nodes)])
        early = dependents(step.nodes, [*carries, *xs]) - late - {*xs}
        worth = {*carries, *early.intersection(outputs[: len(carries)])}
        for node in (x for x in step.nodes if x in early and not is_frugal):
            is_costly = isinstance(node.op, p.Elementwise) and node.op.definition.is_costly
            # A 16-bit argument takes half the room of the function's float32 result.
            is_costly = is_costly and not is_widening(node.inputs[0])
            # What adds to a product takes no more room than the product.
            is_sum = node.op == p.Elementwise("add") or isinstance(node.op, p.Reshape)
            is_sum |= is_rounding(node) or is_widening(node)
            follows = any(x in worth and x.inputs and step.users[x] == [node] for x in node.inputs)
            if _work(node) or is_costly or (is_sum and follows):
                worth.add(node)
        read = postorder(step.outputs, lambda node: () if node in worth else node.inputs)
        return [node for node in read if node in worth]

    def _choose_memory(self, outputs: Sequence[Node]) -> tuple[list[Node], int | None]:
        """What each step saves; and the length of a block, if only one at a time is to do that."""
        loop, saved = self._loop, self._worth_saving(outputs, is_frugal=False)
        (carries, xs, _), length = loop.split(self._inputs), loop.length
        # A carry and its next value are one history.
        same = dict(zip(outputs, carries, strict=False))
        passing = volume([*xs, *outputs[loop.carries :]])
        is_cheap = sum(map(_work, loop.body.nodes)) <= _STACKED * volume(carries)
        steps = length if isinstance(length, int) else _USUAL_LENGTH

        def fits(nodes: Sequence[Node]) -> bool:
            kept = volume({same.get(x, x) for x in nodes})
            most = _MOST_IF_CHEAP if is_cheap else _MOST_IF_COSTLY
            return kept <= 2 * passing or steps * kept <= most

        if fits(saved):
            return saved, None
        if fits(histories := self._worth_saving(outputs, True)) or steps < _SHORTEST_BLOCKED:
            return histories, None
        if not isinstance(length, int):
            return saved, _USUAL_BLOCK
        root = math.isqrt(length)
        return saved, next((k for k in range(root, root // 2, -1) if length % k == 0), root)

    def _in_blocks(
        self, block: int, inputs: Tensors, grads: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """As a loop that runs forwards. The steps that fill no block are its last."""
        forward, saving = (
            dataclasses.replace(x, reverse=False) for x in (self._loop, self._saving)
        )
        (_, xs, invariants), length = forward.split(inputs), forward.length
        count, rest = length // block, length % block
        outputs = (*forward.outputs, *forward.inputs[: forward.carries])
        histories = forward.with_body(Graph(forward.inputs, outputs)).results(
            x.node for x in inputs
        )
        starts = [
            _rows(Tensor(history), 0, sizes.ceil_divide(length, block), block)
            for history in histories[len(forward.outputs) :]
        ]
        stacked = [i for i in grads if i >= forward.carries]
        wholes = [*xs, *(grads[i] for i in stacked)]

        def sweep(steps: Size, last: Tensors, given: Tensors) -> dict[int, Tensor]:
            """`given` holds the carries at the block's start, its xs and its ys' cotangents."""
            cut, loop = len(starts) + len(xs), dataclasses.replace(saving, length=steps)
            seeds = dict(zip([*self._carried, *stacked], [*last, *given[cut:]], strict=True))
            return self._sweep(loop, [*given[:cut], *invariants], seeds)

        tail = dict(grads)
        if rest != 0:
            given = [_rows(x, count, 1).reshape(x.shape[1:]) for x in starts]
            given += [_rows(x, count * block, rest) for x in wholes]
            tail = sweep(rest, [grads[i] for i in self._carried], given)
        back = OpenLoop(count, True, {}, {})
        given = [_rows(x, 0, count) for x in starts]
        given += [_rows(x, 0, count * block).reshape(count, block, x.shape[1:]) for x in wholes]
        last = [Tensor(back.carry(tail[i].node)) for i in self._carried]
        step = sweep(block, last, [Tensor(back.slice(x.node)) for x in given])
        found = self._run(back, {i: x.node for i, x in step.items()}, most=0)
        found |= {i: found[i].reshape(count * block, found[i].shape[2:]) for i in self._sliced}
        if rest != 0:
            found |= {i: ops.concat([found[i], tail[i]]) for i in self._sliced}
            found |= {i: found[i] + tail[i] for i in self._summed}
        return found

    def _sweep(
        self, saving: p.Loop, inputs: Tensors, grads: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """One pass that saves, and one back. Cotangents go by the positions of the inputs."""
        back = OpenLoop(saving.length, not saving.reverse, {}, {})
        (_, own_xs, own_invariants), nodes = saving.split(self._inputs), [x.node for x in inputs]
        _, xs, invariants = saving.split(nodes)
        stacks = saving.results(nodes)[len(self._loop.outputs) :]
        actual = dict(zip([*own_xs, *self._saved], map(back.slice, [*xs, *stacks]), strict=True))
        actual |= zip(own_invariants, invariants, strict=True)
        for i in sorted(self._seeds):
            enter = back.carry if i < saving.carries else back.slice
            actual[self._seeds[i].node] = enter(grads[i].node)
        step = dict(zip(self._grads, replace(list(self._grads.values()), actual), strict=True))
        step |= {i: _zeros(nodes[i]) for i in self._carried if i not in step}
        most = _STACKED * volume([*saving.inputs[: saving.carries], *own_xs, *self._loop.outputs])
        return self._run(back, step, most)

    def _run(self, back: OpenLoop, step: Mapping[int, Node], most: int) -> dict[int, Tensor]:
        """The loop's cotangents, from those of one of its steps."""
        nexts, ys = ([step[i] for i in side] for side in (self._carried, self._sliced))
        totals = _Totals([step[i] for i in self._summed], ys, back, most)
        sums = (Node(p.Elementwise("add"), back.carry(_zeros(x)), x) for x in totals.running)
        back.nexts = [*nexts, *sums]
        results = back.results([*ys, *totals.stacked])
        finals, stacks = results[: len(back.nexts)], results[len(back.nexts) :]
        summed = totals.finished(finals[len(nexts) :], stacks[len(ys) :])
        found = [*finals[: len(nexts)], *stacks[: len(ys)], *summed]
        positions = [*self._carried, *self._sliced, *self._summed]
        return dict(zip(positions, map(Tensor, found), strict=True))


class _Totals:
    """Sums over all steps, with as much as may be done once, after the loop.

    Σₜ contract(aₜ, bₜ) is one large product of the stacks. And Σₜ sum(aₜ) is sum(Σₜ aₜ), in which
    the rows of a batch do not meet until the end.
    """

    def __init__(
        self, roots: Sequence[Node], ys: Sequence[Node], loop: OpenLoop, most: int
    ) -> None:
        largest = max((volume([x]) for x in loop.init), default=0)
        varying = dependents(ancestry(roots), [*loop.init, *loop.xs])

        def terms(node: Node) -> Sequence[Node]:
            is_linear = isinstance(node.op, p.Reshape | p.Transpose | p.Flip | p.Concat)
            is_linear |= isinstance(node.op, p.Pad) and node.op.fill == 0
            is_linear |= isinstance(node.op, p.Sum) and volume(node.inputs) <= largest
            is_linear |= node.op in (p.Elementwise("add"), p.Elementwise("negative"))
            return node.inputs if is_linear and node in varying else ()

        thin = (x for x in postorder(roots, terms) if isinstance(x.op, p.Contract))
        spelled = {x: _as_a_sum(x) for x in thin if x in varying and 0 < _work(x) <= largest}
        self._roots = roots = replace(roots, spelled)
        varying = dependents(ancestry(roots), [*loop.init, *loop.xs])
        order = postorder(roots, terms)
        self._joined = [
            x
            for x in order
            if isinstance(x.op, p.Contract | p.ScatterAdd) and volume(x.inputs) <= most
        ]
        held = {*ys, *loop.xs, *(x for node in self._joined for x in node.inputs)}
        worth = {*self._joined, *held}
        for node in order:
            if terms(node) and (isinstance(node.op, p.Sum) or not worth.isdisjoint(node.inputs)):
                worth.add(node)
        opened = {x for x in order if x in worth and x not in held and terms(x)}
        order = postorder(roots, lambda x: x.inputs if x in opened else ())
        self._joined = [x for x in self._joined if x in order and x not in held]
        self._added = [x for x in order if x in held]
        self.running = [x for x in order if x not in worth]
        """These are added up in carries."""
        self.stacked = [*self._added, *(x for node in self._joined for x in node.inputs)]

    def finished(self, sums: Sequence[Node], stacks: Sequence[Node]) -> Sequence[Node]:
        stack = dict(zip(self.stacked, map(Tensor, stacks), strict=True))
        totals = dict(zip(self.running, sums, strict=True))
        totals |= {x: stack[x].sum(0).node for x in self._added}
        for node in self._joined:
            first, second = (stack[x] for x in node.inputs)
            if isinstance(op := node.op, p.Contract):
                t = next(unused_labels(op))
                total = first.apply(p.Contract(t + op.left, t + op.right, op.result), second)
            else:
                assert isinstance(op, p.ScatterAdd)
                total = ops.moveaxis(first, 0, op.batch).apply(
                    op, ops.moveaxis(second, 0, op.batch)
                )
            totals[node] = total.node
        return replace(self._roots, totals)


def loop_residuals(forward: Graph, backward: Graph) -> set[Node]:
    """What the backward pass reads of the forward pass's loops, which can save it as they go."""
    sources = {inputs for _, inputs in runs_in(forward.nodes)}
    saved = {x for x in backward.nodes if isinstance(x.op, p.Scan) and x.inputs in sources}
    spaced = {x for x in backward.nodes if isinstance(x.op, p.Slice) and x.op.steps[:1] > (1,)}
    return saved | {x for x in spaced if x.inputs[0] in saved}


def _work(node: Node) -> int:
    """The usual number of multiplications in its sums of products."""
    match node.op:
        case p.Contract() as op if op.summed:
            return usual(sizes.product(op.extents(node.inputs).values()))
        case p.Call(function):
            return sum(map(_work, all_nodes(inline_calls(function.body))))
    return 0


def _as_a_sum(product: Node) -> Node:
    op = product.op
    assert isinstance(op, p.Contract)
    terms = Node(p.Contract(op.left, op.right, op.summed + op.result), *product.inputs)
    return Tensor(terms).sum(range(len(op.summed))).node


def _rows(x: Tensor, start: Size, count: Size, step: int = 1) -> Tensor:
    """Those beyond x's end are zeros."""
    if (start, count) == (0, x.shape[0]):
        return x
    rest = x.ndim - 1
    return x.apply(p.Slice((start, *[0] * rest), (step, *[1] * rest), (count, *x.shape[1:])))


def _zeros(like: Node) -> Node:
    return full(like.shape, 0, like.dtype).node
