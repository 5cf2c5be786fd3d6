/* The trouble that only these systems have: the link to the default toolkit. */
#include "doctor/findings.h"

#include <unistd.h>

void cli_examine_platform(cli_diagnosis *d) {
    const char *link = cli_format("%s%s", d->machine->root, cli_platform.toolkit_link);
    char target[4096] = "";
    if (readlink(link, target, sizeof target - 1) < 0 || !access(link, F_OK)) return;
    const cli_installation *better =
        d->active.folder ? &d->active : cli_newest_runnable(d->machine);
    const char *fix =
        better ? cli_format("sudo ln -sfn %s %s", cli_quoted(better->folder), cli_quoted(link))
               : cli_format("sudo rm %s", cli_quoted(link));
    CLI_FIND(d, CLI_FAULT, "cuda-link-dangling", fix, "%s points at %s, which does not exist.",
             link, target);
}

bool cli_is_stray(const cli_machine *machine, const cli_library *library) {
    (void)machine;
    (void)library;
    return false;
}
