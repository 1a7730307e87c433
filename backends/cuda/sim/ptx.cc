// The PTX instructions that kernels spell out, as the PTX ISA manual describes them. It follows
// runtime.cc. Nothing here comes from the schedules' tables, so a mistake in those shows.

namespace {

template <class To, class From> To bits_as(From x) { return __builtin_bit_cast(To, x); }

// ---- Number formats.

float from_bf16(uint16_t x) { return bits_as<float>(uint32_t(x) << 16); }

float from_f16(uint16_t x) {
  int exponent = x >> 10 & 31, fraction = x & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                              : ldexpf(exponent ? 1024 + fraction : 2 * fraction, exponent - 25);
  return x >> 15 ? -size : size;
}

// To the nearest, and to even at a tie. A carry out of the fraction raises the exponent.
uint16_t narrowed(float x, int fraction_bits) {
  if (x != x) return 0x7fff;
  int bias = (1 << (14 - fraction_bits)) - 1;
  int exponent = std::clamp(ilogbf(x), 1 - bias, bias);
  double steps = nearbyint(ldexp(fabs(double(x)), fraction_bits - exponent));
  double infinity = (2 * bias + 1) << fraction_bits;
  int size = std::min(((exponent + bias - 1) << fraction_bits) + steps, infinity);
  return size | (signbit(x) ? 0x8000 : 0);
}

// ---- mma. The manual gives each element's row and column in terms of these.

int group_of(int lane) { return lane >> 2; }
int place_in_group(int lane) { return lane % 4; }

struct Factors { uint32_t a[4], b[2]; };
float A[16][16], B[16][8];

// m16n8k16. A register holds two elements, of which the first is the lower half.
template <float (*widened)(uint16_t)> void unpack_halves(int lane, const Factors& held) {
  int group = group_of(lane), place = place_in_group(lane);
  for (int i = 0; i < 8; i++) {
    int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
    int column = place * 2 + (i & 1) + (i < 4 ? 0 : 8);
    A[row][column] = widened(held.a[i / 2] >> i % 2 * 16);
  }
  for (int i = 0; i < 4; i++)
    B[place * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = widened(held.b[i / 2] >> i % 2 * 16);
}

// m16n8k8. The lowest 13 bits of a register are no part of a TF32.
void unpack_tf32(int lane, const Factors& held) {
  int group = group_of(lane), place = place_in_group(lane);
  for (int i = 0; i < 4; i++) {
    int row = i == 0 || i == 2 ? group : group + 8, column = i < 2 ? place : place + 4;
    A[row][column] = bits_as<float>(held.a[i] & ~0x1fffu);
  }
  for (int i = 0; i < 2; i++) B[i ? place + 4 : place][group] = bits_as<float>(held.b[i] & ~0x1fffu);
}

using Sums = float* const[4];

void multiply(void (*unpack)(int, const Factors&), int depth, Sums& d, const uint32_t (&a)[4],
              const uint32_t (&b)[2], const float (&c)[4]) {
  int lane = thread % WARP;
  exchange(MMA, Factors{{a[0], a[1], a[2], a[3]}, {b[0], b[1]}});
  // Lanes go on in order, and none gets past its next exchange before all have left this one.
  for (int other = 0; lane == 0 && other < WARP; other++) unpack(other, sent_by<Factors>(other));
  counts->mmas += lane == 0;
  for (int i = 0; i < 4; i++) {
    int row = group_of(lane) + (i < 2 ? 0 : 8), column = place_in_group(lane) * 2 + (i & 1);
    double sum = c[i];
    for (int k = 0; k < depth; k++) sum += double(A[row][k]) * B[k][column];
    *d[i] = sum;
  }
}

// ---- ldmatrix. Lanes 8m to 8m + 7 give the rows of matrix m, which goes to the m-th register.

struct Row { uint16_t elements[8]; };
using Words = uint32_t* const[4];

void load_matrices(Words& r, uint32_t address, bool is_transposed, void* site) {
  access(shared_memory + address, sizeof(Row), READ, site);
  exchange(LDMATRIX, *reinterpret_cast<Row*>(shared_memory + address));
  int group = group_of(thread % WARP), pair = place_in_group(thread % WARP) * 2;
  for (int m = 0; m < 4; m++) {
    auto element = [=](int i) -> uint32_t {
      int row = is_transposed ? i : group, column = is_transposed ? group : i;
      return sent_by<Row>(8 * m + row).elements[column];
    };
    *r[m] = element(pair) | element(pair + 1) << 16;
  }
}

}  // namespace

extern "C" {

void cvt_rn_bf16_f32(uint16_t* y, float x) { *y = narrowed(x, 7); }
void cvt_rn_f16_f32(uint16_t* y, float x) { *y = narrowed(x, 10); }
void cvt_f32_f16(float* y, uint16_t x) { *y = from_f16(x); }

// To the nearest, and away from zero at a tie.
void cvt_rna_tf32_f32(uint32_t* y, float x) {
  *y = (x != x ? 0x7fffffff : bits_as<uint32_t>(x) + 0x1000) & ~0x1fffu;
}

#define DEFINE_MMA(shape, type, ...)                                                     \
  void mma_sync_aligned_##shape##_row_col_f32_##type##_##type##_f32(                     \
      Sums& d, const uint32_t (&a)[4], const uint32_t (&b)[2], const float (&c)[4]) {    \
    multiply(__VA_ARGS__, d, a, b, c);                                                   \
  }
DEFINE_MMA(m16n8k16, bf16, unpack_halves<from_bf16>, 16)
DEFINE_MMA(m16n8k16, f16, unpack_halves<from_f16>, 16)
DEFINE_MMA(m16n8k8, tf32, unpack_tf32, 8)

void ldmatrix_sync_aligned_m8n8_x4_shared_b16(Words& r, uint32_t row) {
  load_matrices(r, row, false, CALLER);
}
void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(Words& r, uint32_t row) {
  load_matrices(r, row, true, CALLER);
}

// A copy may land at any time until its thread has waited for it. So it counts as a write both when
// it starts and when it ends, and in between nobody may touch its target, which holds NaN.
void cp_async_cg_shared_global(uint32_t target, const void* source, int bytes, int source_bytes) {
  Copy copy{target, fibers[thread].groups, {}};
  if (bytes != sizeof copy.data || source_bytes > bytes) fail("copies %d bytes", bytes);
  if (source_bytes) access(source, bytes, READ, CALLER);
  else if (cells) count(nullptr, bytes, LOAD, CALLER);
  access(shared_memory + target, bytes, WRITE, CALLER);
  memcpy(copy.data, source, source_bytes);
  memset(shared_memory + target, 0xff, bytes);
  memset(is_in_flight + target, true, bytes);
  fibers[thread].copies.push_back(copy);
}

void cp_async_commit_group() { fibers[thread].groups++; }

void cp_async_wait_group(int pending) {
  std::deque<Copy>& copies = fibers[thread].copies;
  for (; !copies.empty() && copies[0].group < fibers[thread].groups - pending; copies.pop_front()) {
    const Copy& copy = copies[0];
    memset(is_in_flight + copy.target, false, sizeof copy.data);
    if (cells) watch(shared_memory + copy.target, sizeof copy.data, WRITE);
    memcpy(shared_memory + copy.target, copy.data, sizeof copy.data);
  }
}

}  // extern "C"
