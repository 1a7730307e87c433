// Runs the threads of a launch as fibers, and finds their races and overruns.
//
// A kernel that is to be checked is compiled with -fsanitize=thread,bounds, but the calls that the
// compiler then puts before each access end up here, and not in a sanitizer's library. Two accesses
// to an element race if they come from different blocks, or from different threads between the same
// two barriers, unless both only read or both are atomic. So the order of the run does not matter.

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <deque>

#define CALLER __builtin_return_address(0)

struct Region {
  const char* name;
  char* start;
  int64_t length, itemsize;
};

// Blocks run one after the other, so one copy serves them all. It has room to spare for overruns.
extern "C" {
alignas(128) char shared_memory[1 << 18];
}

namespace {

constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 17;
// What a fiber waits at, unless it is the barrier in the source line of that number.
constexpr int START = -4, MMA = -3, LDMATRIX = -2, SHUFFLE = -1, END = 0;

// An asynchronous copy that nobody has waited for.
struct Copy {
  uint32_t target;
  int group;
  char data[16];
};

struct Fiber {
  jmp_buf start, resume;
  char* stack;
  int waits_at, turn, groups;
  char sent[2][24];  // in turns, since a lane may reach its next exchange before others leave this
  std::deque<Copy> copies;
};

Fiber fibers[MOST_THREADS];
jmp_buf scheduler, failure;
void (*kernel)(const int64_t*);
const int64_t* arguments;
int block, thread, epoch;
bool is_in_flight[sizeof shared_memory];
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

// Wait until each lane of the warp has sent a value, which `sent_by` then gives.
template <class T> void exchange(int place, const T& value) {
  static_assert(sizeof value <= sizeof fibers->sent[0]);
  memcpy(fibers[thread].sent[fibers[thread].turn ^= 1], &value, sizeof value);
  wait_at(place);
}

template <class T> T sent_by(int lane) {
  T value;
  memcpy(&value, fibers[thread / WARP * WARP + lane].sent[fibers[thread].turn], sizeof value);
  return value;
}

void require_together(int first, int last) {
  for (thread = first; thread < last; thread++)
    if (fibers[thread].waits_at != fibers[first].waits_at)
      fail("and thread %d do not reach the same barrier or instruction of the warp", first);
}

void run_block(int threads) {
  for (Fiber* fiber = fibers; fiber < fibers + threads; fiber++)
    fiber->waits_at = START, fiber->turn = fiber->groups = 0, fiber->copies.clear();
  for (epoch = 0; fibers[0].waits_at != END; epoch++) {
    for (int first = 0; first < threads; first += WARP) {
      do {
        for (thread = first; thread < first + WARP; thread++) advance();
        require_together(first, first + WARP);
        settle_requests();
      } while (fibers[first].waits_at < END);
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

// Returns whether an unordered thread has accessed an element in the same way.
bool watch(const char* at, int bytes, Access access) {
  for (int r = 0; r < region_count; r++) {
    const Region& region = regions[r];
    if (at < region.start || at + bytes > region.start + region.length) continue;
    bool is_contended = false;
    long first = (at - region.start) / region.itemsize;
    for (long element = first; (element - first) * region.itemsize < bytes; element++) {
      if (r == 0 && is_in_flight[element])
        fail("%s %s[%ld] before the copy to there has been waited for", VERBS[access], region.name,
             element);
      Cell& cell = cells[r][element];
      for (int other = READ; other <= ATOMIC; other++)
        if ((other != access || access == WRITE) && cell[other].unordered())
          fail("races: it %s %s[%ld], which another %s %s", VERBS[access], region.name, element,
               cell[other].from_block == block + 1 ? "thread" : "block", VERBS[other]);
      is_contended |= cell[access].unordered();
      cell[access].join();
    }
    return is_contended;
  }
  const Region& region = nearest_region(at);
  fail("overruns: it %s %s[%ld], but there are %ld elements", VERBS[access], region.name,
       long((at + bytes - region.itemsize - region.start) / region.itemsize),
       long(region.length / region.itemsize));
}

void count(const void* address, int bytes, Route route, void* site) {
  record(uintptr_t(site), route, thread % WARP, uintptr_t(address), bytes);
}

// One instruction's access, at some site in the kernel's code. It returns what `watch` does.
bool access(const void* address, int bytes, Access access, void* site) {
  const char* at = static_cast<const char*>(address);
  if (uintptr_t(at) % bytes) fail("%s %d bytes at a misaligned address", VERBS[access], bytes);
  if (!cells || size_t(at - fibers[thread].stack) < STACK_BYTES) return false;
  bool is_shared = size_t(at - shared_memory) < sizeof shared_memory;
  count(at, bytes, is_shared ? SHARED : access == READ ? LOAD : STORE, site);
  return watch(at, bytes, access);
}

}  // namespace

extern "C" {

int sim_block() { return block; }
int sim_thread() { return thread; }
void sim_barrier(int line) { wait_at(line); }
void sim_atomic(void* address, int bytes) { access(address, bytes, ATOMIC, CALLER); }

void sim_store(void* address, const void* value, int bytes) {
  if (access(address, bytes, ATOMIC, CALLER) && memcmp(address, value, bytes))
    fail("races: it %s", "overwrites another thread's store with a different value");
  memcpy(address, value, bytes);
}

uint64_t sim_shuffle(uint64_t bits, int lane) {
  exchange(SHUFFLE, bits);
  return lane < WARP ? sent_by<uint64_t>(lane) : bits;
}

#define HOOKS(bytes)                                                              \
  void __tsan_read##bytes(void* address) { access(address, bytes, READ, CALLER); } \
  void __tsan_write##bytes(void* address) { access(address, bytes, WRITE, CALLER); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void* address, long bytes) { access(address, bytes, READ, CALLER); }
void __tsan_write_range(void* address, long bytes) { access(address, bytes, WRITE, CALLER); }
void __tsan_init() {}
void __ubsan_handle_out_of_bounds(void*, long index) {
  fail("overruns: it uses index %ld of an array in registers or shared memory", index);
}

// Returns null, or what went wrong. `memory` holds shared memory, whose start is filled in here, and
// then the buffers to watch. The counts grow.
const char* sim_launch(void (*entry)(const int64_t*), const int64_t* words, int blocks, int threads,
                       Region* memory, int count, bool is_checked, Counts* totals) {
  memory[0].start = shared_memory, counts = totals, sites.clear(), busy_sites.clear();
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
      memset(is_in_flight, false, regions[0].length);
      if (cells) memset(cells[0], 0, cell_bytes(0));
      run_block(threads);
    }
  }
  for (int r = 0; cells && r < count; r++) free(cells[r]);
  free(cells), cells = nullptr;
  return report[0] ? report : nullptr;
}

}  // extern "C"
