/* Paths as people type them. */
#pragma once

#include <stdbool.h>

/* With the home folder for a leading ~, which a shell leaves alone after an = or in quotes. */
const char *cli_expand_home(const char *path);

/* In either case. The suffix is given in small letters. */
bool cli_has_suffix(const char *path, const char *suffix);

/* The path in [NAME=]PATH, where both may hold an =. `*name` is NULL if there is none. */
const char *cli_split_named_path(const char *value, const char **name);
