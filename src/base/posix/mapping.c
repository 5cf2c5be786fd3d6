/* Mapped files. Reading one past its end raises SIGBUS, and any process may move that end at any
 * time, so a handler turns such a fault into a state that its reader reports. */
#include "base/posix/posix.h"
#include "base/threads.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The handler can take no lock, so these are only ever added to the list, and reused. */
typedef struct watch {
    struct watch *next;
    atomic_bool is_taken, has_faulted;
    char *_Atomic start; /* NULL unless a mapping is being watched */
    atomic_size_t size;
} watch;

struct kiln_mapping {
    watch *watch; /* NULL for an empty file */
    const char *path;
    struct stat status;
};

static watch *_Atomic watches;
static struct sigaction earlier_action;

static void pass_on(int number, siginfo_t *info, void *context) {
    bool was_sent = info->si_code <= 0;
    if (earlier_action.sa_handler == SIG_IGN && was_sent) return;
    if (earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, info, context);
    } else {
        earlier_action.sa_handler(number);
    }
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    for (watch *each = watches; each && info->si_code > 0; each = each->next) {
        char *start = each->start;
        size_t size = each->size;
        if (!start || (uintptr_t)info->si_addr - (uintptr_t)start >= size || start != each->start)
            continue;
        each->has_faulted = true;
        if (mmap(start, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == start)
            return;
    }
    pass_on(number, info, context);
}

static void install_handler(void) {
    struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(SIGBUS, &action, &earlier_action);
}

/* In case the library is unloaded. */
__attribute__((destructor)) static void remove_handler(void) {
    struct sigaction current;
    if (!sigaction(SIGBUS, NULL, &current) && current.sa_sigaction == on_bus_error)
        sigaction(SIGBUS, &earlier_action, NULL);
}

static void end_watch(void *resource) {
    watch *ended = resource;
    char *start = atomic_exchange(&ended->start, NULL);
    if (start) munmap(start, ended->size);
    ended->has_faulted = false;
    ended->is_taken = false;
}

static watch *begin_watch(kiln_arena *arena) {
    static kiln_once once;
    kiln_call_once(&once, install_handler);
    watch *found = watches;
    while (found && atomic_exchange(&found->is_taken, true)) found = found->next;
    if (!found) {
        found = calloc(1, sizeof *found);
        if (!found) kiln_raise(KILN_ERROR_MEMORY, "out of host memory");
        found->is_taken = true;
        found->next = watches;
        while (!atomic_compare_exchange_weak(&watches, &found->next, found)) continue;
    }
    kiln_arena_defer(arena, end_watch, found);
    return found;
}

kiln_mapping *kiln_mapping_open(kiln_arena *arena, const char *path, kiln_bytes *bytes) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    kiln_mapping *mapping = KILN_NEW(arena, kiln_mapping, 1);
    int file = kiln_open_regular(work, path, &mapping->status);
    size_t size = (size_t)mapping->status.st_size;
    mapping->path = kiln_absolute_path(arena, path);
    *bytes = (kiln_bytes){"", size};
    if (size) {
        mapping->watch = begin_watch(arena);
        char *start = mmap(NULL, size, PROT_READ, MAP_PRIVATE, file, 0);
        if (start == MAP_FAILED) kiln_cannot_read(path, strerror(errno));
        mapping->watch->size = size;
        mapping->watch->start = start;
        bytes->data = start;
    }
    kiln_arena_destroy(work);
    return mapping;
}

/* A system call fails where a load would fault, even if the program has taken SIGBUS for itself. */
static bool can_be_read(const char *byte) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) return true;
    bool faults = write(ends[1], byte, 1) < 0 && errno == EFAULT;
    close(ends[0]);
    close(ends[1]);
    return !faults;
}

static bool is_same_time(struct timespec a, struct timespec b) {
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

kiln_file_state kiln_mapping_state(const kiln_mapping *mapping) {
    const watch *pages = mapping->watch;
    const struct stat *then = &mapping->status;
    struct stat now;
    if (!pages) return KILN_FILE_UNTOUCHED;
    if (pages->has_faulted || !can_be_read(pages->start + pages->size - 1)) return KILN_FILE_CUT;
    if (stat(mapping->path, &now) || now.st_dev != then->st_dev || now.st_ino != then->st_ino)
        return KILN_FILE_UNTOUCHED;
    if (now.st_size != then->st_size || !is_same_time(now.st_mtim, then->st_mtim))
        return KILN_FILE_WRITTEN;
    return is_same_time(now.st_ctim, then->st_ctim) ? KILN_FILE_UNTOUCHED : KILN_FILE_TOUCHED;
}

void kiln_unmap(void *resource) {
    const kiln_bytes *mapping = resource;
    munmap((void *)mapping->data, mapping->size);
}

void kiln_file_release_pages(const void *data, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skip = -(uintptr_t)data & (page - 1);
    if (size >= skip + page)
        madvise((char *)data + skip, (size - skip) & ~(page - 1), MADV_DONTNEED);
}

void *kiln_file_pages(kiln_arena *arena, const char *folder, size_t size) {
    kiln_bytes *mapping = KILN_NEW(arena, kiln_bytes, 1);
    int file = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    if (file < 0) return NULL;
    void *pages = fallocate(file, 0, 0, (off_t)size) /* or a full disk would be a fault later */
                      ? MAP_FAILED
                      : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (pages == MAP_FAILED) return NULL;
    *mapping = (kiln_bytes){pages, size};
    kiln_arena_defer(arena, kiln_unmap, mapping);
    return pages;
}
