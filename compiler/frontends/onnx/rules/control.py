"""Branches and loops. A branch is chosen or selected, and a loop is a scan if it can be."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import count

from pullback import ops
from pullback.compiler.frontends.onnx.rules.agreement import resized, shaped, simplest
from pullback.compiler.frontends.onnx.rules.site import Site, Subgraph
from pullback.compiler.frontends.onnx.rules.table import only, rule
from pullback.compiler.passes.loops import prune_loops
from pullback.ir import Graph, Node, Size, Tensor, as_tensor, iota, loops, sizes
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError, UnsupportedError
from pullback.ir.graph import ancestry, replace, rewrite

MOST_UNROLLED = 1024
MOST_IDLE = 1 << 14
"""A scan takes all steps of its trip count, also those after its condition has failed."""


@rule("If")
def _if(
    condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, site: Site
) -> list[Tensor]:
    condition = condition.reshape(())
    if not site.is_constant(condition):
        taken = [
            _guarded(branch(), branch.captured.values(), is_taken, site)
            for branch, is_taken in ((then_branch, condition), (else_branch, ~condition))
        ]
        if [y.type for y in taken[0]] == [y.type for y in taken[1]]:
            return list(map(condition.select, *taken))
    return (then_branch if site.known(condition, "condition") else else_branch)()


def _guarded(
    results: Sequence[Tensor], sources: Iterable[Tensor], is_taken: Tensor, site: Site
) -> list[Tensor]:
    """Unless they are taken, their checks pass and no NaN gradient reaches their `sources`."""
    guards = {
        x.node: is_taken.select(x, ops.stop_gradient(x)).node
        if x.type.is_float and not site.is_constant(x)
        else x.node
        for x in sources
    }
    nodes = replace([y.node for y in results], guards)
    return list(map(Tensor, _lenient(nodes, guards.values(), is_taken)))


def _lenient(roots: Sequence[Node], sources: Iterable[Node], is_taken: Tensor) -> Sequence[Node]:
    outside = set(ancestry(sources))

    def lenient(node: Node) -> Node:
        match node.op:
            case p.Check() if node not in outside:
                x, ok = map(Tensor, node.inputs)
                return x.apply(node.op, ok | ~is_taken).node
            case p.Scan(loop, output) if node not in outside:
                opened, ys = loops.OpenLoop.of(loop, node.inputs)
                results = _lenient([*opened.nexts, *ys], node.inputs, is_taken)
                opened.nexts = results[: loop.carries]
                return opened.results(results[loop.carries :])[output]
        return node

    return rewrite(roots, lenient)


@rule("Loop", known="limit")
def _loop(
    limit: Size | list[Size] | None,
    goes_on: Tensor | None,
    *state: Tensor,
    body: Subgraph,
    site: Site,
) -> list[Tensor]:
    last = only(limit)
    if isinstance(last, sizes.Symbolic):
        return _scanned(sizes.maximum(last, 0), goes_on, state, body, site)
    if last is not None:
        with site.shared.tentatively():
            return _scanned(max(last, 0), goes_on, state, body, site)
    return _unrolled(last, goes_on, state, body, site)


def _scanned(
    length: Size, goes_on: Tensor | None, state: Sequence[Tensor], body: Subgraph, site: Site
) -> list[Tensor]:
    """The first carry tells whether the loop still runs. Once it does not, the others rest."""

    def is_true(flag: Tensor) -> bool:
        return site.is_constant(flag) and site.known(flag.reshape(()), "condition") is True

    def step(carries: loops.Tensors, slices: loops.Tensors) -> tuple[list[Tensor], list[Tensor]]:
        (is_live, *old), (number,) = carries, slices
        flag, *results = body.at_step(number, number, ops.full(first.shape, True), *old)
        new, ys = results[: len(old)], results[len(old) :]
        for x, y in zip(old, new, strict=True):
            if x.type != y.type:
                raise UnsupportedError(f"whose state changes from {x.type} to {y.type}")
        # Without a condition to start from, the one that the body returns is ignored.
        if goes_on is None or (is_true(goes_on) and is_true(flag)):
            return [is_live, *new], ys
        if ys:
            raise UnsupportedError("that stacks its results, and whose condition may end it")
        if isinstance(length, int) and length > MOST_IDLE:
            raise UnsupportedError(f"whose condition may end it, within {length} steps")
        flag, *new = _guarded([flag, *new], [*old, *body.captured.values()], is_live, site)
        return [is_live & flag.reshape(()), *map(is_live.select, new, old)], []

    first = as_tensor(True) if goes_on is None else goes_on
    (_, *finals), ys = loops.scan(step, [first.reshape(()), *state], [iota(length)], length)
    return [y if y.type.is_float else _alone(y) for y in (*finals, *ys)]


def _alone(result: Tensor) -> Tensor:
    """A count may decide a shape, if it does not seem to depend on the data beside it."""
    return Tensor(prune_loops(Graph((), (result.node,))).outputs[0])


def _unrolled(
    last: int | None, goes_on: Tensor | None, state: Sequence[Tensor], body: Subgraph, site: Site
) -> list[Tensor]:
    """For a loop whose shapes change from step to step, or whose end only its steps can tell."""
    flag, rows = as_tensor(True) if goes_on is None else goes_on, []
    if last is not None and _never_breaks(goes_on, body, site):
        body.expect(min(last, MOST_UNROLLED))
    for step in count():
        if last is not None and step >= last:
            break
        if goes_on is not None and not site.known(flag.reshape(()), "condition"):
            break
        if step == MOST_UNROLLED:
            raise UnsupportedError(f"that must be unrolled, with more than {MOST_UNROLLED} steps")
        flag, *results = body(as_tensor(step), flag, *state)
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return [*state, *map(ops.stack, zip(*rows, strict=True))]


def _never_breaks(goes_on: Tensor | None, body: Subgraph, site: Site) -> bool:
    """Whether the body passes on a true condition as it came, as that of a `for` does."""
    if goes_on is None:
        return True
    same = {x.name for x in body.graph.input[1:2]}
    for node in body.graph.node:
        if node.op_type in ("Identity", "Cast") and not same.isdisjoint(node.input):
            same.update(node.output)
    return body.graph.output[0].name in same and site.known(goes_on.reshape(()), "condition")


@rule("Scan", since=9)
def _scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    def step(old: loops.Tensors, slices: loops.Tensors) -> tuple[list[Tensor], list[Tensor]]:
        results = body.at_step(slices[0], *old, *slices[1:])
        new = [shaped(y, x.shape) for x, y in zip(old, results, strict=False)]
        if [y.type for y in new] != [x.type for x in old]:
            expected, got = (", ".join(str(x.type) for x in side) for side in (old, new))
            raise ShapeError(f"expected the body to return the state ({expected}), got ({got})")
        return new, results[len(old) :]

    xs = [
        _directed(ops.moveaxis(x, _nth(scan_input_axes, i), 0), _nth(scan_input_directions, i))
        for i, x in enumerate(inputs[-num_scan_inputs:])
    ]
    length = simplest(x.shape[0] for x in xs)
    xs = [iota(length), *(resized(x, 0, length) for x in xs)]
    finals, ys = loops.scan(step, inputs[:-num_scan_inputs], xs, length)
    return finals + [
        ops.moveaxis(_directed(y, _nth(scan_output_directions, i)), 0, _nth(scan_output_axes, i))
        for i, y in enumerate(ys)
    ]


def _directed(x: Tensor, is_backwards: int) -> Tensor:
    return ops.flip(x, 0) if is_backwards else x


def _nth(option: Sequence[int], position: int) -> int:
    return option[position] if option else 0
