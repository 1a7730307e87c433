"""Where Dynamo's graph is cut into spans that are compiled and nodes that run in torch.

    linear, relu, lgamma, linear   ->   [linear, relu], lgamma, [linear]

The order of the nodes stays, and what runs in torch is the model's own call on real tensors. So
writes, views, modes and hooks mean across a cut what they mean in eager torch.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Collection, Iterator, Sequence

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from pullback.compiler.frontends.refusals import Refusals
from pullback.compiler.frontends.torch import func
from pullback.compiler.frontends.torch.func import name_of
from pullback.compiler.frontends.torch.locations import place_of
from pullback.compiler.frontends.torch.metadata import TORCH_DTYPES
from pullback.torch.spans import example_of, leaves_of, tensors_in

_HOOKS = {"register_hook": "a backward hook on a tensor", "retain_grad": "retain_grad"}
_SWITCH = torch._C._set_grad_enabled
_AUTOGRAD = {"grad", "backward", "requires_grad_"}


class Cuts:
    """Starts from what Dynamo's examples show, and learns the rest from the refusals of spans."""

    def __init__(self, module: GraphModule, takes_sizes_from_data: bool) -> None:
        self.refusals = Refusals()
        """Why nodes run in torch. Those that compute nothing are not listed."""
        self.prologue = _prologue(module)
        """The nodes that only fetch the inputs, and so can run first."""
        *nodes, self.output = module.graph.nodes
        self._nodes = [node for node in nodes if node not in self.prologue]
        self._blocks = _blocks(self._nodes)
        self._in_torch: set[Node] = set()
        self._ends: set[Node] = set()
        """The nodes after which a span must end."""
        for node in self._nodes:
            self._inspect(node, takes_sizes_from_data)
        if "grad" not in map(name_of, self._nodes):  # Else it may mark a variable for that.
            self._in_torch.update(x for x in self._nodes if name_of(x) == "requires_grad_")
        if "backward" not in map(name_of, self._nodes):  # Else it leaves nothing to differentiate.
            self._ends.update(_results_that_lead_on(self._nodes, self.output))

    def spans(self) -> Iterator[tuple[list[Node], bool]]:
        """All nodes after the prologue, and whether they run in torch."""
        in_torch, ends = set(self._in_torch), set(self._ends)
        if in_torch or not ends.isdisjoint(self._nodes[:-1]):
            # These reach beyond a span. A backward pass still runs through the compiled regions.
            for node in self._nodes:
                if name_of(node) in _AUTOGRAD:
                    ends.update(node.all_input_nodes)
                    in_torch.add(node)
            in_torch.update(b[0] for b in self._blocks if len(b) == 1 and _sets_a_mode(b[0]))
        span: list[Node] = []
        for block in self._blocks:
            if in_torch.isdisjoint(block):
                span += block
            if span and not (in_torch.isdisjoint(block) and ends.isdisjoint(block)):
                yield span, False
                span = []
            if not in_torch.isdisjoint(block):
                yield block, True
        if span:
            yield span, False

    def learn(self, span: Sequence[Node], refusals: Refusals) -> None:
        """A refusal that names no step takes the whole span, unless another may explain it."""
        steps = {step for _, _, step in refusals.found} - {None}
        refused = [node for node in span if node.name in steps] or span
        # A write under no_grad, as to a weight, is an ordinary one in a span of its own.
        switches = {x for node in refused if _writes(node) for x in _switches_around(node, span)}
        if steps and not switches <= self._ends:
            self._ends |= switches
            return
        self._in_torch.update(refused)
        self.refusals.found |= {key: None for key in refusals.found if key[2] or not steps}

    def _inspect(self, node: Node, takes_sizes_from_data: bool) -> None:
        name, results = name_of(node), tensors_in(example_of(node))
        operands = tensors_in([example_of(x) for x in node.all_input_nodes])
        if kinds := [kind for x in (*operands, *results) if (kind := _foreign_kind(x))]:
            is_number = not results and example_of(node) is not None
            is_idle = is_number or (node.target is operator.getitem and _is_part(node))
            self._send(node, None if is_idle else f"operators on {kinds[0]}")
        elif name in _HOOKS:
            self._ends.add(node.all_input_nodes[0])  # The hook is to see all of the gradient.
            self._send(node, _HOOKS[name])
        elif node.meta.get("unbacked_bindings") and not takes_sizes_from_data:
            self._send(node, f"{name}, whose size or value depends on data")
        elif name in ("_enter_inference_mode", "_exit_inference_mode", "_get_data_attr"):
            self._send(node, None)
        elif self.output in node.users and any(map(is_functorch_wrapped_tensor, results)):
            self._send(node, "a tensor that leaves a transform of torch.func")

    def _send(self, node: Node, reason: str | None) -> None:
        self._in_torch.add(node)
        if reason:
            self.refusals.add(reason, place_of(node))


def _prologue(module: GraphModule) -> dict[Node, None]:
    """Dynamo passes a float that may change as a tensor, and a list as its numbers one by one."""
    early: dict[Node, None] = {}
    is_data_fixed = "set_" not in map(name_of, module.graph.nodes)
    for node in module.graph.nodes:
        value, sources = example_of(node), node.all_input_nodes
        is_known = isinstance(value, torch.SymInt | torch.SymFloat) and value.node.hint is not None
        is_list = node.target is torch._refs.tensor and not tensors_in(
            list(map(example_of, sources))
        )
        is_fetched = is_list or (is_known and (name_of(node) == "item" or _is_arithmetic(node)))
        is_fetched |= is_data_fixed and name_of(node) == "_get_data_attr"
        if node.op in ("placeholder", "get_attr") or (is_fetched and early.keys() >= {*sources}):
            early[node] = None
    return early


def _results_that_lead_on(nodes: Sequence[Node], output: Node) -> Iterator[Node]:
    """The nodes that finish a result from which others are computed.

    A hook on that result, or a gradient by it, is to see what reaches it from those.
    """

    def needing_grad(some: Sequence[Node]) -> list[torch.Tensor]:
        return [x for x in tensors_in(list(map(example_of, some))) if x.requires_grad]

    # By their tensors, since a write or an idle cast gives one tensor several nodes.
    results, latest = set(map(id, needing_grad(output.all_input_nodes))), dict[int, Node]()
    for node in nodes:
        made, operands = needing_grad([node]), needing_grad(node.all_input_nodes)
        read = set(map(id, operands))
        if not read.issuperset(map(id, made)):
            yield from (latest[x] for x in read & results & latest.keys())
        written = operands[:1] if _writes(node) else [x for x in made if id(x) in read]
        bases = [x._base for x in written if x._base is not None]
        latest |= dict.fromkeys(map(id, [*made, *written, *bases]), node)


def _is_arithmetic(node: Node) -> bool:
    return not tensors_in([example_of(x) for x in node.all_input_nodes])


def _blocks(nodes: Sequence[Node]) -> list[list[Node]]:
    """The nodes in groups that no cut may part: a transform of torch.func is one."""
    position = {node: i for i, node in enumerate(nodes)}
    blocks: list[list[Node]] = []
    depth, reach = 0, -1
    for i, node in enumerate(nodes):
        if depth == 0 and i > reach:
            blocks.append([])
        blocks[-1].append(node)
        depth += (name_of(node) in func.OPENING) - (name_of(node) in func.CLOSING)
        # A transform forbids saved-tensor hooks meanwhile. Torch must see both switches or neither.
        if name_of(node) == "_saved_tensors_hooks_disable":
            ends = (x for x in nodes[i:] if name_of(x) == "_saved_tensors_hooks_enable")
            reach = max(reach, position[next(ends, node)])
        # The function that vjp returns uses tensors of a level that is closed.
        if any(map(is_functorch_wrapped_tensor, tensors_in(example_of(node)))):
            reach = max([reach, *(position.get(user, len(nodes)) for user in node.users)])
    return blocks


def _foreign_kind(x: torch.Tensor) -> str | None:
    """What keeps a kernel from reading the tensor."""
    if x.dtype.to_real() not in TORCH_DTYPES.values():
        return f"tensors of {x.dtype}"
    if x.is_nested or x.layout != torch.strided:
        return "nested tensors" if x.is_nested else f"tensors in the layout {x.layout}"
    if is_traceable_wrapper_subclass(x) and not isinstance(x, FakeTensor):
        return f"tensors of the class {type(x).__name__}"
    return "tensors on the device meta" if x.device.type == "meta" else None


def _writes(node: Node) -> bool:
    return bool(re.fullmatch(r".*[^_]_|setitem|i(add|sub|mul|truediv)", name_of(node)))


def _switches_around(node: Node, span: Sequence[Node]) -> list[Node]:
    """The nearest changes of the grad mode."""
    at = span.index(node)
    sides = ([x for x in side if x.target is _SWITCH] for side in (span[at::-1], span[at:]))
    return [x for side in sides for x in side[:1]]


def _is_part(node: Node) -> bool:
    """Of a tuple of results."""
    return not torch.is_tensor(example_of(node.all_input_nodes[0]))


def _sets_a_mode(node: Node) -> bool:
    """Or asserts something of numbers. The grad mode does not count: a region follows it."""
    is_effect = all(x is None for x in leaves_of(example_of(node))) and _is_arithmetic(node)
    return is_effect and node.target is not _SWITCH


def crossing(span: Collection[Node]) -> tuple[list[Node], list[Node]]:
    """The span's inputs and outputs."""
    inside = set(span)
    sources = (x for node in span for x in node.all_input_nodes)
    inputs = [x for x in dict.fromkeys(sources) if x not in inside]
    return inputs, [node for node in span if not inside.issuperset(node.users)]
