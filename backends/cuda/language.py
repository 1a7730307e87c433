"""What the schedules know of an NVIDIA GPU, and the CUDA C that kernels rely on."""

from __future__ import annotations

from pullback.backends.gpu import Gpu

_PRELUDE = """\
#define HELPER static __device__ __forceinline__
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

# One description serves every architecture, so the simulator runs the source that a GPU gets.
# The numbers are an A100's, where each processor is close to one half of the level-2 cache.
NVIDIA = Gpu(
    target={"kind": "cuda", "arch": "sm_80"},
    prelude=_PRELUDE,
    processors=108,
    warp=32,
    cache_bytes=20 << 20,
    atomics=(
        "atomic_store",
        *(f"atomic_add_{dtype}" for dtype in ("float32", "float64", "int32", "int64")),
        *(f"atomic_maximum_{dtype}" for dtype in ("int32", "int64")),
    ),
)
