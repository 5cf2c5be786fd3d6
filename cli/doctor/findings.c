/* Findings on the driver, the toolkits and Kiln's own trial. */
#include "doctor/findings.h"

#include "doctor/compatibility.h"

#include <stdlib.h>
#include <string.h>

enum { STUB_LIBRARY = 34, NO_DEVICE = 100, DRIVER_MISMATCH = 803, COMPAT_UNSUPPORTED = 804 };

const char *cli_use_toolkit(const cli_installation *toolkit) {
    return cli_env_command(cli_platform.shell, cli_format("use %s", cli_quoted(toolkit->folder)));
}

static void examine_failed_driver(cli_diagnosis *d) {
    const cli_driver *driver = &d->machine->driver;
    const char *unlist = cli_without_folder(cli_folder_of(driver->path));
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    bool is_wrong_library = driver->status == STUB_LIBRARY || driver->status == DRIVER_MISMATCH ||
                            driver->status == COMPAT_UNSUPPORTED;
    if (driver->status == NO_DEVICE && visible)
        CLI_FIND(d, CLI_FAULT, "gpu-hidden", cli_unset("CUDA_VISIBLE_DEVICES"),
                 "CUDA_VISIBLE_DEVICES=\"%s\" hides every GPU.", visible);
    else if (unlist && is_wrong_library)
        CLI_FIND(d, CLI_FAULT, "driver-shadowed", unlist, "%s puts %s before the real driver: %s.",
                 cli_platform.loader_variable, driver->path, driver->error);
    else if (driver->status == DRIVER_MISMATCH)
        CLI_FIND(d, CLI_FAULT, "driver-mismatch", cli_platform.restart,
                 "The driver's library and its kernel module differ, as they do after an upgrade.");
    else
        CLI_FIND(d, CLI_FAULT, "driver-failed", cli_platform.revive_driver,
                 "The driver does not start: %s. %s", driver->error, cli_platform.why_no_driver);
}

static void examine_driver(cli_diagnosis *d) {
    const cli_driver *driver = &d->machine->driver;
    const cli_release *oldest = cli_oldest_release();
    if (!driver->has_card)
        CLI_FIND(d, CLI_NOTE, "no-gpu", NULL,
                 "There is no NVIDIA GPU here. Kiln runs on the CPU, and needs nothing of CUDA.");
    else if (!driver->path)
        CLI_FIND(
            d, CLI_FAULT, "no-driver", cli_platform.install_driver,
            "There is an NVIDIA GPU, but no driver can be loaded (%s). In a container, install "
            "none: start it with --gpus all.",
            driver->error);
    else if (driver->error)
        examine_failed_driver(d);
    else if (driver->ceiling < oldest->cuda)
        CLI_FIND(d, CLI_FAULT, "driver-too-old", cli_platform.install_driver,
                 "The driver runs CUDA up to %s, and Kiln needs %s, which came with driver %d.",
                 cli_version_text(driver->ceiling), cli_version_text(oldest->cuda),
                 oldest->first_driver);
    if (driver->gpus.count)
        CLI_FIND(
            d, CLI_NOTE, "driver-ceiling", NULL,
            "The driver's \"CUDA Version\", %s, which nvidia-smi also shows, is a ceiling: the "
            "newest CUDA that it can run, not one that is installed. Older ones run too.",
            cli_version_text(driver->ceiling));
    CLI_EACH (gpu, &driver->gpus)
        if (gpu->sm < CLI_OLDEST_SM)
            CLI_FIND(d, CLI_NOTE, "gpu-too-old", NULL,
                     "The %s is sm_%d, and Kiln needs sm_%d or newer.", gpu->name, gpu->sm,
                     CLI_OLDEST_SM);
}

static bool is_runnable(const cli_machine *machine, const cli_installation *toolkit) {
    return !machine->driver.gpus.count || cli_driver_runs(&machine->driver, toolkit->version);
}

const cli_installation *cli_newest_runnable(const cli_machine *machine) {
    CLI_EACH (toolkit, &machine->toolkits)
        if (is_runnable(machine, toolkit)) return toolkit;
    return NULL;
}

static bool differ(cli_installation x, cli_installation y) {
    return x.version && y.version && x.version != y.version;
}

/* Builds take nvcc from the PATH, and the rest from CUDA_HOME, or its like, or else the link. */
static void examine_toolkits(cli_diagnosis *d) {
    const char *variable = cli_platform.home_variable, *named = cli_environment(variable);
    const char *link = cli_platform.toolkit_link
                           ? cli_format("%s%s", d->machine->root, cli_platform.toolkit_link)
                           : NULL;
    cli_installation linked = cli_installation_at(CLI_CUDA, link), on_path = cli_toolkit_on_path();
    cli_installation home = named ? cli_installation_at(CLI_CUDA, named) : linked;
    d->active = on_path.folder ? on_path : home;
    if (named && cli_stat(named).kind == CLI_NO_FILE && (!link || strcmp(named, link) != 0))
        CLI_FIND(d, CLI_FAULT, "cuda-home-missing", cli_unset(variable),
                 "%s is %s, which does not exist.", variable, named);
    if (differ(home, on_path)) {
        bool prefers_home = is_runnable(d->machine, &home) &&
                            (home.version > on_path.version || !is_runnable(d->machine, &on_path));
        CLI_FIND(d, CLI_FAULT,
                 cli_is_same_file(home.folder, linked.folder) ? "cuda-link-mismatched"
                                                              : "cuda-home-mismatched",
                 cli_use_toolkit(prefers_home ? &home : &on_path),
                 "%s is CUDA %s, but the nvcc on the PATH is CUDA %s, so builds mix the two.",
                 named ? cli_format("%s (%s)", variable, named) : link,
                 cli_version_text(home.version), cli_version_text(on_path.version));
    } else if (differ(linked, d->active)) {
        CLI_FIND(d, CLI_NOTE, "cuda-link-unused", NULL,
                 "This shell uses CUDA %s, while %s is CUDA %s.",
                 cli_version_text(d->active.version), link, cli_version_text(linked.version));
    }
}

static void examine_toolkit_against_driver(cli_diagnosis *d) {
    const cli_driver *driver = &d->machine->driver;
    if (!driver->gpus.count || d->active.version <= driver->ceiling) return;
    const cli_installation *older = cli_newest_runnable(d->machine);
    const char *version = cli_version_text(d->active.version),
               *ceiling = cli_version_text(driver->ceiling);
    if (cli_driver_runs(driver, d->active.version))
        CLI_FIND(d, CLI_NOTE, "toolkit-ahead-of-driver", NULL,
                 "The toolkit is CUDA %s and the driver's ceiling %s. Code that is compiled for "
                 "the card (nvcc -arch=native) runs, as they share a major version; PTX does not.",
                 version, ceiling);
    else
        CLI_FIND(
            d, CLI_FAULT, "toolkit-too-new",
            older ? cli_use_toolkit(older) : cli_platform.install_driver,
            "The toolkit in %s is CUDA %s, which needs driver %d or newer; this driver runs CUDA "
            "up to %s.",
            d->active.folder, version, cli_release_of(d->active.version)->first_driver, ceiling);
}

static void examine_trial(cli_diagnosis *d, const cli_trial *trial) {
    if (!trial->error) return;
    const char *install = cli_format("%s install %s", cli_pip(d->machine),
                                     cli_suited_release(&d->machine->driver)->nvrtc);
    if (strstr(trial->error, "needs NVRTC"))
        CLI_FIND(d, CLI_FAULT, "no-nvrtc",
                 cli_environment("KILN_NVRTC") ? cli_unset("KILN_NVRTC") : install,
                 "Kiln can run plans on %s, but cannot build them: %s", trial->device,
                 trial->error);
    else
        CLI_FIND(d, CLI_FAULT, "trial-failed",
                 cli_format("kiln bench MODEL --device %s --verbose", trial->device),
                 "Kiln's small network failed on %s: %s. If that names no remedy, please report it "
                 "with this command's output.",
                 trial->device, trial->error);
}

cli_findings cli_diagnose(const cli_machine *machine) {
    cli_diagnosis d = {machine};
    examine_driver(&d);
    examine_toolkits(&d);
    cli_examine_platform(&d);
    examine_toolkit_against_driver(&d);
    cli_examine_libraries(&d);
    cli_examine_packages(&d);
    CLI_EACH (trial, &machine->trials) examine_trial(&d, trial);
    return d.findings;
}
