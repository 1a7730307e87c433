// CUDA's built-ins, for compiling a kernel as plain C++. The .cc files are the other half.
// It includes no header, which would take longer to compile than most kernels.

extern "C" {
int sim_block();
int sim_thread();
void sim_barrier(int line);
unsigned long long sim_shuffle(unsigned long long bits, int lane);
void sim_atomic(void* address, int bytes);
void sim_store(void* address, const void* value, int bytes);
extern char shared_memory[];

// Each `asm` statement has become a call of its opcode, which takes its destination by address.
void cvt_rn_bf16_f32(unsigned short*, float);
void cvt_rn_f16_f32(unsigned short*, float);
void cvt_f32_f16(float*, unsigned short);
void cvt_rna_tf32_f32(unsigned*, float);
using Mma = void(float* const (&)[4], const unsigned (&)[4], const unsigned (&)[2], const float (&)[4]);
Mma mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32;
Mma mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32;
Mma mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32;
void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned* const (&)[4], unsigned);
void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(unsigned* const (&)[4], unsigned);
void cp_async_cg_shared_global(unsigned, const void*, int, int);
void cp_async_commit_group();
void cp_async_wait_group(int);
}

struct Index { int x; };
using int2 [[gnu::vector_size(8)]] = int;
using int4 [[gnu::vector_size(16)]] = int;
#define blockIdx Index{sim_block()}
#define threadIdx Index{sim_thread()}
#define __syncthreads() sim_barrier(__LINE__)
#define __global__
#define __device__
// Inlined, each use of a helper is a place of its own in the counts.
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __restrict__
// The one array in shared memory is declared `extern __shared__`, and so becomes the runtime's.
#define __shared__ "C"
#define __align__(bytes)
#define __cvta_generic_to_shared(at) unsigned((const char*)(at) - shared_memory)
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

template <class T> T shuffled(T value, int lane) {
  union { unsigned long long bits; T value; } word{};
  word.value = value;
  word.bits = sim_shuffle(word.bits, lane);
  return word.value;
}
#define __shfl_down_sync(lanes, value, distance) shuffled(value, sim_thread() % 32 + (distance))
#define __shfl_xor_sync(lanes, value, mask) shuffled(value, sim_thread() % 32 ^ (mask))

template <class T> UNWATCHED void __stcg(T* at, T value) { sim_store(at, &value, sizeof value); }
template <class T> UNWATCHED void atomicAdd(T* at, T value) {
  sim_atomic(at, sizeof value);
  *at += value;
}
template <class T> UNWATCHED void atomicMax(T* at, T value) {
  sim_atomic(at, sizeof value);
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

#define EXPORT(kernel, key) extern "C" { void* entry_##key = (void*)enter<kernel>; }
