/* CUDA toolkits and TensorRT folders on the disk, and the paths and versions that describe them. */
#pragma once

#include "cli.h"

#define CLI_LIST(type)                                                                             \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
    }
#define CLI_PUSH(list, ...)                                                                        \
    ((list)->items = cli_grow((list)->items, (list)->count, sizeof *(list)->items),                \
     (list)->items[(list)->count] = __VA_ARGS__, (list)->count++)
#define CLI_EACH(item, list)                                                                       \
    for (__typeof__(*(list)->items) *item = (list)->items;                                         \
         item && item != (list)->items + (list)->count; item++)

#define CLI_ROOT_FLAG                                                                              \
    { "root", "FOLDER", "Looks for installations under this folder instead of /." }

typedef CLI_LIST(const char *) cli_paths;

/* NULL if the variable is unset or empty. */
const char *cli_environment(const char *name);
/* The entries of a list such as PATH, empty ones included. */
cli_paths cli_split_list(const char *list);
/* Adds the matches of a pattern under a folder, which may be NULL and is taken literally. */
void cli_add_matches(cli_paths *paths, const char *folder, const char *pattern);
/* The first such program on the PATH, or NULL. */
const char *cli_find_program(const char *name);
const char *cli_folder_of(const char *path);
/* As one word of a POSIX shell. */
const char *cli_quoted(const char *text);

/* 12.2.1 is 12002001, and 0 is unknown. */
typedef int64_t cli_version;
#define CLI_VERSION(major, minor, patch)                                                           \
    ((cli_version)(major)*1000000 + (cli_version)(minor)*1000 + (patch))
static inline int cli_major(cli_version version) { return (int)(version / 1000000); }
static inline int cli_minor(cli_version version) { return (int)(version / 1000 % 1000); }
/* From CUDA's own form, in which 12.2 is 12020. */
static inline cli_version cli_cuda_version(int64_t number) {
    return CLI_VERSION(number / 1000, number % 1000 / 10, 0);
}
/* The first numbers in the text. */
cli_version cli_parse_version(const char *text);
const char *cli_version_text(cli_version version);

typedef enum { CLI_CUDA, CLI_TENSORRT, CLI_PRODUCT_COUNT } cli_product;

typedef struct {
    const char *folder; /* with no links in it; NULL if there is no installation */
    cli_version version;
} cli_installation;

typedef CLI_LIST(cli_installation) cli_installations;

cli_installation cli_installation_at(cli_product product, const char *folder);
/* Newest first. `root` is "" for the whole machine. */
cli_installations cli_find_installations(cli_product product, const char *root);
const char *cli_library_folder(const char *installation);
/* The toolkit whose nvcc is first on the PATH. */
cli_installation cli_toolkit_on_path(void);
/* The folder that `kiln env use` chose in this shell, or NULL. */
const char *cli_chosen_folder(cli_product product);
extern const char *const cli_choice_variables[CLI_PRODUCT_COUNT];
