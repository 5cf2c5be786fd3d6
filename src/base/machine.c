/* The clock, memory, processor and threads. */
#include "base/numbers.h"
#include "base/os.h"
#include "base/text.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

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

typedef struct {
    void (*task)(void *user, size_t index);
    void *user;
    size_t count;
    atomic_size_t next;
    atomic_bool failed;
    kiln_error first_failure;
} job;

static kiln_status run_task(const job *work, size_t index, kiln_error *error) {
    KILN_GUARD(error);
    work->task(work->user, index);
    return kiln_guard_leave();
}

static void *take_tasks(void *argument) {
    job *work = argument;
    kiln_error error;
    for (size_t index; !work->failed && (index = work->next++) < work->count;)
        if (run_task(work, index, &error) && !atomic_exchange(&work->failed, true))
            work->first_failure = error;
    return NULL;
}

void kiln_parallel(int threads, size_t count, void (*task)(void *user, size_t index), void *user) {
    enum { MOST_HELPERS = 127, STACK_BYTES = 16 << 20 /* NVRTC recurses deeply */ };
    job work = {.task = task, .user = user, .count = count};
    if (threads <= 0 && count > 1) threads = kiln_core_count();
    int64_t wanted = kiln_min(kiln_min(threads, (int64_t)count) - 1, MOST_HELPERS), started = 0;
    pthread_t helpers[MOST_HELPERS];
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    while (started < wanted && !pthread_create(&helpers[started], &attributes, take_tasks, &work))
        started++;
    pthread_attr_destroy(&attributes);
    take_tasks(&work);
    while (started) pthread_join(helpers[--started], NULL);
    if (work.failed) kiln_raise(work.first_failure.code, "%s", work.first_failure.message);
}
