/* What is wrong with a machine, why, and the command that mends it. */
#include "doctor/doctor.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What goes with each major version of CUDA. A driver runs every release of its own major version,
 * and every older one.
 * Drivers: https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html and,
 * for 11.8, https://docs.nvidia.com/cuda/cuda-toolkit-release-notes/
 * PyTorch: https://pytorch.org/get-started/previous-versions/
 * ONNX Runtime: https://onnxruntime.ai/docs/execution-providers/CUDA-ExecutionProvider.html
 * cuDNN: https://docs.nvidia.com/deeplearning/cudnn/installation/latest/linux.html
 * TensorRT:
 * https://docs.nvidia.com/deeplearning/tensorrt/latest/installing-tensorrt/installing.html */
typedef struct {
    int major, first_driver;
    const char *torch_index, *onnxruntime, *nvrtc, *cudnn, *tensorrt;
} release;

static const release releases[] = {
    {11, 520, "cu118", "'onnxruntime-gpu==1.18.0'", "nvidia-cuda-nvrtc-cu11", "cudnn9-cuda-11",
     "tensorrt-cu11"},
    {12, 525, "cu126", "'onnxruntime-gpu[cuda,cudnn]'", "nvidia-cuda-nvrtc-cu12", "cudnn9-cuda-12",
     "tensorrt-cu12"},
    {13, 580, "cu130", "'onnxruntime-gpu[cuda,cudnn]'", "nvidia-cuda-nvrtc", "cudnn9-cuda-13",
     "tensorrt-cu13"},
};
static const cli_version oldest_cuda = CLI_VERSION(11, 8, 0);
enum { OLDEST_SM = 75 };
enum { STUB_LIBRARY = 34, NO_DEVICE = 100, DRIVER_MISMATCH = 803, COMPAT_UNSUPPORTED = 804 };

static const char install_driver[] =
    "sudo ubuntu-drivers install || xdg-open https://www.nvidia.com/drivers";

static const release *release_for(cli_version version) {
    const release *found = &releases[CLI_COUNT(releases) - 1];
    while (version && found > releases && found->major > cli_major(version)) found--;
    return found;
}

typedef struct {
    const cli_machine *machine;
    cli_findings findings;
    cli_installation active; /* the toolkit that builds would use */
} diagnosis;

#define FIND(d, id, fix, ...)                                                                      \
    CLI_PUSH(&(d)->findings, (cli_finding){id, cli_format(__VA_ARGS__), fix})

bool cli_is_usable(const cli_driver *driver, const cli_gpu *gpu) {
    return driver->ceiling >= oldest_cuda && gpu->sm >= OLDEST_SM;
}

/* The command that takes a folder off LD_LIBRARY_PATH; NULL if it is not on it. */
static const char *without_folder(const char *folder) {
    cli_paths entries = cli_split_list(getenv("LD_LIBRARY_PATH"));
    const char *kept = NULL;
    bool is_listed = false;
    CLI_EACH (entry, &entries) {
        if (cli_same_file(*entry, folder))
            is_listed = true;
        else
            kept = kept ? cli_format("%s:%s", kept, *entry) : *entry;
    }
    if (!is_listed) return NULL;
    return kept ? cli_format("export LD_LIBRARY_PATH=%s", cli_quoted(kept))
                : "unset LD_LIBRARY_PATH";
}

static const char *use_toolkit(const cli_installation *toolkit) {
    return cli_format("eval \"$(kiln env use %s)\"", cli_quoted(toolkit->folder));
}

static void examine_failed_driver(diagnosis *d) {
    const cli_driver *driver = &d->machine->driver;
    const char *unlist = without_folder(cli_folder_of(driver->path));
    if (driver->status == NO_DEVICE && getenv("CUDA_VISIBLE_DEVICES"))
        FIND(d, "gpu-hidden", "unset CUDA_VISIBLE_DEVICES",
             "CUDA_VISIBLE_DEVICES=\"%s\" hides every GPU.", getenv("CUDA_VISIBLE_DEVICES"));
    else if (unlist && (driver->status == STUB_LIBRARY || driver->status == DRIVER_MISMATCH ||
                        driver->status == COMPAT_UNSUPPORTED))
        FIND(d, "driver-shadowed", unlist, "LD_LIBRARY_PATH puts %s before the real driver: %s.",
             driver->path, driver->error);
    else if (driver->status == DRIVER_MISMATCH)
        FIND(d, "driver-mismatch", "sudo reboot",
             "The driver's library and its kernel module differ, as they do after an upgrade.");
    else
        FIND(
            d, "driver-failed",
            "sudo modprobe nvidia nvidia_uvm || sudo dmesg | grep -i 'nvrm\\|nvidia'",
            "The driver does not start: %s. Its kernel module may be missing for this kernel, or unsigned under Secure Boot.",
            driver->error);
}

static void examine_driver(diagnosis *d) {
    const cli_driver *driver = &d->machine->driver;
    if (!driver->has_card)
        FIND(d, "no-gpu", NULL,
             "There is no NVIDIA GPU here. Kiln runs on the CPU, and needs nothing of CUDA.");
    else if (!driver->path)
        FIND(
            d, "no-driver", install_driver,
            "There is an NVIDIA GPU, but no driver can be loaded (%s). A container must be started with --gpus all.",
            driver->error);
    else if (driver->error)
        examine_failed_driver(d);
    else if (driver->ceiling < oldest_cuda)
        FIND(d, "driver-too-old", install_driver,
             "The driver runs CUDA up to %s, and Kiln needs %s, which came with driver %d.",
             cli_version_text(driver->ceiling), cli_version_text(oldest_cuda),
             releases->first_driver);
    if (driver->gpus.count)
        FIND(
            d, "driver-ceiling", NULL,
            "The driver's \"CUDA Version\", %s, which nvidia-smi also shows, is the newest CUDA that it can run. It does not mean that this CUDA is installed, and older ones run too.",
            cli_version_text(driver->ceiling));
    CLI_EACH (gpu, &driver->gpus)
        if (gpu->sm < OLDEST_SM)
            FIND(d, "gpu-too-old", NULL, "The %s is sm_%d, and Kiln needs sm_%d or newer.",
                 gpu->name, gpu->sm, OLDEST_SM);
}

static const cli_installation *newest_runnable(const cli_machine *machine) {
    CLI_EACH (toolkit, &machine->toolkits)
        if (!machine->driver.gpus.count ||
            cli_major(toolkit->version) <= cli_major(machine->driver.ceiling))
            return toolkit;
    return NULL;
}

static void examine_link(diagnosis *d, const char *link) {
    char target[4096] = "";
    if (readlink(link, target, sizeof target - 1) < 0 || !access(link, F_OK)) return;
    const cli_installation *better = d->active.folder ? &d->active : newest_runnable(d->machine);
    const char *fix =
        better ? cli_format("sudo ln -sfn %s %s", cli_quoted(better->folder), cli_quoted(link))
               : cli_format("sudo rm %s", cli_quoted(link));
    FIND(d, "cuda-link-dangling", fix, "%s points at %s, which does not exist.", link, target);
}

static bool differ(cli_installation x, cli_installation y) {
    return x.version && y.version && x.version != y.version;
}

/* Builds take nvcc from the PATH, and the rest from CUDA_HOME or else the link. */
static void examine_toolkits(diagnosis *d) {
    const char *link = cli_format("%s/usr/local/cuda", d->machine->root),
               *named = cli_environment("CUDA_HOME");
    cli_installation linked = cli_installation_at(CLI_CUDA, link), on_path = cli_toolkit_on_path();
    cli_installation home = named ? cli_installation_at(CLI_CUDA, named) : linked;
    d->active = on_path.folder ? on_path : home;
    examine_link(d, link);
    if (named && access(named, F_OK) && strcmp(named, link) != 0)
        FIND(d, "cuda-home-missing", "unset CUDA_HOME", "CUDA_HOME is %s, which does not exist.",
             named);
    if (differ(home, on_path))
        FIND(d,
             home.folder && linked.folder && !strcmp(home.folder, linked.folder)
                 ? "cuda-link-mismatched"
                 : "cuda-home-mismatched",
             use_toolkit(&on_path),
             "%s is CUDA %s, but the nvcc on the PATH is CUDA %s, so builds mix the two.",
             named ? cli_format("CUDA_HOME (%s)", named) : link, cli_version_text(home.version),
             cli_version_text(on_path.version));
    else if (differ(linked, d->active))
        FIND(d, "cuda-link-unused", NULL, "This shell uses CUDA %s, while %s is CUDA %s.",
             cli_version_text(d->active.version), link, cli_version_text(linked.version));

    const cli_driver *driver = &d->machine->driver;
    if (!driver->gpus.count || cli_major(d->active.version) <= cli_major(driver->ceiling)) return;
    const cli_installation *older = newest_runnable(d->machine);
    FIND(
        d, "toolkit-too-new", older ? use_toolkit(older) : install_driver,
        "The toolkit in %s is CUDA %s, which needs driver %d or newer; this driver runs CUDA up to %s.",
        d->active.folder, cli_version_text(d->active.version),
        release_for(d->active.version)->first_driver, cli_version_text(driver->ceiling));
}

static void examine_cudnn(diagnosis *d) {
    const cli_library *misfit = NULL;
    CLI_EACH (library, &d->machine->libraries) {
        if (!library->is_taken || !library->built_for) continue;
        if (!d->active.version || cli_major(library->built_for) == cli_major(d->active.version))
            return;
        misfit = library;
    }
    if (!misfit) return;
    const char *install =
                   cli_format("sudo apt-get install %s", release_for(d->active.version)->cudnn),
               *unlist = without_folder(misfit->folder);
    FIND(d, "cudnn-for-other-cuda", unlist ? cli_format("%s; %s", unlist, install) : install,
         "The loader takes cuDNN %s from %s, which is for CUDA %d, but the toolkit is CUDA %s.",
         cli_version_text(misfit->version), misfit->folder, cli_major(misfit->built_for),
         cli_version_text(d->active.version));
}

static bool is_within(const cli_library *library, const char *installation) {
    return installation && cli_same_file(library->folder, cli_library_folder(installation));
}

/* A wheel's own copy loses to LD_LIBRARY_PATH, which matters where every release adds functions. */
static bool shadows(const diagnosis *d, const cli_library *taken, const cli_library *other) {
    if (strcmp(taken->soname, other->soname) != 0 || other->version <= taken->version ||
        other->place == CLI_ELSEWHERE)
        return false;
    if (is_within(taken, cli_chosen_folder(CLI_TENSORRT))) return false;
    if (taken->family == CLI_CUDART || taken->family == CLI_NVRTC)
        return other->place != CLI_IN_WHEEL && !is_within(taken, d->active.folder);
    return other->place != CLI_IN_WHEEL || taken->place == CLI_ON_LIBRARY_PATH;
}

static void examine_shadow(diagnosis *d, const cli_library *taken) {
    CLI_EACH (other, &d->machine->libraries) {
        if (!shadows(d, taken, other)) continue;
        const char *fix = without_folder(taken->folder);
        if (!fix)
            fix = cli_format("export LD_LIBRARY_PATH=%s${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}",
                             cli_quoted(other->folder));
        FIND(d, "library-shadowed", fix, "The loader takes %s %s from %s, which hides %s in %s.",
             cli_family_names[taken->family], cli_version_text(taken->version), taken->folder,
             cli_version_text(other->version), other->folder);
        return;
    }
}

static const char *reinstall(const diagnosis *d, cli_package package) {
    const release *suited = release_for(d->machine->driver.ceiling);
    const cli_answers *answers = &d->machine->packages[package];
    const char *pip = cli_format("%s -m pip", cli_quoted(d->machine->python)), *wheels = "", *wheel;
    if (package == CLI_TORCH)
        return cli_format(
            "%s install --force-reinstall torch --index-url https://download.pytorch.org/whl/%s",
            pip, suited->torch_index);
    for (size_t i = 0; (wheel = cli_answer_at(answers, "wheel", i)); i++)
        if (package != CLI_ONNXRUNTIME || !strcmp(wheel, "onnxruntime") ||
            !strcmp(wheel, "onnxruntime-gpu"))
            wheels = cli_format("%s %s", wheels, cli_quoted(wheel));
    const char *install = cli_format(
        "%s install %s", pip, package == CLI_ONNXRUNTIME ? suited->onnxruntime : suited->tensorrt);
    return *wheels ? cli_format("%s uninstall -y%s && %s", pip, wheels, install) : install;
}

static void examine_package(diagnosis *d, cli_package package) {
    const cli_machine *machine = d->machine;
    const cli_answers *answers = &machine->packages[package];
    const char *name = cli_package_names[package], *error = cli_answered_error(answers),
               *built_for = cli_answer_at(answers, "built_for", 0);
    if (!cli_answered_number(answers, "installed")) return;
    const char *fix = reinstall(d, package);
    cli_version cuda = cli_parse_version(cli_answer_to(answers, "cuda"));
    if (built_for && (error || package == CLI_TENSORRT_PACKAGE)) {
        FIND(d, cli_format("%s-for-other-python", name), fix,
             "The %s wheel is for Python %s, but %s is Python %s.", name, built_for,
             machine->python, cli_answer_to(&machine->interpreter, "version"));
        return;
    }
    if (!machine->driver.gpus.count || cli_answered_number(answers, "sees_gpu")) return;
    if (error)
        FIND(d, cli_format("%s-broken", name), fix, "%s does not work: %s", name, error);
    else if (!cli_answered_number(answers, "has_cuda"))
        FIND(d, cli_format("%s-cpu-only", name), fix,
             "%s %s is a build for the CPU only, so it leaves the GPU idle without a word.", name,
             cli_answer_to(answers, "version"));
    else if (cli_major(cuda) > cli_major(machine->driver.ceiling))
        FIND(d, cli_format("%s-too-new", name), fix,
             "%s is built for CUDA %s, and the driver runs CUDA up to %s.", name,
             cli_version_text(cuda), cli_version_text(machine->driver.ceiling));
    else
        FIND(
            d, cli_format("%s-without-gpu", name), fix,
            "%s is built for CUDA but cannot use the GPU; a CUDA or cuDNN library of its version may be missing.",
            name);
}

static void examine_trial(diagnosis *d, const cli_trial *trial) {
    if (!trial->error) return;
    if (!strstr(trial->error, "needs NVRTC"))
        FIND(
            d, "trial-failed",
            cli_format("kiln build MODEL -o /dev/null --device %s --verbose", trial->device),
            "Kiln's small network failed on %s: %s. If that names no remedy, please report it with a build's log.",
            trial->device, trial->error);
    else
        FIND(d, "no-nvrtc",
             cli_environment("KILN_NVRTC")
                 ? "unset KILN_NVRTC"
                 : cli_format("pip install %s", release_for(d->machine->driver.ceiling)->nvrtc),
             "Kiln can run plans on %s, but cannot build them: %s", trial->device, trial->error);
}

cli_findings cli_diagnose(const cli_machine *machine) {
    diagnosis d = {machine};
    examine_driver(&d);
    examine_toolkits(&d);
    examine_cudnn(&d);
    CLI_EACH (library, &machine->libraries)
        if (library->is_taken) examine_shadow(&d, library);
    for (cli_package package = 0; package < CLI_PACKAGE_COUNT; package++)
        examine_package(&d, package);
    CLI_EACH (trial, &machine->trials) examine_trial(&d, trial);
    return d.findings;
}
