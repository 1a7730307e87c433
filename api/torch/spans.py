"""Going through Dynamo's graph on fake tensors, and recording spans of it as aten operators.

The recording is made above autograd, so torch's own derivatives and decompositions take no part.
"""

from __future__ import annotations

import contextlib
import re
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, detect_fake_mode
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.fx.traceback import preserve_node_meta
from torch.utils.checkpoint import checkpoint

from pullback.backends.runtime import strides
from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch import func
from pullback.compiler.frontends.torch.capture_checks import CaptureChecks
from pullback.compiler.frontends.torch.func import name_of
from pullback.compiler.frontends.torch.locations import place_of
from pullback.compiler.frontends.torch.tracing import tracer_lock
from pullback.ir.errors import UnsupportedError

WRITE_TO_SHARED_MEMORY = "an in-place write to a tensor that overlaps another in memory"


@dataclass(frozen=True)
class Recording:
    module: GraphModule
    """Takes the leaves of the span's inputs. Each node's `step` names the node of Dynamo's."""
    refusals: Refusals
    needs_grad: tuple[bool, ...]
    grad_mode_before: bool
    grad_mode_after: bool

    @property
    def inputs(self) -> list[Any]:
        """As fake tensors and symbolic numbers."""
        return [node.meta.get("val") for node in self.module.graph.find_nodes(op="placeholder")]


def leaves_of(nest: Any) -> list[Any]:
    """Unlike torch's pytrees, this looks into a `torch.Size` and a slice."""
    leaves: list[Any] = []
    map_aggregate(nest, leaves.append)
    return leaves


def tensors_in(nest: Any) -> list[torch.Tensor]:
    return [x for x in leaves_of(nest) if isinstance(x, torch.Tensor)]


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def summary_of(error: Exception) -> str:
    text = str(error).strip().removeprefix("cannot compile ")
    return re.split("\n|, in ", text)[0] or type(error).__name__


class _Inliner(Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(target, "__name__", "")
        if name == "tag_activation_checkpoint":
            return checkpoint(lambda: _Inliner(args[0]).run(*args[1:]), use_reentrant=False)
        return super().call_function(target, args, kwargs)


class FakeRun(_Inliner):
    """Every node must be either run or recorded, in order, so that each mode ends as it began."""

    def __init__(self, module: GraphModule, example_inputs: Sequence[Any]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._mode = detect_fake_mode(example_inputs) or FakeTensorMode(shape_env=ShapeEnv())
        self.args_iter = iter([self._fake(x) for x in example_inputs])
        for node in module.graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self.env[node] = self._fake(super().run_node(node))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        shapes = self._mode.shape_env or ShapeEnv()
        with (
            tracer_lock() as self._signals,
            torch.set_grad_enabled(torch.is_grad_enabled()),
            self._mode,
            shapes.ignore_fresh_unbacked_symbols(),
            enable_python_dispatcher(),
            preserve_node_meta(),
        ):
            yield

    def follow(self, node: Node) -> None:
        """Find the value of a node that runs in torch."""
        name = name_of(node)
        if node in self.env:
            return
        if name == "_enter_inference_mode":
            # As Dynamo does, since the fake tensors must keep their versions.
            self.env[node] = torch.is_grad_enabled()
            torch.set_grad_enabled(not all(node.args))
        elif name == "_exit_inference_mode":
            torch.set_grad_enabled(self.env[node.all_input_nodes[0]])
        elif name == "register_hook":
            self.env[node] = self.env[node.all_input_nodes[0]]
        elif name not in func.CALLS and not isinstance(node.target, HigherOrderOperator):
            with contextlib.suppress(Exception):
                self.env[node] = self.run_node(node)
        if node not in self.env:
            self.env[node] = map_aggregate(example_of(node), _like)

    def record(
        self, nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node]
    ) -> Recording | Refusals:
        """The refusals alone, if torch cannot record the span."""
        refusals, pending, transforms = Refusals(), deque(nodes), func.Transforms()
        fakes = leaves_of([self.env[x] for x in inputs])
        needs_grad = tuple(getattr(x, "requires_grad", False) for x in fakes)
        grad_modes = [torch.is_grad_enabled()]
        overlaps = _Overlaps(tensors_in(fakes))
        versions = [(x, x._version) for x in tensors_in(fakes)]

        def forward(*_: Any) -> Any:
            with CaptureChecks(self.module, refusals, self._signals) as checks:
                while pending:
                    node = pending[0]
                    refusals.step = node.name
                    if transforms.takes(node):
                        args, kwargs = self.fetch_args_kwargs_from_env(node)
                        self.env[node] = transforms.call(node, args, kwargs)
                    else:
                        self.env[node] = self.run_node(node)
                    _mark_new_nodes(node, refusals)
                    if overlaps.were_written():
                        refusals.add(WRITE_TO_SHARED_MEMORY, place_of(node))
                    pending.popleft()
                refusals.step, results = None, [self.env[y] for y in outputs]
                written = [x for x, version in versions if x._version != version]
                checks.backward.finish([*tensors_in(results), *written])
            grad_modes.append(torch.is_grad_enabled())
            return results

        try:
            aten = make_fx(forward, pre_dispatch=True)(*fakes)
        except Exception as error:
            cause = "" if isinstance(error, UnsupportedError) else "torch cannot trace this; "
            refusals.add(cause + summary_of(error), place_of((pending or nodes)[0]))
            for node in pending:
                self.follow(node)
            return refusals
        torch.set_grad_enabled(grad_modes[1])
        return Recording(aten, refusals, needs_grad, *grad_modes)

    def _fake(self, x: Any) -> Any:
        """With the same symbolic sizes as Dynamo gave it."""
        mode = self._mode
        if not isinstance(x, torch.Tensor) or (isinstance(x, FakeTensor) and x.fake_mode is mode):
            return x
        tracing = TracingContext.try_get()
        if tracing is None or x not in tracing.tensor_to_context:
            return mode.from_tensor(x, static_shapes=True)
        sizes = tracing.tensor_to_context[x]
        return mode.from_tensor(x, symbolic_context=sizes, source=sizes.tensor_source, trace=False)


class _Overlaps:
    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        homes: dict[Any, list[torch.Tensor]] = {}
        for x in dict.fromkeys(inputs):
            if x.layout == torch.strided:  # The recording refuses any other.
                homes.setdefault(x.untyped_storage(), []).append(x)
        self._groups = [group for group in homes.values() if group[1:] or group[0]._is_view()]
        self._versions = {x: x._version for group in self._groups for x in group}

    def were_written(self) -> bool:
        """Since the last time that this was asked."""
        old, self._versions = self._versions, {x: x._version for x in self._versions}
        for group in self._groups:
            written = [x for x in group if x._version != old[x]]
            if any(strides.may_repeat(x.shape, x.stride()) for x in written):
                return True
            if written and compute_overlapping_tensors(group, symbolic=True):
                return True
        return False


def _mark_new_nodes(step: Node, refusals: Refusals) -> None:
    for node in reversed(get_proxy_mode().tracer.graph.nodes):  # type: ignore[union-attr]
        if "step" in node.meta:
            break
        node.meta["step"] = step.name
        is_reshaped = isinstance(node.target, OpOverload) and _is_inplace_view(node.target)
        if is_reshaped and _written_by(node).op == "placeholder":
            what = f"{name_of(step)}, which changes a tensor's shape or strides in place"
            refusals.add(what, place_of(step))


def _is_inplace_view(op: OpOverload) -> bool:
    return torch.Tag.inplace_view in op.tags


def _written_by(node: Any) -> Any:
    """An in-place operator's result is its first argument."""
    while isinstance(node.target, OpOverload) and node.target._name.partition(".")[0][-1] == "_":
        node = node.all_input_nodes[0]
    return node


def _like(example: Any) -> Any:
    """Dynamo's examples belong to another fake mode, and some to a level of torch.func."""
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        return example
    x = torch.empty_strided(
        example.shape, example.stride(), dtype=example.dtype, device=example.device
    )
    if example.requires_grad:
        with torch.enable_grad():
            x.add_(x.new_zeros(()).requires_grad_())
    return x
