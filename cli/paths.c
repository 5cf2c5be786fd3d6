#include "paths.h"

#include "cli.h"

#include <ctype.h>
#include <string.h>

const char *cli_expand_home(const char *path) {
    const char *home = cli_environment(cli_system.home_variable);
    if (!home || path[0] != '~' || (path[1] && !cli_is_absolute(path + 1))) return path;
    return cli_format("%s%s", home, path + 1);
}

bool cli_has_suffix(const char *path, const char *suffix) {
    if (strlen(path) < strlen(suffix)) return false;
    for (path += strlen(path) - strlen(suffix); *suffix; path++, suffix++)
        if (tolower((unsigned char)*path) != *suffix) return false;
    return true;
}

static bool exists(const char *path) { return cli_stat(cli_expand_home(path)).kind != CLI_NO_FILE; }

const char *cli_split_named_path(const char *value, const char **name) {
    const char *first = exists(value) ? NULL : strchr(value, '='), *equals = first;
    while (equals && !exists(equals + 1)) equals = strchr(equals + 1, '=');
    if (!equals) equals = first;
    *name = equals ? cli_format("%.*s", (int)(equals - value), value) : NULL;
    return cli_expand_home(equals ? equals + 1 : value);
}
