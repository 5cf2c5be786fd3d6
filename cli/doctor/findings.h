/* What is wrong with a machine, why, and the command that mends it. */
#pragma once

#include "doctor/doctor.h"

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

/* The command that takes a folder off LD_LIBRARY_PATH; NULL if it is not on it. */
const char *cli_without_folder(const char *folder);
/* The command that runs the active Python's pip. */
const char *cli_pip(const cli_machine *machine);

void cli_examine_libraries(cli_diagnosis *d);
void cli_examine_packages(cli_diagnosis *d);
