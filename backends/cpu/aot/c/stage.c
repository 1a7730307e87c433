// Sets up each stage's working memory, as frame.py lays it out. This file is compiled for any
// processor of its architecture.

#include "stage.h"

#include <stddef.h>
#include <string.h>

#include "sizes.h"

// An address takes a whole word, however short a pointer is.
static uint64_t *put(uint64_t *words, const void *const *addresses, int count) {
    for (int i = 0; i < count; i++) words[i] = (uintptr_t)addresses[i];
    return words + count;
}

// Returns where the addresses go.
static uint64_t *start(char *workspace, int64_t cleared, const int64_t *header, size_t bytes) {
    memset(workspace, 0, cleared);
    memcpy(workspace, header, bytes);
    return (uint64_t *)(workspace + bytes);
}

// Defines LEVEL, the constants, and each stage's functions.
#include "stage.inc"

#if LEVEL < 3

const char *pullback_missing_feature(void) { return NULL; }

#else

#include <cpuid.h>

const char *pullback_missing_feature(void) {
    enum { BASIC, STRUCTURED, EXTENDED };
    static const struct { int level, word, bit; const char *name; } features[] = {
        {2, BASIC, 0, "pni"},            {2, BASIC, 9, "ssse3"},
        {2, BASIC, 13, "cx16"},          {2, BASIC, 19, "sse4_1"},
        {2, BASIC, 20, "sse4_2"},        {2, BASIC, 23, "popcnt"},
        {2, EXTENDED, 0, "lahf_lm"},     {3, BASIC, 28, "avx"},
        {3, STRUCTURED, 5, "avx2"},      {3, BASIC, 12, "fma"},
        {3, BASIC, 22, "movbe"},         {3, BASIC, 27, "xsave"},
        {3, BASIC, 29, "f16c"},          {3, STRUCTURED, 3, "bmi1"},
        {3, STRUCTURED, 8, "bmi2"},      {3, EXTENDED, 5, "abm"},
        {4, STRUCTURED, 16, "avx512f"},  {4, STRUCTURED, 17, "avx512dq"},
        {4, STRUCTURED, 28, "avx512cd"}, {4, STRUCTURED, 30, "avx512bw"},
        {4, STRUCTURED, 31, "avx512vl"},
    };
    unsigned words[3] = {0}, a, b, c, d;
    __get_cpuid(1, &a, &b, &words[BASIC], &d);
    __get_cpuid_count(7, 0, &a, &words[STRUCTURED], &c, &d);
    __get_cpuid(0x80000001, &a, &b, &words[EXTENDED], &d);
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        if (features[i].level <= LEVEL && !(words[features[i].word] >> features[i].bit & 1))
            return features[i].name;

    // The operating system must also save the wide registers when it switches tasks.
    unsigned saved, needed = LEVEL < 4 ? 0x06 : 0xe6;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    return (saved & needed) == needed ? NULL : LEVEL < 4 ? "avx" : "avx512f";
}

#endif
