/* CUDA toolkits and TensorRT folders on the disk, and the paths and versions that describe them. */
#pragma once

#include "cli.h"

#define CLI_ROOT_FLAG                                                                              \
    { "root", "FOLDER", "Looks for installations under this folder instead of the system's own." }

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
/* The toolkit whose nvcc is first on the PATH. */
cli_installation cli_toolkit_on_path(void);
/* The folder that `kiln env use` chose in this shell, or NULL. */
const char *cli_chosen_folder(cli_product product);
extern const char *const cli_choice_variables[CLI_PRODUCT_COUNT];
