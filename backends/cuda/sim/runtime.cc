// Runs the threads of a launch as fibers, and finds their races and overruns.
//
// A kernel that is to be checked is compiled with -fsanitize=thread,bounds, but the calls that the
// compiler then puts before each access end up here, and not in a sanitizer's library. Two accesses
// to an element race if they come from different blocks, or from different threads between the same
// two barriers, unless both only read or both are atomic. So the order of the run does not matter.

#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

struct Region {
  const char* name;
  char* start;
  int64_t length, itemsize;
};

namespace {

constexpr int WARP = 32, MOST_THREADS = 1024, STACK_BYTES = 1 << 17;
// What a fiber waits at, unless it is the barrier in the source line of that number.
constexpr int START = -2, SHUFFLE = -1, END = 0;

struct Fiber {
  jmp_buf start, resume;
  char* stack;
  int waits_at, turn;
  uint64_t sent[2];  // in turns, since a thread may reach its next shuffle before others leave this
};

Fiber fibers[MOST_THREADS];
jmp_buf scheduler, failure;
void (*kernel)(const int64_t*);
const int64_t* arguments;
int block, thread, epoch;
char report[512];

template <class... A> [[noreturn]] void fail(const char* format, A... values) {
  int length = snprintf(report, sizeof report, "thread %d of block %d ", thread, block);
  snprintf(report + length, sizeof report - length, format, values...);
  _longjmp(failure, 1);
}

// ---- Fibers. Only their creation uses ucontext, whose switches are system calls.

void fiber_main() {
  if (_setjmp(fibers[thread].start)) {
    kernel(arguments);
    fibers[thread].waits_at = END;
  }
  _longjmp(scheduler, 1);
}

void create_fiber() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fibers[thread].stack = static_cast<char*>(malloc(STACK_BYTES));
  context.uc_stack.ss_size = STACK_BYTES;
  makecontext(&context, fiber_main, 0);
  if (!_setjmp(scheduler)) setcontext(&context);
}

void advance() {
  Fiber& fiber = fibers[thread];
  if (!_setjmp(scheduler)) _longjmp(fiber.waits_at == START ? fiber.start : fiber.resume, 1);
}

void wait_at(int place) {
  fibers[thread].waits_at = place;
  if (!_setjmp(fibers[thread].resume)) _longjmp(scheduler, 1);
}

void require_together(int first, int last) {
  for (thread = first; thread < last; thread++)
    if (fibers[thread].waits_at != fibers[first].waits_at)
      fail("and thread %d do not reach the same barrier or shuffle", first);
}

void run_block(int threads) {
  for (int t = 0; t < threads; t++) fibers[t].waits_at = START, fibers[t].turn = 0;
  for (epoch = 0; fibers[0].waits_at != END; epoch++) {
    for (int first = 0; first < threads; first += WARP) {
      do {
        for (thread = first; thread < first + WARP; thread++) advance();
        require_together(first, first + WARP);
      } while (fibers[first].waits_at == SHUFFLE);
    }
    require_together(0, threads);
  }
}

// ---- The detector.

// Who has accessed an element in one way. Numbers count from 1, so that zeroed memory is nobody.
struct Visitors {
  static constexpr int SEVERAL = -1;
  int from_block, in_epoch, by_thread;

  bool unordered() const {
    if (from_block != block + 1) return from_block != 0;
    return in_epoch == epoch && by_thread != thread + 1;
  }

  void join() {
    if (!unordered()) *this = {block + 1, epoch, thread + 1};
    else if (from_block == block + 1) by_thread = SEVERAL;
    else from_block = SEVERAL;
  }
};

enum Access { READ, WRITE, ATOMIC };
const char* const VERBS[] = {"reads", "writes", "atomically updates"};
using Cell = Visitors[3];

// The first region is shared memory.
const Region* regions;
Cell** cells;
int region_count;

size_t cell_bytes(int r) { return (regions[r].length / regions[r].itemsize + 1) * sizeof(Cell); }

const Region& nearest_region(const char* at) {
  auto distance = [at](int r) {
    int64_t radius = regions[r].length / 2;
    return llabs(at - regions[r].start - radius) - radius;
  };
  int nearest = 0;
  for (int r = 1; r < region_count; r++)
    if (distance(r) < distance(nearest)) nearest = r;
  return regions[nearest];
}

// Returns whether an unordered thread has accessed the element in the same way.
bool watch(void* address, Access access) {
  char* at = static_cast<char*>(address);
  if (at >= fibers[thread].stack && at < fibers[thread].stack + STACK_BYTES) return false;
  for (int r = 0; r < region_count; r++) {
    const Region& region = regions[r];
    if (at < region.start || at >= region.start + region.length) continue;
    long element = (at - region.start) / region.itemsize;
    Cell& cell = cells[r][element];
    for (int other = READ; other <= ATOMIC; other++)
      if ((other != access || access == WRITE) && cell[other].unordered())
        fail("races: it %s %s[%ld], which another %s %s", VERBS[access], region.name, element,
             cell[other].from_block == block + 1 ? "thread" : "block", VERBS[other]);
    bool is_contended = cell[access].unordered();
    cell[access].join();
    return is_contended;
  }
  const Region& region = nearest_region(at);
  fail("overruns: it %s %s[%ld], but there are %ld elements", VERBS[access], region.name,
       long((at - region.start) / region.itemsize), long(region.length / region.itemsize));
}

}  // namespace

extern "C" {

int sim_block() { return block; }
int sim_thread() { return thread; }
void sim_barrier(int line) { wait_at(line); }
void sim_atomic(void* address) { if (cells) watch(address, ATOMIC); }

void sim_store(void* address, const void* value, int bytes) {
  if (cells && watch(address, ATOMIC) && memcmp(address, value, bytes))
    fail("races: it %s", "overwrites another thread's store with a different value");
  memcpy(address, value, bytes);
}

uint64_t sim_shuffle_down(uint64_t bits, int distance) {
  int turn = fibers[thread].turn ^= 1;
  fibers[thread].sent[turn] = bits;
  wait_at(SHUFFLE);
  return thread % WARP + distance < WARP ? fibers[thread + distance].sent[turn] : bits;
}

#define HOOKS(bytes)                                             \
  void __tsan_read##bytes(void* address) { watch(address, READ); } \
  void __tsan_write##bytes(void* address) { watch(address, WRITE); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8)
void __tsan_init() {}
void __ubsan_handle_out_of_bounds(void*, long index) {
  fail("overruns: it uses index %ld of an array in registers or shared memory", index);
}

// Returns null, or what went wrong. `memory` holds shared memory, and then the buffers to watch.
const char* sim_launch(void (*entry)(const int64_t*), const int64_t* words, int blocks, int threads,
                       const Region* memory, int count, bool is_checked) {
  kernel = entry, arguments = words, regions = memory, region_count = count, report[0] = 0;
  for (thread = 0; thread < threads; thread++)
    if (!fibers[thread].stack) create_fiber();
  if (is_checked) {
    cells = static_cast<Cell**>(malloc(count * sizeof *cells));
    for (int r = 0; r < count; r++) cells[r] = static_cast<Cell*>(calloc(cell_bytes(r), 1));
  }
  if (!_setjmp(failure)) {
    for (block = 0; block < blocks; block++) {
      memset(regions[0].start, 0xff, regions[0].length);  // NaN, until it is written
      if (cells) memset(cells[0], 0, cell_bytes(0));
      run_block(threads);
    }
  }
  for (int r = 0; cells && r < count; r++) free(cells[r]);
  free(cells), cells = nullptr;
  return report[0] ? report : nullptr;
}

}  // extern "C"
