/* The troubles that come of installing CUDA on Windows: by copying DLLs, and editing the PATH. */
#include "doctor/findings.h"

#include "windows/toolkits.h"

#include <string.h>

static bool is_in_system_folder(const cli_machine *machine, const cli_library *library) {
    cli_paths folders = {0};
    cli_add_loader_folders(&folders, machine->root);
    return folders.count && cli_is_same_file(library->folder, *folders.items);
}

static const cli_installation *toolkit_of(const cli_machine *machine, const cli_library *library) {
    CLI_EACH (toolkit, &machine->toolkits)
        if (cli_is_same_file(library->folder, cli_library_folder(toolkit->folder)) ||
            cli_is_same_file(library->folder, cli_joined(toolkit->folder, "bin")))
            return toolkit;
    return NULL;
}

bool cli_is_stray(const cli_machine *machine, const cli_library *library) {
    bool is_sold_apart = library->family == CLI_CUDNN || library->family == CLI_NVINFER;
    return is_in_system_folder(machine, library) || (is_sold_apart && toolkit_of(machine, library));
}

/* NVIDIA's older guides said to copy them, so it is a fault only where it hides a newer one. */
static void examine_stray(cli_diagnosis *d, const cli_library *stray) {
    static const char *const files[] = {"cudart64_*.dll", "nvrtc*.dll", "cudnn*.dll",
                                        "nvinfer*.dll,nvonnxparser*.dll,nvparsers.dll"};
    const cli_library *hidden = NULL;
    CLI_EACH (other, &d->machine->libraries)
        if (stray->is_taken && !_stricmp(other->soname, stray->soname) &&
            other->version > stray->version && !cli_is_stray(d->machine, other))
            hidden = other;
    const char *fix = cli_format("Push-Location -LiteralPath %s -ErrorAction Stop; "
                                 "Remove-Item %s -Confirm -ErrorAction Ignore; Pop-Location",
                                 cli_quoted(stray->folder), files[stray->family]);
    CLI_FIND(
        d, hidden ? CLI_FAULT : CLI_WARNING, "library-stray", fix,
        "%s %s was copied into %s, where no installer will update it, and %s.",
        cli_family_names[stray->family], cli_version_text(stray->version), stray->folder,
        hidden ? cli_format("it hides %s in %s", cli_version_text(hidden->version), hidden->folder)
               : "it will hide any that comes later on the PATH");
}

/* All toolkits of a major version give their DLLs one name, so the PATH's order decides. An older
 * one that comes first is a fault, which is found on every system. */
static void examine_order(cli_diagnosis *d, const cli_library *taken) {
    const cli_installation *source = toolkit_of(d->machine, taken);
    if (taken->family != CLI_CUDART || !source || !d->active.folder ||
        source->version <= d->active.version ||
        cli_major(source->version) != cli_major(d->active.version))
        return;
    CLI_FIND(d, CLI_WARNING, "path-order", cli_use_toolkit(&d->active),
             "Builds use CUDA %s, but the PATH gives programs %s from CUDA %s first.",
             cli_version_text(d->active.version), taken->soname, cli_version_text(source->version));
}

static bool mentions(const char *path, const char *name) {
    enum { BLOCK = 1 << 20 };
    static char bytes[BLOCK];
    FILE *file = cli_open(path, "rb");
    size_t length = strlen(name), size = 0;
    bool is_found = false;
    while (file && !is_found && (size += fread(bytes + size, 1, BLOCK - size, file)) >= length) {
        for (size_t at = 0; at + length <= size; at++)
            is_found |= bytes[at] == *name && !memcmp(bytes + at, name, length);
        memmove(bytes, bytes + size - (length - 1), length - 1);
        size = length - 1;
    }
    if (file) fclose(file);
    return is_found;
}

/* cuDNN 8 loads it at the first convolution, from 8.3 until a late release took zlib in. */
static void examine_zlib(cli_diagnosis *d, const cli_library *cudnn) {
    if (cli_major(cudnn->version) != 8) return;
    cli_paths folders = cli_split_list(cli_environment("PATH")), found = {0};
    cli_add_loader_folders(&folders, d->machine->root);
    CLI_EACH (folder, &folders)
        if (cli_is_absolute(*folder)) cli_add_matches(&found, *folder, "zlibwapi.dll");
    if (!found.count &&
        mentions(cli_joined(cudnn->folder, "cudnn_cnn_infer64_8.dll"), "zlibwapi.dll"))
        CLI_FIND(d, CLI_FAULT, "zlibwapi-missing", "conda install -c conda-forge zlib-wapi",
                 "cuDNN %s in %s needs zlibwapi.dll, which is not on the PATH, so programs end at "
                 "their first convolution. The last cuDNN 8.9 does without it.",
                 cli_version_text(cudnn->version), cudnn->folder);
}

/* Each installer sets one, and Visual Studio's projects follow them whatever the PATH says. */
static void examine_variables(cli_diagnosis *d) {
    cli_paths names = cli_versioned_toolkits();
    const char *list = NULL;
    CLI_EACH (name, &names) {
        const char *folder = cli_environment(*name), *minor = strrchr(*name, '_');
        cli_version named =
            cli_parse_version(cli_format("%.*s.%s", (int)(minor - *name), *name, minor + 1));
        cli_installation found = cli_installation_at(CLI_CUDA, folder);
        list = list ? cli_format("%s, %s", list, *name) : *name;
        if (folder && (!found.folder || (found.version && found.version != named)))
            CLI_FIND(d, CLI_WARNING, "cuda-path-stale",
                     cli_format("[Environment]::SetEnvironmentVariable('%s', $null, 'Machine')",
                                cli_format("CUDA_PATH_V%d_%d", cli_major(named), cli_minor(named))),
                     "%s is %s, which holds %s. The fix needs an administrator's shell.", *name,
                     folder,
                     found.folder ? cli_format("CUDA %s", cli_version_text(found.version))
                                  : "no toolkit");
    }
    if (names.count > 1)
        CLI_FIND(
            d, CLI_NOTE, "cuda-path-several", NULL,
            "Several toolkits are set: %s. A Visual Studio project takes the one that it names; "
            "other builds follow CUDA_PATH and the PATH, which `kiln env use` switches.",
            list);
}

void cli_examine_platform(cli_diagnosis *d) {
    examine_variables(d);
    CLI_EACH (library, &d->machine->libraries) {
        if (cli_is_stray(d->machine, library)) examine_stray(d, library);
        if (library->is_taken) examine_order(d, library);
        if (library->is_taken && library->family == CLI_CUDNN) examine_zlib(d, library);
    }
}
