/* What the commands need beyond standard C. A subfolder such as posix/ defines it for its system.
 * A function that fails sets errno. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

typedef struct {
    char separator;
    const char *list_separator; /* as in PATH */
    const char *program_suffix, *python, *null_device;
    const char *home_variable, *data_variable;
    const char *import_library; /* what programs link with; NULL if that is the library itself */
    bool has_escape_codes;      /* which every terminal obeys */
} cli_system_names;

extern const cli_system_names cli_system;

typedef struct {
    enum { CLI_NO_FILE, CLI_REGULAR_FILE, CLI_FOLDER, CLI_SPECIAL_FILE } kind;
    uint64_t volume, number; /* which tell it from every other */
    int64_t size;
} cli_file_status;

/* Follows links. */
cli_file_status cli_stat(const char *path);

/* As fopen and remove. */
FILE *cli_open(const char *path, const char *mode);
bool cli_remove_file(const char *path);

/* With every link followed; NULL if there is no such file. */
const char *cli_real_path(const char *path);
/* What follows the last separator. */
const char *cli_file_name(const char *path);
/* Whether two names in one folder would be one file. */
bool cli_is_same_name(const char *name, const char *other);
bool cli_is_absolute(const char *path);
/* A copy in which whatever cannot stand in a file's name is an underscore. */
char *cli_as_file_name(const char *text);

/* The names in a folder, in no order and ending with NULL; NULL if it cannot be read. */
char **cli_list_folder(const char *path);
/* With its parents. True if it exists already. */
bool cli_make_folders(const char *path);
/* Renames a file, over any other of that name. */
bool cli_replace_file(const char *from, const char *to);

/* Makes `path` stand for the file `target`, and tells whether it does. */
bool cli_link_file(const char *target, const char *path);
bool cli_stands_for(const char *path, const char *target);

/* Where Kiln's library and this command really are, and the folder for the user's data; or NULL. */
const char *cli_library_file(void);
const char *cli_command_file(void);
const char *cli_data_folder(void);

/* NULL removes it. */
void cli_set_variable(const char *name, const char *value);

/* The first such program on the PATH, or NULL. */
const char *cli_find_program(const char *name);
/* Runs a program from the PATH, and returns what it printed, followed by a zero byte; NULL if it
 * cannot be started. `words` ends with NULL. */
char *cli_output_of(const char *const *words, size_t *size, bool *succeeded);

/* So that it shows UTF-8. */
void cli_prepare_console(void);
bool cli_is_terminal(FILE *file);
int cli_process_id(void);
/* A monotonic clock. */
double cli_seconds(void);
