// What library.c needs of an operating system, where there is none: no files, and one thread.

#define MOST_THREADS 1

// module.mjs provides it.
__attribute__((import_module("host"), import_name("fill_randomly")))
void fill_randomly(void *start, size_t length);

static const char *draw_secret(void *secret, size_t length) {
    fill_randomly(secret, length);
    return NULL;
}

static const char *read_file(const char *path, char **content, size_t *length) {
    return "there are no files";
}

static const char *write_file(const char *path, const struct piece *pieces, int count) {
    return "there are no files";
}

struct pool {};

static int usable_cores(void) { return 1; }
static void pool_create(struct pool *pool) {}
static int pool_grow(struct pool *pool, int helpers) { return 0; }
static void pool_destroy(struct pool *pool) {}

static void run_on_pool(struct pool *pool, int64_t (*stage)(char *), char *workspace) {
    stage(workspace);
}
