"""The composition of simpler operators by which torch defines one of its own.

torch picks it by the device: on a GPU `lstm_cell` is one fused kernel, and on a CPU `lstm` goes to
oneDNN. All mean the same, so the plain one is taken for every device.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.torch.lock import tracers_turn
from pullback.ir.errors import UnsupportedError

_CPU = torch.device("cpu")
_decompositions: Any = torch._decomp.decompositions


def expand(op: OpOverload, node: Node) -> GraphModule:
    """The composition that defines `op`, as a function of the node's input nodes."""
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

    with tracers_turn(), without_vendor_kernels(), mode, torch.no_grad():
        try:
            with enable_python_dispatcher():
                expansion: GraphModule = make_fx(composition)(*map(argument, fakes))
        except RuntimeError as error:
            raise UnsupportedError from error
    if any(inner.target is op for inner in expansion.graph.nodes):
        raise UnsupportedError
    return expansion


def _gru_cell(input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None) -> Any:
    return _decompositions.gru_cell_data(input, hx, w_ih, b_ih, w_hh, b_hh)


def _lstm_cell(
    input: Any, hx: Any, w_ih: Any, w_hh: Any, b_ih: Any = None, b_hh: Any = None
) -> Any:
    gates = torch.nn.functional.linear(input, w_ih, b_ih)
    return _decompositions.lstm_cell(gates, hx[0], hx[1], w_hh, b_hh, None, chunk_dim=1)


CELLS: dict[object, Callable[..., Any]] = {torch.gru_cell: _gru_cell, torch.lstm_cell: _lstm_cell}
"""Expanded while tracing already, since fake tensors cannot pass a GPU's fused cells."""


@contextlib.contextmanager
def without_vendor_kernels() -> Iterator[None]:
    """cuDNN and oneDNN are off meanwhile. Their `flags` would also reset the user's precision."""
    before = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    try:
        torch._C._set_cudnn_enabled(False)
        torch._C._set_mkldnn_enabled(False)
        yield
    finally:
        torch._C._set_cudnn_enabled(before[0])
        torch._C._set_mkldnn_enabled(before[1])
