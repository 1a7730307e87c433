"""What the schedules know of an NVIDIA GPU, and the CUDA C that kernels rely on."""

from __future__ import annotations

import dataclasses

from pullback.backends.gpu import Gpu
from pullback.backends.gpu.hardware import ELEMENT, LANE, Fragment, Mma
from pullback.ir.types import BFLOAT16, FLOAT16, FLOAT32

_PRELUDE = """\
#define HELPER static __device__ __forceinline__
extern __shared__ __align__(16) char shared_memory[];
HELPER float float32_from_bits(int bits) { return __int_as_float(bits); }
HELPER double float64_from_bits(long long bits) { return __longlong_as_double(bits); }
template <class T> HELPER T shuffle_down(T value, int distance) {
  return (T)__shfl_down_sync(0xffffffffu, value, distance);
}
template <class T> HELPER void atomic_store(T* at, T value) { __stcg(at, value); }
HELPER void atomic_add_float32(float* at, float value) { atomicAdd(at, value); }
HELPER void atomic_add_float64(double* at, double value) { atomicAdd(at, value); }
HELPER void atomic_add_int32(int* at, int value) { atomicAdd(at, value); }
HELPER void atomic_add_int64(long long* at, long long value) {
  atomicAdd((unsigned long long*)at, (unsigned long long)value);
}
HELPER void atomic_maximum_int32(int* at, int value) { atomicMax(at, value); }
HELPER void atomic_maximum_int64(long long* at, long long value) { atomicMax(at, value); }
"""

_CAST = """\
HELPER {0} {name}({2} x) {{
  {0} y;
  asm("{opcode} %0, %1;" : "={1}"(y) : "{3}"(x));
  return y;
}}
"""
_NARROWING = "unsigned short", "h", "float", "f"
_WIDENING = "float", "f", "unsigned short", "h"

# What comes with tensor cores. The `mma` is not here, since its text is in the table below.
_FEEDING = """\
HELPER unsigned in_shared(const void* at) { return __cvta_generic_to_shared(at); }
HELPER void copy_2(void* to, const void* from) { *(short*)to = *(const short*)from; }
HELPER void copy_4(void* to, const void* from) { *(int*)to = *(const int*)from; }
HELPER void copy_8(void* to, const void* from) { *(int2*)to = *(const int2*)from; }
HELPER void copy_16(void* to, const void* from) { *(int4*)to = *(const int4*)from; }
HELPER void copy_async(void* to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               : : "r"(in_shared(to)), "l"(from), "r"(exists ? 16 : 0) : "memory");
}
HELPER void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }
template <int pending> HELPER void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(pending) : "memory");
}
HELPER void load_matrices(void* to, const void* row) {
  unsigned* r = (unsigned*)to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(in_shared(row)) : "memory");
}
HELPER void load_transposed(void* to, const void* row) {
  unsigned* r = (unsigned*)to;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(in_shared(row)) : "memory");
}
HELPER float round_to_tf32(float x) {
  unsigned y;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));
  return __int_as_float(y);
}
template <class T> HELPER T shuffle_xor(T value, int mask) {
  return (T)__shfl_xor_sync(0xffffffffu, value, mask);
}
"""

_MMA = """\
HELPER void {mma.function}(float* d, const void* left, const void* right) {{
  const unsigned *a = (const unsigned*)left, *b = (const unsigned*)right;
  asm volatile("{mma.opcode} {{%0,%1,%2,%3}}, {{%4,%5,%6,%7}}, {{%8,%9}}, {{%0,%1,%2,%3}};"
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}}
"""

# Each four lanes share a row, and each register covers 8 rows of 16 bytes.
_GROUP, _MEMBER, _I = LANE.size // 4, LANE.size % 4, ELEMENT.size
_SUMS = Fragment(4, _GROUP + 8 * (_I // 2), 2 * _MEMBER + _I % 2)
_HALVES = (
    Fragment(8, _GROUP + 8 * (_I // 2 % 2), 2 * _MEMBER + _I % 2 + 8 * (_I // 4)),
    Fragment(4, _GROUP, 2 * _MEMBER + _I % 2 + 8 * (_I // 2)),
    _SUMS,
)
_WORDS = (
    Fragment(4, _GROUP + 8 * (_I % 2), _MEMBER + 4 * (_I // 2)),
    Fragment(2, _GROUP, _MEMBER + 4 * _I),
    _SUMS,
)
_OPCODE = "mma.sync.aligned.m16n8k{0}.row.col.f32.{1}.{1}.f32"
_MMAS = (
    Mma("bfloat16", BFLOAT16, _OPCODE.format(16, "bf16"), 16, 8, 16, *_HALVES),
    Mma("float16", FLOAT16, _OPCODE.format(16, "f16"), 16, 8, 16, *_HALVES),
    Mma("tf32", FLOAT32, _OPCODE.format(8, "tf32"), 16, 8, 8, *_WORDS),
)

# The numbers are an A100's, where each processor is close to one half of the level-2 cache.
TURING = Gpu(
    target={"kind": "cuda", "arch": "sm_80"},
    prelude=_PRELUDE
    + _CAST.format(*_NARROWING, name="float16_from_float32", opcode="cvt.rn.f16.f32")
    + _CAST.format(*_WIDENING, name="float32_from_float16", opcode="cvt.f32.f16"),
    processors=108,
    warp=32,
    cache_bytes=20 << 20,
    atomics=(
        "atomic_store",
        *(f"atomic_add_{dtype}" for dtype in ("float32", "float64", "int32", "int64")),
        *(f"atomic_maximum_{dtype}" for dtype in ("int32", "int64")),
    ),
    casts=("float16_from_float32", "float32_from_float16"),
)

# One description serves every architecture from sm_80 on, so the simulator runs the source that a
# GPU gets. A block may have 99 KB of shared memory on all of them, and no more on sm_86 and sm_89.
NVIDIA = dataclasses.replace(
    TURING,
    prelude=TURING.prelude
    + _CAST.format(*_NARROWING, name="bfloat16_from_float32", opcode="cvt.rn.bf16.f32")
    + _FEEDING
    + "".join(_MMA.format(mma=mma) for mma in _MMAS),
    shared_bytes=99 << 10,
    casts=(*TURING.casts, "bfloat16_from_float32"),
    mmas=_MMAS,
)


def describe(architecture: str) -> Gpu:
    return NVIDIA if int(architecture.removeprefix("sm_")) >= 80 else TURING
