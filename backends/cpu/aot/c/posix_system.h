// system.h for Linux, Android and macOS. A static library meets any libc, so this keeps to the
// functions and the structures that glibc, musl and bionic agree on.

#include <pthread.h>
#include <unistd.h>

#ifdef __APPLE__
static int usable_cores(void) { return max(sysconf(_SC_NPROCESSORS_ONLN), 1); }
#else
#include "cores.h"
#endif

#if defined __APPLE__ || defined __ANDROID__
void arc4random_buf(void *, size_t);

static const char *draw_secret(void *secret, size_t length) {
    arc4random_buf(secret, length);
    return NULL;
}
#else
#include <sys/random.h>

static const char *draw_secret(void *secret, size_t length) {
    return getrandom(secret, length, 0) == (ssize_t)length ? NULL : strerror(errno);
}
#endif

// These set errno if they fail.

static FILE *open_file(const char *path, int is_new) { return fopen(path, is_new ? "wbxe" : "rbe"); }

typedef struct stat file_status;
#define find_file stat
#define replace_file rename
#define remove_file unlink

static void inherit_mode(FILE *file, const file_status *old) {
    fchmod(fileno(file), old->st_mode & 0777);
}

static int sync_file(FILE *file) { return fsync(fileno(file)); }
