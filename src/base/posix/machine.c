#include "base/machine.h"

#include "base/numbers.h"
#include "base/posix/posix.h"
#include "base/text.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

const char *kiln_environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

const char *kiln_system_cache_folder(kiln_arena *arena) {
    const char *chosen = kiln_environment("XDG_CACHE_HOME"), *home = kiln_environment("HOME");
    return chosen ? chosen : home ? kiln_format(arena, "%s/.cache", home) : NULL;
}

double kiln_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

void *kiln_pages(kiln_arena *arena, size_t size) {
    enum { PAGE = 4096, HUGE_PAGE = 2 << 20 };
#ifdef KILN_SANITIZED
    char *watched = kiln_alloc(arena, 1, size > PTRDIFF_MAX ? size : size + PAGE);
    return watched + -(uintptr_t)watched % PAGE;
#endif
    size_t alignment = size >= HUGE_PAGE ? HUGE_PAGE : 1;
    kiln_bytes *mapping = KILN_NEW(arena, kiln_bytes, 1);
    mapping->size = size > PTRDIFF_MAX ? size : size + alignment;
    char *pages =
        mmap(NULL, mapping->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED)
        kiln_raise(KILN_ERROR_MEMORY, "out of host memory (%zu bytes wanted)", size);
    mapping->data = pages;
    kiln_arena_defer(arena, kiln_unmap, mapping);
    pages += -(uintptr_t)pages & (alignment - 1);
    if (size >= HUGE_PAGE) madvise(pages, size, MADV_HUGEPAGE);
    return pages;
}

const char *kiln_processor_name(kiln_arena *arena) {
    char line[256], name[256] = "CPU";
    FILE *file = fopen("/proc/cpuinfo", "re");
    while (file && fgets(line, sizeof line, file))
        if (sscanf(line, "model name : %255[^\n]", name) == 1) break;
    if (file) fclose(file);
    return kiln_string(arena, name, strlen(name));
}

/* Up to two numbers from a file's first line; 0 for those that are not there. */
static void read_numbers(const char *path, int64_t *first, int64_t *second) {
    char line[64], *rest = line;
    FILE *file = fopen(path, "re");
    if (!file) return;
    if (fgets(line, sizeof line, file)) {
        *first = strtoll(line, &rest, 10);
        if (second) *second = strtoll(rest, NULL, 10);
    }
    fclose(file);
}

size_t kiln_available_memory(void) {
    int64_t page = sysconf(_SC_PAGESIZE), bytes = sysconf(_SC_AVPHYS_PAGES) * page;
    char line[128];
    FILE *file = fopen("/proc/meminfo", "re");
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, "MemAvailable:", 13) == 0) bytes = strtoll(line + 13, NULL, 10) * 1024;
    if (file) fclose(file);
    int64_t limit = 0, mapped = 0, resident = 0;
    read_numbers("/sys/fs/cgroup/memory/memory.limit_in_bytes", &limit, NULL);
    read_numbers("/sys/fs/cgroup/memory.max", &limit, NULL);
    read_numbers("/proc/self/statm", &mapped, &resident);
    if (limit > 0) bytes = kiln_min(bytes, limit - resident * page);
    return (size_t)kiln_max(bytes, 0);
}

int kiln_core_count(void) {
    cpu_set_t allowed;
    int64_t cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                                   : CPU_COUNT(&allowed);
    int64_t quota = 0, period = 0;
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", &quota, NULL);
    read_numbers("/sys/fs/cgroup/cpu/cpu.cfs_period_us", &period, NULL);
    read_numbers("/sys/fs/cgroup/cpu.max", &quota, &period);
    if (quota > 0 && period > 0) cores = kiln_min(cores, kiln_ceil_div(quota, period));
    return (int)kiln_max(cores, 1);
}

bool kiln_system_has_arm_dot_product(void) {
#ifdef HWCAP_ASIMDDP
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}
