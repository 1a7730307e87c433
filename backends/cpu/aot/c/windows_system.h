// system.h for Windows. Paths are UTF-8.

#define WIN32_LEAN_AND_MEAN
#define NOMINMAX
#define NOGDI
#define NOUSER
#include <windows.h>

#include <bcrypt.h>
#include <io.h>

// What pool.h needs of POSIX's threads.
typedef SRWLOCK pthread_mutex_t;
typedef CONDITION_VARIABLE pthread_cond_t;
#define pthread_mutex_init(lock, options) InitializeSRWLock(lock)
#define pthread_mutex_lock AcquireSRWLockExclusive
#define pthread_mutex_unlock ReleaseSRWLockExclusive
#define pthread_mutex_destroy (void)
#define pthread_cond_init(condition, options) InitializeConditionVariable(condition)
#define pthread_cond_wait(condition, lock) SleepConditionVariableSRW(condition, lock, INFINITE, 0)
#define pthread_cond_signal WakeConditionVariable
#define pthread_cond_broadcast WakeAllConditionVariable
#define pthread_cond_destroy (void)

typedef struct {
    HANDLE handle;
    void *(*function)(void *), *argument;
} pthread_t;

static DWORD WINAPI run_thread(void *argument) {
    pthread_t *thread = argument;
    thread->function(thread->argument);
    return 0;
}

static int pthread_create(pthread_t *thread, void *options, void *(*function)(void *), void *argument) {
    thread->function = function, thread->argument = argument;
    return (thread->handle = CreateThread(NULL, 0, run_thread, thread, 0, NULL)) ? 0 : EAGAIN;
}

static void pthread_join(pthread_t thread, void **result) {
    WaitForSingleObject(thread.handle, INFINITE);
    CloseHandle(thread.handle);
}

static int usable_cores(void) {
    DWORD_PTR own, all;
    if (!GetProcessAffinityMask(GetCurrentProcess(), &own, &all)) return 1;
    // The mask is 0 if the process spans several groups of processors.
    return own ? __builtin_popcountll(own) : (int)GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
}

static const char *draw_secret(void *secret, size_t length) {
    const int failed = BCryptGenRandom(NULL, secret, length, BCRYPT_USE_SYSTEM_PREFERRED_RNG);
    return failed ? "BCryptGenRandom has failed" : NULL;
}

// These set errno if they fail.

static int widen(const char *path, wchar_t wide[LONGEST_PATH]) {
    if (MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, LONGEST_PATH)) return 1;
    errno = GetLastError() == ERROR_INSUFFICIENT_BUFFER ? ENAMETOOLONG : EILSEQ;
    return 0;
}

static FILE *open_file(const char *path, int is_new) {
    wchar_t wide[LONGEST_PATH];
    return widen(path, wide) ? _wfopen(wide, is_new ? L"wbxN" : L"rbN") : NULL;
}

typedef struct _stat64 file_status;

static int find_file(const char *path, file_status *found) {
    wchar_t wide[LONGEST_PATH];
    return widen(path, wide) ? _wstat64(wide, found) : -1;
}

// A new file has the permissions of its folder.
static void inherit_mode(FILE *file, const file_status *old) {}

static int sync_file(FILE *file) { return _commit(fileno(file)); }

static int replace_file(const char *draft, const char *path) {
    wchar_t from[LONGEST_PATH], to[LONGEST_PATH];
    if (!widen(draft, from) || !widen(path, to)) return -1;
    if (MoveFileExW(from, to, MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH)) return 0;
    errno = EACCES;  // It is read-only, or another program has it open.
    return -1;
}

static void remove_file(const char *path) {
    wchar_t wide[LONGEST_PATH];
    if (widen(path, wide)) _wremove(wide);
}
