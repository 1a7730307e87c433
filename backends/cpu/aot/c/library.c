// The functions of library.h, for the one program that library.inc describes.
// Only system.h knows of an operating system.

#define _GNU_SOURCE
#include "library.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sizes.h"
#include "stage.h"
#include "safetensors.h"
#include "system.h"
#include "model.h"
#include "weights.h"
#include "running.h"

// ---- Opening and closing ----

// With a line to align the start, and one that kernels may read beyond the end.
static pullback_status allocate(char **memory, double bytes, pullback_error *error) {
    *memory = bytes < fmin(0x1p52, SIZE_MAX / 2) ? malloc((size_t)bytes + 2 * LINE) : NULL;
    if (*memory) return PULLBACK_OK;
    return fail(error, PULLBACK_ERROR_SYSTEM, "cannot allocate %.0f bytes", bytes);
}

// All stages share one workspace.
pullback_status NAME_reserve(NAME_model *model, const int64_t *largest, pullback_error *error) {
    const struct stage *own = &stages[RUN];
    if (!model || (own->size_count && !largest))
        return REFUSE("expected a model and %d sizes, got NULL", own->size_count);
    int64_t bounds[MOST_SIZES + 1], limits[STAGES][MOST_SIZES + 1] = {{0}};
    for (int i = 0; i < own->size_count; i++) {
        if (largest[i] < 0)
            return REFUSE("largest %s: expected 0 or more, got %" PRId64, own->sizes[i].name,
                          largest[i]);
        bounds[i] = min(largest[i], own->sizes[i].most);
    }
    double bytes = 0;
    for (int i = 0; i < STAGES; i++) {
        if (stages[i].absence) continue;
        stages[i].set_limits(limits[i], bounds);
        limits[i][stages[i].size_count] = stages[i].is_parallel ? model->threads : 1;
        bytes = fmax(bytes, stages[i].most_bytes(limits[i]));
    }
    char *workspace;
    pullback_status status = allocate(&workspace, bytes, error);
    if (status) return status;
    free(model->workspace);
    model->workspace = workspace;
    memcpy(model->limits, limits, sizeof limits);
    return PULLBACK_OK;
}

static pullback_status allocate_own(NAME_model *model, pullback_error *error) {
    for (int i = 0; i < PORTS; i++)
        if (!is_callers(i)) model->own_bytes += whole_lines(bytes_of(&ports[i].tensor));
    for (int i = 0; i < PREPARATIONS; i++) model->own_bytes += whole_lines(prepared_bytes[i]);
    pullback_status status = allocate(&model->memory, model->own_bytes, error);
    if (status) return status;
    char *next = aligned(model->memory);
    for (int i = 0; i < PORTS; i++) {
        model->tensors[i] = ports[i].tensor;
        if (is_callers(i)) continue;
        if (i == WAITING) *(int64_t *)next = 0;
        model->tensors[i].data = next;
        next += whole_lines(bytes_of(&ports[i].tensor));
    }
    for (int i = 0; i < PREPARATIONS; next += whole_lines(prepared_bytes[i++]))
        model->prepared[i] = (int64_t *)next;
    spoil(model, ~0u);
    return PULLBACK_OK;
}

static pullback_status set_up(NAME_model *model, struct piece file, const char *label,
                              const int64_t *largest, pullback_error *error) {
    pullback_status status;
    if ((status = NAME_reserve(model, largest, error)) || (status = allocate_own(model, error)) ||
        (status = read_weights(model, file, label, 1, error)))
        return status;
    pullback_error bad;
    if (check_settings(model, &bad))
        return fail(error, PULLBACK_ERROR_FILE, "%s: %s", label, bad.message);
    int code = pool_grow(&model->pool, model->threads - 1);
    if (code) return fail(error, PULLBACK_ERROR_SYSTEM, "cannot start a thread: %s", strerror(code));
    return PULLBACK_OK;
}

static pullback_status open_model(NAME_model **opened, struct piece file, const char *label,
                                  const int64_t *largest, int threads, pullback_error *error) {
    const char *missing = pullback_missing_feature();
    if (missing)
        return fail(error, PULLBACK_ERROR_PROCESSOR,
                    "expected a processor with %s, got one without", missing);
    if (threads < 0) return REFUSE("threads: expected 0 or more, got %d", threads);
    NAME_model *model = calloc(1, sizeof *model);
    if (!model) return fail(error, PULLBACK_ERROR_SYSTEM, "cannot allocate a model");
    pool_create(&model->pool);
    model->threads = IS_PARALLEL ? min(threads ? threads : usable_cores(), MOST_THREADS) : 1;
    pullback_status status = set_up(model, file, label, largest, error);
    if (status) NAME_close(model);
    else *opened = model;
    return status;
}

pullback_status NAME_open_bytes(NAME_model **opened, const void *content, size_t length,
                                const int64_t *largest, int threads, pullback_error *error) {
    if (opened) *opened = NULL;
    if (!opened || !content) return REFUSE("expected a place for the model and weights, got NULL");
    return open_model(opened, (struct piece){content, length}, "weights", largest, threads, error);
}

// The caller frees what it gets, unless this fails.
static pullback_status read_whole(const char *path, struct piece *file, pullback_error *error) {
    char *content = NULL;
    size_t length = 0;
    const char *fault = read_file(path, &content, &length);
    *file = (struct piece){(unsigned char *)content, length};
    if (!fault) return PULLBACK_OK;
    free(content);
    return fail(error, PULLBACK_ERROR_FILE, "%s: %s", path, fault);
}

pullback_status NAME_open(NAME_model **opened, const char *weights, const int64_t *largest,
                          int threads, pullback_error *error) {
    if (opened) *opened = NULL;
    if (!opened || !weights) return REFUSE("expected a place for the model and a path, got NULL");
    struct piece file;
    pullback_status status = read_whole(weights, &file, error);
    if (status) return status;
    status = open_model(opened, file, weights, largest, threads, error);
    free((void *)file.start);
    return status;
}

void NAME_close(NAME_model *model) {
    if (!model) return;
    pool_destroy(&model->pool);
    for (int i = 0; i < STORED; i++) free(model->seen[i]);
    free(model->workspace);
    free(model->memory);
    free(model);
}

// ---- Weights ----

pullback_status NAME_find(NAME_model *model, const char *name, pullback_tensor *found,
                          pullback_error *error) {
    if (!model || !name || !found) return REFUSE("expected a model, a name and a tensor, got NULL");
    for (int i = 0; i < KEYS; i++) {
        if (strcmp(name, keys[i].text)) continue;
        const int port = keys[i].port;
        const pullback_tensor *x = &model->tensors[port];
        if (ports[port].preparations && !model->seen[port]) {
            if (!(model->seen[port] = malloc(bytes_of(x) + 1)))
                return fail(error, PULLBACK_ERROR_SYSTEM, "cannot allocate a copy of %s", name);
            memcpy(model->seen[port], x->data, bytes_of(x));
        }
        *found = *x;
        return PULLBACK_OK;
    }
    return REFUSE("expected the name of a tensor in the weights file, got %s", name);
}

static pullback_status require_between_steps(const NAME_model *model, const char *action,
                                             pullback_error *error) {
    if (!waiting(model)) return PULLBACK_OK;
    return REFUSE("expected to %s between steps, got micro-batches that wait; run the step, or "
                  "discard them", action);
}

static pullback_status load(NAME_model *model, struct piece file, const char *label,
                            pullback_error *error) {
    pullback_status status = require_between_steps(model, "load", error);
    if (!status && !(status = read_weights(model, file, label, 0, error))) spoil(model, ~0u);
    return status;
}

pullback_status NAME_load_bytes(NAME_model *model, const void *content, size_t length,
                                pullback_error *error) {
    if (!model || !content) return REFUSE("expected a model and weights, got NULL");
    return load(model, (struct piece){content, length}, "weights", error);
}

pullback_status NAME_load(NAME_model *model, const char *weights, pullback_error *error) {
    if (!model || !weights) return REFUSE("expected a model and a path, got NULL");
    struct piece file;
    pullback_status status = read_whole(weights, &file, error);
    if (status) return status;
    status = load(model, file, weights, error);
    free((void *)file.start);
    return status;
}

size_t NAME_saved_length(void) {
    size_t length = sizeof file_header - 1;
    for (int i = 0; i < STORED; i++) length += bytes_of(&ports[i].tensor);
    return length;
}

// To `content`, or without one to `path`. A file that would not open must replace no good one.
static pullback_status save(const NAME_model *model, const char *path, char *content,
                            pullback_error *error) {
    pullback_status status;
    if ((status = require_between_steps(model, "save", error)) ||
        (status = check_settings(model, error)))
        return status;
    struct piece *pieces = malloc(PIECES * sizeof *pieces);
    if (!pieces) return fail(error, PULLBACK_ERROR_SYSTEM, "cannot allocate a list of tensors");
    char digits[9];
    cut_file(model, pieces, digits);
    const char *fault = content ? NULL : write_file(path, pieces, PIECES);
    for (int i = 0; content && i < PIECES; content += pieces[i++].length)
        memcpy(content, pieces[i].start, pieces[i].length);
    free(pieces);
    return fault ? fail(error, PULLBACK_ERROR_FILE, "%s: cannot write: %s", path, fault) : status;
}

pullback_status NAME_save_bytes(const NAME_model *model, void *content, size_t capacity,
                                pullback_error *error) {
    if (!model || !content) return REFUSE("expected a model and memory, got NULL");
    if (capacity < NAME_saved_length())
        return REFUSE("expected room for %zu bytes, got %zu", NAME_saved_length(), capacity);
    return save(model, NULL, content, error);
}

pullback_status NAME_save(const NAME_model *model, const char *weights, pullback_error *error) {
    if (!model || !weights) return REFUSE("expected a model and a path, got NULL");
    return save(model, weights, NULL, error);
}

// ---- Entry points ----

static int64_t discard(NAME_model *model) {
    const int64_t count = model ? waiting(model) : 0;
    if (count) *(int64_t *)model->tensors[max(WAITING, 0)].data = 0;
    return count;
}

// After a failure, a private step's micro-batches would join the next draw. That may hold the same
// example, which would move the sum by twice the bound.
static pullback_status train(NAME_model *model, int stage, const pullback_tensor *tensors,
                             int count, pullback_error *error) {
    pullback_status status = model ? check_settings(model, error) : PULLBACK_OK;
    if (!status && !(status = call(model, stage, tensors, count, error)))
        spoil(model, TRAINED_PREPARATIONS);
    const int64_t discarded = status && IS_PRIVATE ? discard(model) : 0;
    if (discarded && error) {
        const size_t used = strlen(error->message);
        snprintf(error->message + used, sizeof error->message - used,
                 ". The private step has discarded its micro-batches, %" PRId64 " in all", discarded);
    }
    return status;
}

pullback_status NAME_run(NAME_model *model, const pullback_tensor *tensors, int count,
                         pullback_error *error) {
    return train(model, model && waiting(model) ? FINISH : RUN, tensors, count, error);
}

#if IS_STEP

pullback_status NAME_accumulate(NAME_model *model, const pullback_tensor *tensors, int count,
                                pullback_error *error) {
    return train(model, ACCUMULATE, tensors, count, error);
}

int64_t NAME_discard(NAME_model *model) { return discard(model); }

pullback_status NAME_evaluate(NAME_model *model, const pullback_tensor *tensors, int count,
                              pullback_error *error) {
    return call(model, EVALUATE, tensors, count, error);
}

pullback_status NAME_predict(NAME_model *model, const pullback_tensor *tensors, int count,
                             pullback_error *error) {
    return call(model, PREDICT, tensors, count, error);
}

#endif
