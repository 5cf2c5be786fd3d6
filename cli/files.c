/* The files that a command reads and writes. None that it writes may be one of the others. */
#include "cli.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* A file, or if there is none yet, a name in a folder. */
typedef struct {
    const char *path;
    const char *flag; /* that names an output; NULL for an input */
    cli_file_status status;
    const char *name;
} place;

typedef struct {
    place *items;
    size_t count;
} places;

static places inputs, outputs;

/* False for a device or a pipe, which nothing replaces, and for a path that leads nowhere. */
static bool locate(place *file) {
    file->name = "";
    file->status = cli_stat(file->path);
    if (file->status.kind != CLI_NO_FILE) return file->status.kind == CLI_REGULAR_FILE;
    file->name = cli_file_name(file->path);
    file->status = cli_stat(cli_format("%.*s.", (int)(file->name - file->path), file->path));
    return file->status.kind == CLI_FOLDER;
}

static bool is_same(cli_file_status a, cli_file_status b) {
    return a.kind != CLI_NO_FILE && a.kind == b.kind && a.volume == b.volume &&
           a.number == b.number;
}

static const place *find(const places *list, const place *file) {
    for (const place *at = list->items; at && at < list->items + list->count; at++)
        if (is_same(at->status, file->status) && strcmp(at->name, file->name) == 0) return at;
    return NULL;
}

static void add(places *list, place file) {
    list->items = cli_grow(list->items, list->count, sizeof file);
    list->items[list->count++] = file;
}

static _Noreturn void refuse(const place *output, const place *other) {
    cli_misuse("--%s would overwrite %s, which %s; name another file", output->flag, other->path,
               other->flag ? cli_format("--%s writes", other->flag) : "this command reads");
}

void cli_note_input(const char *path) {
    place file = {path};
    if (!path || !locate(&file)) return;
    const place *output = find(&outputs, &file);
    if (output) refuse(output, &file);
    add(&inputs, file);
}

void cli_note_output(const char *flag, const char *path) {
    place file = {path, flag};
    if (!path || !locate(&file)) return;
    const place *other = find(&inputs, &file);
    if (!other) other = find(&outputs, &file);
    if (other) refuse(&file, other);
    add(&outputs, file);
}

char *cli_read_stream(FILE *file, size_t *size) {
    char *bytes = NULL;
    *size = 0;
    for (size_t capacity = 1 << 16; !feof(file) && !ferror(file); capacity *= 2) {
        bytes = cli_allocated(realloc(bytes, capacity + 1));
        *size += fread(bytes + *size, 1, capacity - *size, file);
        bytes[*size] = '\0';
    }
    return bytes;
}

char *cli_read_file(const char *path, size_t *size) {
    FILE *file = cli_open(path, "rb");
    char *bytes = file ? cli_read_stream(file, size) : NULL;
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

static void discard_drafts(void) {
    for (size_t i = 0; i < draft_count; i++) {
        if (!drafts[i].temporary) continue;
        if (drafts[i].file) fclose(drafts[i].file); /* Windows removes no open stream */
        cli_remove_file(drafts[i].temporary);
    }
}

static _Noreturn void cannot_write(const char *path) {
    cli_fail("cannot write %s: %s", path, strerror(errno));
}

FILE *cli_create(const char *path) {
    const char *target = cli_real_path(path);
    draft next = {.path = target ? target : cli_format("%s", path)};
    if (cli_stat(path).kind <= CLI_REGULAR_FILE)
        next.temporary = cli_format("%s.%d.partial", next.path, cli_process_id());
    next.file = cli_open(next.temporary ? next.temporary : path, next.temporary ? "wbx" : "wb");
    if (!next.file) cannot_write(path);
    if (!drafts) atexit(discard_drafts);
    drafts = cli_grow(drafts, draft_count, sizeof *drafts);
    drafts[draft_count++] = next;
    return next.file;
}

void cli_commit(void) {
    for (size_t i = 0; i < draft_count; i++) {
        FILE *file = drafts[i].file;
        if (ferror(file)) cannot_write(drafts[i].path);
        drafts[i].file = NULL;
        if (fclose(file) != 0) cannot_write(drafts[i].path);
    }
    for (size_t i = 0; i < draft_count; i++)
        if (drafts[i].temporary && !cli_replace_file(drafts[i].temporary, drafts[i].path))
            cannot_write(drafts[i].path);
    draft_count = 0;
}

bool cli_is_same_file(const char *path, const char *other_path) {
    return path && other_path && is_same(cli_stat(path), cli_stat(other_path));
}

void cli_make_folder(const char *path) {
    if (!cli_make_folders(path)) cannot_write(path);
}
