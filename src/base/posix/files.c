/* Files that are read whole or written whole, and folders. */
#include "base/numbers.h"
#include "base/posix/posix.h"
#include "base/text.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void close_file(void *file) {
    if (*(int *)file >= 0) close(*(int *)file);
}

void kiln_cannot_read(const char *path, const char *reason) {
    kiln_raise(KILN_ERROR_FILE, "cannot read %s: %s", path, reason);
}

int kiln_open_regular(kiln_arena *arena, const char *path, struct stat *status) {
    int *file = KILN_NEW(arena, int, 1);
    *file = -1;
    kiln_arena_defer(arena, close_file, file);
    *file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would hang us */
    if (*file < 0 || fstat(*file, status)) kiln_cannot_read(path, strerror(errno));
    if (S_ISDIR(status->st_mode)) kiln_cannot_read(path, "it is a folder");
    if (!S_ISREG(status->st_mode)) kiln_cannot_read(path, "it is not a regular file");
    return *file;
}

kiln_bytes kiln_file_read(kiln_arena *arena, const char *path) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    struct stat status;
    int file = kiln_open_regular(work, path, &status);
    size_t size = (size_t)status.st_size, done = 0;
    char *data = kiln_alloc(arena, size + 1, 1);
    for (ssize_t got; done < size && (got = read(file, data + done, size - done));)
        if (got > 0)
            done += (size_t)got;
        else if (errno != EINTR)
            kiln_cannot_read(path, strerror(errno));
    kiln_arena_destroy(work);
    return (kiln_bytes){data, done};
}

bool kiln_file_exists(const char *path) { return !access(path, F_OK); }

bool kiln_is_same_file(const char *path, const char *other_path) {
    struct stat file, other;
    return !stat(path, &file) && S_ISREG(file.st_mode) && !stat(other_path, &other) &&
           file.st_dev == other.st_dev && file.st_ino == other.st_ino;
}

bool kiln_file_stat(const char *path, kiln_file_info *info) {
    struct stat status;
    if (stat(path, &status) || !S_ISREG(status.st_mode)) return false;
    *info = (kiln_file_info){status.st_size, kiln_max(status.st_atime, status.st_mtime)};
    return true;
}

bool kiln_file_remove(const char *path) { return !unlink(path); }

static void close_folder(void *listing) { closedir(listing); }

kiln_paths kiln_folder_list(kiln_arena *arena, const char *folder) {
    kiln_arena *work = kiln_arena_create(kiln_scratch());
    kiln_paths names = {0};
    DIR *listing = opendir(folder);
    if (listing) kiln_arena_defer(work, close_folder, listing);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            KILN_PUSH(arena, &names, kiln_format(arena, "%s", entry->d_name));
    kiln_arena_destroy(work);
    return names;
}

bool kiln_folder_make(const char *path, bool is_private) {
    if (!access(path, W_OK | X_OK)) return true;
    char *prefix = kiln_format(kiln_scratch(), "%s/", path);
    for (char *slash = prefix; (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(prefix, is_private ? 0700 : 0777);
    }
    return !access(path, W_OK | X_OK);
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
    const char *folder = kiln_folder_of(arena, draft->target), *name;
    do {
        name = kiln_format(arena, "%s/.kiln-%d-%u.tmp", folder, (int)getpid(), serial++);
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
