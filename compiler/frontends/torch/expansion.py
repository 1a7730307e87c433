"""The composition of simpler operators by which torch defines one of its own.

torch picks it by the device: on a GPU `lstm_cell` is one fused kernel, and on a CPU `lstm` goes to
oneDNN. All mean the same, so the plain one is taken for every device.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.torch.tracing import tracer_lock, without_vendor_kernels
from pullback.ir.errors import UnsupportedError

_CPU = torch.device("cpu")


def expand(
    op: OpOverload, node: Node, known: dict[str, GraphModule], autocast: torch.dtype | None
) -> GraphModule:
    """The composition that defines `op`, as a function of the node's input nodes.

    `known` holds the earlier ones of this trace, so that a repeated block is expanded once.
    `autocast` is the dtype of the block around it, in a saved program.
    """

    def describe(source: Node) -> tuple[Any, ...]:
        x, position = source.meta["val"], node.all_input_nodes.index(source)
        if not isinstance(x, torch.Tensor):
            return position, x
        # A composition may read the elements of a constant.
        identity = None if getattr(x, "constant", None) is None else id(x)
        return position, x.shape, x.stride(), x.dtype, x.is_conj(), x.device, identity

    # A graph is translated again for each size at which it is compared with another.
    if "expansion" not in node.meta:
        key = repr((op, autocast, map_arg((node.args, node.kwargs), describe)))
        if key not in known:
            known[key] = _traced(op, node, autocast)
        node.meta["expansion"] = known[key]
    expansion: GraphModule = node.meta["expansion"]
    return expansion


def _traced(op: OpOverload, node: Node, autocast: torch.dtype | None) -> GraphModule:
    sources = node.all_input_nodes
    fakes = [source.meta["val"] for source in sources]
    results = pytree.tree_leaves(node.meta.get("val"))
    mode = detect_fake_mode(results)
    if mode is None:
        raise UnsupportedError("whose value depends on data")
    # A move between devices must stay one: it copies, where `to` would return its input.
    is_on_one_device = len({x.device for x in (*fakes, *results) if torch.is_tensor(x)}) == 1

    def composition(*values: Any) -> Any:
        given = dict(zip(sources, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        if is_on_one_device:
            args, kwargs = pytree.tree_map_only(torch.device, lambda _: _CPU, (args, kwargs))
        return op(*args, **kwargs)

    def argument(x: Any) -> Any:
        """A new object, since an in-place operator's result is the same one as its input."""
        if not isinstance(x, torch.Tensor):
            return x
        if is_on_one_device and not x.is_cpu:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=_CPU)
        return x.detach()

    with (
        tracer_lock(),
        without_vendor_kernels(),
        mode,
        torch.no_grad(),
        _use_lazy_graph_module(True),
    ):
        try:
            casts = torch.autocast("cpu", autocast, autocast is not None, cache_enabled=False)
            with enable_python_dispatcher(), torch._C._DisableAutocast(), casts:
                expansion: GraphModule = make_fx(composition)(*map(argument, fakes))
        except RuntimeError as error:
            raise UnsupportedError from error
    if any(inner.target is op for inner in expansion.graph.nodes):
        raise UnsupportedError
    return expansion
