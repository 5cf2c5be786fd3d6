/* Findings on the libraries that the loader takes. */
#include "doctor/findings.h"

#include <stdlib.h>
#include <string.h>

const char *cli_without_folder(const char *folder) {
    cli_paths entries = cli_split_list(getenv(cli_platform.loader_variable));
    const char *kept = NULL;
    bool is_listed = false;
    CLI_EACH (entry, &entries) {
        if (cli_is_same_file(*entry, folder))
            is_listed = true;
        else
            kept = kept ? cli_format("%s%s%s", kept, cli_system.list_separator, *entry) : *entry;
    }
    if (!is_listed) return NULL;
    return cli_assignment(cli_platform.shell, cli_platform.loader_variable, kept);
}

static const char *with_folder(const char *folder) {
    return cli_prepending(cli_platform.loader_variable, folder);
}

static bool takes_runtime(const cli_machine *machine, cli_version cuda) {
    CLI_EACH (library, &machine->libraries)
        if (library->is_taken && library->family == CLI_CUDART &&
            cli_major(library->version) == cli_major(cuda))
            return true;
    return false;
}

static void examine_cudnn(cli_diagnosis *d) {
    const cli_library *misfit = NULL;
    CLI_EACH (library, &d->machine->libraries) {
        if (!library->is_taken || !library->built_for) continue;
        if (!d->active.version || cli_major(library->built_for) == cli_major(d->active.version))
            return;
        misfit = library;
    }
    if (!misfit) return;
    const char *install = cli_install_cudnn(d->active.version),
               *unlist =
                   cli_is_stray(d->machine, misfit) ? NULL : cli_without_folder(misfit->folder);
    /* With its own CUDA beside it, it serves programs that were built for that one. */
    CLI_FIND(d, takes_runtime(d->machine, misfit->built_for) ? CLI_WARNING : CLI_FAULT,
             "cudnn-for-other-cuda", unlist ? cli_format("%s; %s", unlist, install) : install,
             "The loader takes cuDNN %s from %s, which is for CUDA %d, but the toolkit is CUDA %s.",
             cli_version_text(misfit->version), misfit->folder, cli_major(misfit->built_for),
             cli_version_text(d->active.version));
}

static bool is_within(const cli_library *library, const char *installation) {
    return installation && cli_is_same_file(library->folder, cli_library_folder(installation));
}

/* A wheel's own copy loses to the loader's path, which matters where every release adds functions.
 */
static bool shadows(const cli_diagnosis *d, const cli_library *taken, const cli_library *other) {
    if (strcmp(taken->soname, other->soname) != 0 || other->version <= taken->version ||
        other->place == CLI_ELSEWHERE)
        return false;
    if (is_within(taken, cli_chosen_folder(CLI_TENSORRT))) return false;
    if (taken->family == CLI_CUDART || taken->family == CLI_NVRTC)
        return other->place != CLI_IN_WHEEL && !is_within(taken, d->active.folder);
    return other->place != CLI_IN_WHEEL || taken->place == CLI_ON_LIBRARY_PATH;
}

static void examine_shadow(cli_diagnosis *d, const cli_library *taken) {
    CLI_EACH (other, &d->machine->libraries) {
        if (!shadows(d, taken, other)) continue;
        /* A toolkit's folder is still needed for its other libraries. */
        const char *unlist =
            is_within(taken, d->active.folder) ? NULL : cli_without_folder(taken->folder);
        CLI_FIND(d, CLI_FAULT, "library-shadowed", unlist ? unlist : with_folder(other->folder),
                 "The loader takes %s %s from %s, which hides %s in %s.",
                 cli_family_names[taken->family], cli_version_text(taken->version), taken->folder,
                 cli_version_text(other->version), other->folder);
        return;
    }
}

/* The loader's message starts with the name of the library that it missed. */
static void examine_broken(cli_diagnosis *d, const cli_library *broken) {
    const char *fix = cli_without_folder(broken->folder);
    CLI_EACH (other, &d->machine->libraries) {
        const char *start = cli_format("%s:", other->soname);
        if (!other->error && !strncmp(broken->error, start, strlen(start)))
            fix = with_folder(other->folder);
    }
    CLI_FIND(d, CLI_FAULT, "library-broken",
             fix ? fix : cli_format("%s %s", cli_platform.list_needs, cli_quoted(broken->path)),
             "The loader takes %s from %s, and it does not load: %s.",
             cli_family_names[broken->family], broken->folder, broken->error);
}

void cli_examine_libraries(cli_diagnosis *d) {
    examine_cudnn(d);
    CLI_EACH (library, &d->machine->libraries) {
        if (!library->is_taken) continue;
        /* Some need the driver, which a machine with no GPU rightly lacks. */
        if (library->error && d->machine->driver.gpus.count)
            examine_broken(d, library);
        else if (!cli_is_stray(d->machine, library))
            examine_shadow(d, library);
    }
}
