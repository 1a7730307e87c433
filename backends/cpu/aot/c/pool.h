// Threads that sleep until there is a stage to run.
//
// Any one thread can run a whole stage, and the others merely join in. So the caller starts at
// once, and a helper that has not woken by the end is not waited for.

#define MOST_THREADS 256

struct pool {
    pthread_mutex_t lock;
    char spare[8];  // on aarch64, glibc's mutex is that much longer than musl's
    pthread_cond_t has_work, is_idle;
    pthread_t helpers[MOST_THREADS - 1];
    int count, openings, busy, is_closing;
    int64_t (*stage)(char *);
    char *workspace;
};

static void *help(void *argument) {
    struct pool *pool = argument;
    pthread_mutex_lock(&pool->lock);
    while (!pool->is_closing) {
        if (!pool->openings) {
            pthread_cond_wait(&pool->has_work, &pool->lock);
            continue;
        }
        pool->openings--, pool->busy++;
        pthread_mutex_unlock(&pool->lock);
        pool->stage(pool->workspace);
        pthread_mutex_lock(&pool->lock);
        if (!--pool->busy) pthread_cond_signal(&pool->is_idle);
    }
    pthread_mutex_unlock(&pool->lock);
    return NULL;
}

static void pool_create(struct pool *pool) {
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->has_work, NULL);
    pthread_cond_init(&pool->is_idle, NULL);
}

// Returns 0 or an errno.
static int pool_grow(struct pool *pool, int helpers) {
    for (int code; pool->count < helpers; pool->count++)
        if ((code = pthread_create(&pool->helpers[pool->count], NULL, help, pool))) return code;
    return 0;
}

static void run_on_pool(struct pool *pool, int64_t (*stage)(char *), char *workspace) {
    pthread_mutex_lock(&pool->lock);
    pool->stage = stage, pool->workspace = workspace, pool->openings = pool->count;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
    stage(workspace);
    pthread_mutex_lock(&pool->lock);
    pool->openings = 0;
    while (pool->busy) pthread_cond_wait(&pool->is_idle, &pool->lock);
    pthread_mutex_unlock(&pool->lock);
}

static void pool_destroy(struct pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->is_closing = 1;
    pthread_cond_broadcast(&pool->has_work);
    pthread_mutex_unlock(&pool->lock);
    for (int i = 0; i < pool->count; i++) pthread_join(pool->helpers[i], NULL);
    pthread_cond_destroy(&pool->is_idle);
    pthread_cond_destroy(&pool->has_work);
    pthread_mutex_destroy(&pool->lock);
}
