// Use a model from one thread at a time, and not across a fork.

#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef PULLBACK_MAX_RANK  // Every library's header has these same types.
#define PULLBACK_MAX_RANK 8

typedef enum {
    PULLBACK_OK,
    PULLBACK_ERROR_ARGUMENT,     // a tensor's name, dtype, shape or address, or an option
    PULLBACK_ERROR_DATA,         // a value, such as a label that is out of range
    PULLBACK_ERROR_FILE,         // the weights cannot be read or written
    PULLBACK_ERROR_PROCESSOR,    // this processor lacks a feature
    PULLBACK_ERROR_SYSTEM,       // no memory, no threads or no entropy
    PULLBACK_ERROR_UNSUPPORTED,  // the library lacks this entry point
} pullback_status;

typedef enum {
    PULLBACK_BOOL = 1,
    PULLBACK_INT8, PULLBACK_INT16, PULLBACK_INT32, PULLBACK_INT64,
    PULLBACK_UINT8, PULLBACK_UINT16, PULLBACK_UINT32, PULLBACK_UINT64,
    PULLBACK_FLOAT32, PULLBACK_FLOAT64, PULLBACK_FLOAT16, PULLBACK_BFLOAT16,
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
// The weights are any safetensors file that has all the model's tensors. Others are ignored.
// `largest` has a bound for each of the sizes listed above. With 0 threads, each core gets one,
// as far as a container's CPU quota pays for.
pullback_status NAME_open(NAME_model **model, const char *weights, const int64_t *largest,
                          int threads, pullback_error *error);

// Allocate for other bounds. All state stays.
pullback_status NAME_reserve(NAME_model *model, const int64_t *largest, pullback_error *error);

// Run once, on every input and output, in any order. This allocates nothing.
pullback_status NAME_run(NAME_model *model, const pullback_tensor *tensors, int count,
                         pullback_error *error);

#include "step.h"
// Point at one of the model's own tensors, such as a weight or a learning rate.
// It may be read and written between runs. Once a weight has been found, each run that has
// prepared it compares it with a copy, and prepares the weights again if it has changed.
pullback_status NAME_find(NAME_model *model, const char *name, pullback_tensor *found,
                          pullback_error *error);

// Replace the parameters and buffers by those in a safetensors file, as torch's load_state_dict
// does. An optimizer's state stays as it is.
pullback_status NAME_load(NAME_model *model, const char *weights, pullback_error *error);

// Write the weights and the optimizer's state. An earlier file is replaced whole, or not at all.
pullback_status NAME_save(const NAME_model *model, const char *weights, pullback_error *error);

void NAME_close(NAME_model *model);

// The same, with a file's content in memory. The model keeps no pointer to it.
pullback_status NAME_open_bytes(NAME_model **model, const void *content, size_t length,
                                const int64_t *largest, int threads, pullback_error *error);
pullback_status NAME_load_bytes(NAME_model *model, const void *content, size_t length,
                                pullback_error *error);
pullback_status NAME_save_bytes(const NAME_model *model, void *content, size_t capacity,
                                pullback_error *error);

// The number of bytes that saving writes.
size_t NAME_saved_length(void);

#ifdef __cplusplus
}
#endif
