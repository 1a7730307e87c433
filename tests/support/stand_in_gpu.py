"""Tensors on `cuda` for a machine that has no GPU.

They are ordinary tensors, whose memory is really the host's. torch's CUDA kernels are replaced by
its CPU kernels, and all above them is as on a GPU: devices must agree, operators take their CUDA
paths, and a trace sees fake tensors on `cuda`. Unlike fake tensors they hold values, so a whole
step can run on them. Only autograd's engine cannot, since it asks the real driver for its streams.
"""

import contextlib
import ctypes
import functools
import warnings
from unittest import mock

import torch
from torch.utils import _pytree as pytree

# In DLPack's DLTensor, the device's type follows the pointer to the data.
_DEVICE_TYPE_OFFSET, _DEVICE_TYPES = 8, {"cpu": 1, "cuda": 2}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_WITHOUT_DATA = ("is_set_to", "set_", "_unsafe_view")
_CROSS_DEVICES = ("copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_")


def relabelled(x, device_type):
    """The same memory, said to be on another device."""
    if x.device.type == device_type:
        return x
    whole = x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
    capsule = torch.utils.dlpack.to_dlpack(whole)
    field = _capsule_pointer(capsule, b"dltensor") + _DEVICE_TYPE_OFFSET
    ctypes.c_int.from_address(field).value = _DEVICE_TYPES[device_type]
    moved = torch._C._from_dlpack(capsule).as_strided(x.shape, x.stride(), x.storage_offset())
    return moved.detach()


def _on_the_host(op, allocated, *args, **kwargs):
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    if op._opname not in _CROSS_DEVICES and any(x.is_cpu and x.ndim for x in tensors):
        raise RuntimeError(f"{op}: Expected all tensors to be on the same device")
    twins = {id(x): relabelled(x, "cpu") for x in tensors}
    originals = {id(twins[id(x)]): x for x in tensors}
    home = torch.device(kwargs.get("device") or "cuda").type
    if "device" in kwargs:
        kwargs["device"] = torch.device("cpu")
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: twins[id(x)], (args, kwargs))

    def back(y):
        if id(y) in originals:
            return originals[id(y)]
        if home == "cuda":
            allocated(y.untyped_storage())
        return relabelled(y, home)

    return pytree.tree_map_only(torch.Tensor, back, op(*args, **kwargs))


@functools.cache
def _operators():
    """Those that touch memory. Views work as they are."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    keys = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    found = []
    for name in sorted({name for key in keys for name in registered(key)}):
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        if namespace == "aten" and packet not in _WITHOUT_DATA:
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            if not op.is_view and torch.Tag.inplace_view not in op.tags:
                found.append(op)
    return found


@contextlib.contextmanager
def stand_in_gpu(allocated=lambda storage: None):
    """`allocated` hears of the memory of each new tensor."""
    if torch.cuda.is_available():
        torch.cuda.init()  # torch would not try again after the stand-in's start
    torch._C._ensureCUDADeviceGuardSet()
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name in ("_lazy_init", "_exchange_device", "_maybe_exchange_device"):
            stack.enter_context(mock.patch.object(torch.cuda, name, lambda *_: 0))
        stack.enter_context(mock.patch.object(torch, "_use_cudnn_rnn_flatten_weight", bool))
        with warnings.catch_warnings(action="ignore"):
            for op in _operators():
                kernel = functools.partial(_on_the_host, op, allocated)
                library.impl(op, kernel, "CUDA", allow_override=True)
        yield
