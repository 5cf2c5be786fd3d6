/* Memory, text and files. */
#include "cli.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static void *allocated(void *memory) {
    if (!memory) cli_fail("out of memory");
    return memory;
}

void *cli_alloc(size_t count, size_t size) { return allocated(calloc(count ? count : 1, size)); }

void *cli_grow(void *items, size_t count, size_t size) {
    bool is_full = (count & (count - 1)) == 0;
    return is_full ? allocated(reallocarray(items, count ? 2 * count : 1, size)) : items;
}

char *cli_format(const char *format, ...) {
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return allocated(length < 0 ? NULL : text);
}

double cli_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

char *cli_read_file(const char *path, size_t *size) {
    FILE *file = fopen(path, "rb");
    char *bytes = NULL;
    *size = 0;
    for (size_t capacity = 1 << 16; file && !feof(file) && !ferror(file); capacity *= 2) {
        bytes = allocated(realloc(bytes, capacity + 1));
        *size += fread(bytes + *size, 1, capacity - *size, file);
        bytes[*size] = '\0';
    }
    if (!file || ferror(file)) cli_fail("cannot read %s: %s", path, strerror(errno));
    fclose(file);
    return bytes;
}

typedef struct {
    FILE *file;
    const char *path;
    const char *temporary; /* NULL for a device or a pipe, which cannot be replaced */
} draft;

static draft *drafts;
static size_t draft_count;

__attribute__((destructor)) static void discard_drafts(void) {
    for (size_t i = 0; i < draft_count; i++)
        if (drafts[i].temporary) unlink(drafts[i].temporary);
}

static _Noreturn void cannot_write(const char *path) {
    cli_fail("cannot write %s: %s", path, strerror(errno));
}

FILE *cli_create(const char *path) {
    struct stat status;
    const char *target = realpath(path, NULL);
    draft next = {.path = target ? target : cli_format("%s", path)};
    if (stat(path, &status) != 0 || S_ISREG(status.st_mode))
        next.temporary = cli_format("%s.%d.partial", next.path, getpid());
    next.file = fopen(next.temporary ? next.temporary : path, "wb");
    if (!next.file) cannot_write(path);
    drafts = cli_grow(drafts, draft_count, sizeof *drafts);
    drafts[draft_count++] = next;
    return next.file;
}

void cli_commit(void) {
    for (size_t i = 0; i < draft_count; i++)
        if (ferror(drafts[i].file) || fclose(drafts[i].file) != 0) cannot_write(drafts[i].path);
    for (size_t i = 0; i < draft_count; i++)
        if (drafts[i].temporary && rename(drafts[i].temporary, drafts[i].path) != 0)
            cannot_write(drafts[i].path);
    draft_count = 0;
}

bool cli_is_same_file(const char *path, const char *other_path) {
    struct stat file, other;
    return path && other_path && stat(path, &file) == 0 && stat(other_path, &other) == 0 &&
           file.st_dev == other.st_dev && file.st_ino == other.st_ino;
}

void cli_make_folder(const char *path) {
    char *prefix = cli_format("%s/", path);
    for (char *slash = strchr(prefix + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        if (mkdir(prefix, 0777) != 0 && errno != EEXIST) cannot_write(path);
        *slash = '/';
    }
    free(prefix);
}

void cli_json_string(FILE *file, const char *text) {
    fputc('"', file);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (*at < ' ' || *at == '"' || *at == '\\')
            fprintf(file, "\\u%04x", *at);
        else
            fputc(*at, file);
    fputc('"', file);
}
