// CUDA's built-ins, for compiling a kernel as plain C++. runtime.cc is the other half.
// It includes no header, which would take longer to compile than most kernels.

extern "C" {
int sim_block();
int sim_thread();
void sim_barrier(int line);
unsigned long long sim_shuffle_down(unsigned long long bits, int distance);
void sim_atomic(void* address);
void sim_store(void* address, const void* value, int bytes);
}

struct Index { int x; };
#define blockIdx Index{sim_block()}
#define threadIdx Index{sim_thread()}
#define __syncthreads() sim_barrier(__LINE__)
#define __CUDACC_RTC__
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __restrict__
// Blocks run one after the other, so one copy of shared memory serves them all.
#define __shared__ static __attribute__((section("shared")))
#define alignas(bytes) __attribute__((aligned(bytes)))
#define UNWATCHED __attribute__((no_sanitize("thread")))

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }

#define MATHS(F)                                                                             \
  template <class... A> float F(float x, A... more) { return __builtin_##F##f(x, more...); } \
  template <class... A> double F(double x, A... more) { return __builtin_##F(x, more...); }
MATHS(atan) MATHS(ceil) MATHS(cos) MATHS(erf) MATHS(exp) MATHS(expm1) MATHS(fabs) MATHS(floor)
MATHS(fma) MATHS(fmod) MATHS(log) MATHS(log1p) MATHS(pow) MATHS(rint) MATHS(sin) MATHS(sqrt)
MATHS(tanh)

template <class T> T __shfl_down_sync(unsigned, T value, int distance) {
  union { unsigned long long bits; T value; } word{};
  word.value = value;
  word.bits = sim_shuffle_down(word.bits, distance);
  return word.value;
}

template <class T> UNWATCHED void __stcg(T* at, T value) { sim_store(at, &value, sizeof value); }
template <class T> UNWATCHED void atomicAdd(T* at, T value) { sim_atomic(at); *at += value; }
template <class T> UNWATCHED void atomicMax(T* at, T value) {
  sim_atomic(at);
  if (*at < value) *at = value;
}

// A kernel's argument: a size or an address.
struct Word {
  long long bits;
  template <class T> UNWATCHED operator T() const { return (T)bits; }
};

// The linker marks the ends of the section, provided that it exists.
[[gnu::used]] __shared__ char anchor;
extern "C" [[gnu::visibility("hidden")]] char __start_shared[], __stop_shared[];
extern "C" { char* shared_memory[] = {__start_shared, __stop_shared}; }
