// All that the library needs of an operating system: files, secrets, cores and threads.
// A function that returns text returns NULL, or else why it has failed.

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define LONGEST_PATH 4096

#ifdef _WIN32
#include "windows_system.h"
#else
#include "posix_system.h"
#endif

#include "pool.h"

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
    file_status found;
    if (find_file(path, &found)) return strerror(errno);
    if (!S_ISREG(found.st_mode) && !S_ISFIFO(found.st_mode)) return "expected a regular file";
    FILE *file = open_file(path, 0);
    if (!file) return strerror(errno);
    const char *fault = read_all(file, found.st_size + 1, content, length);
    fclose(file);
    return fault;
}

// A new file beside `path`, under a name that nothing had. Sets errno if it returns NULL.
static FILE *create_draft(const char *path, char draft[LONGEST_PATH]) {
    for (unsigned number = 0;; number++) {
        if (snprintf(draft, LONGEST_PATH, "%s.draft-%u", path, number) >= LONGEST_PATH) {
            errno = ENAMETOOLONG;
            return NULL;
        }
        FILE *file = open_file(draft, 1);
        if (file || errno != EEXIST) return file;
    }
}

// An earlier file is replaced whole, or not at all.
static const char *write_file(const char *path, const struct piece *pieces, int count) {
    file_status old;
    const int exists = !find_file(path, &old);
    if (exists && !S_ISREG(old.st_mode)) return "expected a regular file or a new name";
    char draft[LONGEST_PATH];
    FILE *file = create_draft(path, draft);
    if (!file) return strerror(errno);
    if (exists) inherit_mode(file, &old);
    for (int i = 0; i < count; i++) fwrite(pieces[i].start, 1, pieces[i].length, file);
    int code = fflush(file) || ferror(file) || sync_file(file) ? errno : 0;
    if (fclose(file) && !code) code = errno;
    if (!code && replace_file(draft, path)) code = errno;
    if (code) remove_file(draft);
    return code ? strerror(code) : NULL;
}
