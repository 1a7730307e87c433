"""torch.autocast, whose casts torch's tracer does not see, since it records above them.

    linear(x, w)   ->   linear(x.to(bfloat16), w.to(bfloat16))

So autocast's own kernels are run first, and the tracer records what they do. The lists of operators
are thus torch's, for each device and with those of other libraries, and a recording needs no mode.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from pullback.compiler.frontends.torch.halves import PRODUCTS
from pullback.compiler.frontends.torch.rules import RULES
from pullback.compiler.frontends.torch.rules.complex import COMPLEX_RULES

State: TypeAlias = tuple[tuple[bool, torch.dtype], ...]
"""For each kind of device: whether it is on, and the dtype that a block takes unless told."""

SWITCHES = torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast

_KEYS: dict[str, Any] = {"cpu": DispatchKey.AutocastCPU, "cuda": DispatchKey.AutocastCUDA}
_is_enabled, _dtype = torch.is_autocast_enabled, torch.get_autocast_dtype


def present() -> State:
    return (_is_enabled("cpu"), _dtype("cpu")), (_is_enabled("cuda"), _dtype("cuda"))


def is_on() -> bool:
    return _is_enabled("cpu") or _is_enabled("cuda")


@contextlib.contextmanager
def restored(state: State) -> Iterator[None]:
    def set_to(state: State) -> None:
        for device, (is_enabled, dtype) in zip(_KEYS, state, strict=True):
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)

    outer = present()
    try:
        set_to(state)
        yield
    finally:
        set_to(outer)


def erase_switches(graph: torch.fx.Graph) -> None:
    for switch in reversed(SWITCHES):
        for node in graph.find_nodes(op="call_function", target=switch):
            graph.erase_node(node)


class Casts:
    """A table of decompositions for the tracer."""

    def __contains__(self, op: OpOverload) -> bool:
        return is_on()

    def __getitem__(self, op: OpOverload) -> Any:
        return functools.partial(_with_casts, op)


def _with_casts(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    tensors = filter(torch.is_tensor, pytree.tree_leaves((args, kwargs)))
    devices = {x.device.type for x in tensors if x.is_floating_point()}
    keys = [key for device, key in _KEYS.items() if device in devices and _is_enabled(device)]
    for key in filter(op.has_kernel_for_dispatch_key, keys):
        # The cache would hand the tracer casts from before it began, and keep its fake ones.
        caches = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            return op._op_dk(key, *args, **kwargs)
        finally:
            torch.set_autocast_cache_enabled(caches)
    if op._overloadname == "vec" and any(
        map(op.overloadpacket.default.has_kernel_for_dispatch_key, keys)
    ):
        # Resizing reaches that kernel, which widens, only if the tensors are real.
        x, *rest = args
        return op(x.float(), *rest, **kwargs) if x.itemsize == 2 else NotImplemented
    return op.decompose(*args, **kwargs) if keys and _may_hide_casts(op) else NotImplemented


@functools.cache
def _may_hide_casts(op: OpOverload) -> bool:
    """As `einsum` does. Any other with a rule computes in float32, and only its result shows."""
    results = op._schema.returns
    is_arithmetic = all("Tensor" in str(y.type) and y.alias_info is None for y in results)
    has_rule = op._name in RULES or op._name in COMPLEX_RULES
    return is_arithmetic and op._can_decompose() and (op._name in PRODUCTS or not has_rule)
