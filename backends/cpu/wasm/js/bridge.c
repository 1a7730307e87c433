// What module.mjs calls: the library for C, with one model, and with memory found for each call.

#include "library.c.inc"

// Defines `description`, which is JSON for module.mjs.
#include "bridge.inc"

#define EXPORT(name) __attribute__((export_name(name)))
#define PAGE 65536

static net_model *model;
static pullback_error failure, *const error = &failure;
static pullback_tensor tensors[PORTS + 1];  // a call's inputs, and then its outputs
static int tensor_count;

EXPORT("description") const char *get_description(void) { return description; }
EXPORT("message") const char *get_message(void) { return failure.message; }
EXPORT("tensor") pullback_tensor *get_tensor(int number) { return &tensors[number]; }

// Memory that is the caller's until it asks again, or NULL. WebAssembly never gives memory back,
// and malloc would leave a hole at each larger call. So this grows where it lies, if it can.
EXPORT("borrow") char *borrow(double bytes) {
    static size_t start, end;
    const size_t top = __builtin_wasm_memory_size(0) * PAGE;
    if (start && bytes <= end - start) return (char *)start;
    const size_t first = end == top ? start : top;
    const double pages = ceil((first + fmax(bytes, 1) - top) / PAGE);
    if (pages > MOST_BYTES / PAGE || __builtin_wasm_memory_grow(0, pages) == SIZE_MAX) {
        fail(error, PULLBACK_ERROR_SYSTEM,
             "cannot allocate %.0f bytes; WebAssembly has at most %.0f in all", bytes, MOST_BYTES);
        return NULL;
    }
    start = first, end = top + (size_t)pages * PAGE;
    return (char *)start;
}

EXPORT("open") pullback_status open_weights(const void *content, size_t length) {
    const int64_t nothing[MOST_SIZES + 1] = {0};
    pullback_status status = net_open_bytes(&model, content, length, nothing, 1, error);
    // Each call brings a workspace of its own, so only the code limits its sizes.
    for (int i = 0; i < STAGES && !status; i++)
        for (int j = 0; j < stages[i].size_count; j++) model->limits[i][j] = stages[i].sizes[j].most;
    return status;
}

// With a line that kernels may read beyond the end. As a double, since it may be vast.
static double room_for(const pullback_tensor *x) {
    double bytes = dtypes[x->dtype].bytes;
    for (int axis = 0; axis < x->rank; axis++) bytes *= x->shape[axis];
    return (ceil(bytes / LINE) + 1) * LINE;
}

// Given the rank and the shape of each input, fill in all the rest of `tensors`.
EXPORT("lay_out") pullback_status lay_out(int number) {
    const struct stage *stage = &stages[number == RUN && waiting(model) ? FINISH : number];
    int64_t sizes[MOST_SIZES + 1];
    for (int i = 0; i < stage->size_count; i++)
        sizes[i] = tensors[stage->sizes[i].port - stage->first].shape[stage->sizes[i].axis];
    stage->set_shapes(model->tensors, sizes);
    tensor_count = 0;
    for (int i = stage->first; i < stage->end && is_callers(i); i++) {
        pullback_tensor *x = &tensors[tensor_count++];
        if (ports[i].role == OUTPUT) *x = model->tensors[i];
        x->name = ports[i].tensor.name, x->dtype = ports[i].tensor.dtype;
    }
    pullback_status status;
    if ((status = match(model, stage, tensors, tensor_count, error)) ||
        (status = bind_sizes(model, stage, sizes, error)))
        return status;

    double bytes = stage->most_bytes(sizes) + LINE;
    for (int i = 0; i < tensor_count; i++) bytes += room_for(&tensors[i]);
    char *next = borrow(bytes);
    if (!next) return PULLBACK_ERROR_SYSTEM;
    for (int i = 0; i < tensor_count; next += (size_t)room_for(&tensors[i++])) tensors[i].data = next;
    model->workspace = next;
    return PULLBACK_OK;
}

EXPORT("call") pullback_status call_stage(int number) {
    if (number == RUN || number == ACCUMULATE)
        return train(model, number == RUN && waiting(model) ? FINISH : number, tensors, tensor_count,
                     error);
    return call(model, number, tensors, tensor_count, error);
}

EXPORT("discard") int discard_micro_batches(void) { return discard(model); }

// Unlike net_find, this does not watch for writes. module.mjs writes only to settings.
EXPORT("find") const pullback_tensor *find(const char *name) {
    for (int i = 0; i < KEYS; i++)
        if (!strcmp(name, keys[i].text)) return &model->tensors[keys[i].port];
    REFUSE("expected the name of a tensor in the weights file, got %s", name);
    return NULL;
}

EXPORT("check_settings") pullback_status check(void) { return check_settings(model, error); }
EXPORT("saved_length") size_t saved_length(void) { return net_saved_length(); }

EXPORT("save") pullback_status save_weights(void *content) {
    return net_save_bytes(model, content, net_saved_length(), error);
}

EXPORT("load") pullback_status load_weights(const void *content, size_t length) {
    return net_load_bytes(model, content, length, error);
}
