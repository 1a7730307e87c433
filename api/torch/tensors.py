"""Running routines on the memory of torch tensors. Nothing here knows about autograd."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

from pullback.backends.runtime import strides
from pullback.backends.runtime.interrupts import Uninterrupted
from pullback.compiler.jit.dispatcher import MOST_LAUNCHES, Launch, Layouts, Routine, View
from pullback.ir import Array, DType, Layout, types
from pullback.ir.calls import out_of_memory
from pullback.ir.errors import ArgumentError, DTypeError, OutOfMemoryError, UnsupportedError
from pullback.ir.stage import row_major
from pullback.torch.recycling import recycled

TORCH_DTYPES: dict[DType, torch.dtype] = {d: getattr(torch, d.name) for d in types.DTYPES}
_DTYPES: dict[torch.dtype, DType] = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_CPU = torch.device("cpu")
_WORTH_RECYCLING = 1 << 16
_describe = operator.attrgetter("shape", "dtype", "device", "layout", "requires_grad")
_shape, _is_on_cpu = operator.attrgetter("shape"), operator.attrgetter("is_cpu")
_strides, _is_negated = torch.Tensor.stride, torch.Tensor.is_neg
_itemsize = operator.attrgetter("itemsize")
address_of = torch.Tensor.data_ptr

Look: TypeAlias = tuple[Any, ...]


class _OutOfMemoryError(OutOfMemoryError, torch.OutOfMemoryError):
    """Whether torch's allocation or ours is the first to fail is chance, so this is both errors."""


def raise_if_out_of_memory(error: BaseException) -> None:
    # On the CPU, torch has no class for it.
    is_host = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    if is_host or isinstance(error, OutOfMemoryError | torch.OutOfMemoryError):
        both = _OutOfMemoryError(*out_of_memory(error).args)
        vars(both).update(vars(error))  # its notes
        raise both from error


def dtype_of(tensor: torch.Tensor, label: str) -> DType:
    """The element type. Raises for a tensor that no kernel can read."""
    if tensor.is_meta:
        raise UnsupportedError(f"{label}: expected a tensor with data, got one on meta")
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise UnsupportedError(f"{label}: expected a strided tensor, got a {kind} one")
    if tensor.dtype not in _DTYPES:
        expected = ", ".join(map(str, types.DTYPES))
        raise DTypeError(f"{label}: expected a dtype among {expected}; got {tensor.dtype}")
    return _DTYPES[tensor.dtype]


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


def look_of(tensors: Sequence[Any]) -> Look | None:
    """All about the tensors but where they lie. None unless each is a tensor with strides."""
    try:
        return *map(_describe, tensors), *map(_strides, tensors), *map(_is_negated, tensors)
    except (AttributeError, TypeError, RuntimeError):
        return None


def layout_of(tensor: torch.Tensor) -> Layout:
    # torch calls every empty tensor contiguous, whatever its strides.
    if tensor.is_contiguous() and tensor.numel():
        return row_major(tensor.ndim)
    return strides.layout_of(tensor.shape, tensor.stride())


def from_array(array: Array) -> torch.Tensor:
    """A copy, since torch has neither negative strides nor read-only tensors."""
    return torch.from_numpy(np.array(array, order="C"))


class Prepared(NamedTuple):
    """What follows from the look of a call's tensors."""

    launch: Launch
    allocators: Sequence[Callable[[], torch.Tensor]]
    are_laid_out: bool
    itemsizes: Sequence[int]


def prepare(routine: Routine, inputs: Sequence[torch.Tensor], layouts: Layouts) -> Prepared:
    look = look_of(inputs)
    known: Prepared | None = routine.prepared.get((look, layouts))
    if known is None:
        dtypes = list(map(dtype_of, inputs, routine.labels))
        views = tuple(zip(map(_shape, inputs), map(_strides, inputs), dtypes, strict=True))
        is_on_cpu = all(map(_is_on_cpu, inputs))
        device = _CPU if is_on_cpu else device_of(zip(routine.labels, inputs, strict=False))
        launch = routine.prepare(views, layouts, "cpu" if is_on_cpu else device.type)
        known = Prepared(
            launch,
            [
                allocator(view, device, is_kept=position >= len(launch.results) - routine.kept)
                for position, view in enumerate(launch.results)
            ],
            all(launch.is_dense) and not any(map(_is_negated, inputs)),
            list(map(_itemsize, dtypes)),
        )
        if len(routine.prepared) >= MOST_LAUNCHES:
            routine.prepared.clear()
        if look is not None:
            routine.prepared[look, layouts] = known
    routine.latest = known.launch
    return known


def allocator(
    view: View, device: torch.device, is_kept: bool = False
) -> Callable[[], torch.Tensor]:
    shape, steps, dtype = view
    if device == _CPU and is_kept and math.prod(shape) >= _WORTH_RECYCLING:
        return partial(recycled, view)
    if device == _CPU:
        # What Inductor's own code calls. It skips the dispatcher, which takes five times as long.
        return partial(_empty_strided_cpu, shape, steps, TORCH_DTYPES[dtype])
    return partial(torch.empty_strided, shape, steps, dtype=TORCH_DTYPES[dtype], device=device)


def run(routine: Routine, inputs: Sequence[torch.Tensor], layouts: Layouts) -> list[torch.Tensor]:
    """The routine's results as new tensors, each in its given layout. Updates are in place."""
    launch, allocators, are_laid_out, itemsizes = prepare(routine, inputs, layouts)
    try:
        results = list(map(operator.call, allocators))
        readable, addresses = inputs, list(map(address_of, inputs))
        if not (are_laid_out and all(addresses)) or any(map(operator.mod, addresses, itemsizes)):
            readable = _readable(launch, inputs)
            addresses = list(map(address_of, readable))
        launch.program.launch([*addresses, *map(address_of, results)], launch.bound)
    except (RuntimeError, OutOfMemoryError) as error:
        raise_if_out_of_memory(error)
        raise
    for position in routine.updates.values():
        _deliver(readable[position], inputs[position])
    return results


def run_into(
    routine: Routine, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]
) -> None:
    """Leave each output in a tensor of the caller's. An update's tensor is its input itself.

    The caller has checked the outputs' types, and that they overlap nothing else.
    """
    layouts = tuple(map(layout_of, outputs))
    device_of([*zip(routine.labels, inputs, strict=False), *(("out", x) for x in outputs)])
    launch = prepare(routine, inputs, layouts).launch
    readable = _readable(launch, inputs)
    written = []
    for position, (output, layout) in enumerate(zip(outputs, layouts, strict=True)):
        if position in routine.updates:
            written.append(readable[routine.updates[position]])
        elif strides.is_dense(output.shape, output.stride(), layout) and _is_plain(output):
            written.append(output)
        else:
            written.append(_empty_like(output, layout))
    results = [x for i, x in enumerate(written) if i not in routine.updates]
    with Uninterrupted():
        launch.program.launch(list(map(address_of, [*readable, *results])), launch.bound)
        for output, result in zip(outputs, written, strict=True):
            _deliver(result, output)


def _deliver(result: torch.Tensor, output: torch.Tensor) -> None:
    if result is output:
        # Autograd must notice that a tensor it saved has changed.
        torch._C._increment_version((output,))
    else:
        output.detach().copy_(result)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether the two tensors share any memory."""
    (a_start, a_stop), (b_start, b_stop) = _extent(a), _extent(b)
    return max(a_start, b_start) < min(a_stop, b_stop) and np.shares_memory(_raw(a), _raw(b))


def _readable(launch: Launch, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    layouts = launch.program.stage.input_layouts
    return [
        x if is_dense and _is_plain(x) else _empty_like(x, layout).copy_(x.detach())
        for x, is_dense, layout in zip(inputs, launch.is_dense, layouts, strict=True)
    ]


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether the values are in memory as they read. Lazy zeros have no memory at all."""
    address = tensor.data_ptr()
    return address != 0 and address % tensor.element_size() == 0 and not tensor.is_neg()


def _empty_like(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    steps = strides.dense_strides(tensor.shape, layout)
    try:
        return torch.empty_strided(tensor.shape, steps, dtype=tensor.dtype, device=tensor.device)
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    length = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return tensor.data_ptr(), tensor.data_ptr() + length


def _raw(tensor: torch.Tensor) -> Array:
    """An array at the same addresses. It must not be read, since they may be a device's."""
    size = tensor.element_size()
    interface = {
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * size for step in tensor.stride()),
        "typestr": f"|V{size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
