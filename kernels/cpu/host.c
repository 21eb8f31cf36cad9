#include "kernels/cpu/host.h"

#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/macros.h"

enum { MAX_THREADS = 256 };

/* The number in field `field` after `label`, on the first line that starts with it.
 * `otherwise` if there is no such file, line or number: cgroups write "max" for no limit. */
static int64_t read_number(const char *path, const char *label, int field, int64_t otherwise)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return otherwise;
    int64_t number = otherwise;
    for (char line[256]; fgets(line, sizeof line, file);) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *end = line + strlen(label);
        for (int i = 0; i <= field; i++) {
            const char *start = end;
            int64_t value = strtoll(start, &end, 10);
            number = end > start ? value : otherwise;
        }
        break;
    }
    fclose(file);
    return number;
}

int host_n_threads(void)
{
    const char *setting = getenv("OMP_NUM_THREADS");
    int64_t n = setting ? strtol(setting, NULL, 10) : 0;
    if (n > 0)
        return (int)MIN(n, MAX_THREADS);

    cpu_set_t allowed;
    n = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : MAX_THREADS;
    int64_t quota_us = read_number("/sys/fs/cgroup/cpu.max", "", 0, 0);
    int64_t period_us = read_number("/sys/fs/cgroup/cpu.max", "", 1, 0);
    if (quota_us > 0 && period_us > 0)
        n = MIN(n, CEIL_DIV(quota_us, period_us));
    return (int)MIN(n, MAX_THREADS);
}

void host_memory(size_t *free_bytes, size_t *total_bytes)
{
    int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    int64_t available = read_number("/proc/meminfo", "MemAvailable:", 0, total / 1024) * 1024;
    int64_t limit = read_number("/sys/fs/cgroup/memory.max", "", 0, total);
    int64_t used = read_number("/sys/fs/cgroup/memory.stat", "anon ", 0, 0); /* Cached files give way. */
    struct rlimit space; /* ulimit -v, which batch systems set. */
    if (getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur < INT64_MAX) {
        int64_t mapped = read_number("/proc/self/status", "VmSize:", 0, 0) * 1024;
        available = MIN(available, MAX((int64_t)space.rlim_cur - mapped, 0));
    }
    *total_bytes = (size_t)MIN(total, limit);
    *free_bytes = (size_t)MIN(available, MAX(limit - used, 0));
}
