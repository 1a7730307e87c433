// The arithmetic of named sizes that C has no operator for.

#include <stdint.h>

#define LINE 64

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t floor_divide(int64_t a, int64_t b) { return b ? a / b - (a % b < 0) : 0; }
static inline int64_t whole_lines(int64_t bytes) { return (bytes + LINE - 1) / LINE * LINE; }
