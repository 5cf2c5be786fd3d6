#include "base/paths.h"

#include "base/ascii.h"
#include "base/os.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

bool kiln_path_leaves_folder(const char *path) {
    if (kiln_path_is_absolute(path)) return true;
    for (const char *part = path; *part; part += strspn(part, "/\\")) {
        size_t length = strcspn(part, "/\\");
        if (length == 2 && !strncmp(part, "..", 2)) return true;
        if (kiln_name_is_special(part, length)) return true;
        part += length;
    }
    return false;
}

const char *kiln_file_name(const char *path) {
    path += kiln_drive_length(path);
    for (const char *separator; (separator = strpbrk(path, kiln_path_separators));)
        path = separator + 1;
    return path;
}

const char *kiln_folder_of(kiln_arena *arena, const char *path) {
    size_t length = (size_t)(kiln_file_name(path) - path), drive = kiln_drive_length(path);
    if (length == drive) return kiln_format(arena, "%.*s.", (int)drive, path);
    return kiln_string(arena, path, length > drive + 1 ? length - 1 : length);
}

static int alphabetically(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* For a pattern with no braces. */
static void match_stars(kiln_arena *arena, const char *folder, const char *pattern,
                        kiln_paths *found) {
    size_t length = strcspn(pattern, "/");
    const char *part = kiln_string(arena, pattern, length);
    bool is_literal = !strchr(part, '*');
    kiln_paths names = is_literal ? (kiln_paths){&part, 1} : kiln_folder_list(arena, folder);
    if (names.count) qsort((void *)names.items, names.count, sizeof *names.items, alphabetically);
    KILN_EACH (name, &names) {
        if (!kiln_matches_wildcards(part, *name)) continue;
        const char *path = kiln_format(arena, "%s/%s", folder, *name);
        if (!kiln_file_exists(path)) continue;
        if (pattern[length])
            match_stars(arena, path, pattern + length + 1, found);
        else
            KILN_PUSH(arena, found, path);
    }
}

/* The comma or brace that ends the alternative at `at`. */
static const char *end_of_alternative(const char *at) {
    for (int depth = 0; depth || (*at != ',' && *at != '}'); at++) {
        KILN_ASSERT(*at);
        depth += (*at == '{') - (*at == '}');
    }
    return at;
}

static void match_braces(kiln_arena *arena, const char *folder, const char *pattern,
                         kiln_paths *found) {
    const char *open = strchr(pattern, '{'), *close = open;
    if (!open) {
        match_stars(arena, folder, pattern, found);
        return;
    }
    while (*close != '}') close = end_of_alternative(close + 1);
    for (const char *at = open, *end; at != close; at = end) {
        end = end_of_alternative(at + 1);
        match_braces(arena, folder,
                     kiln_format(arena, "%.*s%.*s%s", (int)(open - pattern), pattern,
                                 (int)(end - at - 1), at + 1, close + 1),
                     found);
    }
}

kiln_paths kiln_paths_matching(kiln_arena *arena, const char *folder, const char *pattern) {
    kiln_paths found = {0};
    match_braces(arena, folder, pattern, &found);
    return found;
}

kiln_paths kiln_paths_in_environment(kiln_arena *arena, const char *name) {
    const char *list = kiln_environment(name), separator[] = {kiln_path_list_separator, '\0'};
    kiln_paths entries = {0};
    for (char *rest = list ? kiln_format(arena, "%s", list) : NULL; rest;)
        KILN_PUSH(arena, &entries, kiln_split(&rest, separator));
    return entries;
}
