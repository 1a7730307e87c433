"""Reverse-mode differentiation, from IR to IR.

The result is an ordinary graph, so it can be differentiated again. A cotangent that nobody uses
is a node that no output reaches, and costs nothing.

The cotangent of a 16-bit float is gathered and moved in float32. It is rounded where the value was,
so the products of the backward pass have 16-bit operands too.
"""

from __future__ import annotations

from collections.abc import Sequence

from pullback.compiler.passes.halves import is_arithmetic, is_rounding
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.passes.loops import prune_loops
from pullback.compiler.passes.simplify import beneath_views
from pullback.compiler.transforms.loops import LoopGradient
from pullback.ir import Graph, Node, Tensor, TensorType, full, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import ShapeError, UnsupportedError
from pullback.ir.graph import Cotangents, ancestry, attributed_to, dependents, postorder, replace
from pullback.ir.interning import memoized
from pullback.ir.loops import runs_in
from pullback.ir.types import widened

# Their slopes come from the result as it was rounded. Where that is 1, a loss may divide by a tiny
# 1 − y, which the slope of the unrounded result would not cancel.
_SATURATING = p.Elementwise("sigmoid"), p.Elementwise("tanh"), p.Elementwise("expm1")


def gradients(
    outputs: Sequence[Tensor], cotangents: Cotangents, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """The vector-Jacobian product Σₖ cotangentsₖ · ∂outputsₖ/∂input, for each of `inputs`.

    `inputs` are placeholders, or nodes that no other value shares. One that the outputs do not
    depend on gets zeros.
    """
    return list(map(_or_zeros, sparse_gradients(outputs, cotangents, inputs), inputs))


def sparse_gradients(
    outputs: Sequence[Tensor], cotangents: Cotangents, inputs: Sequence[Tensor]
) -> list[Tensor | None]:
    """As `gradients`, but with None where torch would leave `.grad` unset."""
    nodes = ancestry(y.node for y in outputs)
    active = dependents(nodes, (x.node for x in inputs))
    sums: dict[Node, Tensor] = {}

    def contribute(node: Node, grad: Tensor | None) -> None:
        if grad is not None and node in active and node.type.is_float:
            if grad.shape != node.shape or grad.dtype not in (node.dtype, widened(node.dtype)):
                raise ShapeError(f"expected a cotangent of type {node.type}, got {grad.type}")
            sums[node] = sums[node] + grad.widened() if node in sums else grad.widened()

    def rounded(node: Node) -> Tensor:
        return sums[node].astype(node.dtype)

    for y, grad in zip(outputs, cotangents, strict=True):
        contribute(y.node, grad)
    calls = _calls_by_first_output(nodes)
    roundings = {x.inputs[0]: x for x in nodes if is_rounding(x) and x.inputs[0].op in _SATURATING}
    for node in reversed(nodes):
        # Going backwards, a call's first output comes after every use of any of them.
        known = {index: rounded(y) for index, y in calls.get(node, {}).items() if y in sums}
        sources = [Tensor(source) for source in node.inputs]
        with attributed_to(node.origin and f"backward of {node.origin}"):
            if isinstance(node.op, p.Call) and known:
                grads = _through_call(node.op.function, known, sources)
            elif isinstance(node.op, p.Scan) and known:
                loop = node.op.loop
                varying = loop.reached([source in active for source in node.inputs])
                reached = {i for output in known for i in _through_loop(loop, output)}
                wanted = [i for i in sorted(reached) if loop.inputs[i] in varying]
                grads = LoopGradient(loop, known, wanted, sparse_gradients).cotangents(
                    sources, known
                )
            elif node in sums and not isinstance(node.op, p.Call | p.Scan | p.Leaf):
                result = Tensor(roundings.get(node, node)).astype(node.dtype)
                grads = _through_primitive(node, sums[node], result, sources)
            else:
                continue
            for source, grad in zip(node.inputs, grads, strict=True):
                contribute(source, grad)
    return [rounded(x.node) if x.node in sums else None for x in inputs]


def _through_primitive(
    node: Node, grad: Tensor, result: Tensor, sources: Sequence[Tensor]
) -> Cotangents:
    if isinstance(node.op, p.Cast):
        # Rounding a float32 weight's gradient would lose digits, and spare no memory.
        is_weight = isinstance(beneath_views(node.inputs[0]).op, p.Input)
        grad = grad if is_weight else grad.astype(node.dtype)
        return [grad.astype(widened(sources[0].dtype))]
    grad = grad.astype(node.dtype) if is_arithmetic(node.op) else grad
    if node.op == p.Elementwise("expm1") and result.node is not node:
        return [grad * (result + 1)]
    return node.op.pullback(grad, result, sources)


def gradient_sources(y: Tensor) -> set[Node]:
    """The nodes that autograd would visit from y, even if only to give them zeros."""
    return set(postorder([y.node], gradient_inputs))


def gradient_inputs(node: Node) -> Sequence[Node]:
    blocks = node.op == p.Elementwise("stop_gradient") or not node.type.is_float
    if isinstance(node.op, p.Scan) and not blocks:
        return [node.inputs[i] for i in _through_loop(node.op.loop, node.op.output)]
    return () if blocks else node.inputs


@memoized
def _through_loop(loop: p.Loop, output: int) -> list[int]:
    """The inputs that a cotangent of that result reaches, over any number of steps."""
    roots, found = set[int](), {output}
    while roots != found:
        roots, nodes = found, set(postorder((loop.outputs[i] for i in found), gradient_inputs))
        found = roots | {i for i in range(loop.carries) if loop.inputs[i] in nodes}
    return [i for i, x in enumerate(loop.inputs) if x in nodes or i == output < loop.carries]


def rerouted(value: Tensor, source: Tensor, *others: Tensor) -> Tensor:
    """`value`, but its gradient goes to `source`. The `others` count as reached, and get zeros."""
    function = _rerouting(tuple(x.type for x in (value, source, *others)))
    return value.apply(p.Call(function, 0), source, *others)


@memoized
def _rerouting(types: tuple[TensorType, ...]) -> p.Function:
    inputs = tuple(placeholder("x", x.shape, x.dtype).node for x in types)
    body = Graph(inputs, inputs[:1])
    return p.Function("rerouted", body, lambda grads, _: [None, *grads, *[None] * len(types[2:])])


def tangents(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], directions: Sequence[Tensor]
) -> list[Tensor]:
    """The Jacobian-vector product J·v.

    u ↦ Jᵀu is linear, so pulling v back through it gives J·v. One set of rules thereby serves
    both modes, hand-written ones included.
    """
    dummies = [placeholder("cotangent", y.shape, y.dtype) for y in outputs]
    pushed = gradients(gradients(outputs, dummies, inputs), directions, dummies)
    flat = prune_loops(inline_calls(Graph((), tuple(t.node for t in pushed))))
    if not {u.node for u in dummies}.isdisjoint(flat.nodes):
        raise UnsupportedError(
            "jvp: expected every backward rule to be linear in its gradient, got one that is not"
        )
    zeros = {u.node: _or_zeros(None, u).node for u in dummies}
    return [Tensor(node) for node in replace([t.node for t in pushed], zeros)]


def _calls_by_first_output(nodes: Sequence[Node]) -> dict[Node, dict[int, Node]]:
    """The outputs of each call, and of each run of a loop."""
    calls: dict[tuple[p.Function, tuple[Node, ...]], dict[int, Node]] = {}
    for node in nodes:
        if isinstance(node.op, p.Call):
            calls.setdefault((node.op.function, node.inputs), {})[node.op.output] = node
    return {next(iter(x.values())): x for x in (*calls.values(), *runs_in(nodes).values())}


def _through_call(
    function: p.Function, grads: dict[int, Tensor], arguments: Sequence[Tensor]
) -> Cotangents:
    outputs = [Tensor(node) for node in function.body.outputs]
    if function.backward is not None:
        dense = [_or_zeros(grads.get(index), y) for index, y in enumerate(outputs)]
        return function.backward(dense, arguments)
    # Differentiate the closed body alone, so that the work does not grow with the caller's graph.
    stand_ins = {index: placeholder("grad", g.shape, g.dtype) for index, g in grads.items()}
    inputs = [Tensor(node) for node in function.body.inputs]
    inner = sparse_gradients(outputs, [stand_ins.get(i) for i in range(len(outputs))], inputs)
    actual = {x.node: argument.node for x, argument in zip(inputs, arguments, strict=True)}
    actual |= {stand_ins[index].node: grad.node for index, grad in grads.items()}
    found = iter(replace([grad.node for grad in inner if grad is not None], actual))
    return [None if grad is None else Tensor(next(found)) for grad in inner]


def _or_zeros(grad: Tensor | None, like: Tensor) -> Tensor:
    return full(like.shape, 0, like.dtype) if grad is None else grad
