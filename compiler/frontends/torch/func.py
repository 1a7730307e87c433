"""torch.func's transforms, as the IR's own.

Dynamo spells a transform as the calls by which torch opens a level, wraps tensors for it, and
unwraps the results. Here no level is opened. The function runs once, on plain tensors of one
example, between operators whose rules differentiate or stack the nodes that lie between them:

    grad(f)(x)   ->   v = variable(x);  vjp([f(v)], [v], [1])
    vmap(f)(x)   ->   m = member(x);    vmap(f(m), [m], [x])
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import fx
from torch._guards import TracingContext

from pullback.compiler.frontends.torch.rules.table import direct, rule
from pullback.compiler.passes.inline import inline_calls
from pullback.compiler.transforms.autodiff import gradients, tangents
from pullback.compiler.transforms.vmap import Vmap
from pullback.ir import Graph, Size, Tensor, TensorType, as_tensor, placeholder
from pullback.ir import primitives as p
from pullback.ir.errors import UnsupportedError
from pullback.ir.graph import postorder
from pullback.ir.loops import all_nodes

OPENING = {f"_{kind}_increment_nesting" for kind in ("grad", "jvp", "vmap")} | {"_enter_dual_level"}
CLOSING = {f"_{kind}_decrement_nesting" for kind in ("grad", "jvp", "vmap")} | {"_exit_dual_level"}
_IDLE = {"set_inplace_requires_grad_allowed", "_set_fwd_grad_enabled", "_exit_dual_level"}
_IDLE |= {"_set_tensor_requires_grad", "_maybe_load_decompositions", "lazy_load_decompositions"}
_IDLE |= {"_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable"}
_WRAPPING = {"_wrap_for_grad", "_add_batch_dim", "_make_dual"}
_UNWRAPPING = {"_unwrap_for_grad", "_remove_batch_dim", "_unpack_dual", "_autograd_grad"}
CALLS = OPENING | CLOSING | _IDLE | _WRAPPING | _UNWRAPPING


def name_of(node: fx.Node) -> str:
    """Of the function or the method that it calls."""
    return str(getattr(node.target, "__name__", node.target)) if "call" in node.op else ""


def dropped_backwards(module: fx.GraphModule) -> list[CodeType]:
    """The `forward`s of the `autograd.Function`s whose backward may be missing from Dynamo's graph.

    Dynamo inlines a forward if no argument seems to need a gradient, and within a transform many
    that do need one do not seem to. The graph keeps no mark of that, so the calls are counted.
    """
    graphs = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
    calls = [name_of(node) for graph in graphs for node in graph.nodes]
    if OPENING.isdisjoint(calls):
        return []
    kinds = postorder([torch.autograd.Function], type.__subclasses__)
    forwards = {getattr(kind.forward, "__code__", None) for kind in kinds}
    traced = [code for code in TracingContext.get_traced_code() or () if code in forwards]
    return traced if len(traced) > calls.count("autograd_function_apply") else []


@dataclass
class _Level:
    kind: str
    has_grad_outside: bool
    options: Sequence[Any]
    inner: list[torch.Tensor] = field(default_factory=list)
    """The tensors that the function gets."""
    outer: list[torch.Tensor] = field(default_factory=list)
    """The batch or the tangent of each."""


class Transforms:
    """Makes Dynamo's calls while they are recorded, in order."""

    def __init__(self) -> None:
        self._levels: list[_Level] = []
        self._without_grad: list[torch.Tensor] = []
        """The variables of a `vjp` that began under no_grad, and has returned."""
        self._wrapped: list[tuple[torch.Tensor, int]] = []

    def takes(self, node: fx.Node) -> bool:
        name = name_of(node)
        return name in CALLS or (name == "_set_grad_enabled" and bool(self._open("jvp")))

    def call(self, node: fx.Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if any(x._version != version for x, version in self._wrapped):
            raise UnsupportedError(
                "writing to an argument of a function that torch.func transforms"
            )
        name = name_of(node)
        if name == "_enter_dual_level" and not self._levels:
            raise UnsupportedError("torch.autograd.forward_ad")
        if name.endswith("increment_nesting"):
            return self._enter(name.split("_")[1], args)
        if name.endswith("decrement_nesting"):
            return self._leave()
        if name in _IDLE or name in OPENING:
            return args[0] if name == "_set_tensor_requires_grad" else None
        if name == "_set_grad_enabled":
            is_idle = args[0] or name_of(node.next) in CLOSING  # A transform's own, as it ends.
            return None if is_idle else self._ignore_no_grad()
        if name == "_wrap_for_grad" and "_set_tensor_requires_grad" not in map(name_of, node.users):
            return args[0]
        # Under no_grad, the translator would put a stop_gradient before each argument.
        with torch.enable_grad():
            return getattr(self, name)(*args, **kwargs)

    def _open(self, kind: str) -> list[_Level]:
        return [level for level in self._levels if level.kind == kind]

    def _enter(self, kind: str, options: Sequence[Any]) -> int:
        self._levels.append(_Level(kind, torch.is_grad_enabled(), options))
        if kind == "jvp" and not torch.is_grad_enabled():
            self._ignore_no_grad()
            torch.set_grad_enabled(True)
        return len(self._levels)

    def _leave(self) -> None:
        level = self._levels.pop()
        if not level.has_grad_outside:
            self._without_grad += level.inner
            torch.set_grad_enabled(False)
        if not self._levels:
            self._wrapped.clear()

    def _ignore_no_grad(self) -> None:
        """no_grad lets tangents pass, and the IR's stop_gradient does not."""
        if self._open("jvp")[0].has_grad_outside or self._open("grad"):
            raise UnsupportedError("no_grad between forward-mode and reverse-mode derivatives")

    def _wrap(self, inner: torch.Tensor, source: torch.Tensor, outer: Any = None) -> torch.Tensor:
        self._levels[-1].inner.append(inner)
        self._levels[-1].outer.append(outer)
        self._wrapped += [(inner, inner._version), (source, source._version)]
        return inner

    def _wrap_for_grad(self, x: torch.Tensor, level: int) -> torch.Tensor:
        variable = torch.ops.pullback.variable(x)
        # Only then does the recorder notice an autograd.Function that takes it.
        return self._wrap(variable if variable.requires_grad else variable.requires_grad_(), x)

    def _make_dual(self, x: torch.Tensor, tangent: torch.Tensor, level: int) -> torch.Tensor:
        return self._wrap(torch.ops.pullback.variable(x), x, tangent.to(x.dtype))

    def _add_batch_dim(self, x: torch.Tensor, axis: int, level: int) -> torch.Tensor:
        batch = x.movedim(axis, 0)
        return self._wrap(torch.ops.pullback.member(batch), x, batch)

    def _unwrap_for_grad(self, y: torch.Tensor, level: int) -> torch.Tensor:
        return y if self._levels[-1].has_grad_outside else y.detach()

    def _unpack_dual(self, y: torch.Tensor, level: int) -> tuple[torch.Tensor, Any]:
        top = self._levels[-1]
        has_tangent = y.is_floating_point() or y.is_complex()
        return y, torch.ops.pullback.jvp(y, top.inner, top.outer) if has_tangent else None

    def _remove_batch_dim(self, y: torch.Tensor, level: int, count: int, axis: int) -> Any:
        top = self._levels[-1]
        stack = torch.ops.pullback.vmap(y, top.inner, top.outer, count, top.options[1])
        stack = stack.movedim(0, axis).contiguous()
        return stack if top.has_grad_outside else stack.detach()

    def _autograd_grad(
        self,
        outputs: Sequence[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        grad_outputs: Sequence[torch.Tensor] | None = None,
        retain_graph: bool = False,
        create_graph: bool = True,
    ) -> list[torch.Tensor]:
        if create_graph and not set(map(id, self._without_grad)).isdisjoint(map(id, inputs)):
            raise UnsupportedError("a vjp that begins under no_grad and ends outside it")
        given = grad_outputs or [torch.ones_like(y) for y in outputs]
        seeds = [seed.to(y.dtype) for seed, y in zip(given, outputs, strict=True)]
        grads = torch.ops.pullback.vjp(list(outputs), list(inputs), seeds)
        if not create_graph and self._open("jvp"):
            self._ignore_no_grad()
        return [g if create_graph or self._open("jvp") else g.detach() for g in grads]


def _distinct(x: Tensor, *beside: Tensor) -> Tensor:
    """x, as a node that no equal computation shares."""
    inputs = tuple(placeholder("x", y.shape, y.dtype).node for y in (x, *beside))
    return x.apply(p.Call(p.Function("variable", Graph(inputs, inputs[:1])), 0), *beside)


VARIABLES = _distinct(as_tensor(0.0))
"""Every variable depends on it. A translator that takes it for a weight honours no_grad on them."""

direct("pullback::variable", lambda x: _distinct(x, VARIABLES))
# The sum is never computed: it only gives the member a type, and the batch's need of a gradient.
direct("pullback::member", lambda batch: _distinct(batch.sum(0).astype(batch.dtype)))
direct("pullback::vjp", lambda outputs, inputs, seeds: gradients(outputs, seeds, inputs))
direct("pullback::jvp", lambda y, inputs, directions: tangents([y], inputs, directions)[0])


@rule("pullback::vmap")
def _vmap(
    out: TensorType,
    y: Tensor,
    members: Sequence[Tensor],
    batches: Sequence[Tensor],
    count: Size,
    randomness: str,
) -> Tensor:
    stacks = {x.node: batch for x, batch in zip(members, batches, strict=True)}
    if randomness == "different" and _draws([y]) - _draws(batches):
        raise UnsupportedError("of random numbers, with randomness='different'")
    return Vmap(count, stacks).stack(y.node)


def _draws(tensors: Sequence[Tensor]) -> set[Any]:
    nodes = all_nodes(inline_calls(Graph((), tuple(x.node for x in tensors))))
    return {node for node in nodes if isinstance(node.op, p.Random)}


def _define(name: str, schema: str, fake: Callable[..., Any]) -> None:
    torch.library.define(f"pullback::{name}", schema)
    torch.library.register_fake(f"pullback::{name}", fake)


_define("variable", "(Tensor x) -> Tensor", torch.empty_like)
_define("member", "(Tensor batch) -> Tensor", lambda batch: batch.new_empty(batch.shape[1:]))
_define("jvp", "(Tensor y, Tensor[] x, Tensor[] dx) -> Tensor", lambda y, *_: torch.empty_like(y))
_define(
    "vjp",
    "(Tensor[] y, Tensor[] x, Tensor[] dy) -> Tensor[]",
    lambda y, inputs, dy: [x.new_empty(x.shape) for x in inputs],
)
_define(
    "vmap",
    "(Tensor y, Tensor[] members, Tensor[] batches, SymInt count, str randomness) -> Tensor",
    lambda y, members, batches, count, _: y.new_empty((count, *y.shape)),
)
