/* The user's cache folder. Nothing that goes wrong there is an error. */
#pragma once

#include "base/files.h"

/* The user's cache folder `name`, created if need be; NULL if there is nowhere to write.
 * It lies under KILN_CACHE_DIR, else under the system's folder for caches. */
const char *kiln_cache_folder(kiln_arena *arena, const char *name);

/* For files in a cache, where failure is no error: a file that cannot be read has NULL data. */
kiln_bytes kiln_cache_read(kiln_arena *arena, const char *path);
bool kiln_cache_write(const char *path, const kiln_bytes *pieces, size_t count);

/* Zeroed memory in a nameless file of the cache, so that its pages may be released. It lasts as
 * long as the arena. NULL if the cache has no room. */
void *kiln_cache_pages(kiln_arena *arena, size_t size);

/* Deletes the files that were used longest ago until the rest fit, sparing the newest. Only a name
 * that starts with 16 hexadecimal digits is taken for ours. */
void kiln_cache_trim(const char *folder, int64_t most_bytes);
