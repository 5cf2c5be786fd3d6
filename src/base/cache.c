/* The user's cache folder. Nothing that goes wrong there is an error. */
#include "base/os.h"
#include "base/text.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

const char *kiln_cache_folder(kiln_arena *arena, const char *name) {
    const char *root;
    char *path;
    if ((root = kiln_environment("KILN_CACHE_DIR")))
        path = kiln_format(arena, "%s/%s", root, name);
    else if ((root = kiln_environment("XDG_CACHE_HOME")))
        path = kiln_format(arena, "%s/tensorkiln/%s", root, name);
    else if ((root = kiln_environment("HOME")))
        path = kiln_format(arena, "%s/.cache/tensorkiln/%s", root, name);
    else
        return NULL;
    if (!access(path, W_OK | X_OK)) return path;
    /* Private, since the cache holds code that we run. */
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    mkdir(path, 0700);
    return access(path, W_OK | X_OK) ? NULL : path;
}

static kiln_status try_write(const char *path, const kiln_bytes *pieces, size_t count) {
    KILN_GUARD(NULL);
    kiln_file_write(path, pieces, count, false);
    return kiln_guard_leave();
}

bool kiln_cache_write(const char *path, const kiln_bytes *pieces, size_t count) {
    return try_write(path, pieces, count) == KILN_OK;
}

static kiln_status try_read(kiln_arena *arena, const char *path, kiln_bytes *file) {
    KILN_GUARD(NULL);
    *file = kiln_file_read(arena, path);
    return kiln_guard_leave();
}

kiln_bytes kiln_cache_read(kiln_arena *arena, const char *path) {
    kiln_bytes file = {0};
    try_read(arena, path, &file);
    return file;
}

void *kiln_cache_pages(kiln_arena *arena, size_t size) {
    kiln_bytes *mapping = KILN_NEW(arena, kiln_bytes, 1);
    const char *folder = kiln_cache_folder(arena, "");
    int file = folder ? open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600) : -1;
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

typedef struct {
    const char *name;
    int64_t bytes;
    time_t last_use;
} cached_file;

static int freshest_first(const void *a, const void *b) {
    time_t left = ((const cached_file *)a)->last_use, right = ((const cached_file *)b)->last_use;
    return (left < right) - (left > right);
}

static void close_folder(void *folder) { closedir(folder); }

void kiln_cache_trim(const char *folder, int64_t most_bytes) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    DIR *listing = opendir(folder);
    if (!listing) return;
    kiln_arena_defer(arena, close_folder, listing);
    KILN_LIST(cached_file) files = {0};
    struct stat status;
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strspn(entry->d_name, "0123456789abcdef") >= 16 &&
            !fstatat(dirfd(listing), entry->d_name, &status, 0) && S_ISREG(status.st_mode))
            KILN_PUSH(arena, &files,
                      {kiln_format(arena, "%s", entry->d_name), status.st_size,
                       status.st_atime > status.st_mtime ? status.st_atime : status.st_mtime});
    if (files.count) qsort(files.items, files.count, sizeof(cached_file), freshest_first);
    KILN_EACH (file, &files)
        if ((most_bytes -= file->bytes) < 0 && file != files.items)
            unlinkat(dirfd(listing), file->name, 0);
    kiln_arena_destroy(arena);
}
