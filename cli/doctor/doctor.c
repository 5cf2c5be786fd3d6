/* kiln doctor: the report, as text or JSON. */
#include "doctor/findings.h"

#include <stdlib.h>
#include <string.h>

typedef enum { HARDWARE, TOOLKITS, LIBRARIES, PYTHON, TRIALS, SECTION_COUNT } section;

static const struct {
    const char *key, *title;
} sections[] = {{"hardware", "GPUs and driver"},
                {"toolkits", "CUDA toolkits"},
                {"libraries", "Libraries"},
                {"python", "Python"},
                {"trials", "Kiln, on a small network"}};

static const char *const severity_keys[] = {"note", "warning", "fault"};
static const char *const severity_titles[] = {"Note", "Warning", "Fault"};

typedef struct {
    section section;
    const char *name, *version, *path, *state;
} row;

typedef CLI_LIST(row) rows;

static void list_hardware(rows *table, const cli_driver *driver) {
    CLI_EACH (gpu, &driver->gpus)
        CLI_PUSH(table, (row){HARDWARE, cli_format("cuda:%td", gpu - driver->gpus.items),
                              cli_format("sm_%d", gpu->sm), "", gpu->name});
    if (!driver->path) return;
    const char *release = cli_driver_release(driver->path);
    const char *state = driver->error
                            ? driver->error
                            : cli_format("runs CUDA up to %s", cli_version_text(driver->ceiling));
    CLI_PUSH(table, (row){HARDWARE, "driver", release ? release : "unknown", driver->path, state});
}

static const char *library_state(const cli_library *library) {
    const char *state = library->is_taken ? "the loader takes this one" : "";
    if (library->built_for)
        state =
            cli_format("for CUDA %d%s%s", cli_major(library->built_for), *state ? "; " : "", state);
    return library->error
               ? cli_format("%s%sdoes not load: %s", state, *state ? "; " : "", library->error)
               : state;
}

static const char *package_state(const cli_answers *answers) {
    if (cli_answered_error(answers)) return cli_answered_error(answers);
    if (cli_answered_number(answers, "sees_gpu")) return "sees the GPU";
    return cli_answered_number(answers, "has_cuda") ? "built for CUDA; sees no GPU"
                                                    : "built for the CPU only";
}

static void list_python(rows *table, const cli_machine *machine) {
    if (!machine->python) return;
    const char *error = cli_answered_error(&machine->interpreter);
    CLI_PUSH(table, (row){PYTHON, "python", cli_answer_to(&machine->interpreter, "version"),
                          machine->python, error ? error : ""});
    for (cli_package package = 0; package < CLI_PACKAGE_COUNT; package++) {
        const cli_answers *answers = &machine->packages[package];
        if (cli_answered_number(answers, "installed"))
            CLI_PUSH(table, (row){PYTHON, cli_package_names[package],
                                  cli_answer_to(answers, "version"), "", package_state(answers)});
    }
}

static rows tabulate(const cli_machine *machine) {
    rows table = {0};
    list_hardware(&table, &machine->driver);
    CLI_EACH (toolkit, &machine->toolkits) {
        bool has_nvcc = cli_is_same_file(toolkit->folder, cli_toolkit_on_path().folder);
        CLI_PUSH(&table, (row){TOOLKITS, "CUDA", cli_version_text(toolkit->version),
                               toolkit->folder, has_nvcc ? "its nvcc is on the PATH" : ""});
    }
    for (cli_family family = 0; family < CLI_FAMILY_COUNT; family++)
        CLI_EACH (library, &machine->libraries)
            if (library->family == family)
                CLI_PUSH(&table, (row){LIBRARIES, cli_family_names[family],
                                       cli_version_text(library->version), library->path,
                                       library_state(library)});
    list_python(&table, machine);
    CLI_EACH (trial, &machine->trials) {
        const char *state = trial->error ? "fails" : "builds and runs";
        CLI_PUSH(&table, (row){TRIALS, trial->device, kiln_version(), "",
                               trial->nvrtc ? cli_format("%s, with NVRTC %s", state, trial->nvrtc)
                                            : state});
    }
    return table;
}

static void print_text(const rows *table, const cli_findings *findings, size_t faults) {
    for (section s = 0; s < SECTION_COUNT; s++) {
        bool any = false;
        puts(sections[s].title);
        CLI_EACH (r, table) {
            if (r->section != s) continue;
            printf(*r->path && *r->state ? "  %-13s %-12s %s  (%s)\n" : "  %-13s %-12s %s%s\n",
                   r->name, r->version, r->path, r->state);
            any = true;
        }
        puts(any ? "" : "  none\n");
    }
    for (cli_severity severity = CLI_NOTE; severity <= CLI_FAULT; severity++)
        CLI_EACH (finding, findings) {
            if (finding->severity != severity) continue;
            printf("%s: %s\n", severity_titles[severity], finding->cause);
            if (finding->fix) printf("  Fix: %s\n", finding->fix);
            puts("");
        }
    if (faults)
        printf("%zu fault%s found.\n", faults, faults == 1 ? "" : "s");
    else
        puts("No fault found.");
}

/* Keys and values in turn, up to a NULL key. */
static void print_object(size_t *printed, const char *const *members) {
    printf("%s\n  ", (*printed)++ ? "," : "");
    for (const char *separator = "{"; *members; members += 2, separator = ", ") {
        printf("%s\"%s\": ", separator, members[0]);
        if (members[1])
            cli_json_string(stdout, members[1]);
        else
            printf("null");
    }
    printf("}");
}

static void print_json(const rows *table, const cli_findings *findings, size_t faults) {
    size_t printed;
    printf("{\"format\": 1, \"healthy\": %s", faults ? "false" : "true");
    for (section s = 0; s < SECTION_COUNT; s++) {
        printf(",\n\"%s\": [", sections[s].key);
        printed = 0;
        CLI_EACH (r, table)
            if (r->section == s)
                print_object(&printed, (const char *[]){"name", r->name, "version", r->version,
                                                        "path", r->path, "state", r->state, NULL});
        printf("]");
    }
    printf(",\n\"findings\": [");
    printed = 0;
    CLI_EACH (f, findings)
        print_object(&printed, (const char *[]){"id", f->id, "severity", severity_keys[f->severity],
                                                "cause", f->cause, "fix", f->fix, NULL});
    puts("]}");
}

static int run(const cli_arguments *arguments) {
    const char *root = cli_value(arguments, "root");
    cli_machine machine = {root ? root : ""};
    cli_survey(&machine);
    CLI_PUSH(&machine.trials, cli_try_device("cpu"));
    CLI_EACH (gpu, &machine.driver.gpus)
        if (cli_is_usable(&machine.driver, gpu))
            CLI_PUSH(&machine.trials,
                     cli_try_device(cli_format("cuda:%td", gpu - machine.driver.gpus.items)));
    cli_findings findings = cli_diagnose(&machine);
    rows table = tabulate(&machine);
    size_t faults = 0;
    CLI_EACH (finding, &findings) faults += finding->severity == CLI_FAULT;
    (cli_switch(arguments, "json") ? print_json : print_text)(&table, &findings, faults);
    return faults ? CLI_FAILED : 0;
}

static const kiln_option flags[] = {
    {"json", NULL, "Prints the report as JSON."}, CLI_ROOT_FLAG, {0}};

const cli_command cli_doctor = {
    "doctor",
    "",
    "Explains this machine's GPUs, CUDA and Python packages, and what is wrong with them.",
    "It changes nothing. Each fault and warning comes with the command that fixes it, and a fault\n"
    "makes it exit with 1.",
    flags,
    .run = run,
};
