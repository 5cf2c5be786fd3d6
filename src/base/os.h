/* Files, time and threads. Errors name the path and the system's reason. */
#pragma once

#include "base/arena.h"

typedef struct {
    const void *data;
    size_t size;
    bool release; /* it is part of a mapped file, whose pages are to be dropped once read */
} kiln_bytes;

typedef KILN_LIST(kiln_bytes) kiln_pieces;

/* The hash of the hashes of each megabyte of the pieces joined, so that threads can share the work.
 */
uint64_t kiln_checksum(const kiln_bytes *pieces, size_t count);

/* A regular file's bytes, copied and followed by a zero. */
kiln_bytes kiln_file_read(kiln_arena *arena, const char *path);
bool kiln_file_exists(const char *path);
/* Whether both exist and are one regular file, by whatever links or spellings. */
bool kiln_is_same_file(const char *path, const char *other_path);

/* Absolute, so that it outlasts a change of the working folder. The file need not exist. */
const char *kiln_absolute_path(kiln_arena *arena, const char *path);
/* Also with every link followed. NULL if there is no such file. */
const char *kiln_real_path(kiln_arena *arena, const char *path);

/* A file mapped read-only until its arena dies. It shows what is written into the file later. If
 * the file is cut short, reading past its end does not fault, but turns the mapping into zeros. */
typedef struct kiln_mapping kiln_mapping;
kiln_mapping *kiln_mapping_open(kiln_arena *arena, const char *path, kiln_bytes *bytes);

typedef enum {
    KILN_FILE_UNTOUCHED, /* as far as the system can tell without reading it */
    KILN_FILE_TOUCHED,   /* its bytes may have changed, or only such things as its permissions */
    KILN_FILE_WRITTEN,   /* its bytes may have changed, or be the same ones written again */
    KILN_FILE_CUT
} kiln_file_state;
kiln_file_state kiln_mapping_state(const kiln_mapping *mapping);

/* Weights stay in the files that they were read from. Such a file is sealed with checksums once it
 * has been read, and whatever reads it later verifies them before giving a result. Deleting it, or
 * renaming another over it, changes nothing. */
typedef struct {
    kiln_bytes bytes;
    uint64_t checksum;
} kiln_seal;

typedef struct {
    const char *path; /* absolute */
    kiln_bytes bytes;
    const kiln_mapping *mapping;
    KILN_LIST(kiln_seal) seals;
} kiln_mapped_file;

typedef KILN_LIST(kiln_mapped_file) kiln_mapped_files;
kiln_bytes kiln_file_map_listed(kiln_arena *arena, const char *path, kiln_mapped_files *files);
/* Seals each file whole. */
void kiln_seal_files(kiln_arena *arena, kiln_mapped_files *files);
/* The first is quick, as it reads only files that were touched. The second reads them all. */
void kiln_demand_files_unchanged(const kiln_mapped_files *files);
void kiln_verify_files(const kiln_mapped_files *files);

typedef KILN_LIST(const char *) kiln_paths;

/* For kiln_arena_defer, with a kiln_bytes. */
void kiln_unmap(void *resource);

/* Lets the system drop the pages of part of a mapped file; they come back if read again. */
void kiln_file_release_pages(const void *data, size_t size);

/* A file that takes the place of `path` when it is committed, or else dies with its arena. Only a
 * `durable` commit waits for the disk; a cache, which checks what it reads, need not. */
typedef struct kiln_draft kiln_draft;
kiln_draft *kiln_draft_open(kiln_arena *arena, const char *path);
void kiln_draft_write(kiln_draft *draft, const void *data, size_t size);
void kiln_draft_commit(kiln_draft *draft, bool durable);

/* Replaces `path` with the pieces joined, through a draft. */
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

/* Deletes the files that were used longest ago until the rest fit, sparing the newest. Only a name
 * that starts with 16 hexadecimal digits is taken for ours. */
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
