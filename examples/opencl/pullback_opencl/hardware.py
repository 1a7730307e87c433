"""Finding OpenCL's devices, and describing one to the GPU schedules."""

from __future__ import annotations

from typing import NamedTuple

import pyopencl as cl

from pullback import UnsupportedError
from pullback.backends.gpu import Gpu

# The plan fuses multiply-adds itself, so that a value has the same bits wherever it is recomputed.
_PRELUDE = """\
#pragma OPENCL FP_CONTRACT OFF
#define float32_from_bits as_float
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
FLOAT64, _WIDE_ATOMICS = "cl_khr_fp64", "cl_khr_int64_base_atomics"


class Needs(NamedTuple):
    """What the code for one device asks of another."""

    threads: int
    shared_bytes: int
    extensions: list[str]

    @classmethod
    def offered(cls, device: cl.Device, has_float64: bool) -> Needs:
        is_wide = device.type & cl.device_type.GPU and device.max_work_group_size >= 256
        present = device.extensions.split()
        wanted = [FLOAT64, _WIDE_ATOMICS] if has_float64 and FLOAT64 in present else []
        shared_bytes = min(device.local_mem_size, 48 << 10)
        return cls(256 if is_wide else 64, shared_bytes, [x for x in wanted if x in present])

    def are_met_by(self, device: cl.Device) -> bool:
        return (
            self.threads <= device.max_work_group_size
            and self.shared_bytes <= device.local_mem_size
            and set(self.extensions) <= set(device.extensions.split())
        )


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


def describe(device: cl.Device, needs: Needs) -> Gpu:
    """Without shuffles, reductions use local memory. Without an atomic, a scatter runs in order."""
    prelude = _PRELUDE + _ATOMIC_ADD.format(
        dtype="float32", real="float", bits="int", exchange="atomic_cmpxchg"
    )
    atomics = ["atomic_add_int32", "atomic_maximum_int32", "atomic_add_float32"]
    if FLOAT64 in needs.extensions:
        prelude += "#define float64_from_bits as_double\n"
    if _WIDE_ATOMICS in needs.extensions:
        prelude += f"#pragma OPENCL EXTENSION {_WIDE_ATOMICS} : enable\n" + _ATOMIC_ADD.format(
            dtype="float64", real="double", bits="long", exchange="atom_cmpxchg"
        )
        atomics.append("atomic_add_float64")
    return Gpu(
        target={"kind": "opencl"},
        prelude=prelude,
        processors=device.max_compute_units,
        threads=needs.threads,
        shared_bytes=needs.shared_bytes,
        atomics=tuple(atomics),
    )
