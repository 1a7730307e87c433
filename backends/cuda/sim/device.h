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
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __restrict__
// Blocks run one after the other, so one copy of a kernel's shared memory serves them all.
#define TEXT(key) #key
#define SECTION(key) __attribute__((section("shared_" TEXT(key))))
#define __shared__ static SECTION(KEY)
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

// Each argument of a kernel is a word: a size or an address.
template <int...> struct Numbers {};
template <class... A, int... I>
UNWATCHED void unpack(void (*kernel)(A...), const long long* words, Numbers<I...>) {
  kernel((A)words[I]...);
}
template <class... A> Numbers<__integer_pack(int(sizeof...(A)))...> numbers_of(void (*)(A...));
template <auto kernel> UNWATCHED void enter(const long long* words) {
  unpack(kernel, words, decltype(numbers_of(kernel)){});
}

// The entry and the ends of the shared memory, which the linker marks provided that there is any.
#define EXPORT(kernel, key)                                                                    \
  [[gnu::used]] __shared__ char anchor;                                                        \
  extern "C" [[gnu::visibility("hidden")]] char __start_shared_##key[], __stop_shared_##key[]; \
  extern "C" {                                                                                 \
  void* table_##key[] = {(void*)enter<kernel>, __start_shared_##key, __stop_shared_##key};     \
  }
