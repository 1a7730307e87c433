// What library.inc says of the program, and what a model holds.

// As in runtime/interface.py. Each check also has two reports: a bad position or -1, and a value.
enum role { INPUT, OUTPUT, STATE, FIRST, KEY, SECRET, SUM, REPORT };

struct port {
    enum role role;
    const char *text;  // its type, or for a report the check's message
    int is_in_state_dict;
    unsigned preparations;  // a bit for each that reads it
    pullback_tensor tensor;
};

// A name by which a file may have a port.
struct key {
    const char *text;
    int port;
};

struct setting {
    int port;
    double least, most;
    const char *expected;
};

struct size {
    const char *name;
    int port, axis;  // where a call gives it
    int64_t least, most;
};

enum { RUN, ACCUMULATE, FINISH, EVALUATE, PREDICT, STAGES };

struct stage {
    const char *absence;  // why the library lacks it, or NULL
    const char *names;    // of its inputs and outputs
    int first, end;       // the ports that are its own: those, and its reports
    const int *arguments;
    int argument_count;
    const struct size *sizes;
    int size_count;
    int is_parallel;
    int preparation;  // or -1
    void (*set_limits)(int64_t *limits, const int64_t *largest);
    void (*set_shapes)(pullback_tensor *tensors, const int64_t *sizes);
    double (*most_bytes)(const int64_t *limits);
    void (*prepare)(char *workspace, const int64_t *sizes, void *const *addresses);
    int64_t (*run)(char *workspace);
};

// Defines `ports`, `keys`, `settings`, `stages` and `prepared_bytes`, and the numbers of each.
// The first STORED ports follow `file_header` in a weights file, and all stages share the first
// HELD. The port WAITING counts micro-batches. Training spoils the TRAINED_PREPARATIONS.
#include "library.inc"

struct NAME_model {
    pullback_tensor tensors[PORTS + 1];
    const pullback_tensor *given[PORTS + 1];  // by the present call
    void *addresses[PORTS + 1];
    int64_t *prepared[PREPARATIONS + 1];  // a run that finds 0 in the first word fills it again
    void *seen[STORED + 1];  // of a weight that the caller can write, what those were made from
    int64_t limits[STAGES][MOST_SIZES + 1];  // each stage's sizes, and then its threads
    char *memory, *workspace;                // as allocated, before they are aligned
    int64_t own_bytes;
    int threads;
    struct pool pool;
};

static const struct { const char *name, *code; int bytes; } dtypes[] = {
    {"unknown", "", 0},    {"bool", "BOOL", 1},     {"int8", "I8", 1},     {"int16", "I16", 2},
    {"int32", "I32", 4},   {"int64", "I64", 8},     {"uint8", "U8", 1},    {"uint16", "U16", 2},
    {"uint32", "U32", 4},  {"uint64", "U64", 8},    {"float32", "F32", 4}, {"float64", "F64", 8},
    {"float16", "F16", 2}, {"bfloat16", "BF16", 2},
};
enum { DTYPES = sizeof dtypes / sizeof *dtypes, SHAPE_TEXT = PULLBACK_MAX_RANK * 24 };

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

static char *aligned(char *memory) { return memory + -(uintptr_t)memory % LINE; }

static const char *shape_text(char text[SHAPE_TEXT], int rank, const int64_t *shape) {
    char *end = text;
    *end = 0;
    for (int axis = 0; axis < min(rank, PULLBACK_MAX_RANK); axis++)
        end += snprintf(end, 24, "%s%" PRId64, axis ? ", " : "", shape[axis]);
    return text;
}

// A 16-bit float is the top of a float32. For float16, a product then mends the exponent.
static double widened(uint16_t half, int is_bfloat16) {
    uint32_t bits = (uint32_t)half << 16;
    if (!is_bfloat16) {
        const uint32_t special = (half & 0x7c00) == 0x7c00 ? 0x70000000 : 0;
        bits = (bits & 0x80000000) | (bits & 0x7fffffff) >> 3 | special;
    }
    float value;
    memcpy(&value, &bits, sizeof value);
    return is_bfloat16 ? value : value * 0x1p112;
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
        case PULLBACK_FLOAT16: return widened(*(uint16_t *)x->data, 0);
        case PULLBACK_BFLOAT16: return widened(*(uint16_t *)x->data, 1);
        case PULLBACK_FLOAT32: return *(float *)x->data;
        case PULLBACK_FLOAT64: return *(double *)x->data;
        default: return *(uint8_t *)x->data;
    }
}

static int64_t waiting(const NAME_model *model) {
    return WAITING < 0 ? 0 : *(int64_t *)model->tensors[max(WAITING, 0)].data;
}

static void spoil(NAME_model *model, unsigned preparations) {
    for (int i = 0; i < PREPARATIONS; i++)
        if (preparations >> i & 1) *model->prepared[i] = 0;
}

static pullback_status check_settings(const NAME_model *model, pullback_error *error) {
    for (const struct setting *own = settings; own < settings + SETTINGS; own++) {
        const pullback_tensor *x = &model->tensors[own->port];
        if (!(own->least <= value_of(x) && value_of(x) <= own->most))
            return REFUSE("%s: expected %s, got %g", x->name, own->expected, value_of(x));
    }
    return PULLBACK_OK;
}
