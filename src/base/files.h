/* Reading, mapping and writing files, and listing folders. */
#pragma once

#include "base/paths.h"

typedef struct {
    const void *data;
    size_t size;
    bool release; /* it is part of a mapped file, whose pages are to be dropped once read */
} kiln_bytes;

typedef KILN_LIST(kiln_bytes) kiln_pieces;

/* A regular file's bytes, copied and followed by a zero. */
kiln_bytes kiln_file_read(kiln_arena *arena, const char *path);
bool kiln_file_exists(const char *path);
/* Whether both exist and are one regular file, by whatever links or spellings. */
bool kiln_is_same_file(const char *path, const char *other_path);

typedef struct {
    int64_t size;
    int64_t last_use; /* in seconds */
} kiln_file_info;

/* False unless it is a regular file. */
bool kiln_file_stat(const char *path, kiln_file_info *info);
bool kiln_file_remove(const char *path);

/* The names in a folder, in no order and without "." and ".."; none if it cannot be read. */
kiln_paths kiln_folder_list(kiln_arena *arena, const char *folder);

/* Makes it and its parents if need be, and returns whether files can be written there. */
bool kiln_folder_make(const char *path, bool is_private);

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

/* Zeroed memory in a nameless file of the folder, so that its pages may be released. It lasts as
 * long as the arena. NULL if there is no room. */
void *kiln_file_pages(kiln_arena *arena, const char *folder, size_t size);
