/* Paths. A slash separates their parts on every system, and some have other separators too. */
#pragma once

#include "base/arena.h"

typedef KILN_LIST(const char *) kiln_paths;

extern const char kiln_path_separators[];
extern const char kiln_path_list_separator; /* as in PATH */

/* Whether it starts from a root, a drive or a server, rather than from the working folder. */
bool kiln_path_is_absolute(const char *path);

/* The length of a leading "C:", on a system that has drives. */
size_t kiln_drive_length(const char *path);
/* Whether the system takes this part of a path for something other than a file in its folder. */
bool kiln_name_is_special(const char *name, size_t length);

/* Whether a relative path, whichever system it was written on, may lead out of its folder by its
 * spelling alone. */
bool kiln_path_leaves_folder(const char *path);

/* What follows the last separator, and what precedes it or else ".". */
const char *kiln_file_name(const char *path);
const char *kiln_folder_of(kiln_arena *arena, const char *path);

/* Absolute, so that it outlasts a change of the working folder. The file need not exist. */
const char *kiln_absolute_path(kiln_arena *arena, const char *path);
/* Also with every link followed, and with only slashes for separators.
 * NULL if there is no such file. */
const char *kiln_real_path(kiln_arena *arena, const char *path);

/* What exists at `pattern` under a folder whose own name is taken literally. In the pattern, *
 * stands for any text within a name, in sorted order, and {a,b} for each of its parts in turn. */
kiln_paths kiln_paths_matching(kiln_arena *arena, const char *folder, const char *pattern);

/* The entries of an environment variable such as PATH. */
kiln_paths kiln_paths_in_environment(kiln_arena *arena, const char *name);
