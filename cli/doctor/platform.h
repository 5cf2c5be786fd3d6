/* What the doctor and `kiln env` need to know of a system. A folder such as posix/ defines it. */
#pragma once

#include "doctor/doctor.h"
#include "doctor/shells.h"

typedef struct {
    const char *loader_variable, *home_variable; /* such as LD_LIBRARY_PATH and CUDA_HOME */
    const char *toolkit_link;                    /* to the default toolkit; may be NULL */
    const char *driver;
    /* Patterns for each family's libraries, and for the files that mark an installation. */
    const char *family_files[CLI_FAMILY_COUNT], *signs[CLI_PRODUCT_COUNT];
    cli_shell shell; /* that fixes are written for, these among them: */
    const char *install_driver, *restart, *revive_driver, *list_needs;
    const char *why_no_driver;
} cli_platform_names;

extern const cli_platform_names cli_platform;

/* Adds the matches of a pattern under a folder, which may be NULL and is taken literally. */
void cli_add_matches(cli_paths *paths, const char *folder, const char *pattern);
/* Where installations may be; where the loader looks unasked; and where else libraries may be. */
void cli_add_usual_folders(cli_paths *folders, cli_product product, const char *root);
void cli_add_loader_folders(cli_paths *folders, const char *root);
void cli_add_other_folders(cli_paths *folders, const char *root);
/* Whether the libraries in this entry of the loader's path may be tried. */
bool cli_is_searched(const char *entry);
const char *cli_library_folder(const char *installation);

bool cli_has_nvidia_card(const char *root);
/* Such as "560.94", from the driver's library; NULL if it does not tell. */
const char *cli_driver_release(const char *path);
const char *cli_install_cudnn(cli_version cuda);

cli_shell cli_calling_shell(void);
/* In the code page that cmd reads a command's output in; NULL if that lacks one of its letters. */
const char *cli_for_cmd(const char *text);

/* Sets `path`, or else `error`. */
void *cli_load_library(const char *name, const char **path, const char **error);
typedef void cli_function(void);
cli_function *cli_find_function(void *library, const char *name);

/* Runs a program to its end, and gives a file of its standard output. `failure` is set to how it
 * died, if it did. */
FILE *cli_run_apart(const char *const *words, int seconds, const char **failure);
/* In such a program: gives its standard output, which libraries can then no longer print to. */
FILE *cli_take_output(void);
