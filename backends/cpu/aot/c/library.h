// Use a model from one thread at a time, and not across a fork.

#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef PULLBACK_MAX_RANK  // Every library's header has these same types.
#define PULLBACK_MAX_RANK 8

typedef enum {
    PULLBACK_OK,
    PULLBACK_ERROR_ARGUMENT,   // a tensor's name, dtype, shape or address, or an option
    PULLBACK_ERROR_DATA,       // a value, such as a label that is out of range
    PULLBACK_ERROR_FILE,       // the weights cannot be read or written
    PULLBACK_ERROR_PROCESSOR,  // this processor lacks a feature
    PULLBACK_ERROR_SYSTEM,     // no memory, no threads or no entropy
} pullback_status;

typedef enum {
    PULLBACK_BOOL = 1,
    PULLBACK_INT8, PULLBACK_INT16, PULLBACK_INT32, PULLBACK_INT64,
    PULLBACK_UINT8, PULLBACK_UINT16, PULLBACK_UINT32, PULLBACK_UINT64,
    PULLBACK_FLOAT32, PULLBACK_FLOAT64,
} pullback_dtype;

// Dense and row-major.
typedef struct {
    const char *name;
    pullback_dtype dtype;
    int rank;
    int64_t shape[PULLBACK_MAX_RANK];
    void *data;
} pullback_tensor;

// A call that fails changes nothing, and says why here. Pass NULL if its status is enough.
typedef struct {
    char message[512];
} pullback_error;

#endif

typedef struct NAME_model NAME_model;

// Read the weights, start the threads, and allocate all the memory that runs will need.
// `largest` has a bound for each of the sizes listed above. With 0 threads, each core gets one,
// as far as a container's CPU quota pays for.
pullback_status NAME_open(NAME_model **model, const char *weights, const int64_t *largest,
                          int threads, pullback_error *error);

// Run once, on every input and output, in any order. This allocates nothing.
pullback_status NAME_run(NAME_model *model, const pullback_tensor *tensors, int count,
                         pullback_error *error);

// Point at one of the model's own tensors, such as a weight or a learning rate.
// It may be read and written between runs. Once a weight that is not trained has been found,
// each run compares it with a copy, and prepares the weights again if it has changed.
pullback_status NAME_find(NAME_model *model, const char *name, pullback_tensor *found,
                          pullback_error *error);

// Write the weights and the optimizer's state. An earlier file is replaced whole, or not at all.
pullback_status NAME_save(const NAME_model *model, const char *weights, pullback_error *error);

void NAME_close(NAME_model *model);

#ifdef __cplusplus
}
#endif
