// The function that pullback's runner calls. primitives.py has prepared all that it reads.

#include <stddef.h>

// Enough for three tensors, a reordered copy of each, and a scratchpad for each primitive.
enum { MEMORIES = 10, PRIMITIVES = 4 };

struct call {
    // From oneDNN and its OpenMP, so that building this needs neither.
    int (*set_data_handle)(void *memory, void *data);
    int (*execute)(void *primitive, void *stream, int count, const void *arguments);
    const char *(*status_text)(int status);
    int (*get_threads)(void);
    void (*set_threads)(int count);
    void *stream;
    int threads;
    // The first three lie at the call's addresses, and the others in the scratch memory.
    struct { void *handle; size_t offset; } memories[MEMORIES];
    struct { void *handle; int count; const void *arguments; } primitives[PRIMITIVES];
};

const char *execute(const struct call *call, void *const *addresses, char *scratch) {
    int status = 0, threads = call->get_threads();
    call->set_threads(call->threads);
    for (int i = 0; !status && i < MEMORIES && call->memories[i].handle; i++)
        status = call->set_data_handle(
            call->memories[i].handle, i < 3 ? addresses[i] : scratch + call->memories[i].offset);
    for (int i = 0; !status && i < PRIMITIVES && call->primitives[i].handle; i++)
        status = call->execute(call->primitives[i].handle, call->stream, call->primitives[i].count,
                               call->primitives[i].arguments);
    call->set_threads(threads);
    return status ? call->status_text(status) : NULL;
}
