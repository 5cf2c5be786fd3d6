#include "base/paths.h"

#include "base/text.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

const char kiln_path_separators[] = "/", kiln_path_list_separator = ':';

bool kiln_path_is_absolute(const char *path) { return *path == '/'; }

size_t kiln_drive_length(const char *path) {
    (void)path;
    return 0;
}

bool kiln_name_is_special(const char *name, size_t length) {
    (void)name;
    (void)length;
    return false;
}

const char *kiln_real_path(kiln_arena *arena, const char *path) {
    char real[PATH_MAX];
    return realpath(path, real) ? kiln_format(arena, "%s", real) : NULL;
}

const char *kiln_absolute_path(kiln_arena *arena, const char *path) {
    char here[PATH_MAX];
    if (kiln_path_is_absolute(path) || !getcwd(here, sizeof here))
        return kiln_format(arena, "%s", path);
    return kiln_format(arena, "%s/%s", here, path);
}
