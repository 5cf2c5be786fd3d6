/* Paths, and files that are written whole or not at all. */
#include "base/os.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool kiln_file_exists(const char *path) { return !access(path, F_OK); }

bool kiln_is_same_file(const char *path, const char *other_path) {
    struct stat file, other;
    return !stat(path, &file) && S_ISREG(file.st_mode) && !stat(other_path, &other) &&
           file.st_dev == other.st_dev && file.st_ino == other.st_ino;
}

const char *kiln_real_path(kiln_arena *arena, const char *path) {
    char real[PATH_MAX];
    return realpath(path, real) ? kiln_format(arena, "%s", real) : NULL;
}

const char *kiln_absolute_path(kiln_arena *arena, const char *path) {
    char here[PATH_MAX];
    if (*path == '/' || !getcwd(here, sizeof here)) return kiln_format(arena, "%s", path);
    return kiln_format(arena, "%s/%s", here, path);
}

struct kiln_draft {
    FILE *stream;
    const char *path, *target; /* as it was given, and behind its links */
    const char *temporary;     /* NULL for such as /dev/null, which must not be replaced */
};

static void discard_draft(void *resource) {
    kiln_draft *draft = resource;
    if (draft->stream) fclose(draft->stream);
    if (draft->temporary) unlink(draft->temporary);
}

static _Noreturn void cannot_write(const kiln_draft *draft) {
    kiln_raise(KILN_ERROR_FILE, "cannot write %s: %s", draft->path, strerror(errno));
}

static void open_temporary(kiln_arena *arena, kiln_draft *draft) {
    static atomic_uint serial;
    const char *slash = strrchr(draft->target, '/'), *name;
    do {
        name =
            kiln_format(arena, "%.*s.kiln-%d-%u.tmp", slash ? (int)(slash + 1 - draft->target) : 0,
                        draft->target, (int)getpid(), serial++);
        draft->stream = fopen(name, "wbxe");
    } while (!draft->stream && errno == EEXIST);
    if (draft->stream) draft->temporary = name;
}

kiln_draft *kiln_draft_open(kiln_arena *arena, const char *path) {
    kiln_draft *draft = KILN_NEW(arena, kiln_draft, 1);
    kiln_arena_defer(arena, discard_draft, draft);
    struct stat old;
    bool exists = !stat(path, &old);
    draft->path = draft->target = path;
    if (exists && !S_ISREG(old.st_mode))
        draft->stream = fopen(path, "wbe");
    else if (!exists || (draft->target = kiln_real_path(arena, path)))
        open_temporary(arena, draft);
    if (!draft->stream) cannot_write(draft);
    if (exists && draft->temporary) fchmod(fileno(draft->stream), old.st_mode & 0777);
    return draft;
}

void kiln_draft_write(kiln_draft *draft, const void *data, size_t size) {
    if (size && fwrite(data, size, 1, draft->stream) != 1) cannot_write(draft);
}

void kiln_draft_commit(kiln_draft *draft, bool durable) {
    FILE *stream = draft->stream;
    if (fflush(stream) || (durable && draft->temporary && fsync(fileno(stream))))
        cannot_write(draft);
    draft->stream = NULL;
    if (fclose(stream) || (draft->temporary && rename(draft->temporary, draft->target)))
        cannot_write(draft);
    draft->temporary = NULL;
}

void kiln_file_write(const char *path, const kiln_bytes *pieces, size_t count, bool durable) {
    kiln_arena *arena = kiln_arena_create(kiln_scratch());
    kiln_draft *draft = kiln_draft_open(arena, path);
    for (size_t i = 0; i < count; i++) kiln_draft_write(draft, pieces[i].data, pieces[i].size);
    kiln_draft_commit(draft, durable);
    kiln_arena_destroy(arena);
}

const char *kiln_environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}
