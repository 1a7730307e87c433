"""Finding OpenCL's devices, and describing one to the GPU schedules."""

from __future__ import annotations

import pyopencl as cl

from pullback import UnsupportedError
from pullback.backends.gpu import Gpu

# The plan fuses multiply-adds itself, so that a value has the same bits wherever it is recomputed.
_PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#define float32_from_bits as_float
#define float64_from_bits as_double
#define atomic_add_int32 atomic_add
#define atomic_maximum_int32 atomic_max
"""

# OpenCL has no atomics for floats. A sum is stored only if nobody has changed the old value.
_ATOMIC_ADD = """\
void atomic_add_{dtype}(volatile __global {real}* at, {real} value) {{
  {bits} expected, found = as_{bits}(*at);
  do {{
    expected = found;
    {bits} sum = as_{bits}(as_{real}(expected) + value);
    found = {exchange}((volatile __global {bits}*)at, expected, sum);
  }} while (found != expected);
}}
"""
_WIDE_ATOMICS = "cl_khr_int64_base_atomics"


def devices() -> list[cl.Device]:
    try:
        found = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        found = []
    if not found:
        raise UnsupportedError(
            "opencl: expected a device, got none; Debian's pocl-opencl-icd makes the CPU one"
        )
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def describe(device: cl.Device) -> Gpu:
    """Without shuffles, reductions use local memory. Without an atomic, a scatter runs in order."""
    prelude = _PRELUDE + _ATOMIC_ADD.format(
        dtype="float32", real="float", bits="int", exchange="atomic_cmpxchg"
    )
    atomics = ["atomic_add_int32", "atomic_maximum_int32", "atomic_add_float32"]
    if {"cl_khr_fp64", _WIDE_ATOMICS} <= set(device.extensions.split()):
        prelude += f"#pragma OPENCL EXTENSION {_WIDE_ATOMICS} : enable\n" + _ATOMIC_ADD.format(
            dtype="float64", real="double", bits="long", exchange="atom_cmpxchg"
        )
        atomics.append("atomic_add_float64")
    is_wide = device.type & cl.device_type.GPU and device.max_work_group_size >= 256
    return Gpu(
        target={"kind": "opencl"},
        prelude=prelude,
        processors=device.max_compute_units,
        threads=256 if is_wide else 64,
        shared_bytes=min(device.local_mem_size, 48 << 10),
        atomics=tuple(atomics),
    )
