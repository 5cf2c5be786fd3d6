#include "base/cache.h"

#include "base/machine.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

const char *kiln_cache_folder(kiln_arena *arena, const char *name) {
    const char *root, *path;
    if ((root = kiln_environment("KILN_CACHE_DIR")))
        path = kiln_format(arena, "%s/%s", root, name);
    else if ((root = kiln_system_cache_folder(arena)))
        path = kiln_format(arena, "%s/tensorkiln/%s", root, name);
    else
        return NULL;
    /* Private, since the cache holds code that we run. */
    return kiln_folder_make(path, true) ? path : NULL;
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
    const char *folder = kiln_cache_folder(arena, "");
    return folder ? kiln_file_pages(arena, folder, size) : NULL;
}

typedef struct {
    const char *path;
    kiln_file_info info;
} cached_file;

static int freshest_first(const void *a, const void *b) {
    int64_t left = ((const cached_file *)a)->info.last_use,
            right = ((const cached_file *)b)->info.last_use;
    return (left < right) - (left > right);
}

void kiln_cache_trim(const char *folder, int64_t most_bytes) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_paths names = kiln_folder_list(arena, folder);
    KILN_LIST(cached_file) files = {0};
    KILN_EACH (name, &names) {
        cached_file file = {kiln_format(arena, "%s/%s", folder, *name)};
        if (strspn(*name, "0123456789abcdef") >= 16 && kiln_file_stat(file.path, &file.info))
            KILN_PUSH(arena, &files, file);
    }
    if (files.count) qsort(files.items, files.count, sizeof(cached_file), freshest_first);
    KILN_EACH (file, &files)
        if ((most_bytes -= file->info.size) < 0 && file != files.items)
            kiln_file_remove(file->path);
    kiln_arena_destroy(arena);
}
