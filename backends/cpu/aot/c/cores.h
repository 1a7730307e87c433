// How many cores this process may keep busy. runtime/cores.py does the same for Python.

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static FILE *open_in(const char *folder, const char *name) {
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < PATH_MAX ? fopen(path, "re") : NULL;
}

// Those that are not there, or are no numbers, stay as they were.
static void read_numbers(const char *folder, const char *name, long long *first, long long *second) {
    FILE *file = open_in(folder, name);
    if (!file) return;
    if (fscanf(file, "%lld", first) == 1 && second && fscanf(file, "%lld", second) != 1) *second = 0;
    fclose(file);
}

static int64_t own_quota(const char *folder) {
    long long quota = 0, period = 0;
    read_numbers(folder, "cpu.max", &quota, &period);
    read_numbers(folder, "cpu.cfs_quota_us", &quota, NULL);
    read_numbers(folder, "cpu.cfs_period_us", &period, NULL);
    return quota > 0 && period > 0 ? (quota + period - 1) / period : INT_MAX;
}

// The least quota of the group at `path` and of its ancestors. `mount` shows the group at `root`.
static int64_t inherited_quota(const char *path, const char *root, const char *mount) {
    size_t length = strcmp(root, "/") ? strlen(root) : 0;
    int is_below = !strncmp(path, root, length) && path[length] == '/' && !strstr(path, "/..");
    char folder[PATH_MAX];
    if (snprintf(folder, PATH_MAX, "%s%s", mount, is_below ? path + length : "") >= PATH_MAX)
        return INT_MAX;
    int64_t least = own_quota(folder);
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = 0;
        least = min(least, own_quota(folder));
    }
    return least;
}

static int lists_cpu(char *names) {
    for (char *name; (name = strsep(&names, ","));)
        if (!strcmp(name, "cpu")) return 1;
    return 0;
}

static int64_t group_quota(const char *process, const char *path, int is_version_2) {
    FILE *mounts = open_in(process, "mountinfo");
    if (!mounts) return INT_MAX;
    int64_t least = INT_MAX;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, mounts) > 0;) {
        char root[1024], mount[1024], type[16], options[256], *rest = strstr(line, " - ");
        if (!rest || sscanf(line, "%*s %*s %*s %1023s %1023s", root, mount) != 2 ||
            sscanf(rest, " - %15s %*s %255s", type, options) != 2)
            continue;
        if (is_version_2 ? !strcmp(type, "cgroup2") : !strcmp(type, "cgroup") && lists_cpu(options))
            least = min(least, inherited_quota(path, root, mount));
    }
    free(line);
    fclose(mounts);
    return least;
}

// The cores that the control groups of a process pay for, rounded up. INT_MAX if none limits it.
static int64_t cpu_quota(const char *process) {
    FILE *groups = open_in(process, "cgroup");
    if (!groups) return INT_MAX;
    int64_t least = INT_MAX;
    char *line = NULL;
    for (size_t room = 0; getline(&line, &room, groups) > 0;) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":"), *path = strsep(&rest, "\n");
        if (!path) continue;
        int is_version_2 = !*controllers;
        if (is_version_2 || lists_cpu(controllers))
            least = min(least, group_quota(process, path, is_version_2));
    }
    free(line);
    fclose(groups);
    return least;
}

static int usable_cores(void) {
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return 1;
    return min(CPU_COUNT(&allowed), cpu_quota("/proc/self"));
}
