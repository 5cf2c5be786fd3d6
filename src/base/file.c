#include "base/os.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct kiln_mapped_file {
    kiln_bytes bytes;
    struct stat status;
    const char *path;
} mapped_file;

void kiln_unmap(void *resource) {
    const kiln_bytes *mapping = resource;
    munmap((void *)mapping->data, mapping->size);
}

/* NULL, or why the open file cannot be mapped. */
static const char *map_open_file(int file, kiln_bytes *mapping, struct stat *status) {
    if (fstat(file, status)) return strerror(errno);
    if (S_ISDIR(status->st_mode)) return "it is a folder";
    if (!S_ISREG(status->st_mode)) return "it is not a regular file";
    mapping->size = (size_t)status->st_size;
    mapping->data = mapping->size ? mmap(NULL, mapping->size, PROT_READ, MAP_PRIVATE, file, 0) : "";
    return mapping->data == MAP_FAILED ? strerror(errno) : NULL;
}

static mapped_file *map_file(kiln_arena *arena, const char *path) {
    mapped_file *mapped = KILN_NEW(arena, mapped_file, 1);
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would hang us */
    const char *reason =
        file < 0 ? strerror(errno) : map_open_file(file, &mapped->bytes, &mapped->status);
    if (file >= 0) close(file);
    if (reason) kiln_raise(KILN_ERROR_FILE, "cannot read %s: %s", path, reason);
    if (mapped->bytes.size) kiln_arena_defer(arena, kiln_unmap, &mapped->bytes);
    return mapped;
}

kiln_bytes kiln_file_map(kiln_arena *arena, const char *path) {
    return map_file(arena, path)->bytes;
}

kiln_bytes kiln_file_map_listed(kiln_arena *arena, const char *path, kiln_mapped_files *files) {
    mapped_file *mapped = map_file(arena, path);
    char absolute[PATH_MAX];
    mapped->path = kiln_format(arena, "%s", realpath(path, absolute) ? absolute : path);
    KILN_PUSH(arena, files, mapped);
    return mapped->bytes;
}

void kiln_demand_files_unchanged(const kiln_mapped_files *files) {
    KILN_EACH (file, files) {
        const struct stat *then = &(*file)->status;
        struct stat now;
        if (stat((*file)->path, &now) || now.st_dev != then->st_dev || now.st_ino != then->st_ino)
            continue;
        if (now.st_size != then->st_size || now.st_mtim.tv_sec != then->st_mtim.tv_sec ||
            now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
            kiln_raise(KILN_ERROR_FILE,
                       "%s was overwritten after it was read, and Kiln keeps no other copy of its "
                       "weights; read it again, or write new files under another name",
                       (*file)->path);
    }
}

bool kiln_file_exists(const char *path) { return !access(path, F_OK); }

void kiln_file_release_pages(const void *data, size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), skip = -(uintptr_t)data & (page - 1);
    if (size >= skip + page)
        madvise((char *)data + skip, (size - skip) & ~(page - 1), MADV_DONTNEED);
}

static int write_piece(FILE *stream, kiln_bytes piece) {
    enum { SLICE = 16 << 20 };
    for (size_t done = 0; done < piece.size; done += SLICE) {
        const char *data = (const char *)piece.data + done;
        size_t size = piece.size - done < SLICE ? piece.size - done : SLICE;
        if (fwrite(data, size, 1, stream) != 1) return errno;
        if (piece.release) kiln_file_release_pages(data, size);
    }
    return 0;
}

/* 0 or an errno. Closes the file. */
static int write_pieces(int file, const kiln_bytes *pieces, size_t count, bool durable) {
    FILE *stream = file < 0 ? NULL : fdopen(file, "wb");
    int failure = stream ? 0 : errno;
    if (!stream) {
        if (file >= 0) close(file);
        return failure;
    }
    for (size_t i = 0; i < count && !failure; i++) failure = write_piece(stream, pieces[i]);
    if (!failure && (fflush(stream) || (durable && fsync(file)))) failure = errno;
    return fclose(stream) && !failure ? errno : failure;
}

static int replace_file(const char *path, const struct stat *old, const kiln_bytes *pieces,
                        size_t count, bool durable) {
    static atomic_uint serial;
    char temporary[PATH_MAX + 32];
    const char *slash = strrchr(path, '/');
    int folder_length = slash ? (int)(slash + 1 - path) : 0, file;
    if (folder_length >= PATH_MAX) return ENAMETOOLONG;
    do {
        snprintf(temporary, sizeof temporary, "%.*s.kiln-%d-%u.tmp", folder_length, path,
                 (int)getpid(), serial++);
        file = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (file < 0 && errno == EEXIST);
    if (file < 0) return errno;
    if (old) fchmod(file, old->st_mode & 0777);
    int failure = write_pieces(file, pieces, count, durable);
    if (!failure && rename(temporary, path)) failure = errno;
    if (failure) unlink(temporary);
    return failure;
}

void kiln_file_write(const char *path, const kiln_bytes *pieces, size_t count, bool durable) {
    struct stat old;
    char behind_links[PATH_MAX];
    int failure;
    if (stat(path, &old))
        failure = replace_file(path, NULL, pieces, count, durable);
    else if (!S_ISREG(old.st_mode)) /* such as /dev/null, which must not be replaced */
        failure = write_pieces(open(path, O_WRONLY | O_CLOEXEC), pieces, count, false);
    else if (!realpath(path, behind_links))
        failure = errno;
    else
        failure = replace_file(behind_links, &old, pieces, count, durable);
    if (failure) kiln_raise(KILN_ERROR_FILE, "cannot write %s: %s", path, strerror(failure));
}

const char *kiln_environment(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}
