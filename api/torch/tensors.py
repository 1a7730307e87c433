"""The call path's adapter for torch tensors. Nothing here knows about autograd."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]

from pullback.backends.runtime import strides
from pullback.backends.runtime.calls import Call, Callee, View
from pullback.backends.runtime.interface import Port, Role
from pullback.compiler.frontends.torch.metadata import TORCH_DTYPES, dtype_of, tensor_of
from pullback.compiler.jit.dispatcher import Dispatcher, Layouts
from pullback.ir import Array, Layout, TensorType
from pullback.ir.calls import out_of_memory
from pullback.ir.errors import ArgumentError, OutOfMemoryError
from pullback.torch import tf32

_CPU = torch.device("cpu")
_describe = operator.attrgetter("shape", "dtype", "device", "layout", "requires_grad", "is_leaf")
_strides = torch.Tensor.stride
_is_negated, _is_conjugated = torch.Tensor.is_neg, torch.Tensor.is_conj
address_of = torch.Tensor.data_ptr

Metadata: TypeAlias = tuple[Any, ...]


class Likeness:
    """Tells quickly whether other tensors have the metadata of these."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._metadata, self._count = metadata_of(tensors), -1
        if self._metadata is not None:
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._check, self._count = guards.check, len(tensors)

    def holds(self, tensors: Sequence[Any]) -> bool:
        """Never for anything but tensors with strides."""
        if len(tensors) != self._count:
            return False
        # torch's check in C++ also fails if a tensor is there twice, or a mode has changed.
        return self._check(*tensors) or metadata_of(tensors) == self._metadata


class TensorCall(Call):
    """For tensors with the metadata of `examples`. The results are new tensors on `device`."""

    def __init__(
        self, callee: Callee, examples: Sequence[torch.Tensor], device: torch.device, held: int = 0
    ) -> None:
        super().__init__(callee, views_of(examples, [x.name for x in callee.inputs]), held)
        self.takes = Likeness(examples).holds
        self.tf32: tf32.Switches | None = None
        self._allocators = [_allocator(shape, port, device) for shape, port in self.results]
        self._units = [
            x.itemsize if is_dense and not x.is_neg() else 0
            for x, is_dense in zip(examples, self.is_dense, strict=True)
        ]
        """What each argument's address must be a multiple of, or 0 if it is always copied."""
        self._lengths = [x.nbytes for x in examples]
        self._updated = [i for i, port in enumerate(self.arguments) if port.role is Role.STATE]

    def __call__(
        self, inputs: Sequence[torch.Tensor], held: Sequence[int] = (), written: Sequence[int] = ()
    ) -> list[torch.Tensor]:
        """An input is copied if the call would overwrite it: `written` is as `meets` takes it."""
        # With cold caches, plain loops beat chains of iterators.
        addresses, copies, results = [], {}, []
        try:
            for i, x in enumerate(inputs):
                address, unit = x.data_ptr(), self._units[i]
                is_usable = unit and (address or not self._lengths[i]) and not address % unit
                if not is_usable or (written and meets(written, address, self._lengths[i])):
                    copies[i] = dense_copy(x, self.arguments[i].layout)
                    address = copies[i].data_ptr()
                addresses.append(address)
            addresses += held
            for allocate in self._allocators:
                results.append(y := allocate())
                addresses.append(y.data_ptr())
            self.callee.launch(addresses, self.bound)
        except (RuntimeError, OutOfMemoryError) as error:
            raise_if_out_of_memory(error)
            raise
        for i in self._updated:
            if i not in copies:
                # Autograd must notice that a tensor it saved has changed.
                torch._C._increment_version((inputs[i],))
            else:
                inputs[i].detach().copy_(copies[i])
        return results


def call_for(
    dispatcher: Dispatcher, inputs: Sequence[torch.Tensor], layouts: Layouts
) -> TensorCall:
    """The call that returns each result in its given layout. It compiles if need be."""
    call: TensorCall | None = dispatcher.calls.get(layouts)  # the latest
    if call is None or not call.takes(inputs) or not tf32.holds(call.tf32):
        call = dispatcher.calls.get(key := (metadata_of(inputs), layouts))
        if call is None or not tf32.holds(call.tf32):
            views = views_of(inputs, dispatcher.labels)
            device = device_of(zip(dispatcher.labels, inputs, strict=False))
            switches = tf32.for_target(dispatcher.target or device.type, dispatcher.options)
            callee = _under(switches, dispatcher).prepare(views, layouts, device.type)
            call = dispatcher.calls.remember(key, TensorCall(callee, inputs, device))
            call.tf32 = switches
        dispatcher.calls[layouts] = call
    dispatcher.latest = call.callee
    return call


def _under(switches: tf32.Switches | None, dispatcher: Dispatcher) -> Dispatcher:
    if (options := tf32.applied(switches, dispatcher.options)) == dispatcher.options:
        return dispatcher
    if (twin := dispatcher.calls.get(options)) is None:
        graph, target, typical = dispatcher.graph, dispatcher.target, dispatcher.typical
        twin = Dispatcher(graph, target, options, typical, updates=dispatcher.updates)
        twin.earlier = dispatcher.earlier
        dispatcher.calls.remember(options, twin)
    return twin


def metadata_of(tensors: Sequence[Any]) -> Metadata | None:
    """All about the tensors but where they lie. None unless each is a tensor with strides."""
    try:
        signs = *map(_is_negated, tensors), *map(_is_conjugated, tensors)
        return *map(_describe, tensors), *map(_strides, tensors), *signs
    except (AttributeError, TypeError, RuntimeError):
        return None


def meets(edges: Sequence[int], start: int, length: int) -> bool:
    """Whether those bytes touch any of the ranges whose ends `edges` lists, ascending."""
    passed = bisect.bisect_right(edges, start)
    return passed % 2 == 1 or (passed < len(edges) and edges[passed] < start + length)


def views_of(tensors: Sequence[torch.Tensor], labels: Sequence[str]) -> list[View]:
    dtypes = list(map(dtype_of, tensors, labels))  # This refuses those that have no strides.
    return [(x.shape, x.stride(), dtype) for x, dtype in zip(tensors, dtypes, strict=True)]


def type_of(tensor: torch.Tensor, label: str) -> TensorType:
    dtype = dtype_of(tensor, label)
    return TensorType(tuple(tensor.shape), dtype)


def device_of(labelled: Iterable[tuple[str, torch.Tensor]]) -> torch.device:
    """The device that the tensors share. As in torch, a scalar on the CPU goes with any."""
    labels = {x.device: label for label, x in labelled if x.ndim or not x.is_cpu}
    if len(labels) > 1:
        listed = " and ".join(f"{label} on {device}" for device, label in labels.items())
        raise ArgumentError(f"expected all tensors on one device, got {listed}")
    return next(iter(labels), _CPU)


def accelerator_of(labelled: Iterable[tuple[str, torch.Tensor]]) -> torch.device:
    """Where a traced model runs. Tensors on the CPU go with any device, since it may move them."""
    return device_of((label, x) for label, x in labelled if not x.is_cpu)


def from_array(x: Array | torch.Tensor) -> torch.Tensor:
    """An array is copied, since torch has neither negative strides nor read-only tensors."""
    return x if isinstance(x, torch.Tensor) else tensor_of(np.array(x, order="C"))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the values are in memory as they read. Lazy zeros have no memory at all."""
    if (address := tensor.data_ptr()) == 0:
        return not tensor.numel()
    return address % tensor.itemsize == 0 and not (tensor.is_neg() or tensor.is_conj())


def dense_copy(x: torch.Tensor, layout: Layout) -> torch.Tensor:
    return torch.empty_permuted(x.shape, layout, dtype=x.dtype, device=x.device).copy_(x.detach())


def footprint(tensor: torch.Tensor) -> Array:
    """For `np.shares_memory`: an array at the same addresses, which may be a device's."""
    if not tensor.data_ptr():
        return np.empty(0)
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class _OutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Whether torch's allocation or ours is the first to fail is chance, so this is both errors."""


def raise_if_out_of_memory(error: BaseException) -> None:
    # On the CPU, torch has no class for it.
    is_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    if is_host or isinstance(error, OutOfMemoryError | torch.OutOfMemoryError):
        both = _OutOfMemoryError(*out_of_memory(error).args)
        vars(both).update(vars(error))  # its notes
        raise both from error


def _allocator(
    shape: Sequence[int], port: Port, device: torch.device
) -> Callable[[], torch.Tensor]:
    steps, dtype = strides.dense_strides(shape, port.layout), TORCH_DTYPES[port.type.dtype]
    if device == _CPU:
        # What Inductor's own code calls. It skips the dispatcher, which takes five times as long.
        return partial(_empty_strided_cpu, shape, steps, dtype)
    return partial(torch.empty_strided, shape, steps, dtype=dtype, device=device)
