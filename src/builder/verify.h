/* Checks every instance of a trial against the reference evaluation. */
#pragma once

#include "builder/trial.h"

/* Each runs on poisoned outputs between guard bytes, with poison in its inputs' padding. Appends a
 * line to `faults` for each that is wrong, writes outside its outputs, or cannot run. With no
 * `symbols`, or no device to run on, only the last is looked for. The device must be entered. */
void kiln_verify_trial(kiln_trial *trial, const int64_t *symbols, const char *title,
                       kiln_text *faults);
