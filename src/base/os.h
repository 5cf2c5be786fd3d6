/* Files, time and threads. Errors name the path and the system's reason. */
#pragma once

#include "base/arena.h"

typedef struct {
    const void *data;
    size_t size;
    bool release; /* it is part of a mapped file, whose pages are to be dropped once read */
} kiln_bytes;

/* Maps a file read-only until the arena dies. */
kiln_bytes kiln_file_map(kiln_arena *arena, const char *path);
bool kiln_file_exists(const char *path);

/* A mapping shows what is written into its file later, and faults past a new end. So files that are
 * read long after they were mapped are listed, and checked first. A file may be deleted, or have
 * another renamed over it. */
typedef KILN_LIST(const struct kiln_mapped_file *) kiln_mapped_files;
kiln_bytes kiln_file_map_listed(kiln_arena *arena, const char *path, kiln_mapped_files *files);
void kiln_demand_files_unchanged(const kiln_mapped_files *files);

/* For kiln_arena_defer, with a kiln_bytes. */
void kiln_unmap(void *resource);

/* Lets the system drop the pages of part of a mapped file; they come back if read again. */
void kiln_file_release_pages(const void *data, size_t size);

/* Replaces `path` with the pieces joined, whole or not at all. Only a `durable` write waits for the
 * disk; a cache, which checks what it reads, need not. */
void kiln_file_write(const char *path, const kiln_bytes *pieces, size_t count, bool durable);

/* The user's cache folder `name`, created if need be; NULL if there is nowhere to write.
 * It lies under KILN_CACHE_DIR, else under XDG_CACHE_HOME or ~/.cache. */
const char *kiln_cache_folder(kiln_arena *arena, const char *name);

/* For files in a cache, where failure is no error: a file that cannot be read has NULL data. */
kiln_bytes kiln_cache_read(kiln_arena *arena, const char *path);
bool kiln_cache_write(const char *path, const kiln_bytes *pieces, size_t count);

/* Zeroed memory in a nameless file of the cache, so that its pages may be released. It lasts as
 * long as the arena. NULL if the cache has no room. */
void *kiln_cache_pages(kiln_arena *arena, size_t size);

/* Deletes the files that were used longest ago until the rest fit, sparing the newest. */
void kiln_cache_trim(const char *folder, int64_t most_bytes);

/* An environment variable; NULL if it is unset or empty. */
const char *kiln_environment(const char *name);

/* A monotonic clock. */
double kiln_seconds(void);

/* Zeroed pages straight from the system, huge ones where it has them, until the arena dies. */
void *kiln_pages(kiln_arena *arena, size_t size);

const char *kiln_processor_name(kiln_arena *arena);

/* Cores that this process may use, after affinity and container quotas. */
int kiln_core_count(void);

/* Runs task(user, 0..count-1) on up to `threads` (0: every core) threads, the caller's among them.
 * Each call has a guard of its own, and the first failure is raised here. For builds and loads;
 * running a network uses the CPU back end's pool. */
void kiln_parallel(int threads, size_t count, void (*task)(void *user, size_t index), void *user);
