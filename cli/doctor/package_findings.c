/* Findings on the active Python's PyTorch, ONNX Runtime and TensorRT. */
#include "doctor/compatibility.h"
#include "doctor/findings.h"

const char *cli_pip(const cli_machine *machine) {
    return cli_format("%s -m pip",
                      machine->python ? cli_quoted_program(machine->python) : cli_system.python);
}

static const char *reinstall(const cli_machine *machine, cli_package package) {
    const cli_release *suited = cli_suited_release(&machine->driver);
    const char *pip = cli_pip(machine), *wheels = "", *wheel;
    if (package == CLI_TORCH)
        return cli_format(
            "%s install --force-reinstall torch --index-url https://download.pytorch.org/whl/%s",
            pip, suited->torch_index);
    for (size_t i = 0; (wheel = cli_answer_at(&machine->packages[package], "wheel", i)); i++)
        wheels = cli_format("%s %s", wheels, cli_quoted(wheel));
    const char *install =
        cli_format("%s install %s", pip,
                   cli_quoted(package == CLI_ONNXRUNTIME ? suited->onnxruntime : suited->tensorrt));
    return *wheels ? cli_and_then(cli_format("%s uninstall -y%s", pip, wheels), install) : install;
}

static void examine_beside_gpu(cli_diagnosis *d, cli_package package, const char *fix) {
    const cli_driver *driver = &d->machine->driver;
    const cli_answers *answers = &d->machine->packages[package];
    const char *name = cli_package_names[package], *error = cli_answered_error(answers);
    cli_version cuda = cli_parse_version(cli_answer_to(answers, "cuda"));
    bool has_cuda = cli_answered_number(answers, "has_cuda");
    if (error)
        CLI_FIND(d, CLI_FAULT, cli_format("%s-broken", name), fix, "%s does not work: %s", name,
                 error);
    else if (cli_answered_number(answers, "needs_preload"))
        CLI_FIND(d, CLI_NOTE, "onnxruntime-needs-preload", NULL,
                 "onnxruntime finds its CUDA libraries only if a program first calls "
                 "onnxruntime.preload_dlls(). Otherwise it moves to the CPU.");
    else if (cli_answered_number(answers, "sees_gpu"))
        return;
    else if (!has_cuda && cli_answer_at(answers, "wheel", 1))
        CLI_FIND(d, CLI_FAULT, cli_format("%s-overwritten", name), fix,
                 "The CPU and GPU wheels of %s share one folder, and the CPU's has overwritten "
                 "the other.",
                 name);
    else if (!has_cuda)
        CLI_FIND(d, CLI_WARNING, cli_format("%s-cpu-only", name), fix,
                 "%s %s is a CPU-only build, so it leaves the GPU idle without a word.", name,
                 cli_answer_to(answers, "version"));
    else if (!cli_driver_runs(driver, cuda))
        CLI_FIND(d, CLI_FAULT, cli_format("%s-too-new", name), fix,
                 "%s is built for CUDA %s, and the driver runs CUDA up to %s.", name,
                 cli_version_text(cuda), cli_version_text(driver->ceiling));
    else
        CLI_FIND(d, CLI_FAULT, cli_format("%s-without-gpu", name), fix,
                 "%s is built for CUDA but cannot use the GPU; a CUDA or cuDNN library of its "
                 "version may be missing.",
                 name);
}

void cli_examine_packages(cli_diagnosis *d) {
    const cli_machine *machine = d->machine;
    for (cli_package package = 0; package < CLI_PACKAGE_COUNT; package++) {
        const cli_answers *answers = &machine->packages[package];
        if (!cli_answered_number(answers, "installed")) continue;
        const char *name = cli_package_names[package], *fix = reinstall(machine, package);
        const char *built_for = cli_answer_at(answers, "built_for", 0);
        if (built_for)
            CLI_FIND(d, CLI_FAULT, cli_format("%s-for-other-python", name), fix,
                     "The %s wheel is for Python %s, but %s is Python %s.", name, built_for,
                     machine->python, cli_answer_to(&machine->interpreter, "version"));
        else if (machine->driver.gpus.count)
            examine_beside_gpu(d, package, fix);
    }
}
