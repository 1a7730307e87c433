// What the library in a .pbk file exports. These are part of the file format.
//
// `sizes` holds the stage's named sizes, and then the number of threads.

#include <stdint.h>

// A feature that the kernels need and this processor lacks, or NULL. Ask before anything else.
const char *pullback_missing_feature(void);

// Each stage has three functions, whose names end in its number.
//
// `prepare` sets up one run, in a workspace that is aligned to 64 bytes and can be read 64 beyond
// its end. If the file gives `prepared_bytes`, the last address is that of so many more, with the
// same alignment, which the caller keeps. A run fills them from the weights if their first int64
// is 0. The caller then sets it to 1, until a weight changes.
//
// `stage` is the run itself. Up to that number of threads may call it, and any one suffices.
#define PULLBACK_STAGE(N)                                                                     \
    int64_t pullback_workspace_bytes_##N(const int64_t *sizes);                               \
    void pullback_prepare_##N(char *workspace, const int64_t *sizes, void *const *addresses); \
    int64_t pullback_stage_##N(char *workspace);
