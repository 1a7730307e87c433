"""Branches and loops. The IR has neither: a branch is chosen or selected, and a loop unrolled."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count

from pullback import ops
from pullback.compiler.frontends.onnx.rules.site import Site, Subgraph
from pullback.compiler.frontends.onnx.rules.table import only, rule
from pullback.ir import Node, Tensor, as_tensor
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import ancestry, rewrite

MOST_STEPS = 1024


def steps(length: int) -> range:
    if not 1 <= length <= MOST_STEPS:
        raise UnsupportedError(f"with {length} steps; from 1 to {MOST_STEPS} can be unrolled")
    return range(length)


@rule("If")
def _if(
    condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph, site: Site
) -> list[Tensor]:
    condition = condition.reshape(())
    if not site.is_constant(condition):
        taken = _guarded(then_branch, condition, site), _guarded(else_branch, ~condition, site)
        if [y.type for y in taken[0]] == [y.type for y in taken[1]]:
            return list(map(condition.select, *taken))
    return (then_branch if site.known(condition, "condition") else else_branch)()


def _guarded(branch: Subgraph, is_taken: Tensor, site: Site) -> list[Tensor]:
    """The branch's results. Unless it is taken, its checks pass and no NaN gradient leaves it."""
    captured = {
        name: is_taken.select(x, ops.stop_gradient(x))
        if x.type.is_float and not site.is_constant(x)
        else x
        for name, x in branch.captured.items()
    }
    outside = set(ancestry(x.node for x in captured.values()))

    def lenient(node: Node) -> Node:
        if not isinstance(node.op, p.Check) or node in outside:
            return node
        x, ok = map(Tensor, node.inputs)
        return x.apply(node.op, ok | ~is_taken).node

    return list(map(Tensor, rewrite([y.node for y in branch(captured=captured)], lenient)))


@rule("Loop", known="limit")
def _loop(
    limit: int | list[int] | None,
    goes_on: Tensor | None,
    *state: Tensor,
    body: Subgraph,
    site: Site,
) -> list[Tensor]:
    last = only(limit)
    flag, rows = as_tensor(True) if goes_on is None else goes_on, []
    if isinstance(last, int) and last > 0 and _never_breaks(goes_on, body, site):
        body.expect(len(steps(last)))
    for step in count():
        if last is not None and step >= last:
            break
        # Without a condition to start from, the one that the body returns is ignored.
        if goes_on is not None and not site.known(flag.reshape(()), "condition"):
            break
        if step == MOST_STEPS:
            raise UnsupportedError(f"with more than {MOST_STEPS} steps")
        flag, *results = body(as_tensor(step), flag, *state)
        state = tuple(results[: len(state)])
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
    state, rows = list(inputs[:-num_scan_inputs]), []
    sequences = [
        ops.moveaxis(x, _nth(scan_input_axes, i), 0)[:: -1 if _nth(scan_input_directions, i) else 1]
        for i, x in enumerate(inputs[-num_scan_inputs:])
    ]
    turns = steps(len(sequences[0]))
    body.expect(len(turns))
    for step in turns:
        results = body(*state, *(x[step] for x in sequences))
        state = results[: len(state)]
        rows.append(results[len(state) :])
    return state + [
        ops.stack(
            column[:: -1 if _nth(scan_output_directions, i) else 1], _nth(scan_output_axes, i)
        )
        for i, column in enumerate(zip(*rows, strict=True))
    ]


def _nth(option: Sequence[int], position: int) -> int:
    return option[position] if option else 0
