// The functions of library.h, for the one program that library.inc describes.

#define _GNU_SOURCE
#include "library.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sizes.h"
#include "stage.h"
#include "cores.h"
#include "pool.h"

// As in runtime/interface.py. Each check also has two reports: a bad position or -1, and a value.
enum role { INPUT, OUTPUT, STATE, FIRST, KEY, SECRET, REPORT };

struct port {
    enum role role;
    const char *text;  // its type, or for a report the check's message
    pullback_tensor tensor;
};

struct size {
    const char *name;
    int port, axis;  // where a call gives it
    int64_t least, most;
};

// Defines PORTS, SIZES, STORED, IS_PARALLEL, `ports`, `sizes`, `set_shapes` and `most_bytes`.
// Runs keep PREPARED_BYTES that they compute from the ports for which `is_prepared` holds.
// A weights file is `file_header`, and then the ports that `file_order` lists.
#include "library.inc"

struct NAME_model {
    pullback_tensor tensors[PORTS + 1];
    void *addresses[PORTS + 1];  // the last is that of the prepared weights
    int64_t *is_current;         // their first word: a run that finds 0 there prepares them again
    void *seen[PORTS + 1];       // of a weight that the caller can write, what they were made from
    int64_t largest[SIZES + 1];  // the last is the number of threads
    char *memory, *workspace;
    int64_t own_bytes;
    struct pool pool;
};

static const struct { const char *name; int bytes; } dtypes[] = {
    {"unknown", 0}, {"bool", 1},   {"int8", 1},   {"int16", 2},  {"int32", 4},   {"int64", 8},
    {"uint8", 1},   {"uint16", 2}, {"uint32", 4}, {"uint64", 8}, {"float32", 4}, {"float64", 8},
};

__attribute__((format(printf, 3, 4)))
static pullback_status fail(pullback_error *error, pullback_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    return status;
}

#define REFUSE(...) fail(error, PULLBACK_ERROR_ARGUMENT, __VA_ARGS__)

static int is_callers(int port) { return ports[port].role <= OUTPUT; }

static int64_t bytes_of(const pullback_tensor *x) {
    int64_t bytes = dtypes[x->dtype].bytes;
    for (int axis = 0; axis < x->rank; axis++) bytes *= x->shape[axis];
    return bytes;
}

// ---- Weights ----

static pullback_status read_weights(NAME_model *model, const char *path, pullback_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) return fail(error, PULLBACK_ERROR_FILE, "%s: %s", path, strerror(errno));
    const char *fault = NULL;
    for (size_t i = 0; i < sizeof file_header - 1 && !fault; i++)
        if (getc(file) != (unsigned char)file_header[i])
            fault = "expected the tensors that this library was compiled for, got others";
    for (int i = 0; i < STORED && !fault; i++) {
        const pullback_tensor *x = &model->tensors[file_order[i]];
        if ((int64_t)fread(x->data, 1, bytes_of(x), file) != bytes_of(x)) fault = "truncated";
    }
    if (!fault && getc(file) != EOF) fault = "expected it to end after its last tensor";
    if (fault && feof(file)) fault = "truncated";
    if (ferror(file)) fault = strerror(errno);
    fclose(file);
    return fault ? fail(error, PULLBACK_ERROR_FILE, "%s: %s", path, fault) : PULLBACK_OK;
}

// A new file beside `weights`, under a name that nothing had. Sets errno if it returns NULL.
static FILE *create_draft(const char *weights, char draft[PATH_MAX]) {
    for (unsigned number = 0;; number++) {
        if (snprintf(draft, PATH_MAX, "%s.draft-%u", weights, number) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return NULL;
        }
        FILE *file = fopen(draft, "wbxe");
        if (file || errno != EEXIST) return file;
    }
}

// Closes the file. Returns 0 or an errno.
static int write_weights(const NAME_model *model, FILE *file, const char *replaced) {
    struct stat old;
    if (!stat(replaced, &old)) fchmod(fileno(file), old.st_mode & 0777);
    fwrite(file_header, 1, sizeof file_header - 1, file);
    for (int i = 0; i < STORED; i++) {
        const pullback_tensor *x = &model->tensors[file_order[i]];
        fwrite(x->data, 1, bytes_of(x), file);
    }
    int code = fflush(file) || ferror(file) || fsync(fileno(file)) ? errno : 0;
    return fclose(file) && !code ? errno : code;
}

pullback_status NAME_save(const NAME_model *model, const char *weights, pullback_error *error) {
    if (!model || !weights) return REFUSE("expected a model and a path, got NULL");
    struct stat old;
    if (!stat(weights, &old) && !S_ISREG(old.st_mode))
        return fail(error, PULLBACK_ERROR_FILE, "%s: expected a regular file or a new name", weights);
    char draft[PATH_MAX];
    FILE *file = create_draft(weights, draft);
    int code = file ? write_weights(model, file, weights) : errno;
    if (!code && !rename(draft, weights)) return PULLBACK_OK;
    code = code ? code : errno;
    if (file) unlink(draft);
    return fail(error, PULLBACK_ERROR_FILE, "%s: cannot write: %s", weights, strerror(code));
}

// ---- Opening and closing ----

static pullback_status set_up(NAME_model *model, const char *weights, pullback_error *error) {
    for (int i = 0; i < PORTS; i++) {
        model->tensors[i] = ports[i].tensor;
        if (!is_callers(i)) model->own_bytes += whole_lines(bytes_of(&ports[i].tensor));
    }
    model->own_bytes += whole_lines(max(PREPARED_BYTES, LINE));
    double bytes = model->own_bytes + most_bytes(model->largest) + LINE;
    if (bytes > 0x1p52 || !(model->memory = aligned_alloc(LINE, whole_lines(bytes))))
        return fail(error, PULLBACK_ERROR_SYSTEM, "cannot allocate %.0f bytes", bytes);
    model->addresses[PORTS] = model->is_current = memset(model->memory, 0, LINE);
    model->workspace = model->memory + whole_lines(max(PREPARED_BYTES, LINE));
    for (int i = 0; i < PORTS; i++) {
        if (is_callers(i)) continue;
        model->addresses[i] = model->tensors[i].data = model->workspace;
        model->workspace += whole_lines(bytes_of(&model->tensors[i]));
    }
    int code = pool_grow(&model->pool, model->largest[SIZES] - 1);
    if (code) return fail(error, PULLBACK_ERROR_SYSTEM, "cannot start a thread: %s", strerror(code));
    return read_weights(model, weights, error);
}

pullback_status NAME_open(NAME_model **opened, const char *weights, const int64_t *largest,
                          int threads, pullback_error *error) {
    if (opened) *opened = NULL;
    if (!opened || !weights || (SIZES && !largest))
        return REFUSE("expected a place for the model, a path and %d sizes, got NULL", SIZES);
    const char *missing = pullback_missing_feature();
    if (missing)
        return fail(error, PULLBACK_ERROR_PROCESSOR,
                    "expected a processor with %s, got one without", missing);
    if (threads < 0) return REFUSE("threads: expected 0 or more, got %d", threads);
    for (int i = 0; i < SIZES; i++)
        if (largest[i] < 0)
            return REFUSE("largest %s: expected 0 or more, got %" PRId64, sizes[i].name, largest[i]);

    NAME_model *model = calloc(1, sizeof *model);
    if (!model) return fail(error, PULLBACK_ERROR_SYSTEM, "cannot allocate a model");
    pool_create(&model->pool);
    for (int i = 0; i < SIZES; i++) model->largest[i] = min(largest[i], sizes[i].most);
    model->largest[SIZES] = IS_PARALLEL ? min(threads ? threads : usable_cores(), MOST_THREADS) : 1;
    pullback_status status = set_up(model, weights, error);
    if (status) NAME_close(model);
    else *opened = model;
    return status;
}

void NAME_close(NAME_model *model) {
    if (!model) return;
    pool_destroy(&model->pool);
    for (int i = 0; i < PORTS; i++) free(model->seen[i]);
    free(model->memory);
    free(model);
}

pullback_status NAME_find(NAME_model *model, const char *name, pullback_tensor *found,
                          pullback_error *error) {
    if (!model || !name || !found) return REFUSE("expected a model, a name and a tensor, got NULL");
    for (int i = 0; i < STORED; i++) {
        const int port = file_order[i];
        const pullback_tensor *x = &model->tensors[port];
        if (strcmp(name, x->name)) continue;
        if (is_prepared[port] && !model->seen[port]) {
            if (!(model->seen[port] = malloc(bytes_of(x) + 1)))
                return fail(error, PULLBACK_ERROR_SYSTEM, "cannot allocate a copy of %s", name);
            memcpy(model->seen[port], x->data, bytes_of(x));
        }
        *found = *x;
        return PULLBACK_OK;
    }
    return REFUSE("expected the name of a tensor in the weights file, got %s", name);
}

// ---- Running ----

static pullback_status refuse_type(int port, const pullback_tensor *x, pullback_error *error) {
    char shape[PULLBACK_MAX_RANK * 24] = "", *end = shape;
    for (int axis = 0; axis < min(x->rank, PULLBACK_MAX_RANK); axis++)
        end += sprintf(end, "%s%" PRId64, axis ? ", " : "", x->shape[axis]);
    const char *dtype = dtypes[(unsigned)x->dtype <= PULLBACK_FLOAT64 ? x->dtype : 0].name;
    return REFUSE("%s: expected %s, got %s[%s]", x->name, ports[port].text, dtype, shape);
}

// Find the tensor for each of the caller's ports.
static pullback_status match(const pullback_tensor **given, const pullback_tensor *tensors,
                             int count, pullback_error *error) {
    for (const pullback_tensor *x = tensors; x < tensors + count; x++) {
        const char *name = x->name ? x->name : "NULL";
        int i = 0;
        while (i < PORTS && (!is_callers(i) || given[i] || strcmp(name, ports[i].tensor.name))) i++;
        if (i == PORTS || !x->name) return REFUSE("expected one each of %s; got %s", NAMES, name);
        if (x->dtype != ports[i].tensor.dtype || x->rank != ports[i].tensor.rank)
            return refuse_type(i, x, error);
        given[i] = x;
    }
    for (int i = 0; i < PORTS; i++)
        if (is_callers(i) && !given[i])
            return REFUSE("expected one each of %s; got no %s", NAMES, ports[i].tensor.name);
    return PULLBACK_OK;
}

// Read the named sizes, and check all shapes against them.
static pullback_status bind(NAME_model *model, const pullback_tensor **given, int64_t *bound,
                            pullback_error *error) {
    for (int i = 0; i < SIZES; i++) {
        bound[i] = given[sizes[i].port]->shape[sizes[i].axis];
        if (bound[i] < sizes[i].least || bound[i] > model->largest[i])
            return REFUSE("expected the size %s to be from %" PRId64 " to %" PRId64 ", got %" PRId64,
                          sizes[i].name, sizes[i].least, model->largest[i], bound[i]);
    }
    bound[SIZES] = model->largest[SIZES];
    set_shapes(model->tensors, bound);
    for (int i = 0; i < PORTS; i++)
        for (int axis = 0; given[i] && axis < given[i]->rank; axis++)
            if (given[i]->shape[axis] != model->tensors[i].shape[axis] || given[i]->shape[axis] < 0)
                return refuse_type(i, given[i], error);
    return PULLBACK_OK;
}

static int overlap(const void *a, int64_t a_bytes, const void *b, int64_t b_bytes) {
    uintptr_t x = (uintptr_t)a, y = (uintptr_t)b;
    return a_bytes && b_bytes && x < y + b_bytes && y < x + a_bytes;
}

static pullback_status place(NAME_model *model, const pullback_tensor **given,
                             pullback_error *error) {
    for (int i = 0; i < PORTS; i++) {
        const pullback_tensor *x = given[i];
        if (!x) continue;
        if (bytes_of(x) && (!x->data || (uintptr_t)x->data % dtypes[x->dtype].bytes))
            return REFUSE("%s: expected an address aligned to an element, got %p", x->name, x->data);
        if (overlap(x->data, bytes_of(x), model->memory, model->own_bytes))
            return REFUSE("%s: expected memory of its own, got some of the model's", x->name);
        for (int j = 0; j < i && ports[i].role == OUTPUT; j++)
            if (given[j] && overlap(x->data, bytes_of(x), given[j]->data, bytes_of(given[j])))
                return REFUSE("%s: expected memory of its own, got %s's", x->name, given[j]->name);
        model->addresses[i] = x->data;
    }
    return PULLBACK_OK;
}

// Nothing tells when the caller writes through a pointer from NAME_find, so each run looks.
static void notice_writes(NAME_model *model) {
    for (int i = 0; i < PORTS; i++) {
        const pullback_tensor *x = &model->tensors[i];
        if (!model->seen[i] || !memcmp(model->seen[i], x->data, bytes_of(x))) continue;
        memcpy(model->seen[i], x->data, bytes_of(x));
        *model->is_current = 0;
    }
}

static double value_of(const pullback_tensor *x) {
    switch (x->dtype) {
        case PULLBACK_INT8: return *(int8_t *)x->data;
        case PULLBACK_INT16: return *(int16_t *)x->data;
        case PULLBACK_INT32: return *(int32_t *)x->data;
        case PULLBACK_INT64: return *(int64_t *)x->data;
        case PULLBACK_UINT16: return *(uint16_t *)x->data;
        case PULLBACK_UINT32: return *(uint32_t *)x->data;
        case PULLBACK_UINT64: return *(uint64_t *)x->data;
        case PULLBACK_FLOAT32: return *(float *)x->data;
        case PULLBACK_FLOAT64: return *(double *)x->data;
        default: return *(uint8_t *)x->data;
    }
}

static pullback_status conclude(NAME_model *model, pullback_error *error) {
    for (int i = 0; i < PORTS; i++) {
        if (ports[i].role == SECRET) memset(model->addresses[i], 0, bytes_of(&model->tensors[i]));
        if (ports[i].role != REPORT) continue;
        int64_t position = *(int64_t *)model->addresses[i++];
        if (position >= 0)
            return fail(error, PULLBACK_ERROR_DATA, "%s, got %.15g at element %" PRId64,
                        ports[i].text, value_of(&model->tensors[i]), position);
    }
    for (int i = 0; i < PORTS; i++) {
        if (ports[i].role == FIRST) *(uint8_t *)model->addresses[i] = 0;
        if (ports[i].role == KEY) *(uint64_t *)model->addresses[i] += 1;
    }
    return PULLBACK_OK;
}

pullback_status NAME_run(NAME_model *model, const pullback_tensor *tensors, int count,
                         pullback_error *error) {
    if (!model || !tensors) return REFUSE("expected a model and its tensors, got NULL");
    const pullback_tensor *given[PORTS + 1] = {NULL};
    int64_t bound[SIZES + 1];
    pullback_status status;
    if ((status = match(given, tensors, count, error)) ||
        (status = bind(model, given, bound, error)) || (status = place(model, given, error)))
        return status;
    for (int i = 0; i < PORTS; i++) {
        int64_t bytes = ports[i].role == SECRET ? bytes_of(&model->tensors[i]) : 0;
        if (bytes && getrandom(model->addresses[i], bytes, 0) != bytes)
            return fail(error, PULLBACK_ERROR_SYSTEM, "cannot draw a key: %s", strerror(errno));
    }
    notice_writes(model);
    pullback_prepare(model->workspace, bound, model->addresses);
    run_on_pool(&model->pool, model->workspace);
    *model->is_current = 1;
    return conclude(model, error);
}
