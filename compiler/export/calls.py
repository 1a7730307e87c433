"""Calls that ONNX has one operator for. All others are inlined.

call(running_sum, x)         ->   CumSum(x, -1)
call(softmax_rows, x)        ->   Softmax(x)
call(_grid_sample, x, g)     ->   GridSample(x, g)
"""

from __future__ import annotations

import math
from collections.abc import Callable

from pullback import ops
from pullback.compiler.export.standard import computable, standard
from pullback.compiler.passes.inline import inline_calls
from pullback.ir import Composite, Graph, Node, Tensor, as_tensor, sizes
from pullback.ir import primitives as p
from pullback.ir.loops import everywhere
from pullback.ir.types import FLOAT32
from pullback.ops import sampling
from pullback.ops.attention import masked_softmax
from pullback.ops.reduction import softmax_rows
from pullback.ops.scan import running_sum


def lower_calls(graph: Graph, opset: int) -> Graph:
    # A form may still decline, by returning None.
    forms: dict[Composite[..., Tensor], Callable[..., Tensor | None]] = {
        running_sum: _running_sum,
        softmax_rows: _softmax,
        masked_softmax: _masked_softmax,
    }
    if opset >= 16:
        forms[sampling._grid_sample] = _grid_sample

    def form(call: Node) -> Tensor | None:
        assert isinstance(call.op, p.Call)
        function = call.op.function
        for composite, build in forms.items():
            if _defines(composite, function):
                y = build(*(Tensor(x).widened() for x in call.inputs), **function.options)
                return None if y is None else y.astype(call.dtype)
        return None

    def rule(node: Node) -> Node:
        found = form(node) if isinstance(node.op, p.Call) else None
        return node if found is None else found.node

    return inline_calls(graph, keep=lambda call: form(call) is not None).rewrite(everywhere(rule))


def _defines(composite: Composite[..., Tensor], function: p.Function) -> bool:
    """A user's function may have the same name, so the bodies are compared."""
    if function.name != composite.name:
        return False
    try:
        own = composite.forward(*map(Tensor, function.body.inputs), **function.options)
    except (TypeError, ValueError, IndexError):
        return False
    return function.body.outputs == (own.node,)


def _running_sum(x: Tensor) -> Tensor:
    return standard("CumSum", computable(x), as_tensor(x.ndim - 1)).astype(x.dtype)


def _softmax(x: Tensor) -> Tensor:
    return standard("Softmax", x, axis=-1)


def _masked_softmax(scores: Tensor) -> Tensor:
    is_blind = scores.max(-1, keepdims=True) == -math.inf
    return is_blind.select(0, _softmax(scores))


def _grid_sample(
    x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool
) -> Tensor | None:
    """Only where onnxruntime computes the same, and once the grid is made finite."""
    has_area = all(sizes.at_most(2, length) for length in x.shape[2:])
    if (mode, x.dtype, x.ndim) != ("bilinear", FLOAT32, 4) or not has_area:
        return None
    if padding_mode == "reflection":
        return None
    is_lost = ops.isnan(grid)
    y = standard(
        "GridSample",
        x,
        # Four half-widths out, no tap meets the image any more.
        ops.clip(is_lost.select(0, grid), -4, 4),
        shape=(*x.shape[:2], *grid.shape[1:-1]),
        padding_mode=padding_mode,
        align_corners=int(align_corners),
    )
    return (is_lost[..., 0] | is_lost[..., 1])[:, None].select(math.nan, y)
