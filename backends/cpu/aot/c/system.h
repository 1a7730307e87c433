// All that the library needs of an operating system: files, secrets, cores and threads.
// A function that returns text returns NULL, or else why it has failed.

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cores.h"
#include "pool.h"

static const char *draw_secret(void *secret, size_t length) {
    return getrandom(secret, length, 0) == (ssize_t)length ? NULL : strerror(errno);
}

// A pipe does not tell its length, so `room` is only a guess.
static const char *read_all(FILE *file, size_t room, char **content, size_t *length) {
    for (;; room *= 2) {
        char *larger = room < SIZE_MAX / 2 ? realloc(*content, room) : NULL;
        if (!larger) return strerror(ENOMEM);
        *content = larger;
        *length += fread(larger + *length, 1, room - *length, file);
        if (*length < room) return ferror(file) ? strerror(errno) : NULL;
    }
}

// `content` starts as NULL and `length` as 0. The caller frees the former in any case.
static const char *read_file(const char *path, char **content, size_t *length) {
    FILE *file = fopen(path, "rbe");
    if (!file) return strerror(errno);
    struct stat found;
    const char *fault = "expected a regular file";
    if (!fstat(fileno(file), &found) && (S_ISREG(found.st_mode) || S_ISFIFO(found.st_mode)))
        fault = read_all(file, found.st_size + 1, content, length);
    fclose(file);
    return fault;
}

// A new file beside `path`, under a name that nothing had. Sets errno if it returns NULL.
static FILE *create_draft(const char *path, char draft[PATH_MAX]) {
    for (unsigned number = 0;; number++) {
        if (snprintf(draft, PATH_MAX, "%s.draft-%u", path, number) >= PATH_MAX) {
            errno = ENAMETOOLONG;
            return NULL;
        }
        FILE *file = fopen(draft, "wbxe");
        if (file || errno != EEXIST) return file;
    }
}

// An earlier file is replaced whole, or not at all.
static const char *write_file(const char *path, const struct piece *pieces, int count) {
    struct stat old;
    const int exists = !stat(path, &old);
    if (exists && !S_ISREG(old.st_mode)) return "expected a regular file or a new name";
    char draft[PATH_MAX];
    FILE *file = create_draft(path, draft);
    if (!file) return strerror(errno);
    if (exists) fchmod(fileno(file), old.st_mode & 0777);
    for (int i = 0; i < count; i++) fwrite(pieces[i].start, 1, pieces[i].length, file);
    int code = fflush(file) || ferror(file) || fsync(fileno(file)) ? errno : 0;
    if (fclose(file) && !code) code = errno;
    if (!code && rename(draft, path)) code = errno;
    if (code) unlink(draft);
    return code ? strerror(code) : NULL;
}
