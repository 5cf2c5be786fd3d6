#include "doctor/installations.h"

#include "doctor/platform.h"

#include <stdlib.h>
#include <string.h>

const char *const cli_choice_variables[CLI_PRODUCT_COUNT] = {"KILN_ENV_CUDA", "KILN_ENV_TENSORRT"};

const char *cli_chosen_folder(cli_product product) {
    return cli_environment(cli_choice_variables[product]);
}

cli_version cli_parse_version(const char *text) {
    long parts[3] = {0};
    char *at = (char *)text + strcspn(text, "0123456789");
    for (size_t i = 0; i < CLI_COUNT(parts) && *at >= '0' && *at <= '9'; i++, at++) {
        parts[i] = strtol(at, &at, 10) % 1000;
        if (*at != '.') break;
    }
    return CLI_VERSION(parts[0], parts[1], parts[2]);
}

const char *cli_version_text(cli_version version) {
    if (!version) return "unknown";
    return cli_format(version % 1000 ? "%d.%d.%d" : "%d.%d", cli_major(version), cli_minor(version),
                      (int)(version % 1000));
}

/* What follows the last of the markers, which come in order, in a file; "" if they are not there.
 */
static const char *text_after(const char *folder, const char *file, const char *marker,
                              const char *next_marker) {
    const char *path = cli_format("%s/%s", folder, file);
    FILE *stream = cli_stat(path).kind == CLI_REGULAR_FILE ? cli_open(path, "rb") : NULL;
    if (!stream) return "";
    size_t size;
    const char *at = strstr(cli_read_stream(stream, &size), marker);
    fclose(stream);
    if (at) at = strstr(at + strlen(marker), next_marker);
    return at ? at + strlen(next_marker) : "";
}

static cli_version version_of_library(const char *folder, const char *name) {
    cli_paths files = {0};
    cli_add_matches(&files, folder, cli_format("{lib64,lib}/%s.so.*.*", name));
    return files.count ? cli_parse_version(cli_file_name(files.items[files.count - 1])) : 0;
}

static cli_version toolkit_version(const char *folder) {
    cli_version version =
        cli_parse_version(text_after(folder, "version.json", "\"cuda\"", "\"version\""));
    if (!version)
        version = cli_parse_version(text_after(folder, "version.txt", "CUDA Version", ""));
    if (!version)
        version = cli_cuda_version(
            strtol(text_after(folder, "include/cuda.h", "#define CUDA_VERSION", ""), NULL, 10) %
            1000000);
    if (!version) version = version_of_library(folder, "libcudart");
    return CLI_VERSION(cli_major(version), cli_minor(version), 0);
}

cli_installation cli_installation_at(cli_product product, const char *folder) {
    cli_paths found = {0};
    cli_add_matches(&found, folder, cli_platform.signs[product]);
    if (!found.count || !(folder = cli_real_path(folder))) return (cli_installation){0};
    cli_version version =
        product == CLI_CUDA ? toolkit_version(folder) : version_of_library(folder, "libnvinfer");
    return (cli_installation){folder, version ? version : cli_parse_version(cli_file_name(folder))};
}

cli_installation cli_toolkit_on_path(void) {
    const char *nvcc = cli_find_program("nvcc");
    if (nvcc) nvcc = cli_real_path(nvcc);
    return cli_installation_at(CLI_CUDA, nvcc ? cli_folder_of(cli_folder_of(nvcc)) : NULL);
}

static int newest_first(const void *first, const void *second) {
    const cli_installation *x = first, *y = second;
    return x->version == y->version ? strcmp(x->folder, y->folder)
                                    : (x->version < y->version) * 2 - 1;
}

cli_installations cli_find_installations(cli_product product, const char *root) {
    cli_paths folders = {0};
    cli_add_usual_folders(&folders, product, root);
    CLI_PUSH(&folders, cli_chosen_folder(product));
    if (product == CLI_CUDA) {
        CLI_PUSH(&folders, cli_environment("CUDA_HOME"));
        CLI_PUSH(&folders, cli_environment("CUDA_PATH"));
        CLI_PUSH(&folders, cli_toolkit_on_path().folder);
    }
    cli_installations found = {0};
    CLI_EACH (folder, &folders) {
        cli_installation next = cli_installation_at(product, *folder);
        bool is_new = next.folder;
        CLI_EACH (known, &found) is_new = is_new && strcmp(known->folder, next.folder) != 0;
        if (is_new) CLI_PUSH(&found, next);
    }
    if (found.count) qsort(found.items, found.count, sizeof *found.items, newest_first);
    return found;
}
