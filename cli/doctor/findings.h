/* What is wrong with a machine, why, and the command that mends it. */
#pragma once

#include "doctor/platform.h"

/* A warning is for what works and may be meant, but is probably not what the user wants. */
typedef enum { CLI_NOTE, CLI_WARNING, CLI_FAULT } cli_severity;

typedef struct {
    cli_severity severity;
    const char *id;
    const char *fix; /* a command; NULL for a note */
    const char *cause;
} cli_finding;

typedef CLI_LIST(cli_finding) cli_findings;

cli_findings cli_diagnose(const cli_machine *machine);

/* The steps of a diagnosis. */

typedef struct {
    const cli_machine *machine;
    cli_findings findings;
    cli_installation active; /* the toolkit that builds would use */
} cli_diagnosis;

#define CLI_FIND(d, severity, id, fix, ...)                                                        \
    CLI_PUSH(&(d)->findings, (cli_finding){severity, id, fix, cli_format(__VA_ARGS__)})

/* The command that takes a folder off the loader's path; NULL if it is not on it. */
const char *cli_without_folder(const char *folder);
/* The command that runs the active Python's pip. */
const char *cli_pip(const cli_machine *machine);
const char *cli_use_toolkit(const cli_installation *toolkit);
/* The newest toolkit that the driver runs, or NULL. */
const cli_installation *cli_newest_runnable(const cli_machine *machine);

/* The system's own folder defines these. A stray is a copy that the first reports on. */
void cli_examine_platform(cli_diagnosis *d);
bool cli_is_stray(const cli_machine *machine, const cli_library *library);

void cli_examine_libraries(cli_diagnosis *d);
void cli_examine_packages(cli_diagnosis *d);
